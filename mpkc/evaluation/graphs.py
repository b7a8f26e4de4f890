"""Evaluates one row of an op graph, op by op: the meaning that every later level must keep."""

from dataclasses import dataclass
from functools import singledispatch
from typing import Protocol

import numpy as np

from mpkc.evaluation.numbers import Numbers, attend, to_cache
from mpkc.ir import ops
from mpkc.ir.graph import Graph, Loop, Value
from runtime_loader.weights.origins import Origin


class Row(Protocol):
    """All that a row takes from outside its graph."""

    @property
    def numbers(self) -> Numbers: ...

    def scalar(self, name: ops.StepScalar) -> int: ...

    def input(self, name: str, shape: tuple[int | None, ...]) -> np.ndarray:
        """None stands for a length that the call gives."""

    def parameter(self, origin: Origin, shape: ops.Shape) -> np.ndarray: ...

    def table_row(self, origin: Origin, index: int) -> np.ndarray: ...

    def linear(self, origin: Origin, outputs: int, x: np.ndarray) -> np.ndarray:
        """A weight times a vector."""

    def history(self, value: Value, iteration: int, entry: np.ndarray) -> np.ndarray:
        """The entries that `value` has kept at the earlier positions, and then this one, along a new first axis."""

    def state(self, value: Value, iteration: int, shape: ops.Shape) -> np.ndarray:
        """The recurrent state of `value`, which the op updates in place. It starts as zeros."""


@dataclass(frozen=True)
class Site:
    """Where an op is evaluated."""

    row: Row
    value: Value
    iteration: int


def evaluate_graph(graph: Graph, row: Row, most_iterations: int | None = None) -> dict[str, np.ndarray]:
    """The outputs, flat. A sample stands for its logits."""
    results: dict[Value, np.ndarray] = {}
    bodies: dict[Loop | None, list[Value]] = {}
    caches: dict[int, np.ndarray] = {}

    def compute(value: Value, iteration: int) -> np.ndarray:
        if isinstance(value.op, ops.SharedCache):
            return caches[value.op.layer]
        result = meaning(value.op, Site(row, value, iteration), *(results[x] for x in value.inputs))
        if isinstance(value.op, ops.CacheWrite):
            caches[iteration] = result
        return result

    def run_loop(final: Value) -> np.ndarray:
        pairs = zip(final.inputs[::2], final.inputs[1::2], strict=True)
        turns = {iteration: (carried, result) for carried, result in pairs for iteration in carried.layers}
        current = results[final.inputs[0].inputs[0]]
        for iteration in sorted(turns)[:most_iterations]:
            carried, result = turns[iteration]
            for value in bodies[carried.loop]:
                results[value] = current if value is carried else compute(value, iteration)
            current = results[result]
        return current

    for value in graph.values:
        if value.loop:
            bodies.setdefault(value.loop, []).append(value)
        else:
            results[value] = run_loop(value) if isinstance(value.op, ops.Final) else compute(value, 0)
    return {name: results[value].ravel() for name, value in graph.outputs.items()}


@singledispatch
def meaning(op: object, site: Site, *operands: np.ndarray) -> np.ndarray:
    """An op's result. A folder of `mpkc.kernels` that defines an op adds its case with `@meaning.register`."""
    row, numbers, shape, iteration = site.row, site.row.numbers, site.value.shape, site.iteration
    match op:
        case ops.Input(name, grows=grows):
            return row.input(name, (shape[0], None, shape[2]) if grows else shape)
        case ops.Step(name):
            return numbers.constant([row.scalar(name)])
        case ops.Constant(values):
            return numbers.constant(values)
        case ops.PerIteration(rows):
            return numbers.constant(rows[iteration])
        case ops.IterationRow():
            return operands[0][iteration, ...]
        case ops.Parameter(weight) if operands:
            experts = numbers.integers(np.split(operands[0], 2)[0]).tolist()
            return np.concatenate([row.parameter(weight.origin.at(iteration, n), weight.shape) for n in experts])
        case ops.Parameter(weight):
            return row.parameter(weight.origin.at(iteration), shape)
        case ops.Gather(table):
            return row.table_row(table.origin.at(iteration), numbers.integers(operands[0]).item())
        case ops.Elementwise(function):
            return numbers.apply(function, *operands)
        case ops.Reduce(reduction):
            return numbers.reduce(reduction, operands[0])
        case ops.Reshape():
            return operands[0].reshape(shape)
        case ops.Transpose(axes):
            return operands[0].transpose(axes)
        case ops.Slice(start):
            return operands[0][..., start : start + shape[-1]]
        case ops.Concat():
            return np.concatenate(operands, axis=-1)
        case ops.AddParts():
            return numbers.reduce("sum", operands[0].reshape(-1, site.value.size).T)[:, 0]
        case ops.Exchange():
            return np.resize(operands[0], shape)  # As if every rank had sent the same.
        case ops.MatMul((weight,), heads=heads) if heads > 1:
            origin, inputs = weight.origin.at(iteration), np.split(numbers.to_bf16(operands[0]), heads)
            products = (row.linear(origin, weight.shape[0], x).reshape(heads, -1) for x in inputs)
            return np.concatenate([product[head] for head, product in enumerate(products)])
        case ops.MatMul(weights, choices):
            parts = numbers.to_bf16(operands[0]).reshape(-1, weights[0].shape[1])
            experts = numbers.integers(operands[1][:choices]).tolist() if choices else [0]
            results = (
                row.linear(weight.origin.at(iteration, expert), weight.shape[0], parts[choice % len(parts)])
                for weight in weights
                for choice, expert in enumerate(experts)
            )
            return np.concatenate(list(results))
        case ops.Dot(inputs_first):
            vectors, matrices = map(numbers.to_bf16, operands)
            groups = zip(np.split(vectors, len(matrices)), matrices, strict=True)
            return np.concatenate([(numbers.mix if inputs_first else numbers.scores)(*group) for group in groups])
        case ops.CacheWrite():  # The value of a cache is [position, key or value, head, element].
            return row.history(site.value, iteration, to_cache(numbers, op.entry(site.value), np.stack(operands)))
        case ops.CacheRead():
            own = [numbers.to_bf16(np.stack(operands[2:]))[None]] if operands[2:] else []
            return np.concatenate([np.moveaxis(np.stack(operands[:2]), 2, 0), *own])
        case ops.Attention(scale, window, cap):
            visible = np.moveaxis(operands[1][window.first_visible(row.scalar("position"), iteration) :], 2, 0)
            sinks = np.split(operands[2][:, None], len(visible)) if operands[2:] else [None] * len(visible)
            shares = zip(np.split(operands[0], len(visible)), visible, sinks, strict=True)
            sums = (attend(numbers, queries, entries, scale, cap, own) for queries, entries, own in shares)
            return np.concatenate([numbers.apply("div", x[:, : shape[1]], weight) for x, _, weight in sums])
        case ops.Sample():
            return operands[0]
    raise AssertionError(f"{type(op).__name__} has no meaning")
