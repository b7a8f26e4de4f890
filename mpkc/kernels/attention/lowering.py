"""An `Attention` as stages."""

from dataclasses import replace
from typing import Any

from mpkc.ir import ops
from mpkc.ir.cache_entry import CacheEntry
from mpkc.ir.graph import Graph, Value
from mpkc.ir.lowering import Fusion, lowers
from mpkc.ir.state import part_at
from mpkc.ir.storage import BufferRef
from mpkc.kernels.attention.prefill import Append, PrefillAttend
from mpkc.kernels.attention.tasks import Attend, Cache, CallerCache


@lowers(ops.Attention)
def add_attention(fusion: Fusion, attention: Value, op: ops.Attention) -> None:
    graph, (queries, source, *sinks), heads = fusion.graph, attention.inputs, attention.shape[0]
    cache, own = _cache_of(fusion, source)
    keys, values, *_ = *map(fusion.formula, own), None, None
    fields: dict[str, Any] = {"cache": cache, "scale": op.scale, "window": op.window, "cap": float(op.cap)}
    fields["sinks"] = fusion.pack(sinks[0]) if sinks else None
    result = _output_that_is(graph, attention) or attention
    rows = fusion.rows_of(attention)
    if few_rows := rows.decoding if rows.kind == "prefill" else rows:
        few: dict[str, Any] = {"rows": few_rows, "queries": fusion.formula(queries), "keys": keys, "values": values}
        # A warp must hold all of a head's sums, and every row of a span must see the same part of the cache.
        is_plain = not (op.window.size or cache.is_shared or cache.entry.latent) and cache.entry.size <= 128
        is_round = rows.is_in_rounds and not rows.rewinds
        few |= {"sees_span": op.sees_span, "shares_spans": is_round and is_plain and fusion.movable_registers}
        if cache.is_shared or any(graph.cache_behind(x) is source for x in graph.values if x is not source):
            most_tasks = max(fusion.sms, heads)
            few |= {"appended": _appended(fusion, source, "appended", most_tasks), "appended_size": most_tasks}
    if rows.kind == "prefill":
        appended = _appended(fusion, source, "prefilled", 1)
        if keys:
            fusion.add(Append, "append", attention, keys=keys, values=values, cache=cache, appended=appended)
        many: dict[str, Any] = {"queries": fusion.store_for_prompts(queries), "heads": heads, "appended": appended}
        many["has_wgmma"] = fusion.has_wgmma
    fields["output"] = fusion.write(result, "attention")
    if few_rows:
        fusion.add(Attend, "attention", attention, group_heads=max(cache.group_sizes(heads)), **fields, **few)
    if rows.kind == "prefill":
        name = "prefill_attention" if few_rows else "attention"
        fusion.add(PrefillAttend, name, attention, tasks=min(fusion.sms, result.size), **fields, **many)


@lowers(ops.CacheFill)
def add_cache_fill(fusion: Fusion, fill: Value, op: ops.CacheFill) -> None:
    (heads, size), parts = fill.shape, tuple(replace(part, shared_layer=op.layer) for part in op.parts)
    keys, values = map(fusion.formula, fill.inputs)
    fusion.add(Append, "append", fill, keys=keys, values=values, cache=Cache(heads, CacheEntry(size), parts))


def _appended(fusion: Fusion, source: Value, name: str, size: int) -> BufferRef:
    """The buffer that stands for a cache in the dependencies, in the version of the layer that writes it."""
    written = fusion.graph.cache_behind(source)
    assert written is not None
    ref = fusion.buffer(written, name, size, "kept")
    return replace(ref, version=source.op.layer) if isinstance(source.op, ops.SharedCache) else ref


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
        return Cache(heads, source.op.entry(source), source.op.parts), source.inputs
    if isinstance(source.op, ops.SharedCache):
        written, layer = fusion.graph.cache_behind(source), source.op.layer
        assert written and isinstance(written.op, ops.CacheWrite)
        part = replace(part_at(written.op.parts, layer), shared_layer=layer)
        return Cache(heads, written.op.entry(written), (part,)), ()
    keys, values = (array.op for array in source.inputs[:2])
    assert isinstance(keys, ops.Input) and isinstance(values, ops.Input)
    length = 0 if keys.grows else source.inputs[0].shape[1]
    callers = CallerCache(fusion.array(keys), fusion.array(values), length)
    return Cache(heads, CacheEntry(size), callers=callers), source.inputs[2:]
