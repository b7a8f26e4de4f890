"""Matmuls, elementwise functions, reductions and norms."""

import math
import operator
from collections.abc import Callable, Set
from functools import reduce
from typing import Any

import torch
from torch.fx import Node

from mpkc.frontend.dimensions import MAX_WIDTH
from mpkc.graph import Graph
from mpkc.ir.graph import Value
from mpkc.torch_backend.nodes import Layout, Op, Operand, UnsupportedError, arguments, base_of, shape_of, tensor_of

_SAME_NAME = ("neg", "exp", "log", "rsqrt", "sqrt", "sin", "cos", "tanh", "erf", "sigmoid", "relu", "silu", "abs")
ELEMENTWISE: dict[str, Callable[..., Value]] = {
    **{name: lambda g, args, x, name=name: g.apply(name, x) for name in _SAME_NAME},
    **dict.fromkeys(
        ["to", "_to_copy", "type_as", "clone", "contiguous", "dropout", "detach", "alias"], lambda g, args, x: x
    ),
    "add": lambda g, args, x, y: x + _times(y, args["alpha"]),
    "sub": lambda g, args, x, y: x - _times(y, args["alpha"]),
    "rsub": lambda g, args, x, y: y - _times(x, args["alpha"]),
    "mul": lambda g, args, x, y: x * y,
    "div": lambda g, args, x, y: x / y,
    "maximum": lambda g, args, x, y: g.apply("max", x, y),
    "reciprocal": lambda g, args, x: 1 / x,
    "square": lambda g, args, x: x * x,
    "gelu": lambda g, args, x: g.apply("gelu_tanh" if args["approximate"] == "tanh" else "gelu", x),
    "pow": lambda g, args, x: _POWERS[args["exponent"]](g, x),
}
_BINARY = ("add", "sub", "rsub", "mul", "div", "maximum")
_POWERS: dict[float, Callable[[Graph, Value], Value]] = {
    **{n: lambda g, x, n=n: reduce(operator.mul, [x] * n) for n in range(1, 5)},
    0.5: lambda g, x: g.apply("sqrt", x),
    -0.5: lambda g, x: g.apply("rsqrt", x),
    -1: lambda g, x: 1 / x,
}
REDUCTIONS: dict[str, Callable[[Graph, Value, int], Value]] = {
    "sum": Graph.sum,
    "mean": Graph.mean,
    "amax": Graph.max,
    "softmax": Graph.softmax,
}


def elementwise(node: Node, name: str) -> Op:
    args, shape = arguments(node), shape_of(node)
    terms = list(args.values())[: 1 + (name in _BINARY)]
    if not all(tensor_of(term) is not None or is_number(term) for term in (*terms, args.get("alpha", 1))):
        raise UnsupportedError("it has a number that is not finite or that changes between calls")
    if name == "pow" and (tensor_of(terms[0]) is None or args["exponent"] not in _POWERS):
        raise UnsupportedError(f"the exponents are {', '.join(map(str, _POWERS))}")
    if args.get("rounding_mode") or args.get("train"):
        raise UnsupportedError("it rounds or drops elements")
    operands = [Operand(term, _aligned(shape_of(term), shape)) for term in terms if isinstance(term, Node)]

    def build(g: Graph, layout: Layout, *values: Value) -> Value:
        def broadcastable(operand: Operand, value: Value) -> Value:
            sizes = (1,) * (len(shape) - len(operand.axes)) + shape_of(operand.node)
            return g.reshape(value, *([sizes[axis] for axis in layout.inner] or [1]))

        tensors = map(broadcastable, operands, values)
        return ELEMENTWISE[name](g, args, *(next(tensors) if isinstance(x, Node) else float(x) for x in terms))

    return Op(operands, range(len(shape)), build)


def reduction(node: Node, name: str) -> Op:
    args = arguments(node)
    rank, dims = len(shape_of(args["self"])), [dim] if isinstance(dim := args.get("dim"), int) else dim or []
    if rank == 0 or len(dims) != 1:
        raise UnsupportedError("it does not reduce exactly one axis")
    axis, keeps = dims[0] % rank, args.get("keepdim", True)
    axes = tuple(None if n == axis else n - (n > axis and not keeps) for n in range(rank))

    def build(g: Graph, layout: Layout, x: Value) -> Value:
        return REDUCTIONS[name](g, x, sum(inner < axis for inner in layout.inner))

    return Op([Operand(args["self"], axes)], [n for n in axes if n is not None], build)


def norm(node: Node, name: str) -> Op:
    args, last = arguments(node), len(shape_of(node)) - 1
    # Without an epsilon, rms_norm takes that of the type in which it computes.
    epsilon = torch.finfo(torch.float32).eps if args["eps"] is None else args["eps"]
    if len(args["normalized_shape"]) != 1 or not is_number(epsilon):
        raise UnsupportedError("it is over several axes, or its epsilon changes between calls")
    names = [key for key in ("weight", "bias") if args.get(key)]

    def build(g: Graph, layout: Layout, x: Value, *others: Value) -> Value:
        named = dict(zip(names, others, strict=True))
        if name == "rms_norm":
            return g.rms_norm(x, named.get("weight"), epsilon=epsilon)
        return g.layer_norm(x, named.get("weight"), named.get("bias"), epsilon=epsilon)

    operands = [Operand(args["input"], (*range(last), None)), *(Operand(args[key], (None,)) for key in names)]
    return Op(operands, range(last), build)


def matmul(node: Node, name: str, parameters: Set[Node]) -> Op:
    """The kernel's matrix is [outputs, inputs], as linear's is. `Kernel` transposes the matrix of the other ops."""
    x, matrix, *others = arguments(node).values()
    if len(shape_of(matrix)) != 2 or not is_view_of(matrix, parameters):
        raise UnsupportedError("its matrix is not a parameter or a buffer")
    inputs = shape_of(x)[-1]
    if not all(isinstance(size, int) for size in (inputs, *shape_of(matrix))) or inputs > MAX_WIDTH:
        raise UnsupportedError(f"its matrix changes size, or has more than {MAX_WIDTH} inputs")
    last = len(shape_of(node)) - 1
    biases = [Operand(bias, _aligned(shape_of(bias), shape_of(node))) for bias in others if bias]

    def build(g: Graph, layout: Layout, x: Value, *rest: Value) -> Value:
        return g.linear(g.reshape(x, -1), rest[-1], g.reshape(rest[0], -1) if biases else None)

    return Op([Operand(x, (*range(last), None)), *biases], range(last), build, anchors=True, matrix=matrix)


def is_view_of(node: Node | None, tensors: Set[Node]) -> bool:
    while node is not None and node not in tensors:
        node = base_of(node)
    return node is not None


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value) and abs(value) <= torch.finfo(torch.float32).max


def _aligned(own: tuple[Any, ...], shape: tuple[Any, ...]) -> tuple[int | None, ...]:
    return tuple(None if size == 1 else axis for axis, size in enumerate(own, len(shape) - len(own)))


def _times(value: Value, factor: float) -> Value:
    return value if factor == 1 else value * factor
