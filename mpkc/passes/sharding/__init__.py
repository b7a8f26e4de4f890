"""Divides every matrix among the ranks, and adds the exchanges that keep the graph's meaning.

A matmul is split by its inputs where each rank can compute its own part of them from its own rows of earlier matmuls.
That finds attention by heads and an MLP by its width, each with one all-reduce. Any other matmul, such as the one for
the vocabulary, is split by its outputs, and those are joined on every rank. All other values are the same on all ranks.
That includes a router, so each rank has its part of every expert and makes the same choices.
"""

from dataclasses import replace
from math import gcd

from mpkc.ir import builder, ops
from mpkc.ir.graph import Graph, Value, make_value
from mpkc.passes.sharding.parts import Parts
from mpkc.passes.sharding.splits import Split, UnsplittableError, consecutive_rows
from mpkc.targets.target import Target
from runtime_loader.weights.layout import STRIP_COLUMNS, TILE_ROWS

_WIDEST_STORE = 4
"""A thread's store must not span two ranks' parts of a scatter."""
_EXPERT_GRAIN = STRIP_COLUMNS // 2
"""Experts are narrow, so whole strips would repeat much of their work on several ranks."""


def shard(graph: Graph, target: Target) -> Graph:
    if target.gpus == 1:
        return graph
    return replace(graph.rewrite(_Sharding(graph, target.gpus).rule), ranks=target.gpus)


class _Sharding:
    def __init__(self, graph: Graph, ranks: int) -> None:
        self._graph, self._ranks = graph, ranks
        self._whole: dict[Value, Value] = {}
        self._partial: dict[Value, Value] = {}
        """For a value that is a sum over the ranks: each rank's term."""

    def rule(self, original: Value, value: Value) -> Value:
        match value.op:
            case ops.MatMul((weight,), choices, heads=1) if original not in self._graph.routers:
                # If a later matmul takes this one in, the version that is made here ends up unused.
                if partial := self._split_inputs(original, weight, choices):
                    self._partial[original], value = partial, self._all_reduce(partial)
                elif not choices:
                    value = self._split_outputs(value, weight)
            case ops.Reshape() | ops.Elementwise("mul") | ops.AddParts() if partial := self._carry_terms(original):
                self._partial[original] = partial
                if partial.size < original.inputs[0].size:  # The ranks add up their experts before they exchange.
                    value = self._all_reduce(partial)
            case ops.Elementwise("add") if self._is_own_sum(original.inputs[0], original):
                first, second = original.inputs
                if self._is_own_sum(second, original):  # Such as a shared expert and the others: one exchange for both.
                    self._partial[original] = self._partial[first] + self._partial[second]
                    value = self._all_reduce(self._partial[original])
                elif isinstance(second.op, ops.Parameter):
                    self._partial[original] = self._partial[first] + self._whole[second] * (1 / self._ranks)
            case ops.CacheFill(query_heads=heads):
                parts, cache_heads = Parts(self._whole, self._partial.keys(), self._all_reduce), value.shape[0]
                split = Split.of_heads(heads, cache_heads, self._ranks).of_cache(cache_heads)
                inputs = tuple(parts.of(x, split) for x in original.inputs)
                value = replace(value, inputs=inputs, shape=inputs[0].shape)
            case ops.Gather(table):
                value = replace(value, op=ops.Gather(self._rows_of(table)))
        self._whole[original] = value
        return value

    def _is_own_sum(self, value: Value, user: Value) -> bool:
        """Whether it is a sum over the ranks that nothing but `user` needs."""
        return value in self._partial and self._graph.users[value] == [user]

    def _carry_terms(self, value: Value) -> Value | None:
        """For an op that is linear in its first input, if that is a sum which nothing else needs."""
        first, *others = value.inputs
        if not self._is_own_sum(first, value):
            return None
        return replace(value, inputs=(self._partial[first], *(self._whole[other] for other in others)))

    def _rows_of(self, weight: ops.Weight) -> ops.Weight:
        size, shards = consecutive_rows(weight.shape[0], self._ranks)
        return replace(weight, shape=(size, weight.shape[1]), shards=shards)

    def _split_outputs(self, matmul: Value, weight: ops.Weight) -> Value:
        rows = self._rows_of(weight)
        joined = self._exchange("broadcast", replace(matmul, op=ops.MatMul((rows,)), shape=rows.shape[:1]))
        return joined if joined.size == matmul.size else builder.slice_last(joined, 0, matmul.size)

    def _split_inputs(self, matmul: Value, weight: ops.Weight, choices: int) -> Value | None:
        (vector, *routes), parts = matmul.inputs, Parts(self._whole, self._partial.keys(), self._all_reduce)
        try:
            split = self._choose_split(vector, weight, choices)
            own_inputs = parts.of(vector, split)
        except UnsplittableError:
            return None
        # What is also needed whole would be computed twice, from two copies of its weights.
        divided = parts.divided
        if not {user for value in divided for user in self._graph.users[value]} <= divided | {matmul}:
            return None
        columns = replace(weight, shape=(weight.shape[0], split.size), shards=split.inputs())
        if not columns.encoding.has_valid_groups or columns.encoding.reordered:
            return None
        inputs = own_inputs, *(self._whole[value] for value in routes)
        return replace(matmul, op=ops.MatMul((columns,), choices), inputs=inputs)

    def _choose_split(self, vector: Value, weight: ops.Weight, choices: int) -> Split:
        columns, grain = weight.shape[1], _EXPERT_GRAIN if choices else STRIP_COLUMNS if weight.scheme else TILE_ROWS
        pending, seen = [vector], {vector}
        while pending and not choices:
            value = pending.pop()
            if isinstance(value.op, ops.Attention):
                return Split.of_heads(value.shape[0], value.inputs[1].shape[0], self._ranks).over(vector.size)
            if isinstance(value.op, ops.TaskOp) and len(value.shape) > 1:
                # Its heads share inputs in groups, and a rank takes whole groups.
                return Split.evenly(gcd(*(x.shape[0] for x in value.inputs)), self._ranks).over(vector.size)
            if not isinstance(value.op, ops.MatMul) or value.op.heads > 1:
                pending += [operand for operand in value.inputs if operand not in seen]
                seen.update(value.inputs)
        return replace(Split.evenly(columns, self._ranks, grain), repeats=vector.size // columns)

    def _all_reduce(self, partial: Value) -> Value:
        """Few rows go to every rank, in one hop. Many are summed once, part by part: two hops, and less traffic."""
        scatters = self._graph.rows.kind == "prefill" and self._ranks > 2
        if scatters and partial.size % (_WIDEST_STORE * self._ranks) == 0:
            return self._exchange("broadcast", builder.add_parts(self._exchange("scatter", partial), self._ranks))
        return builder.add_parts(self._exchange("broadcast", partial), self._ranks)

    def _exchange(self, routing: ops.Routing, vector: Value) -> Value:
        size = vector.size * self._ranks if routing == "broadcast" else vector.size
        return make_value(ops.Exchange(routing), (vector,), (size,))
