"""The layers that families share. Each takes the name under which a checkpoint stores its module."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from mpkc.frontend.rope import Rope
from mpkc.ir import builder
from mpkc.ir.builder import Value, Weight, Window, elementwise
from runtime_loader.weights.origins import View

Rotation = Callable[[Value], Value]


@dataclass(frozen=True)
class Heads:
    queries: int
    key_values: int
    size: int

    @property
    def projections(self) -> dict[str, int]:
        return {"q_proj": self.queries * self.size} | dict.fromkeys(["k_proj", "v_proj"], self.key_values * self.size)


def linear(x: Value, name: str, outputs: int, *, bias: bool = False, transposed: bool = False) -> Value:
    views = (View(f"{name}.weight", (outputs, x.size), transposed=True),) if transposed else ()
    product = builder.matmul(x, Weight(f"{name}.weight", (outputs, x.size), views=views))
    return product + builder.parameter(Weight(f"{name}.bias", (outputs,))) if bias else product


def linears(x: Value, name: str, outputs: Mapping[str, int], *, bias: bool = False) -> list[Value]:
    """The outputs of several linear modules under `name`."""
    return [linear(x, f"{name}.{module}", size, bias=bias) for module, size in outputs.items()]


def fused_linears(
    x: Value, name: str, outputs: Mapping[str, int], *, bias: bool = False, transposed: bool = False
) -> list[Value]:
    """The outputs of one module whose tensors stack several linears. Apart, they can be interleaved and sharded."""
    results, rows = [], sum(outputs.values())
    for (part, size), start in zip(outputs.items(), accumulate([0, *outputs.values()]), strict=False):
        matrix, vector = View(f"{name}.weight", (rows, x.size), start, transposed), View(f"{name}.bias", (rows,), start)
        result = builder.matmul(x, Weight(f"{name}.{part}.weight", (size, x.size), views=(matrix,)))
        if bias:
            result += builder.parameter(Weight(f"{name}.{part}.bias", (size,), views=(vector,)))
        results.append(result)
    return results


def rms_norm(x: Value, name: str, epsilon: float, *, adds_one: bool = False) -> Value:
    scale = builder.parameter(Weight(f"{name}.weight", x.shape[-1:], random_mean=0.0 if adds_one else 1.0))
    return normalized(x, epsilon) * (scale + 1 if adds_one else scale)


def normalized(x: Value, epsilon: float) -> Value:
    return x * elementwise("rsqrt", builder.mean(x * x) + epsilon)


def softmax(x: Value) -> Value:
    weights = elementwise("exp", x - builder.reduce("max", x))
    return weights / builder.reduce("sum", weights)


def layer_norm(x: Value, name: str, epsilon: float) -> Value:
    return rms_norm(x - builder.mean(x), name, epsilon) + builder.parameter(Weight(f"{name}.bias", x.shape[-1:]))


def soft_cap(x: Value, cap: float | None) -> Value:
    return elementwise("tanh", x * (1 / cap)) * cap if cap else x


def rotary(ropes: Sequence[Rope], *, interleaved: bool = False) -> Rotation:
    """RoPE at the row's position, on as much of a head as it has pairs for. Give one, or one for each layer.

    A pair has an element from each half, or two neighbours if it is `interleaved`.
    """
    half, copies = len(ropes[0].inverse_frequencies), 1 if interleaved else 2
    frequencies = builder.per_iteration(np.tile(rope.inverse_frequencies, copies) for rope in ropes)
    if short_context := next((rope.short_context for rope in ropes if rope.short_context), None):
        long = (rope.inverse_frequencies if rope.long_frequencies is None else rope.long_frequencies for rope in ropes)
        excess = builder.length() - short_context
        is_long = elementwise("relu", excess) - elementwise("relu", excess - 1)
        frequencies = (
            frequencies * (-is_long + 1) + builder.per_iteration(np.tile(each, copies) for each in long) * is_long
        )
    angles = builder.position() * frequencies
    cos, sin = elementwise("cos", angles), elementwise("sin", angles)
    if any(rope.attention_factor != 1 for rope in ropes):
        factor = builder.per_iteration([rope.attention_factor] for rope in ropes)
        cos, sin = cos * factor, sin * factor

    def rotate(x: Value) -> Value:
        if x.shape[-1] > 2 * half:
            return builder.concat(
                rotate(builder.slice_last(x, 0, 2 * half)), builder.slice_last(x, 2 * half, x.shape[-1])
            )
        if interleaved:
            pairs = builder.reshape(x, *x.shape[:-1], half, 2)
            even, odd = builder.slice_last(pairs, 0, 1), builder.slice_last(pairs, 1, 2)
            c, s = builder.reshape(cos, half, 1), builder.reshape(sin, half, 1)
            return builder.reshape(builder.concat(even * c - odd * s, odd * c + even * s), *x.shape)
        low, high = builder.slice_last(x, 0, half), builder.slice_last(x, half, 2 * half)
        return x * cos + builder.concat(-high, low) * sin

    return rotate


def attend(
    projected: Sequence[Value],
    heads: Heads,
    rotate: Rotation = lambda x: x,
    *,
    head_norm: Callable[[Value, str], Value] = lambda x, name: x,
    scale: float | None = None,
    window: Window | None = None,
    cap: float | None = None,
    sinks: Value | None = None,
) -> Value:
    """Takes and gives flat vectors. `head_norm` gets the queries as "q_norm" and the keys as "k_norm"."""
    queries, keys, values = (builder.reshape(x, x.size // heads.size, heads.size) for x in projected)
    queries, keys = rotate(head_norm(queries, "q_norm")), rotate(head_norm(keys, "k_norm"))
    cache = builder.cache_write(keys, values)
    return builder.flatten(builder.attention(queries, cache, scale or heads.size**-0.5, window, cap or 0.0, sinks))
