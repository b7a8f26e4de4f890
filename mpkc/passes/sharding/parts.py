"""Rebuilds the ops behind a value so that each rank computes only its own part of it."""

from collections.abc import Callable, Mapping, Set
from dataclasses import replace

from mpkc.ir import ops
from mpkc.ir.graph import Value
from mpkc.passes.sharding.splits import Split, UnsplittableError

_MAX_DEPTH, _MAX_PARTS = 100, 1000
"""The ops behind a product are followed only this far. Past that it is split by its outputs, which always works."""


class Parts:
    """Follows a split of the first axis backwards, until it ends in the rows of weights."""

    def __init__(self, whole: Mapping[Value, Value], summed: Set[Value], all_reduce: Callable[[Value], Value]) -> None:
        """`whole` has each value as every rank knows it. `summed` are the matmuls that are split by their inputs."""
        self._whole, self._summed, self._all_reduce = whole, summed, all_reduce
        self._parts: dict[tuple[Value, Split], Value] = {}
        self._totals: dict[Value, Value] = {}
        self._depth, self._in_heads = 0, False

    @property
    def divided(self) -> set[Value]:
        return {*self._totals, *(value for value, _ in self._parts)}

    def of(self, value: Value, split: Split) -> Value:
        key = value, split.over(value.shape[0])
        if key not in self._parts:
            if self._depth == _MAX_DEPTH or len(self._parts) >= _MAX_PARTS:
                raise UnsplittableError
            self._depth += 1
            self._parts[key] = self._build(*key)
            self._depth -= 1
        return self._parts[key]

    def _build(self, value: Value, split: Split) -> Value:
        def part(*inputs: Value, op: ops.Op = value.op) -> Value:
            return Value(op, inputs, (split.size * split.repeats, *value.shape[1:]), value.loop)

        def rows_of(weight: ops.Weight) -> ops.Weight:
            return replace(weight, shape=(split.size, *weight.shape[1:]), shards=split.outputs())

        def is_broadcast(operand: Value) -> bool:
            return len(operand.shape) < len(value.shape) or operand.shape[0] < value.shape[0]

        match value.op:
            case ops.MatMul((weight,), heads=heads) if heads > 1:
                op = ops.MatMul((rows_of(weight),), heads=split.over(heads).size)
                return part(self.of(value.inputs[0], split), op=op)
            case ops.MatMul((weight,), choices) if value not in self._summed and max(1, choices) == split.repeats:
                return part(*(self._whole[x] for x in value.inputs), op=ops.MatMul((rows_of(weight),), choices))
            case ops.Elementwise():
                return part(
                    *(self._broadcast(x, value, split) if is_broadcast(x) else self.of(x, split) for x in value.inputs)
                )
            case ops.Parameter(weight) if value.inputs and value.size == split.repeats * weight.shape[0]:
                return part(self._whole[value.inputs[0]], op=ops.Parameter(rows_of(weight)))
            case _ if split.repeats > 1:
                pass
            case ops.Parameter(weight) if not value.inputs:
                return part(op=ops.Parameter(rows_of(weight)))
            case ops.Slice(start) if len(value.shape) == 1:
                return self.of(value.inputs[0], split.within(value.inputs[0].size, start))
            case ops.Slice() | ops.Concat() | ops.Reduce() if len(value.shape) > 1:
                return part(*(self.of(x, split) for x in value.inputs))
            case ops.Reshape() | ops.CacheWrite() | ops.SharedCache() | ops.TaskOp(splits_first_axis=True):
                return part(*(self.of(x, split) for x in value.inputs))
            case ops.Attention():
                (queries, cache, *sinks), self._in_heads = value.inputs, True
                # All heads read the one latent, so every rank has it whole.
                is_latent = isinstance(cache.op, ops.CacheWrite) and cache.op.latent
                own_cache = self._whole[cache] if is_latent else self.of(cache, split.of_cache(cache.shape[0]))
                return part(self.of(queries, split), own_cache, *(self.of(x, split) for x in sinks))
        raise UnsplittableError

    def _broadcast(self, operand: Value, user: Value, split: Split) -> Value:
        """A norm over all heads needs their sum. The ranks exchange that, so each keeps only its own heads."""
        copies = split.copies
        if not (self._in_heads and copies and split.size < split.extent and len(user.shape) == 1):
            return self._whole[operand]

        def rebuilt(value: Value) -> Value:
            if value in self._totals:
                return self._totals[value]
            if value.op == ops.Reduce("sum") and any((x, split) in self._parts for x in value.inputs[0].inputs):
                total = self._all_reduce(replace(value, inputs=(self.of(value.inputs[0], split),)))
                return self._totals.setdefault(value, total * (1 / copies))
            inputs = tuple(map(rebuilt, value.inputs)) if isinstance(value.op, ops.Elementwise) else ()
            if self._totals.keys().isdisjoint(value.inputs) or not inputs:
                return self._whole[value]
            return self._totals.setdefault(value, replace(value, inputs=inputs))

        return rebuilt(operand)
