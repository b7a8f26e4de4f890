"""The checker accepts what is equal, and rejects every planted fault: in the graph, in the tasks, and in rounding."""

from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
import sympy

from mpkc.frontend import layers, lower_model
from mpkc.ir import builder as b
from mpkc.ir.builder import Weight
from mpkc.ir.rows import Rows
from mpkc.kernels.attention.tasks import Attend, Merge
from mpkc.kernels.recurrent.tasks import Convolve
from mpkc.passes import lower, run_passes
from mpkc.passes.dependencies import derive_dependencies
from mpkc.passes.fusion import fuse
from mpkc.passes.rewriting import RULES, rewrite
from mpkc.passes.rewriting.rule import derived
from mpkc.passes.sharding import shard
from mpkc.search import Checker
from mpkc.search.fields import Fields, P, Q, first_field
from tests.support.devices import EARLY_SPLIT, EMULATOR
from tests.support.hybrid import Hybrid
from tests.support.other_toys import MIXTURES, OTHER_FAMILIES
from tests.support.programs import side_by_side, trace
from tests.support.toys import toy_config
from tests.support.unusual_graphs import STATELESS, unusual_decoder

TARGET = EMULATOR.target(sms=7, **EARLY_SPLIT)
X, Y = b.array_input("x", 32), b.array_input("y", 32)
W, V = Weight("w", (32, 32)), Weight("v", (32, 32))
QUERIES, K, U = b.array_input("q", 4, 16), *(b.array_input(name, 2, 150, 16, dtype="bfloat16") for name in "ku")
ROWS, SCALE = b.reshape(X, 4, 8), b.parameter(Weight("scale", (32,)))


def f(name, *operands):
    return b.elementwise(name, *operands)


def total(x):
    return b.reduce("sum", x)


def largest(x):
    return b.reduce("max", x)


def attention(queries=QUERIES, keys=K, values=U, scale=0.25):
    return b.attention(queries, b.cache_read(keys, values), scale)


def spelled_out(softmax=layers.softmax):
    return b.dot(softmax(b.dot(QUERIES, K, inputs_first=False) * 0.25), U, inputs_first=True)


def halves(x):
    return b.slice_last(x, 0, x.shape[-1] // 2), b.slice_last(x, x.shape[-1] // 2, x.shape[-1])


def objection(original, candidate):
    return Checker(b.function(y=original)).objection(lower(b.function(y=candidate), TARGET).tasks)


def test_the_fields_are_what_the_bound_assumes():
    assert sympy.isprime(P) and sympy.isprime(Q) and Q.bit_length() >= 31 and sympy.n_order(4, P) == Q


def test_field_arithmetic_is_that_of_python_integers():
    fields = Fields(0)
    vectors, matrix = fields.random("a", (3, 700)), fields.random("b", (5, 700))
    product = fields.scores(vectors, matrix)
    for part, modulus in ((lambda x: x >> 32, P), (lambda x: x & 0xFFFFFFFF, Q)):
        assert (part(product) == part(vectors).astype(object) @ part(matrix).astype(object).T % modulus).all()
    (a, c), tenth = vectors[0, :2].tolist(), Fraction(float(np.float32(-0.1)))
    assert first_field(fields.apply("div", *vectors[0, :2, None])) == (a >> 32) * pow(c >> 32, -1, P) % P
    assert first_field(fields.apply("exp", vectors[0, :1])) == pow(4, a & 0xFFFFFFFF, P)
    assert int(first_field(fields.constant([-0.1]))[0]) * tenth.denominator % P == tenth.numerator % P


EQUAL = {
    "constants": (X * 0.75 + X * 0.25, X),
    "exponentials": (f("exp", X) * f("exp", Y), f("exp", X + Y)),
    "functions of equal arguments": (f("tanh", X * (Y + 1)), f("tanh", Y * X + X)),
    "a maximum in parts": (largest(X), f("max", *map(largest, halves(X)[::-1]))),
    "attention": (spelled_out(), attention()),
    "a scale on the queries": (attention(), attention(QUERIES * 0.5, scale=0.5)),
}
WRONG = {
    "a scale for each input moved out": (b.matmul(X * SCALE, W), b.matmul(X, W) * SCALE),
    "a scale dropped": (b.matmul(X * total(Y), W), b.matmul(X, W)),
    "a divisor made a factor": (b.matmul(X / total(Y), W), b.matmul(X, W) * total(Y)),
    "a scale moved through a maximum": (largest(X * total(Y)), largest(X) * total(Y)),
    "a scale moved through relu": (f("relu", X * total(Y)), f("relu", X) * total(Y)),
    "a scale moved past a bias": (b.matmul(X * total(Y), W) + SCALE, (b.matmul(X, W) + SCALE) * total(Y)),
    "a shift moved through a product": (b.matmul(X - total(X), W), b.matmul(X, W) - total(X)),
    "a norm moved past a product": (b.matmul(layers.normalized(X, 1e-6), W), layers.normalized(b.matmul(X, W), 1e-6)),
    "another epsilon": (layers.normalized(X, 1e-6), layers.normalized(X, 1e-7)),
    "a constant off by one bit": (X * 0.5, X * 0.50000006),
    "matrices commuted": (b.matmul(b.matmul(X, W), V), b.matmul(X, derived("product", W.shape, W, V))),
    "matrices multiplied past relu": (
        b.matmul(f("relu", b.matmul(X, W)), V),
        b.matmul(X, derived("product", W.shape, V, W)),
    ),
    "matrices of two inputs added": (b.matmul(X, W) + b.matmul(Y, V), b.matmul(X + Y, derived("sum", W.shape, W, V))),
    "joined in the wrong order": (
        b.matmul(X, W) + b.matmul(Y, V),
        b.matmul(b.concat(Y, X), derived("join", (32, 64), W, V)),
    ),
    "a wrong factor folded": (b.matmul(X, W) * 2, b.matmul(X, derived("scale", W.shape, W, factor=0.5))),
    "gate and up swapped": (
        f("sigmoid", b.matmul(X, W)) * b.matmul(X, V),
        f("sigmoid", b.matmul(X, V)) * b.matmul(X, W),
    ),
    "a sum distributed over a product": (total(X * Y), total(X) * total(Y)),
    "a divisor distributed": (X / (X + Y), X / X + X / Y),
    "a difference reassociated": (X - (Y - SCALE), X - Y - SCALE),
    "an exponential of a product": (f("exp", X * Y), f("exp", X) * f("exp", Y)),
    "an exponential of a sum": (f("exp", X + Y), f("exp", X) + f("exp", Y)),
    "one function for another": (f("tanh", X), f("erf", X)),
    "a sum without its last element": (total(X), total(b.slice_last(X, 0, 31))),
    "a maximum without its last element": (largest(X), largest(b.slice_last(X, 0, 31))),
    "maxima of parts added": (largest(X), total(b.flatten(largest(ROWS)))),
    "a transpose taken for a reshape": (b.transpose(ROWS, 1, 0), b.reshape(X, 8, 4)),
    "softmax by halves": (layers.softmax(X), b.concat(*map(layers.softmax, halves(X)))),
    "attention with another scale": (spelled_out(), attention(scale=0.125)),
    "keys and values swapped": (spelled_out(), attention(keys=U, values=K)),
    "attention that is not normalized": (spelled_out(lambda s: f("exp", s - largest(s))), attention()),
    "a loop one trip short": (b.repeat(2, X, lambda h: h * Y), b.repeat(1, X, lambda h: h * Y)),
}
UNSTABLE = {
    "softmax without its maximum": (layers.softmax(X), f("exp", X) / total(f("exp", X)), "not finite"),
    "a large term added and taken away": (X, X + Y * 1e6 - Y * 1e6, "rounding error"),
    "a product that underflows": (X, X * 2.0**-80 * 2.0**-80 * 2.0**80 * 2.0**80, "rounding error"),
}


@pytest.mark.parametrize("name", EQUAL)
def test_an_identity_is_accepted(name):
    assert objection(*EQUAL[name]) is None


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_rewrite_is_rejected_by_the_fields(name):
    original, wrong = WRONG[name]
    assert objection(original, original) is None
    assert "finite fields" in objection(original, wrong)


@pytest.mark.parametrize("name", UNSTABLE)
def test_an_identity_that_floats_lack_is_rejected(name):
    original, unstable, reason = UNSTABLE[name]
    assert reason in objection(original, unstable)


def with_stage(tasks, kind, **changes):
    stages = tuple(replace(x, **changes) if isinstance(x, kind) else x for x in tasks.graph.stages)
    return replace(tasks, graph=replace(tasks.graph, stages=stages))


@pytest.mark.parametrize(
    "damage",
    [
        lambda tasks: replace(tasks, tasks=tasks.tasks[1:]),
        lambda tasks: replace(tasks, tasks=tasks.tasks[:-1]),
        lambda tasks: replace(tasks, tasks=tasks.tasks[::-1]),
        lambda tasks: with_stage(tasks, Merge, splits=2),
        lambda tasks: with_stage(tasks, Attend, splits=2),
        lambda tasks: with_stage(tasks, Attend, group_heads=1),
    ],
    ids=["no first task", "no last task", "out of order", "a split not merged", "a split not made", "heads left out"],
)
def test_a_wrong_tiling_is_rejected(damage):
    graph = b.function(y=b.matmul(b.flatten(attention()), Weight("out", (40, 64))))
    checker, tasks = Checker(graph), lower(graph, TARGET).tasks
    assert checker.objection(tasks) is None and "finite fields" in checker.objection(damage(tasks))


CONFIGS = OTHER_FAMILIES | MIXTURES | {"qwen3": toy_config("qwen3")}


@pytest.mark.parametrize("family", CONFIGS)
def test_the_usual_tasks_of_a_model_are_accepted(family):
    graph, target = lower_model(CONFIGS[family]).graph, TARGET.model_copy(update={"gpus": 1 + len(family) % 2})
    assert Checker(run_passes(graph, target, shard, rewrite)).objection(lower(graph, target).tasks) is None


@pytest.mark.parametrize("rows", [Rows(), Rows("batch", 3), Rows("prefill", 256, 3)], ids=lambda rows: rows.kind)
@pytest.mark.parametrize("graph", [Hybrid("cca").graph(), lower_model(CONFIGS["mixtral"]).graph], ids=["conv", "moe"])
def test_the_tasks_of_every_entry_point_are_accepted(graph, rows):
    graph = replace(graph, rows=rows)
    assert Checker(run_passes(graph, TARGET, shard, rewrite)).objection(lower(graph, TARGET).tasks) is None


@pytest.mark.parametrize(("kind", "change"), [(Convolve, {"layers": (0,)}), (Attend, {"scale": 1.0})])
def test_a_fault_in_any_body_of_a_loop_is_rejected(kind, change):
    graph = Hybrid("ccca").graph()
    checker, tasks = Checker(run_passes(graph, TARGET, shard, rewrite)), lower(graph, TARGET).tasks
    assert "finite fields" in checker.objection(with_stage(tasks, kind, **change))


def test_tasks_that_give_the_right_logits_and_keep_no_state_are_rejected(monkeypatch):
    graph = Hybrid("cc").graph()
    monkeypatch.setattr("mpkc.search.random_row._OneRow.store_state", lambda *arguments: None)
    assert "'state0" in Checker(run_passes(graph, TARGET, shard, rewrite)).objection(lower(graph, TARGET).tasks)


@pytest.mark.parametrize("rows", [Rows(), Rows("batch", 3), Rows("prefill", 256)], ids=lambda rows: rows.kind)
def test_the_usual_tasks_of_any_function_are_accepted(rows):
    graph = replace(trace(side_by_side(STATELESS)), rows=rows)
    assert Checker(graph).objection(lower(graph, TARGET).tasks) is None


def test_every_site_of_every_rule_is_an_identity():
    low = b.matmul(b.matmul(X, Weight("a", (4, 32))), Weight("c", (32, 4)))
    sums = b.matmul(X, W) + low * 0.3 + b.matmul(X, V) + X * Y + b.matmul(Y, Weight("d", (32, 32))) + SCALE * X
    shared = Weight("shared", (8, 32))
    looped = b.repeat(3, X, lambda h: b.matmul(h + b.matmul(Y, Weight("in.{}", (32, 32))), Weight("out.{}", (32, 32))))
    function = b.function(
        y=b.matmul(sums / total(Y) * largest(X), Weight("e", (8, 32))) * b.mean(Y),
        z=b.matmul(X * 3, shared) + b.matmul(f("tanh", Y) + f("tanh", Y), shared),
        attended=b.dot((e := f("exp", b.dot(QUERIES, K, inputs_first=False))), U, inputs_first=True) / total(e),
        long=largest(b.array_input("long", 2, 8192)),
        looped=looped,
    )
    applied = set()
    for graph in (function, run_passes(trace(unusual_decoder), TARGET, shard, rewrite)):
        checker = Checker(graph)
        for name, rule in RULES.items():
            for site, replacements in enumerate(rule(graph)):
                applied.add(name)
                tasks = run_passes(graph.substitute(replacements), TARGET, fuse, derive_dependencies)
                assert checker.objection(tasks) is None, (name, site)
    assert applied == RULES.keys()
