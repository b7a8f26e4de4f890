"""Checks that an op graph is well formed."""

from math import inf, isfinite
from typing import get_args

from mpkc.ir import ops
from mpkc.ir.cache_entry import MAX_HEAD_SIZE, MAX_LATENT_KEY_SIZE, MAX_NARROW_SIZE, CacheEntry
from mpkc.ir.graph import Graph, Value
from mpkc.ir.ops import MAX_CHOICES, MAX_EXPERTS, MAX_GROUPS
from runtime_loader.errors import MpkcError
from runtime_loader.weights.layout import TILE_ROWS

_CACHES = ops.CacheWrite | ops.SharedCache | ops.CacheRead
_MAX_ARRAYS = 128
"""A kernel's parameters have 4 KiB."""


def verify_graph(graph: Graph) -> None:
    if not graph.outputs:
        raise MpkcError("invalid graph: it has no output")
    named: dict[tuple[bool, str], ops.Shape] = {}
    structure = _Structure(graph)
    for value in graph.values:
        if problem := structure.problem(value) or _operand_problem(value) or _name_problem(value, named):
            raise _invalid(value, problem)
    if len(graph.arrays) > _MAX_ARRAYS:
        raise MpkcError(f"invalid graph: it has more than {_MAX_ARRAYS} inputs and outputs")


def verify_operands(value: Value) -> Value:
    """As much as can be checked of a value alone."""
    if problem := _operand_problem(value):
        raise _invalid(value, problem)
    return value


def _invalid(value: Value, problem: str) -> MpkcError:
    shapes = ", ".join(str(list(operand.shape)) for operand in value.inputs)
    return MpkcError(f"invalid graph: {type(value.op).__name__}({shapes}) {problem}")


class _Structure:
    """Checks how a value fits into its graph. What that needs of the whole graph is worked out once."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._vocabulary = next((x.inputs[0].size for x in graph.outputs.values() if isinstance(x.op, ops.Sample)), 0)
        self._finished_loops = {end.loop for x in graph.values if isinstance(x.op, ops.Final) for end in x.inputs}
        self._has_positions = any(
            isinstance(x.op, ops.CacheWrite) or (isinstance(x.op, ops.Input) and x.op.grows) for x in graph.values
        )

    def problem(self, value: Value) -> str | None:
        graph, op, users, vocabulary = self._graph, value.op, self._graph.users[value], self._vocabulary
        has_token_loop = graph.has_token_loop
        if not has_token_loop and (problem := self._function_problem(value)):
            return problem
        if isinstance(op, ops.Input) and has_token_loop:
            return "cannot feed a token loop"
        if isinstance(op, ops.Sample | ops.EndStep) and (users or len(graph.outputs) > 1):
            return "must be the graph's only output"
        is_token = bool(value.inputs) and value.inputs[0].op == ops.Step("token")
        if isinstance(op, ops.Gather) and is_token and op.table.origin.shape[0] < vocabulary:
            return f"has no row for some of the {vocabulary} tokens that can be sampled"
        if isinstance(op, _CACHES) and [(type(x.op), *x.inputs[1:2]) for x in users] != [(ops.Attention, value)]:
            return "must be the cache of exactly one attention"
        if isinstance(op, ops.SharedCache) and (problem := self._sharing_problem(value, op.layer)):
            return problem
        if isinstance(op, ops.Exchange) and (graph.ranks < 2 or graph.users[value.inputs[0]] != [value]):
            return "needs several ranks, and must be the only user of what it sends"
        if value.loop is None and any(weight.per_iteration for weight in ops.weights_of(op)):
            return "has a weight with {} in its name outside a loop"
        if isinstance(op, ops.Carried) and value.inputs[0].loop:
            return "is inside another loop; loops do not nest"
        escapes = any(user.loop is not value.loop and not isinstance(user.op, ops.Final) for user in users)
        if value.loop and (escapes or value.loop not in self._finished_loops or value in graph.outputs.values()):
            return "is used outside its loop"
        return None

    def _sharing_problem(self, cache: Value, layer: int) -> str | None:
        written = self._graph.cache_behind(cache)
        if not written or layer >= cache.layers[0] or len(written.inputs) != 2:
            return f"needs layer {layer} to be an earlier one of its loop, with one cache of keys and values"
        reader, writer = (self._graph.users[x][0] for x in (cache, written))
        assert isinstance(reader.op, ops.Attention) and isinstance(writer.op, ops.Attention)
        windows = {writer.op.window.size_at(layer), *map(reader.op.window.size_at, cache.layers)}
        if (cache.shape, reader.shape) != (written.shape, writer.shape) or len(windows) > 1:
            return f"needs the heads and the window of layer {layer}"
        return None

    def _function_problem(self, value: Value) -> str | None:
        graph = self._graph
        match value.op:
            case ops.Step(name) if name != "position":
                return "needs a graph that samples tokens"
            case ops.Step() if not self._has_positions:
                return "needs a graph that samples tokens, or attention over its rows or over a cache of open length"
            case ops.Gather() if isinstance(value.inputs[0].op, ops.Step):
                return "needs a graph that samples tokens"
            case ops.CacheWrite() if graph.rows.kind != "prefill":
                return "needs a graph that samples tokens, or rows that are a sequence"
            case ops.TaskOp() if value.op.declare_state(value, graph):
                return "needs a graph that samples tokens"
            case ops.CacheRead() if graph.rows.kind == "prefill":
                return "cannot be in one graph with attention over its rows"
            case ops.Input(grows=True) if not all(isinstance(x.op, ops.CacheRead) for x in graph.users[value]):
                return "has an open length, so only attention can read it"
        return None


def _operand_problem(value: Value) -> str | None:
    shapes = [operand.shape for operand in value.inputs]
    if not value.shape or min(value.shape) < 1:
        return f"has the empty shape {list(value.shape)}"
    if value.size >= 2**31:
        return "has 2^31 elements or more"
    match value.op:
        case ops.Constant(values) if not all(map(isfinite, values)):
            return "is not finite"
        case ops.Elementwise(function) if ops.ARITY.get(function) != len(shapes):
            return f"applies {function!r}; the functions and their operand counts are {ops.ARITY}"
        case ops.Reduce(reduction) if reduction not in get_args(ops.Reduction):
            return f"reduces by {reduction!r}; the reductions are {get_args(ops.Reduction)}"
        case ops.Gather(table) if len(table.shape) != 2 or not isinstance(value.inputs[0].op, ops.Step):
            return "needs a matrix, and the token or the position as its index"
        case ops.MatMul(weights, choices) if choices:
            return _experts_problem(value, weights, choices)
        case ops.MatMul((weight, *others), heads=heads) if heads > 1:
            if others or weight.shape[0] % (heads * TILE_ROWS) or shapes[0] != (heads * weight.shape[1],):
                return f"needs one weight, with a part of the vector and a multiple of {TILE_ROWS} rows for each head"
            return "needs a weight with its groups in order" if weight.encoding.reordered else None
        case ops.Route() as op:
            return _route_problem(op, value.size // 2, *shapes)
        case ops.MatMul(weights) if any(len(w.shape) != 2 or w.shape[1:] != shapes[0] for w in weights):
            return f"needs a vector that fits its weights {[list(w.shape) for w in weights]}"
        case ops.MatMul(weights) if len({w.encoding for w in weights}) > 1 or not weights[0].encoding.has_valid_groups:
            return f"needs weights of one encoding, in groups of at least {weights[0].encoding.format.smallest_group}"
        case ops.Gather(weight) | ops.Parameter(weight) if weight.scheme:
            return "cannot read a quantized weight"
        case ops.Reshape() if value.size != value.inputs[0].size:
            return f"cannot become {list(value.shape)}"
        case ops.Transpose(axes) if sorted(axes) != list(range(len(shapes[0]))):
            return f"needs each axis once, not {list(axes)}"
        case ops.Dot(inputs_first) if (
            list(map(len, shapes)) != [2, 3]
            or shapes[0][0] % shapes[1][0]
            or shapes[0][1] != shapes[1][2 - inputs_first]
        ):
            return "needs a whole number of vectors for each matrix, and of the size of its inputs"
        case ops.CacheRead():
            return cache_problem(*value.inputs)
        case ops.Slice(start) if start < 0 or start + value.shape[-1] > shapes[0][-1]:
            return "reaches past the last axis"
        case ops.Concat() if shapes[0][:-1] != shapes[1][:-1]:
            return "differs before the last axis"
        case ops.CacheWrite(latent) if latent:
            fits = len(shapes[0]) == 2 and 0 < latent <= MAX_HEAD_SIZE and latent <= shapes[0][1] <= MAX_LATENT_KEY_SIZE
            return None if fits else f"needs keys of up to {MAX_LATENT_KEY_SIZE}, with values of up to {MAX_HEAD_SIZE}"
        case ops.CacheWrite() if shapes[0] != shapes[1] or len(shapes[0]) != 2 or shapes[0][1] > MAX_HEAD_SIZE:
            return f"needs keys and values of one shape [heads, size], with a size of at most {MAX_HEAD_SIZE}"
        case ops.PerIteration(rows) if (
            not value.loop or [len(row) for row in rows] != [value.size] * value.loop.iterations
        ):
            return "needs a loop, and a row of one size for each of its iterations"
        case ops.IterationRow() if (
            not value.loop or value.inputs[0].loop or shapes[0] != (value.loop.iterations, value.size)
        ):
            return "needs a loop, and a matrix from before it with a row for each iteration"
        case ops.Attention(scale, window, cap) if not (isfinite(scale) and 0 <= cap < inf and window.size >= 0):
            return "needs a finite scale, and a cap and a window that are not negative"
        case ops.Attention() if not isinstance(value.inputs[1].op, _CACHES):
            return "needs a cache as its second input"
        case ops.Attention() if any(
            not isinstance(x.op, ops.Parameter) or x.inputs or x.shape != value.shape[:1] for x in value.inputs[2:]
        ):
            return "needs sinks that are a parameter, with one for each head"
        case ops.Attention(window=window) if window.size and isinstance(value.inputs[1].op, ops.CacheRead):
            return "has no window over the caller's cache. Pass a slice of the cache"
        case ops.Attention() if shapes[0][1:] != shapes[1][1:] or shapes[0][0] % shapes[1][0]:
            return "needs a whole number of query heads for each cache head, of the same size"
        case ops.Attention() if (
            isinstance(value.inputs[1].op, ops.CacheWrite) and value.loop is not value.inputs[1].loop
        ):
            return "must be in the same loop as its cache write"
        case ops.Carried() if value.loop is None or value.loop.iterations < 1:
            return "needs at least one iteration"
        case ops.TaskOp():
            return value.op.problem(value)
        case ops.Final() if len(set(shapes)) > 1:
            return "has a body that changes the carried shape"
    return None


def cache_problem(keys: Value, values: Value, *own: Value) -> str | None:
    """What keeps attention from streaming these."""
    if not isinstance(keys.op, ops.Input) or not isinstance(values.op, ops.Input):
        return "needs keys and values that are inputs themselves"
    if {keys.op.dtype, values.op.dtype} != {"bfloat16"}:
        return "needs keys and values in bfloat16"
    if len(keys.shape) != 3 or (keys.shape, keys.op.grows) != (values.shape, values.op.grows):
        return "needs keys and values of one shape [heads, length, size]"
    heads, _, size = keys.shape
    if size > MAX_NARROW_SIZE or CacheEntry(size).padded_size != size:
        return f"needs a head size that is a multiple of 16 up to 128, or of 32 up to {MAX_NARROW_SIZE}"
    if any(x.shape != (heads, size) for x in own):
        return f"needs a new key and value of the shape {[heads, size]}"
    return None


def _route_problem(op: ops.Route, choices: int, scores: ops.Shape, *others: ops.Shape) -> str | None:
    if len(scores) != 1 or choices > min(MAX_CHOICES, scores[0]):
        return f"needs a vector of scores, and chooses at most {MAX_CHOICES} of them"
    if scores[0] > MAX_EXPERTS:
        return f"has more than {MAX_EXPERTS} experts"
    if len(others) not in (0, 2) or not set(others) <= {scores, (1,)}:
        return "needs a bias and a scale for all experts or for each"
    if not 1 <= op.chosen_groups <= op.groups <= min(MAX_GROUPS, max(1, scores[0] // 2)) or scores[0] % op.groups:
        return f"needs at most {MAX_GROUPS} equal groups of two experts or more, and chooses some of them"
    if choices > op.chosen_groups * scores[0] // op.groups:
        return "chooses more experts than its chosen groups have"
    return None


def _experts_problem(matmul: Value, weights: tuple[ops.Weight, ...], choices: int) -> str | None:
    (x, routes), (outputs, inputs) = matmul.inputs, weights[0].shape
    if not isinstance(routes.op, ops.Route) or any(weight.experts != routes.inputs[0].size for weight in weights):
        return "needs a route among as many experts as its weights have"
    if outputs % TILE_ROWS or weights[0].encoding.reordered:
        return f"needs experts with a multiple of {TILE_ROWS} outputs, and with their groups in order"
    if x.shape != (inputs,) and (x.shape != (choices * inputs,) or inputs % TILE_ROWS):
        return f"needs a vector of {inputs}, or one such part for each choice if that is a multiple of {TILE_ROWS}"
    return None


def _name_problem(value: Value, named: dict[tuple[bool, str], ops.Shape]) -> str | None:
    """Adds the value's names to `named`, where inputs and weights are kept apart."""
    # Bodies of a loop may differ in their shapes, so a name is taken as the first iteration has it.
    shapes = [(x.name.replace("{}", str(value.layers[0])), x.origin.shape) for x in ops.weights_of(value.op)]
    if isinstance(value.op, ops.Input):
        shapes.append((value.op.name, value.shape))
    for name, shape in shapes:
        if (earlier := named.setdefault((isinstance(value.op, ops.Input), name), shape)) != shape:
            return f"gives {name!r} two shapes, {list(earlier)} and {list(shape)}"
    return None
