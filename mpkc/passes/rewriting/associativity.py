"""Rules that bracket matmuls and reductions another way."""

from mpkc.ir import builder, ops
from mpkc.ir.graph import Graph
from mpkc.passes.rewriting.rule import Sites, derived, matmul, pairs_of_terms, plain_weight

_PART_COUNTS = (16, 128)
_SHORTEST_PART = 256


def multiply_weights(graph: Graph) -> Sites:
    """V (W x) = (V W) x"""
    for value in graph.values:
        if (outer := plain_weight(graph, value)) and (inner := plain_weight(graph, value.inputs[0])):
            weight = derived("product", (outer.shape[0], inner.shape[1]), outer, inner)
            yield {value: matmul(value.inputs[0].inputs[0], weight, value)}


def join_products(graph: Graph) -> Sites:
    """W x + V y = [W V] [x; y]: two parts of one reduction become whole."""
    for total, first, second, others in pairs_of_terms(graph, lambda x: [x.shape] if plain_weight(graph, x) else []):
        left, right = plain_weight(graph, first), plain_weight(graph, second)
        if left and right:
            operand = builder.concat(first.inputs[0], second.inputs[0])
            joined = matmul(operand, derived("join", (first.size, operand.size), left, right), total)
            yield {total: sum(others, joined)}


def split_reduction(graph: Graph) -> Sites:
    """A reduction is the reduction of those of its parts."""
    for value in graph.values:
        if not isinstance(value.op, ops.Reduce):
            continue
        *leading, length = value.inputs[0].shape
        counts = [n for n in range(1, min(max(_PART_COUNTS), length // _SHORTEST_PART) + 1) if length % n == 0]
        for count in sorted({max((n for n in counts if n <= most), default=1) for most in _PART_COUNTS} - {1}):
            parts = builder.reduce(
                value.op.function, builder.reshape(value.inputs[0], *leading, count, length // count)
            )
            yield {value: builder.reduce(value.op.function, builder.reshape(parts, *leading, count))}
