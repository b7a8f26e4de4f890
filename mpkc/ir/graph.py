"""The first IR level: a graph of general tensor operations, with equal layers folded into loops."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from numbers import Real
from typing import Any

import numpy as np

from mpkc.ir import ops
from mpkc.ir.rows import SINGLE, Rows
from mpkc.ir.state import Layers, StatePart
from mpkc.ir.storage import PackedWeight
from runtime_loader.artifact.manifest import Array, Drafting, DType
from runtime_loader.errors import UsageError
from runtime_loader.weights.origins import Origin

_FP32_OVERFLOW = 2.0**128 - 2.0**103
"""The least number that rounds to infinity."""


@dataclass(frozen=True, eq=False)
class Loop:
    """One body of a loop. Each iteration of the loop runs exactly one of its bodies."""

    iterations: int
    layers: Layers
    """The iterations that run this body."""


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """The FP32 result of one operation. Values compare by identity. `shape` and the operators are public."""

    __array_ufunc__ = None  # A numpy number on the left then uses the operators below.

    op: ops.Op
    inputs: tuple[Value, ...]
    shape: ops.Shape
    loop: Loop | None
    """The body with whose iteration it changes, through the carried value or a weight."""

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def iterations(self) -> int:
        """How often a step computes it."""
        return len(self.layers)

    @property
    def layers(self) -> Layers:
        return self.loop.layers if self.loop else (0,)

    def __add__(self, other: Value | float) -> Value:
        return elementwise("add", self, other)

    def __sub__(self, other: Value | float) -> Value:
        return elementwise("sub", self, other)

    def __mul__(self, other: Value | float) -> Value:
        return elementwise("mul", self, other)

    def __truediv__(self, other: Value | float) -> Value:
        return elementwise("div", self, other)

    def __radd__(self, other: float) -> Value:
        return elementwise("add", other, self)

    def __rsub__(self, other: float) -> Value:
        return elementwise("sub", other, self)

    def __rmul__(self, other: float) -> Value:
        return elementwise("mul", other, self)

    def __rtruediv__(self, other: float) -> Value:
        return elementwise("div", other, self)

    def __repr__(self) -> str:
        return f"Value({type(self.op).__name__}, shape={self.shape})"

    def __neg__(self) -> Value:
        return elementwise("neg", self)


def make_value(op: ops.Op, inputs: Sequence[Value], shape: ops.Shape) -> Value:
    return Value(op, tuple(inputs), shape, next((value.loop for value in inputs if value.loop), None))


def constant(values: Iterable[float]) -> Value:
    rounded = tuple(float(np.float32(value)) for value in values)
    return make_value(ops.Constant(rounded), (), (len(rounded),))


def python_number(given: Any) -> Any:
    """A real number as Python's own type, also from a scalar or an array without axes of NumPy or torch. Else None."""
    number = given.item() if getattr(given, "ndim", None) == 0 else given
    return number if isinstance(number, Real) else None


def is_finite_in_fp32(number: float) -> bool:
    return abs(number) < _FP32_OVERFLOW


def _number_for(function: str, given: object) -> Value:
    if (number := python_number(given)) is None:
        kind = type(given).__name__
        raise UsageError(f"{function} takes values of a graph and numbers, not {kind}. Declare it as a weight.")
    if not is_finite_in_fp32(number):
        raise UsageError(f"{function} takes numbers that are finite in float32, not {given!r}.")
    return constant([number])


def elementwise(function: str, *operands: Value | float) -> Value:
    inputs = [x if isinstance(x, Value) else _number_for(function, x) for x in operands]
    try:
        shape = np.broadcast_shapes(*(value.shape for value in inputs))
    except ValueError:
        raise UsageError(f"{function}: shapes {[value.shape for value in inputs]} do not broadcast") from None
    return make_value(ops.Elementwise(function), inputs, shape)


@dataclass(frozen=True)
class Drafter:
    """What a model's graph may have beside it, to guess at its next tokens."""

    rules: Drafting
    draft: Graph
    follow: Graph | None = None
    """Gives the drafter's state for positions whose tokens are known."""
    taps: Layers = ()
    """The model keeps the input of these layers for it. Their number stands for the output of the last."""

    @property
    def graphs(self) -> list[Graph]:
        return [self.draft, self.follow] if self.follow else [self.draft]


@dataclass(frozen=True)
class Resident:
    """The weights and the state that other graphs of the cubin have placed. A graph adds its own after them."""

    weights: tuple[PackedWeight, ...] = ()
    state_parts: tuple[StatePart, ...] = ()


@dataclass(frozen=True, eq=False)
class Graph:
    outputs: dict[str, Value]
    rows: Rows = SINGLE
    ranks: int = 1
    """Each of them runs the whole graph, on its own shards of the weights."""
    inputs: tuple[Value, ...] = ()
    """Those that a call takes first, in this order, whether the outputs need them or not."""
    output_types: dict[str, DType] = field(default_factory=dict)
    """FP32 for the others."""
    drafter: Drafter | None = None
    resident: Resident = Resident()

    @property
    def has_token_loop(self) -> bool:
        return any(isinstance(value.op, ops.Sample | ops.EndStep) for value in self.outputs.values())

    @property
    def has_state(self) -> bool:
        return any(isinstance(x.op, ops.StatefulOp) and x.op.declare_state(x, self) for x in self.values)

    def cache_behind(self, cache: Value) -> Value | None:
        """The `CacheWrite` that a `SharedCache` stands for, if there is just one. Any other cache is its own."""
        if not isinstance(cache.op, ops.SharedCache):
            return cache
        ends = (x.inputs for x in self.values if isinstance(x.op, ops.Final))
        bodies = next((own for end in ends if cache.loop in (own := {x.loop for x in end})), set())
        writes = (x for x in self.values if isinstance(x.op, ops.CacheWrite) and x.loop in bodies)
        found = [x for x in writes if cache.op.layer in x.layers]
        return found[0] if len(found) == 1 else None

    @cached_property
    def arrays(self) -> tuple[Array, ...]:
        """The inputs and then the outputs of a function."""
        streamed = {x.op for value in self.values if isinstance(value.op, ops.CacheRead) for x in value.inputs[:2]}
        arrays: dict[object, Array] = {}
        for value in (*self.inputs, *self.values):
            if isinstance(op := value.op, ops.Input):
                shape = (value.shape[0], None, value.shape[2]) if op.grows else value.shape
                arrays[op] = Array(
                    name=op.name, role="streamed" if op in streamed else "input", dtype=op.dtype, shape=shape
                )
        for name, value in () if self.has_token_loop else self.outputs.items():
            arrays[name] = Array(
                name=name, role="output", dtype=self.output_types.get(name, "float32"), shape=value.shape
            )
        return tuple(arrays.values())

    @cached_property
    def values(self) -> tuple[Value, ...]:
        """Every value after its inputs. A loop's values stand together, right before its `Final`."""
        order: dict[Value, int] = {}
        stack = list(reversed(self.outputs.values()))
        while stack:
            if pending := [value for value in stack[-1].inputs if value not in order]:
                stack.extend(reversed(pending))
            else:
                order.setdefault(stack.pop(), len(order))
        ends = {x.loop: order[value] for value in order if isinstance(value.op, ops.Final) for x in value.inputs}
        return tuple(sorted(order, key=lambda value: ends.get(value.loop, order[value])))

    @cached_property
    def numbers(self) -> dict[Value, int]:
        """Each value's place in `values`."""
        return {value: n for n, value in enumerate(self.values)}

    @cached_property
    def users(self) -> dict[Value, list[Value]]:
        users: dict[Value, list[Value]] = {value: [] for value in self.values}
        for value in self.values:
            for operand in value.inputs:
                users[operand].append(value)
        return users

    @cached_property
    def routers(self) -> set[Value]:
        """The matmuls that give the scores of a `Route`. A bias, a scale or a slice may lie between the two."""
        routers = set()
        for value in (x.inputs[0] for x in self.values if isinstance(x.op, ops.Route)):
            while isinstance(value.op, ops.Elementwise | ops.Slice):
                value = value.inputs[0]
            routers.add(value)
        return {value for value in routers if isinstance(value.op, ops.MatMul)}

    @cached_property
    def origins(self) -> list[Origin]:
        """Of every weight in every iteration, and of every expert."""
        return [
            weight.origin.at(iteration, expert)
            for value in reversed(self.values)
            for weight in ops.weights_of(value.op)
            for iteration in (value.layers if weight.per_iteration else (0,))
            for expert in range(weight.experts)
        ]

    @property
    def tensors(self) -> dict[str, ops.Shape]:
        """The name and shape of every checkpoint tensor that the graph reads, where each is in its first view."""
        return {name: each.shape for origin in self.origins for name, each in origin.tensors({}).items()}

    def with_weights(self, change: Callable[[ops.Weight], ops.Weight]) -> Graph:
        return self.rewrite(lambda original, value: replace(value, op=ops.with_weights(value.op, change)))

    def substitute(self, replacements: dict[Value, Value]) -> Graph:
        """A replacement is built over earlier values, which may be replaced in turn. What is untouched stays itself."""
        rebuilt: dict[Value, Value] = {}
        stack = list(self.outputs.values())
        while stack:
            value = replacements.get(stack[-1], stack[-1])
            if pending := [operand for operand in value.inputs if operand not in rebuilt]:
                stack += pending
            else:
                inputs = tuple(rebuilt[operand] for operand in value.inputs)
                rebuilt.setdefault(stack.pop(), value if inputs == value.inputs else replace(value, inputs=inputs))
        return replace(self, outputs={name: rebuilt[value] for name, value in self.outputs.items()})

    @cached_property
    def structure(self) -> tuple[object, ...]:
        """Equal for graphs that are the same but for the identity of their values."""
        numbers = self.numbers
        values = ((v.op, tuple(numbers[x] for x in v.inputs), v.shape, v.loop and v.layers) for v in self.values)
        outputs = ((name, numbers[value]) for name, value in self.outputs.items())
        drafter = (x.rules, x.taps, *(graph.structure for graph in x.graphs)) if (x := self.drafter) else ()
        return *values, *outputs, self.rows, self.arrays, *drafter

    def rewrite(self, rule: Callable[[Value, Value], Value]) -> Graph:
        """Rebuilds the graph in order. `rule` gets each original value and its copy over the rewritten inputs."""
        rewritten: dict[Value, Value] = {}
        for value in self.values:
            rewritten[value] = rule(value, replace(value, inputs=tuple(rewritten[x] for x in value.inputs)))
        return replace(self, outputs={name: rewritten[value] for name, value in self.outputs.items()})


def telling_length(pattern: Sequence[int]) -> int:
    """The shortest start of a loop that stands for the whole. `pattern` has the body of each iteration.

    It has every three bodies that follow each other, every way from a body to its next use, and the same last two.
    """

    def case(end: int) -> set[tuple[int, ...]]:
        earlier = next((n for n in range(end - 1, -1, -1) if pattern[n] == pattern[end]), end)
        return {tuple(pattern[max(0, end - 2) : end + 1]), tuple(pattern[earlier : end + 1])}

    first_seen = {each: end for end in reversed(range(len(pattern))) for each in case(end)}
    lengths = range(max(first_seen.values()) + 1, len(pattern) + 1)
    return next(length for length in lengths if pattern[:length][-2:] == pattern[-2:])
