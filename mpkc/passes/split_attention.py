"""Lets attention spread over all SMs: each group of heads may split its cache, and a new stage merges the splits."""

from dataclasses import replace
from math import gcd

from mpkc.ir.stages import Stage, StageGraph
from mpkc.ir.storage import Buffer, BufferRef
from mpkc.kernels.attention.tasks import Attend, Merge
from mpkc.targets.target import Target


def split_attention(graph: StageGraph, target: Target) -> StageGraph:
    stages: list[Stage] = []
    buffers = list(graph.buffers)
    for stage in graph.stages:
        if not isinstance(stage, Attend):
            stages.append(stage)
            continue
        heads, most = stage.queries.vectors, max(1, target.sms // stage.groups)
        # Rows that are not split keep as many SMs busy as there are rows, so more rows can each stay whole for longer.
        whole_bytes = target.max_unsplit_cache_bytes * (1 + graph.rows.count // 4)
        pieces = max(1, whole_bytes // (stage.cache.piece_tokens * stage.cache.token_bytes))
        # The caller's caches all have one length, so the fewest splits that load the SMs evenly are enough.
        usual = most // gcd(most, graph.rows.count) if stage.cache.given else most
        stage = replace(stage, max_splits=most, splits=min(most, stage.splits or usual), max_unsplit_pieces=pieces)
        if stage.variant(max(stage.telling_positions())) == 1:
            stages.append(replace(stage, splits=1))
            continue
        records = BufferRef(len(buffers), stage.output.version)
        buffers.append(Buffer("records", heads * stage.splits * stage.record_size, stage.segment))
        shared = ("segment", "rows", "cache", "window", "max_splits", "splits", "max_unsplit_pieces", "output")
        merge = Merge(name="merge", heads=heads, records=records, **{name: getattr(stage, name) for name in shared})
        stages += [replace(stage, records=records), merge]
    return replace(graph, stages=tuple(stages), buffers=tuple(buffers))
