"""Ops that rearrange elements."""

import operator
from math import prod

from torch.fx import Node

from mpkc.graph import Graph
from mpkc.ir.graph import Value
from mpkc.torch_backend.nodes import Layout, Op, Operand, UnsupportedError, arguments, is_aten, name_of, shape_of

RESHAPES = ("view", "reshape", "_unsafe_view", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze")
PERMUTATIONS = ("transpose", "permute", "t", "mT")
_SPLITS = ("chunk", "split", "split_with_sizes", "unbind")
_LONGEST_JOIN = 65536


def reshape(node: Node) -> Op:
    """An axis lives on if it has its size, and as many elements after it, in both shapes."""
    before, after = shape_of(node.args[0]), shape_of(node)
    places = {(size, prod(after[axis + 1 :])): axis for axis, size in enumerate(after) if size != 1}
    axes = tuple(places.get((size, prod(before[axis + 1 :]))) for axis, size in enumerate(before))
    return Op([Operand(node.args[0], axes)], [axis for axis in axes if axis is not None], lambda g, layout, x: x)


def permutation_of(node: Node) -> list[int]:
    args, rank = arguments(node), len(shape_of(node))
    order = [axis % rank for axis in args.get("dims", range(rank))]
    if "dims" not in args and rank > 1:
        first, second = args.get("dim0", -2), args.get("dim1", -1)
        order[first], order[second] = order[second], order[first]
    return order


def permute(node: Node) -> Op:
    order = permutation_of(node)

    def build(g: Graph, layout: Layout, x: Value) -> Value:
        sources = [order[axis] for axis in layout.inner]
        axes = [sorted(sources).index(source) for source in sources]
        moved = [axis for axis in axes if x.shape[axis] > 1]
        return x if moved == sorted(moved) else g.transpose(x, *axes)

    return Op([Operand(node.args[0], tuple(map(order.index, range(len(order)))))], range(len(order)), build)


def part(node: Node) -> Op:
    """A slice, one index, or one of the pieces of a split."""
    if node.target is operator.getitem and not is_aten(node.args[0], *_SPLITS):
        raise UnsupportedError("mpkc has no op for what it is a result of")
    source = node.args[0] if node.target is operator.getitem else node
    args, before, after = arguments(source), shape_of(source.args[0]), shape_of(node)
    axis, drops, step = args["dim"] % len(before), len(after) < len(before), args.get("step", 1)
    count = 1 if drops else after[axis]
    if source is node:
        start = args["index"] if drops else args["start"] or 0
    else:
        start = sum(1 if drops else piece.shape[axis] for piece in source.meta["val"][: node.args[1]])
    if before == after and source is node:
        return reshape(node)
    if not all(isinstance(number, int) for number in (start, step, count, before[axis])):
        raise UnsupportedError("its bounds change between calls")
    start = max(0, start + before[axis]) if start < 0 else start
    if before[axis] % step:
        raise UnsupportedError("its step does not divide the axis")
    axes = tuple(None if n == axis else n - (n > axis and drops) for n in range(len(before)))

    def build(g: Graph, layout: Layout, x: Value) -> Value:
        at = sum(inner < axis for inner in layout.inner)
        if step > 1:
            x = g.reshape(x, *x.shape[:at], -1, step, *x.shape[at + 1 :])
            x = g.slice(x, start % step, start % step + 1, at + 1)
        return g.slice(x, start // step, start // step + count, at)

    return Op(
        [Operand(source.args[0], axes)],
        [n for n in axes if n is not None],
        build,
        absorbed=[source] * (source is not node),
    )


def join(node: Node) -> Op:
    args, shape, stacks = arguments(node), shape_of(node), name_of(node) == "stack"
    axis = args["dim"] % len(shape)
    if not isinstance(size := prod(shape[axis:]), int) or size > _LONGEST_JOIN:
        raise UnsupportedError("it copies more than a row")
    free = [n for n in range(len(shape)) if n != axis]
    axes = tuple(free) if stacks else tuple(None if n == axis else n for n in range(len(shape)))

    def build(g: Graph, layout: Layout, *parts: Value) -> Value:
        sizes = [-1 if n == axis else shape[n] for n in layout.inner]
        return g.concat(*(g.reshape(x, *sizes) for x in parts), axis=layout.inner.index(axis))

    return Op([Operand(x, axes) for x in args["tensors"]], free, build)
