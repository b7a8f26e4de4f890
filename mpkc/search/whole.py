"""Evaluates one row of an op graph, op by op."""

from itertools import groupby
from typing import assert_never

import numpy as np

from mpkc.ir import ops
from mpkc.ir.graph import Graph, Value
from mpkc.search.arithmetic import Arithmetic, attend, past, route

ITERATIONS = 2
"""A loop's body is the same in all, and the second shows what the first hands on."""


def evaluate_graph(graph: Graph, numbers: Arithmetic, position: int) -> dict[str, np.ndarray]:
    """A sample stands for its logits."""
    results: dict[Value, np.ndarray] = {}
    ends = {value.inputs[0]: value.inputs[1] for value in graph.values if isinstance(value.op, ops.Final)}
    for loop, group in groupby(graph.values, key=lambda value: value.loop):
        values = list(group)
        for iteration in range(min(loop.iterations, ITERATIONS) if loop else 1):
            for value in values:
                sources = [ends[value]] if iteration and value in ends else value.inputs
                results[value] = _evaluate(value, [results[x] for x in sources], results, numbers, position, iteration)
    return {name: results[value].ravel() for name, value in graph.outputs.items()}


def step_scalar(name: ops.StepScalar, position: int) -> int:
    return {"token": 1, "position": position, "length": position + 1}[name]


def _evaluate(
    value: Value,
    operands: list[np.ndarray],
    results: dict[Value, np.ndarray],
    numbers: Arithmetic,
    position: int,
    iteration: int,
) -> np.ndarray:
    match value.op:
        case ops.Input(name, grows=grows):
            return numbers.random(name, (value.shape[0], position, value.shape[2]) if grows else value.shape)
        case ops.Step(name):
            return numbers.constant([step_scalar(name, position)])
        case ops.Constant(values):
            return numbers.constant(values)
        case ops.PerIteration(rows):
            return numbers.constant(rows[iteration])
        case ops.Parameter(weight):
            return numbers.parameter(weight.origin.at(iteration), value.shape)
        case ops.Gather(table):
            step = value.inputs[0].op
            assert isinstance(step, ops.Step)
            return numbers.random(f"{table.origin.at(iteration).name} {step.name}", value.shape)
        case ops.Elementwise(function):
            return numbers.apply(function, *operands)
        case ops.Reduce(reduction):
            return numbers.reduce(reduction, operands[0])
        case ops.Reshape():
            return operands[0].reshape(value.shape)
        case ops.Transpose(axes):
            return operands[0].transpose(axes)
        case ops.Slice(start):
            return operands[0][..., start : start + value.shape[-1]]
        case ops.Concat():
            return np.concatenate(operands, axis=-1)
        case ops.AddParts():
            return numbers.reduce("sum", operands[0].reshape(-1, value.size).T)[:, 0]
        case ops.Exchange():
            return np.resize(operands[0], value.size)  # As if every rank had sent the same.
        case ops.Route():
            return route(numbers, operands[0], value.size // 2)
        case ops.MatMul(weights, choices):
            parts = operands[0].reshape(-1, weights[0].shape[1])
            matmuls = (
                numbers.linear(weight.origin.at(iteration, expert), weight.shape[0], parts[expert % len(parts)])
                for weight in weights
                for expert in range(max(1, choices))
            )
            return np.concatenate(list(matmuls))
        case ops.Dot(inputs_first):
            groups = zip(np.split(operands[0], len(operands[1])), operands[1], strict=True)
            return np.concatenate([(numbers.mix if inputs_first else numbers.scores)(*group) for group in groups])
        case ops.Attention():
            cache = value.inputs[1]
            return _attention(
                value.op, operands[0], cache, [results[x] for x in cache.inputs], numbers, position, iteration
            )
        case ops.Final():
            return operands[1]
        case ops.Carried() | ops.Sample() | ops.CacheWrite() | ops.CacheRead():
            return operands[0]  # Attention reads a cache's inputs, and never its result.
        case _:
            assert_never(value.op)


def _attention(
    op: ops.Attention,
    queries: np.ndarray,
    cache: Value,
    operands: list[np.ndarray],
    numbers: Arithmetic,
    position: int,
    iteration: int,
) -> np.ndarray:
    heads, size = cache.shape
    if isinstance(cache.op, ops.CacheWrite):
        operands = [*past(numbers, cache.op.offset, iteration, (heads, position, size)), *operands]
    first, outputs = op.window.first_visible(position, iteration), []
    for head, group in enumerate(np.split(queries, heads)):
        keys, values = (
            np.vstack([operands[n][head, first:], *(own[head] for own in operands[n + 2 : n + 3])]) for n in (0, 1)
        )
        weighted, _, weight = attend(numbers, group, keys, values, op.scale, op.cap)
        outputs.append(numbers.apply("div", weighted, weight))
    return np.concatenate(outputs)
