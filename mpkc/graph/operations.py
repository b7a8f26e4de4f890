"""The ops of `mpkc.Graph`. Each checks its operands at once, and then calls what the model families call."""

import math
from collections.abc import Callable, Iterable, Sequence

from mpkc.frontend import frequencies, layers
from mpkc.frontend.activations import ACTIVATIONS
from mpkc.frontend.rope import Rope
from mpkc.graph import arguments
from mpkc.graph.arguments import graph_value, operand
from mpkc.ir import builder, ops
from mpkc.ir.builder import Value, Window
from mpkc.ir.verify_graph import verify_operands
from runtime_loader.errors import UsageError

_COMPOSED: dict[str, Callable[[Value], Value]] = {
    "silu": ACTIVATIONS["silu"],
    "gelu": ACTIVATIONS["gelu"],
    "gelu_tanh": ACTIVATIONS["gelu_pytorch_tanh"],
    "sqrt": lambda x: 1 / builder.elementwise("rsqrt", x),
    "abs": lambda x: builder.elementwise("max", x, -x),
}
_ARITY = {name: n for name, n in ops.ARITY.items() if name not in ops.IDENTITIES} | dict.fromkeys(_COMPOSED, 1)
_MAX_ITERATIONS, _MAX_WINDOW = 2**20, 2**31 - 1
"""A build places and checks the buffers of every iteration, and the kernel counts positions in 32 bits."""


class Operations:
    """Shapes describe one row. Values are FP32; `+`, `-`, `*` and `/` work on them and broadcast as in numpy."""

    def constant(self, values: Iterable[float]) -> Value:
        """A vector that becomes part of the kernel."""
        return verify_operands(builder.constant(arguments.number("Each of values", x) for x in arguments.items(values)))

    def position(self) -> Value:
        """The row's place in its sequence: how many tokens attention has from before it."""
        return builder.position()

    def apply(self, function: str, *operands: Value | float) -> Value:
        """An elementwise function, by its name."""
        if not isinstance(function, str) or _ARITY.get(function) != len(operands):
            raise UsageError(f"Cannot apply {function!r} to {len(operands)} operands. Each function takes: {_ARITY}.")
        checked = [operand("Each of operands", x) for x in operands]
        values = [x if isinstance(x, Value) else builder.constant([x]) for x in checked]
        return _COMPOSED[function](*values) if function in _COMPOSED else builder.elementwise(function, *values)

    def linear(self, x: Value, weight: Value, bias: Value | None = None) -> Value:
        """`weight` is [outputs, inputs], and comes straight from `Graph.weight`."""
        result = verify_operands(builder.matmul(graph_value("x", x), declared_weight("weight", weight)))
        return result if bias is None else result + operand("bias", bias)

    def dot(self, vectors: Value, matrices: Value, *, inputs_first: bool = False) -> Value:
        """Multiplies [heads, inputs] by [matrices, outputs, inputs], or by [matrices, inputs, outputs].

        Neighbouring heads share a matrix, as queries share keys.
        """
        if (len(graph_value("vectors", vectors).shape), len(graph_value("matrices", matrices).shape)) != (2, 3):
            raise UsageError(f"dot needs two axes and three, not {list(vectors.shape)} and {list(matrices.shape)}.")
        return verify_operands(
            builder.dot(vectors, matrices, inputs_first=arguments.flag("inputs_first", inputs_first))
        )

    def attention(
        self,
        queries: Value,
        keys: Value,
        values: Value,
        *,
        past: tuple[Value, Value] | None = None,
        scale: float | None = None,
        window: int | None = None,
    ) -> Value:
        """Attention for queries [heads, size]. What they see depends on the keys and values:

        - Inputs [heads, length, size] are all that they see.
        - Values [heads, size] are the row's own, and come after the two inputs in `past`.
        - Without `past`, they come after those of the earlier rows, which makes the rows one sequence.
        """
        queries, keys, values = map(graph_value, ("queries", "keys", "values"), (queries, keys, values))
        if past is None:
            cache = builder.cache_read(keys, values) if len(keys.shape) == 3 else builder.cache_write(keys, values)
        elif len(pair := arguments.items(past)) == 2:
            cache = builder.cache_read(*(graph_value("Each of past", x) for x in pair), keys, values)
        else:
            raise UsageError(f"past must be a pair of inputs, the keys and the values, not {past!r}.")
        scale = queries.shape[-1] ** -0.5 if scale is None else arguments.number("scale", scale)
        if scale <= 0:
            raise UsageError(f"scale must be positive, not {scale}.")
        seen = Window(0 if window is None else arguments.size("window", window, _MAX_WINDOW))
        return verify_operands(builder.attention(queries, verify_operands(cache), scale, seen))

    def rotary(self, x: Value, theta: float = 10000.0) -> Value:
        """RoPE at `position()`, on [heads, size]. Element i pairs with element i + size / 2."""
        size, theta = graph_value("x", x).shape[-1], arguments.number("theta", theta)
        if size % 2 or theta <= 0:
            raise UsageError(f"rotary needs an even size and a positive theta, not {size} and {theta}.")
        return layers.rotary([Rope(frequencies.plain(theta, size))])(x)

    def rms_norm(self, x: Value, scale: Value | None = None, *, epsilon: float = 1e-6) -> Value:
        normalized = layers.normalized(graph_value("x", x), arguments.number("epsilon", epsilon))
        return normalized if scale is None else normalized * operand("scale", scale)

    def layer_norm(
        self, x: Value, scale: Value | None = None, bias: Value | None = None, *, epsilon: float = 1e-5
    ) -> Value:
        normalized = self.rms_norm(graph_value("x", x) - self.mean(x), scale, epsilon=epsilon)
        return normalized if bias is None else normalized + operand("bias", bias)

    def softmax(self, x: Value, axis: int = -1) -> Value:
        return _along(axis, layers.softmax, x)

    def sum(self, x: Value, axis: int = -1) -> Value:
        """Like the other reductions, it leaves the axis with size 1."""
        return _along(axis, lambda x: builder.reduce("sum", x), x)

    def mean(self, x: Value, axis: int = -1) -> Value:
        return _along(axis, builder.mean, x)

    def max(self, x: Value, axis: int = -1) -> Value:
        return _along(axis, lambda x: builder.reduce("max", x), x)

    def reshape(self, x: Value, *shape: int | Sequence[int]) -> Value:
        """One size may be -1."""
        x, sizes = graph_value("x", x), arguments.for_each_axis("shape", shape)
        if sizes.count(-1) == 1 and 0 not in sizes:
            sizes = tuple(x.size // -math.prod(sizes) if size == -1 else size for size in sizes)
        if sizes == x.shape:
            return x
        # Of several reshapes in a row only the last matters, and each would nest a formula's indices deeper.
        return verify_operands(builder.reshape(x.inputs[0] if isinstance(x.op, ops.Reshape) else x, *sizes))

    def transpose(self, x: Value, *axes: int | Sequence[int]) -> Value:
        """Axis n of the result is axis `axes[n]` of `x`. Without `axes`, their order is reversed."""
        order = arguments.for_each_axis("axes", axes) or reversed(range(len(graph_value("x", x).shape)))
        return verify_operands(builder.transpose(x, *(_axis(x, axis) for axis in order)))

    def slice(self, x: Value, start: int | None, stop: int | None, axis: int = -1) -> Value:
        """As in Python, a negative bound counts from the end, and None is the end itself."""
        length = graph_value("x", x).shape[_axis(x, axis)]
        bounds = (
            0 if start is None else arguments.integer("start", start),
            length if stop is None else arguments.integer("stop", stop),
        )
        first, last = (bound + length if bound < 0 else bound for bound in bounds)
        return _along(axis, lambda x: verify_operands(builder.slice_last(x, first, last)), x)

    def concat(self, first: Value | Sequence[Value], *others: Value, axis: int = -1) -> Value:
        """The parts come one by one, or as one list."""
        parts = (first, *others) if others else arguments.items(first)
        if not parts or (others and isinstance(first, Sequence)):
            raise UsageError("concat takes one or more parts, one by one or as one list, and its axis as `axis=`.")
        return _along(axis, _join, *(graph_value("Each part", part) for part in parts))

    def repeat(self, count: int, x: Value, body: Callable[[Value], Value]) -> Value:
        """Applies `body` `count` times, and compiles it once. `{}` in the names of its weights counts from 0."""
        if not callable(body):
            raise UsageError(f"body must be a function of one value, not {type(body).__name__}.")
        count, x = arguments.size("count", count, _MAX_ITERATIONS), graph_value("x", x)
        return verify_operands(builder.repeat(count, x, lambda h: graph_value("The result of body", body(h))))


def declared_weight(name: str, value: Value) -> ops.Weight:
    if not isinstance(op := graph_value(name, value).op, ops.Parameter) or len(value.shape) != 2:
        raise UsageError(
            f"{name} must be a matrix from `Graph.weight`, not {value}. `Graph.dot` multiplies by other values."
        )
    return op.weight


def _join(*parts: Value) -> Value:
    """A balanced tree of pairs, so that an element of n parts is copied or chosen only log n times."""
    if len(parts) == 1:
        return parts[0]
    middle = math.ceil(len(parts) / 2)
    return verify_operands(builder.concat(_join(*parts[:middle]), _join(*parts[middle:])))


def _axis(x: Value, axis: int) -> int:
    rank, axis = len(graph_value("x", x).shape), arguments.integer("axis", axis)
    if not -rank <= axis < rank:
        raise UsageError(f"A value of the shape {list(x.shape)} has no axis {axis}.")
    return axis % rank


def _along(axis: int, operation: Callable[..., Value], *operands: Value) -> Value:
    """Runs an op of the last axis on another."""

    def swapped(x: Value) -> Value:
        chosen, axes = _axis(x, axis), list(range(len(x.shape)))
        axes[chosen], axes[-1] = axes[-1], axes[chosen]
        return x if axes == sorted(axes) else builder.transpose(x, *axes)

    return swapped(operation(*map(swapped, operands)))
