"""L(s x) = s L(x), where L is a matmul or a sum, and s is the same all along the axis that it adds up."""

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import reduce

from mpkc.ir import ops
from mpkc.ir.graph import Graph, Value, make_value
from mpkc.passes.rewriting.rule import Sites, derived, is_function, matmul, plain_weight

_Factors = tuple[Value | None, Value | None, Value | None]
"""A value as a scale, a divisor and the rest, where None stands for 1."""


def defer_scale(graph: Graph) -> Sites:
    """Moves out only the scales that come from a reduction, for which L then need not wait."""
    reduced: set[Value] = set()
    for value in graph.values:
        is_derived = isinstance(value.op, ops.Elementwise) and not reduced.isdisjoint(value.inputs)
        if is_derived or isinstance(value.op, ops.Reduce):
            reduced.add(value)
    return _move_out(graph, reduced.__contains__)


def move_scale_out(graph: Graph) -> Sites:
    return _move_out(graph, lambda value: True)


def move_scale_in(graph: Graph) -> Sites:
    for value in graph.values:
        for linear, scale in _scaled(value):
            if _is_linear(linear) and graph.users[linear] == [value] and linear.shape == value.shape:
                operand = make_value(value.op, (linear.inputs[0], scale), linear.inputs[0].shape)
                yield {value: replace(linear, inputs=(operand, *linear.inputs[1:]), loop=value.loop)}


def fold_scale(graph: Graph) -> Sites:
    """c (W x) = (c W) x for a constant c."""
    for value in graph.values:
        for linear, scale in _scaled(value) if is_function(value, "mul") else ():
            if isinstance(scale.op, ops.Constant) and (weight := plain_weight(graph, linear)):
                scaled = derived("scale", weight.shape, weight, factor=scale.op.values[0])
                yield {value: matmul(linear.inputs[0], scaled, value)}


def _is_linear(value: Value) -> bool:
    """Whether the value is a linear function of its first input."""
    is_dense = isinstance(value.op, ops.MatMul) and value.op.is_plain
    return is_dense or isinstance(value.op, ops.Dot) or value.op == ops.Reduce("sum")


def _scaled(value: Value) -> list[tuple[Value, Value]]:
    """The ways to see the value as something times or over a scale."""
    if not (is_function(value, "mul") or is_function(value, "div")):
        return []
    orders = [value.inputs, value.inputs[::-1]] if is_function(value, "mul") else [value.inputs]
    return [(x, scale) for x, scale in orders if scale.shape[-1] == 1]


def _move_out(graph: Graph, moves: Callable[[Value], bool]) -> Sites:
    factors: dict[Value, _Factors] = {}

    def split(value: Value) -> _Factors:
        """A value without a scale in it is its own rest."""
        if value.shape[-1] == 1:
            return (value, None, None) if moves(value) else (None, None, value)
        if is_function(value, "mul"):
            scales, divisors, rests = zip(*(factors[x] for x in value.inputs), strict=True)
            if any(scales + divisors):
                return _product(*scales), _product(*divisors), _product(*rests)
        if is_function(value, "div") and value.inputs[1].shape[-1] == 1 and moves(value.inputs[1]):
            scale, divisor, rest = factors[value.inputs[0]]
            return scale, _product(divisor, value.inputs[1]), rest
        return None, None, value

    for value in graph.values:
        factors[value] = split(value)
        if not _is_linear(value):
            continue
        scale, divisor, rest = factors[value.inputs[0]]
        if (scale or divisor) and rest and rest.shape == value.inputs[0].shape:
            moved = replace(value, inputs=(rest, *value.inputs[1:]))
            moved = moved * scale if scale else moved
            yield {value: moved / divisor if divisor else moved}


def _product(*factors: Value | None) -> Value | None:
    present = [factor for factor in factors if factor]
    return reduce(operator.mul, present) if present else None
