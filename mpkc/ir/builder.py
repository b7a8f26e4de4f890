"""The functions that build an op graph. Arithmetic is written with Python's operators on `Value`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from math import prod

import numpy as np

from mpkc.ir import ops
from mpkc.ir.graph import Graph, Loop, Value, constant, elementwise, make_value
from mpkc.ir.ops import Weight, Window
from runtime_loader.artifact.manifest import DType

__all__ = ["Graph", "Value", "Weight", "Window", "constant", "elementwise"]

_open_loop: ContextVar[Loop | None] = ContextVar("open_loop", default=None)


def _in_open_loop(value: Value) -> Value:
    """Ties a value to the loop being traced if its weight differs between iterations."""
    varies = any(weight.per_iteration for weight in ops.weights_of(value.op))
    return replace(value, loop=_open_loop.get()) if varies else value


def array_input(name: str, *shape: int | None, dtype: DType = "float32") -> Value:
    """None stands for the length of a cache."""
    return make_value(ops.Input(name, dtype, grows=None in shape), (), tuple(1 if n is None else n for n in shape))


def token() -> Value:
    return make_value(ops.Step("token"), (), (1,))


def position() -> Value:
    return make_value(ops.Step("position"), (), (1,))


def length() -> Value:
    return make_value(ops.Step("length"), (), (1,))


def per_iteration(rows: Iterable[Iterable[float]]) -> Value:
    """Inside `repeat`: a constant with a row of values for each iteration."""
    table = tuple(tuple(float(np.float32(value)) for value in row) for row in rows)
    if len(set(table)) == 1:
        return constant(table[0])
    return Value(ops.PerIteration(table), (), (len(table[0]),), _open_loop.get())


def iteration_row(rows: Value) -> Value:
    """Inside `repeat`: the current iteration's row of a matrix from before the loop."""
    return Value(ops.IterationRow(), (rows,), rows.shape[1:], _open_loop.get())


def parameter(weight: Weight) -> Value:
    return _in_open_loop(make_value(ops.Parameter(weight), (), weight.shape))


def gather(table: Weight, index: Value) -> Value:
    return _in_open_loop(make_value(ops.Gather(table), (index,), table.shape[1:]))


def matmul(x: Value, *weights: Weight) -> Value:
    return _in_open_loop(make_value(ops.MatMul(weights), (x,), (sum(weight.shape[0] for weight in weights),)))


def matmul_by_head(x: Value, weight: Weight) -> Value:
    """[heads, inputs] to [heads, outputs], where `weight` is [heads * outputs, inputs]."""
    heads, rows = x.shape[0], weight.shape[0]
    product = _in_open_loop(make_value(ops.MatMul((weight,), heads=heads), (flatten(x),), (rows,)))
    return reshape(product, heads, rows // heads)


def dot(vectors: Value, matrices: Value, *, inputs_first: bool) -> Value:
    return make_value(ops.Dot(inputs_first), (vectors, matrices), (vectors.shape[0], matrices.shape[1 + inputs_first]))


def route(
    scores: Value,
    choices: int,
    *,
    renormalize: bool,
    sigmoid: bool = False,
    bias: Value | None = None,
    scales: Value | None = None,
    groups: int = 1,
    chosen_groups: int = 1,
) -> Value:
    """`ops.Route` explains the arguments."""
    others = (bias or constant([0]), scales or constant([1])) if bias or scales else ()
    return make_value(ops.Route(renormalize, sigmoid, groups, chosen_groups), (scores, *others), (2 * choices,))


def routed_matmul(x: Value, weight: Weight, routes: Value) -> Value:
    """The chosen experts' results, one after the other. `x` is for all of them, or has a part for each."""
    op = ops.MatMul((weight,), routes.size // 2)
    return _in_open_loop(make_value(op, (x, routes), (op.outputs_of(weight),)))


def add_expert_bias(results: Value, bias: Weight) -> Value:
    """Adds to the results of a `routed_matmul` the bias of each chosen expert."""
    return results + _in_open_loop(make_value(ops.Parameter(bias), results.inputs[1:], results.shape))


def mix(results: Value, routes: Value) -> Value:
    """The sum of the chosen experts' results, each times its weight."""
    choices = routes.size // 2
    weights = reshape(slice_last(routes, choices, 2 * choices), choices, 1)
    return add_parts(flatten(reshape(results, choices, results.size // choices) * weights), choices)


def add_parts(x: Value, parts: int) -> Value:
    return make_value(ops.AddParts(), (x,), (x.size // parts,))


def reduce(function: ops.Reduction, x: Value) -> Value:
    return make_value(ops.Reduce(function), (x,), (*x.shape[:-1], 1))


def mean(x: Value) -> Value:
    return reduce("sum", x) * (1 / x.shape[-1])


def stored(x: Value) -> Value:
    """Computed once by a stage of its own, and not by every task that reads it. That costs a hand-off."""
    return elementwise("store", x)


def reshape(x: Value, *shape: int) -> Value:
    return make_value(ops.Reshape(), (x,), shape)


def flatten(x: Value) -> Value:
    return reshape(x, prod(x.shape))


def transpose(x: Value, *axes: int) -> Value:
    return make_value(ops.Transpose(axes), (x,), tuple(x.shape[axis] for axis in axes))


def slice_last(x: Value, start: int, stop: int) -> Value:
    return make_value(ops.Slice(start), (x,), (*x.shape[:-1], stop - start))


def concat(first: Value, second: Value) -> Value:
    return make_value(ops.Concat(), (first, second), (*first.shape[:-1], first.shape[-1] + second.shape[-1]))


def cache_write(keys: Value, values: Value) -> Value:
    return make_value(ops.CacheWrite(), (keys, values), keys.shape)


def latent_cache_write(keys: Value, latent: int) -> Value:
    """A cache whose values are the first `latent` elements of its keys."""
    return make_value(ops.CacheWrite(latent=latent), (keys,), keys.shape)


def shared_cache(layer: int, heads: int, size: int) -> Value:
    """Inside `stack`: the cache that an earlier layer writes. Attend to it with that layer's heads and window."""
    return Value(ops.SharedCache(layer), (), (heads, size), _open_loop.get())


def cache_read(keys: Value, values: Value, *own: Value) -> Value:
    return make_value(ops.CacheRead(), (keys, values, *own), (keys.shape[0], keys.shape[-1]))


def attention(
    queries: Value,
    cache: Value,
    scale: float,
    window: Window | None = None,
    cap: float = 0.0,
    sinks: Value | None = None,
) -> Value:
    """`sinks` is a `parameter` with a logit for each head."""
    latent = isinstance(cache.op, ops.CacheWrite) and cache.op.latent
    inputs = (queries, cache, sinks) if sinks else (queries, cache)
    shape = (queries.shape[0], latent) if latent else queries.shape
    return make_value(ops.Attention(scale, window or Window(), cap), inputs, shape)


def repeat(iterations: int, initial: Value, body: Callable[[Value], Value]) -> Value:
    """Applies `body` that many times. It is traced once, and `{}` in its weights' names counts the iterations."""
    return _loop(initial, {body: Loop(iterations, tuple(range(iterations)))})


def stack(initial: Value, layers: Sequence[Callable[[Value], Value]]) -> Value:
    """Applies each layer in turn. A function that occurs several times is one body of the loop, and is traced once."""
    numbers = {body: tuple(n for n, layer in enumerate(layers) if layer == body) for body in layers}
    return _loop(initial, {body: Loop(len(layers), own) for body, own in numbers.items()})


def _loop(initial: Value, bodies: Mapping[Callable[[Value], Value], Loop]) -> Value:
    # The copies give each version of the carried buffer a writer of its own; fusion folds them into epilogues.
    first, ends = elementwise("copy", initial), list[Value]()
    for body, loop in bodies.items():
        carried, outer = Value(ops.Carried(), (first,), initial.shape, loop), _open_loop.set(loop)
        try:
            ends += [carried, replace(elementwise("copy", body(carried)), loop=loop)]
        finally:
            _open_loop.reset(outer)
    return Value(ops.Final(), tuple(ends), initial.shape, None)


def decoder(logits: Value, offsets: Value | None = None, tokens: int = 0) -> Graph:
    """A graph that runs in the token loop: each step samples the next step's `token()` from `logits`.

    `ops.Sample` explains the other arguments.
    """
    return Graph({"next_token": make_value(ops.Sample(tokens), (logits, offsets) if offsets else (logits,), (1,))})


def function(**outputs: Value) -> Graph:
    """A graph without a token loop: one launch computes the named outputs from its `array_input`s."""
    return Graph({name: elementwise("copy", value) for name, value in outputs.items()})
