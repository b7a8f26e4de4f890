"""Programs of `tests.support.dialects` that no model family builds."""


def fork_and_join(m):
    x = m.input("x", 200)
    left = m.gelu(m.linear(x, "left", 333, bias=True))
    right = m.apply("tanh", m.linear(x, "right", 70, bias=True))
    return {"y": m.linear(left, "left_out", 90) + m.linear(right, "right_out", 90, bias=True)}


def layer_norms(m):
    short, long = m.input("short", 100), m.input("long", 7000)
    hidden = m.linear(m.layer_norm(short, "before"), "first", 600, bias=True)
    return {
        "after_product": m.layer_norm(hidden, "after"),
        "of_input": m.layer_norm(short, "alone"),
        "long_operand": m.linear(m.layer_norm(long, "long"), "second", 9),
    }


def group_reductions(m):
    groups = m.reshape(m.linear(m.input("x", 64), "spread", 6 * 37), 6, 37)
    normed = m.reshape(m.rms_norm(groups, "group_norm"), 6 * 37)
    largest = m.reduce("max", groups)
    return {
        "normed": m.linear(normed, "mix", 50),
        "pooled": m.linear(m.reshape(largest, 6), "pool", 11),
        "largest": largest,
        "of_all": m.reduce("sum", m.reshape(m.reduce("max", m.reshape(groups, 2, 3, 37)), 6)),
    }


def softmaxes(m):
    scores = m.linear(m.input("x", 48), "score", 1030) * 3
    whole = m.softmax(scores)
    return {
        "whole": whole,
        "rows": m.softmax(m.reshape(scores, 10, 103)),
        "expected": m.linear(whole, "values", 24),
        "largest": m.reduce("max", -whole - 1),
    }


def rearrangements(m):
    x, y = m.input("x", 30), m.input("y", 45)
    joined = m.concat(m.reshape(x, 5, 6), m.reshape(m.linear(y, "wide", 35), 5, 7))
    regrouped = m.slice(m.reshape(joined, 13, 5), 1, 4)
    doubled = m.concat(m.reshape(regrouped, 39), m.concat(m.slice(y, 44, 45), x))
    return {
        "regrouped": regrouped,
        "product": m.linear(doubled, "out", 17),
        "same": x,
        "outer": m.reshape(x, 30, 1) * y,
    }


def shared_results(m):
    """Matmuls whose results are outputs and are also used further."""
    x = m.input("x", 40)
    gate, up, shift = (m.linear(x, name, 20) for name in ("gate", "up", "shift"))
    lanes = m.apply("sigmoid", gate) * up + shift
    product = m.linear(lanes, "down", 40)
    return {"lanes": lanes, "product": product, "again": product, "further": m.apply("exp", product) + x}


def scalars(m):
    x = m.input("x", 1)
    wide = m.linear(x, "widen", 129, bias=True)
    narrow = m.linear(wide * m.reduce("max", wide), "narrow", 1)
    return {"narrow": narrow, "scaled": wide * narrow / (x * x + 1)}


def no_weights(m):
    x = m.input("x", 300)
    waves = m.apply("sin", x * 50) + m.apply("cos", x) * m.constant([n / 300 for n in range(300)])
    return {"y": m.apply("relu", waves) - m.apply("erf", x)}


def loops(m):
    x = m.input("x", 72)
    invariant = m.gelu(m.linear(x, "invariant", 72))

    def first(h):
        shared = m.linear(m.rms_norm(h, "first.{}.norm"), "shared", 72)
        return h + shared * invariant + m.linear(x, "first.{}.skip", 72) / m.reduce("sum", invariant * invariant)

    middle = m.repeat(4, x, first)

    def second(h):
        return m.layer_norm(h + m.reshape(middle, 8, 9), "second.{}.norm")

    last = m.repeat(2, m.reshape(m.linear(middle, "between", 72), 8, 9), second)
    return {"middle": middle, "last": last, "joined": m.linear(m.reshape(last, 72) * invariant, "out", 5)}


def odd_loops(m):
    x = m.input("x", 33)
    return {
        "unchanged": m.repeat(3, x, lambda h: h),
        "forgetful": m.repeat(2, x, lambda h: m.linear(x, "forget.{}", 33)),
        "constant": m.repeat(2, x, lambda h: x * 2),
        "rotated": m.repeat(5, m.repeat(1, x, m.gelu), lambda h: m.concat(m.slice(h, 4, 33), m.slice(h, 0, 4))),
    }


def unusual_decoder(m):
    """Learned positions, attention before and inside a loop, keys that serve as values, and capped logits."""
    x = (m.embed("tokens", 90, 48) + m.embed("positions", 512, 48, "position")) * 7
    heads = m.reshape(m.layer_norm(x, "norm"), 2, 24)
    shared = m.reshape(m.linear(x, "shared", 24), 1, 24)
    x = x + m.reshape(m.attention(heads, shared, shared), 48)

    def layer(h):
        queries, keys = (m.reshape(m.linear(h, f"layers.{{}}.{name}", 48), 1, 48) for name in ("query", "key"))
        attended = m.attention(m.layer_norm(queries, "layers.{}.norm"), keys, m.softmax(m.reshape(h, 1, 48)))
        return h + m.reshape(attended, 48) * 20

    return {"logits": m.apply("tanh", m.linear(m.rms_norm(m.repeat(2, x, layer), "final"), "tokens", 90) / 3) * 3}


def decoder_without_attention(m):
    return {"logits": m.embed("bigrams", 50, 50) + m.apply("sin", m.position())}


STATELESS = [
    fork_and_join,
    layer_norms,
    group_reductions,
    softmaxes,
    rearrangements,
    shared_results,
    scalars,
    no_weights,
    loops,
    odd_loops,
]
