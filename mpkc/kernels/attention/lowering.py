"""An `Attention` as stages."""

from typing import Any

from mpkc.ir import ops
from mpkc.ir.graph import Graph, Value
from mpkc.ir.lowering import Fusion, lowers
from mpkc.kernels.attention.prefill import Append, PrefillAttend
from mpkc.kernels.attention.tasks import Attend, Cache, CallerCache


@lowers(ops.Attention)
def add_attention(fusion: Fusion, attention: Value, op: ops.Attention) -> None:
    (queries, source), heads = attention.inputs, attention.shape[0]
    cache, own = _cache_of(fusion, source)
    keys, values = [fusion.formula(value) for value in own] or (None, None)
    fields: dict[str, Any] = {"cache": cache, "scale": op.scale, "window": op.window, "cap": float(op.cap)}
    result = _output_that_is(fusion.graph, attention) or attention
    if fusion.rows_of(attention).kind == "prefill":
        appended = fusion.buffer(attention, "appended", 1, "kept")
        fusion.add(Append, "append", attention, keys=keys, values=values, cache=cache, appended=appended)
        fields |= {"queries": fusion.store(queries), "heads": heads, "appended": appended}
        fields |= {"output": fusion.write(result, "attention", scattered=True), "tasks": min(fusion.sms, result.size)}
        fusion.add(PrefillAttend, "attention", attention, **fields)
    else:
        fields |= {"queries": fusion.formula(queries), "keys": keys, "values": values}
        fields |= {"output": fusion.write(result, "attention"), "group_heads": max(cache.group_sizes(heads))}
        fusion.add(Attend, "attention", attention, **fields)


def _output_that_is(graph: Graph, value: Value) -> Value | None:
    """A function's output that has the same elements, if nothing else needs them. It then takes no stage."""
    while value not in graph.outputs.values():
        value, *others = graph.users[value]
        if others or not (isinstance(value.op, ops.Reshape) or value.op == ops.Elementwise("copy")):
            return None
    return value


def _cache_of(fusion: Fusion, source: Value) -> tuple[Cache, tuple[Value, ...]]:
    """The cache, and the values that are each row's own key and value."""
    heads, size = source.shape
    if isinstance(source.op, ops.CacheWrite):
        return Cache(heads, size, source.op.parts), source.inputs
    keys, values = (array.op for array in source.inputs[:2])
    assert isinstance(keys, ops.Input) and isinstance(values, ops.Input)
    length = 0 if keys.grows else source.inputs[0].shape[1]
    return Cache(heads, size, callers=CallerCache(fusion.array(keys), fusion.array(values), length)), source.inputs[2:]
