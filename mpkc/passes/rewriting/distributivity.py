"""a c + b c = (a + b) c, for numbers and for matrices, in both directions."""

from collections.abc import Hashable, Iterator
from dataclasses import replace

from mpkc.ir import ops
from mpkc.ir.graph import Graph, Value
from mpkc.passes.rewriting.rule import Sites, derived, is_function, matmul, pairs_of_terms, plain_weight


def factor_out(graph: Graph) -> Sites:
    for total, first, second, others in pairs_of_terms(graph, _factors):
        for factored in _factored(graph, first, second, total):
            yield {total: sum(others, factored)}


def distribute(graph: Graph) -> Sites:
    """W (x + y) = W x + W y, where x or y is a matmul that W could then meet."""
    for value in graph.values:
        if (weight := plain_weight(graph, value)) and is_function(operand := value.inputs[0], "add"):
            x, y = operand.inputs
            if x.shape == y.shape and (plain_weight(graph, x) or plain_weight(graph, y)):
                yield {value: matmul(x, weight, value) + matmul(y, weight, value)}


def _factors(term: Value) -> tuple[Hashable, ...]:
    """What a term could have in common with another."""
    if isinstance(term.op, ops.MatMul):
        return term.op, term.inputs
    return term.inputs if is_function(term, "mul") else ()


def _factored(graph: Graph, first: Value, second: Value, total: Value) -> Iterator[Value]:
    if is_function(first, "mul") and is_function(second, "mul"):
        for a, common in (first.inputs, first.inputs[::-1]):
            if common in second.inputs:
                yield (a + second.inputs[second.inputs[0] is common]) * common
    if isinstance(first.op, ops.MatMul) and first.op == second.op and not first.op.choices:
        yield replace(first, inputs=(first.inputs[0] + second.inputs[0],), loop=first.loop or second.loop)
    left, right = plain_weight(graph, first), plain_weight(graph, second)
    if left and right and first.inputs == second.inputs and left.shape == right.shape:
        yield matmul(first.inputs[0], derived("sum", left.shape, left, right), total)
