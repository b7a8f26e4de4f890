"""Families of graphs that grow with `n`, and a reading of `mpkc.Graph`'s methods in PyTorch to compare them with.

A family takes either as `g`, and gives the graph's value or a list of several. Each keeps its numbers near 1, and its
result depends on every op.
"""

import zlib
from functools import reduce
from math import prod
from random import Random

import ml_dtypes
import numpy as np
import torch
from torch.nn import functional

import mpkc

WIDTH = 24


def random(name, shape):
    """BF16 holds these exactly."""
    values = np.random.default_rng(zlib.crc32(name.encode())).normal(0, 1, shape)
    return values.astype(ml_dtypes.bfloat16).astype(np.float32)


def build(family, n, rows=1, sms=2):
    g = mpkc.Graph(rows, target="h100" if sms else None, sms=sms)
    for number, value in enumerate(_as_list(family(g, n))):
        g.output(f"y{number}", value)
    return g


def outputs_and_expected(function, family, n, rows):
    """Each as [row, element], with all of a row's outputs side by side."""
    inputs = {x.name: random(x.name, (rows, *x.shape)) for x in function.kernel.arrays if x.role != "output"}
    found = function(**inputs)
    found = [x.reshape(rows, -1) for x in (found.values() if isinstance(found, dict) else [found])]
    readings = (family(TorchGraph({name: x[row] for name, x in inputs.items()}), n) for row in range(rows))
    return np.hstack(found), np.stack([torch.cat([x.flatten() for x in _as_list(one)]) for one in readings])


def _as_list(result):
    return result if isinstance(result, list) else [result]


class TorchGraph:
    """Computes one row at once, in FP64."""

    def __init__(self, inputs):
        self._inputs = inputs

    def input(self, name, shape):
        return self.weight(name, self._inputs[name])

    def weight(self, name, values):
        return torch.tensor(values, dtype=torch.float64)

    def apply(self, function, x):
        return getattr(torch, function)(x)

    def linear(self, x, weight):
        return weight @ x

    def dot(self, vectors, matrices):
        return torch.einsum("hi,hoi->ho", vectors, matrices)

    def rms_norm(self, x):
        return functional.rms_norm(x, x.shape[-1:], eps=1e-6)

    def layer_norm(self, x):
        return functional.layer_norm(x, x.shape[-1:])

    def softmax(self, x, axis=-1):
        return x.softmax(axis)

    def mean(self, x, axis=-1):
        return x.mean(axis, keepdim=True)

    def max(self, x, axis=-1):
        return x.amax(axis, keepdim=True)

    def reshape(self, x, *shape):
        return x.reshape(shape)

    def transpose(self, x, *axes):
        return x.permute(axes)

    def slice(self, x, start, stop, axis=-1):
        return x.narrow(axis, start, stop - start)

    def concat(self, *parts, axis=-1):
        return torch.cat(parts, axis)

    def repeat(self, count, x, body):
        return chain(count, x, lambda h, _: body(h))


def chain(n, x, step):
    return reduce(step, range(n), x)


def linear(g, x, name, outputs=WIDTH):
    return g.linear(x, g.weight(name, random(name, (outputs, x.shape[-1])) / 8))


def vector(g):
    return g.input("x", WIDTH)


def tanh_chain(g, n):
    return chain(n, vector(g), lambda x, _: g.apply("tanh", x))


def doubling(g, n):
    return chain(n, vector(g), lambda x, _: (x + x) * 0.501)


def rotations(g, n):
    return chain(n, vector(g), lambda x, k: g.concat(g.slice(x, 1 + k % 7, WIDTH), g.slice(x, 0, 1 + k % 7)))


def stencil(g, n):
    return chain(n, g.input("x", n + 8), lambda x, k: (g.slice(x, 0, n + 7 - k) + g.slice(x, 1, n + 8 - k)) / 2)


def shuffles(g, n):
    shapes = (2, 3, 4), (3, 4, 2), (4, 2, 3), (2, 6, 2)
    return chain(n, vector(g), lambda x, k: g.transpose(g.reshape(x, *shapes[k % 4]), 1, 2, 0))


def reshapes_before_a_product(g, n):
    x = chain(n, vector(g) * 2, lambda x, k: g.reshape(x, 2 + k % 3, -1))
    return linear(g, g.reshape(x, -1), "w")


def wide_concat(g, n):
    x = vector(g)
    return g.concat(*(g.slice(x, k % 19, k % 19 + 1 + k % 4) + k / n for k in range(n)))


def many_inputs(g, n):
    return g.concat(*(g.input(f"x{k}", 3) for k in range(n)))


def many_outputs(g, n):
    values = [vector(g)]
    for _ in range(n):
        values.append(g.apply("tanh", values[-1]))
    return values[:: n // 100 + 1]


def sum_from_the_left(g, n):
    x = vector(g)
    return chain(n, x, lambda total, k: total + g.apply("sin", x * k / n) / n)


def sum_from_the_right(g, n):
    x = vector(g)
    return chain(n, x, lambda total, k: g.weight(f"b{k}", random(f"b{k}", WIDTH)) / n + total)


def softmaxes(g, n):
    return chain(n, vector(g), lambda x, _: x + g.softmax(x) / 4)


def crossed_reductions(g, n):
    return chain(n, g.input("x", (4, 6)), lambda x, k: x - g.mean(g.apply("sin", x), k % 2) / 8)


def dots(g, n):
    matrices = g.input("m", (2, 6, 6))
    return chain(n, g.input("x", (2, 6)), lambda x, _: x + g.apply("tanh", g.dot(x, matrices)) / n)


def long_epilogue(g, n):
    return chain(n, linear(g, vector(g), "w"), lambda x, _: g.apply("tanh", x))


def long_scale(g, n):
    x = vector(g)
    scale = chain(n, g.mean(x * x), lambda s, _: g.apply("sin", s))
    return linear(g, chain(n, x * scale, lambda h, _: h * 1.001), "w")


def matmuls(g, n):
    return chain(n, vector(g), lambda x, k: x + g.apply("tanh", linear(g, x, f"w{k}")) / n)


def sibling_products(g, n):
    x = vector(g)
    return chain(n, x, lambda total, k: total + linear(g, x, f"w{k}") / n)


def blocks(g, n):
    def block(x, k):
        normed = g.rms_norm(x)
        return x + linear(g, g.apply("sigmoid", linear(g, normed, f"g{k}")) * linear(g, normed, f"u{k}"), f"d{k}") / n

    return chain(n, vector(g), block)


def loops(g, n):
    return chain(n, vector(g), lambda x, _: g.repeat(2, x, lambda h: g.apply("tanh", h)))


def long_loop_body(g, n):
    x = vector(g)
    invariant = chain(n, x, lambda h, _: g.apply("tanh", -h))
    return g.repeat(3, x, lambda h: chain(n, h, lambda y, _: g.apply("tanh", y)) + invariant)


FAMILIES = {
    tanh_chain: 330,
    doubling: 200,
    rotations: 28,
    stencil: 40,
    shuffles: 30,
    reshapes_before_a_product: 600,
    wide_concat: 180,
    many_inputs: 64,
    many_outputs: 120,
    sum_from_the_left: 100,
    sum_from_the_right: 100,
    softmaxes: 20,
    crossed_reductions: 20,
    dots: 24,
    long_epilogue: 200,
    long_scale: 400,
    matmuls: 30,
    sibling_products: 60,
    blocks: 20,
    loops: 30,
    long_loop_body: 200,
}
"""Each with an `n` at which it needs several stages."""


def random_graph(g, seed):
    """Eighty ops, of which half are views. Each takes one of the latest values, so chains and diamonds are long."""
    rng = Random(seed)
    values = [g.input("x", (2, 3, 4)), g.input("y", 30)]
    for number in range(80):
        values.append(_random_op(g, rng, values, f"w{number}"))
    return [values[-1], *rng.sample(values, 3)]


def _random_op(g, rng, values, name):
    x = rng.choice(values[-3:])
    shape, size = tuple(x.shape), prod(x.shape)
    axis = rng.randrange(len(shape))

    def like(fits):
        return rng.choice([other for other in values if len(other.shape) == len(shape) and fits(other.shape)][-4:])

    match rng.choice(["reshape", "transpose", "slice", "concat", "add", "mul"] * 2 + ["reduce", "linear", "repeat"]):
        case "reshape":
            sizes = []
            for _ in range(rng.randrange(4)):
                sizes.append(rng.choice([n for n in range(1, size + 1) if size // prod(sizes) % n == 0]))
            return g.reshape(x, *sizes, -1)
        case "transpose":
            return g.transpose(x, *rng.sample(range(len(shape)), len(shape)))
        case "slice":
            start = rng.randint(0, shape[axis] // 3)
            return g.slice(x, start, shape[axis] - rng.randint(0, shape[axis] // 3), axis)
        case "concat" if size < 200:
            others = [like(lambda s: all(s[n] == shape[n] for n in range(len(s)) if n != axis)) for _ in range(2)]
            return g.concat(x, *others[: rng.randint(1, 2)], axis=axis)
        case "add" | "mul" as kind:
            other = like(lambda s: all(n in (1, own) for n, own in zip(s, shape, strict=True)))
            return (x + other) * 0.7 if kind == "add" else x * g.apply("cos", other)
        case "reduce":
            return x - rng.choice([g.mean, g.max, g.softmax])(x, axis) / 2
        case "repeat":
            turn = like(lambda s: tuple(s) == shape)
            return g.repeat(rng.randint(1, 3), x, lambda h: g.apply("sin", h + turn * g.softmax(h, axis)))
    return linear(g, g.reshape(x, -1), name, rng.choice([12, 24, 35]))
