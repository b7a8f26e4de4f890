"""Gives each KV cache its place in the pool. It comes before any rewrite, so that all entry points agree."""

from dataclasses import replace

from mpkc.ir import ops
from mpkc.ir.graph import Graph, Value
from mpkc.kernels.attention.tasks import Cache
from mpkc.targets.target import Target


def place_caches(graph: Graph, target: Target) -> Graph:
    taken = 0

    def rule(original: Value, value: Value) -> Value:
        nonlocal taken
        if not isinstance(value.op, ops.CacheWrite):
            return value
        cache = Cache(taken, heads=value.shape[0], head_size=value.shape[1])
        taken += cache.page_bytes * value.iterations
        return replace(value, op=ops.CacheWrite(cache.offset))

    return graph.rewrite(rule)
