"""Rules that do common work once, and that bracket sums and matmuls another way."""

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import replace
from itertools import accumulate

from mpkc.ir import builder, ops
from mpkc.ir.graph import Graph, Value
from mpkc.passes.rewriting.rule import Sites, derived, is_function, matmul, pairs_of_terms, plain_weight

_STAND_ALONE = ops.CacheWrite | ops.SharedCache | ops.CacheRead | ops.Exchange | ops.Carried | ops.Final | ops.Sample

_PART_COUNTS = (16, 128)
_SHORTEST_PART = 256


def share_equal_values(graph: Graph) -> Sites:
    """The same op of the same inputs is the same value. One site has all of them."""
    firsts: dict[object, Value] = {}
    shared: dict[Value, Value] = {}
    for value in graph.values:
        inputs = tuple(shared[x] for x in value.inputs)
        shared[value] = value if inputs == value.inputs else replace(value, inputs=inputs)
        is_sent = any(isinstance(user.op, ops.Exchange) for user in graph.users[value])
        if not (isinstance(value.op, _STAND_ALONE) or value.op == ops.Elementwise("copy") or is_sent):
            shared[value] = firsts.setdefault((value.op, inputs, value.shape, value.loop), shared[value])
    computed = [shared[value] for value in graph.values if value.inputs]
    if len(set(computed)) < len(computed):
        yield shared


def merge_products(graph: Graph) -> Sites:
    """W x and V x are the parts of [W; V] x."""

    def tensors(value: Value) -> list[Hashable]:
        """Two bodies may have a weight of one name, which then stands for other layers' tensors in each."""
        return [(weight, weight.per_iteration and value.loop) for weight in ops.weights_of(value.op)]

    uses = Counter(each for value in graph.values for each in tensors(value))
    siblings: dict[object, list[Value]] = {}
    for value in graph.values:
        # Stacking a weight that is also used elsewhere would store it twice.
        if isinstance(value.op, ops.MatMul) and value.op.heads == 1 and all(uses[each] == 1 for each in tensors(value)):
            first = value.op.weights[0]
            alike = first.per_iteration, first.encoding, first.shape if value.op.choices else None
            # A router stays apart, so that the choice of experts waits for no other weights.
            siblings.setdefault((value.inputs, value.loop, alike, value in graph.routers), []).append(value)
    for group in (group for group in siblings.values() if len(group) > 1):
        op = group[0].op
        assert isinstance(op, ops.MatMul)
        weights = tuple(weight for member in group for weight in ops.weights_of(member.op))
        stops = list(accumulate(member.size for member in group))
        merged = replace(group[0], op=replace(op, weights=weights), shape=(stops[-1],))
        yield {x: builder.slice_last(merged, stop - x.size, stop) for x, stop in zip(group, stops, strict=True)}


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
    if isinstance(first.op, ops.MatMul) and first.op == second.op and first.op.is_plain:
        yield replace(first, inputs=(first.inputs[0] + second.inputs[0],), loop=first.loop or second.loop)
    left, right = plain_weight(graph, first), plain_weight(graph, second)
    if left and right and first.inputs == second.inputs and left.shape == right.shape:
        yield matmul(first.inputs[0], derived("sum", left.shape, left, right), total)
