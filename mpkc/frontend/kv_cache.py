"""`--kv-cache-dtype`: the encoding of every cache that a graph writes."""

from dataclasses import replace

from mpkc.ir import ops
from mpkc.ir.graph import Graph, Value
from runtime_loader.artifact.manifest import CACHE_DTYPES


def with_cache_dtype(graph: Graph, dtype: str) -> Graph:
    def rule(original: Value, value: Value) -> Value:
        if isinstance(value.op, ops.CacheWrite):
            return replace(value, op=replace(value.op, encoding=CACHE_DTYPES[dtype]))
        return value

    return graph.rewrite(rule)
