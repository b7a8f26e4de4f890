"""Lets attention spread over all SMs. A stage that splits brings the stage that merges its parts."""

from dataclasses import replace

from mpkc.ir.stages import StageGraph
from mpkc.ir.storage import Buffer
from mpkc.targets.target import Target


def split_attention(graph: StageGraph, target: Target) -> StageGraph:
    buffers = list(graph.buffers)

    def add_buffer(buffer: Buffer) -> int:
        buffers.append(buffer)
        return len(buffers) - 1

    stages = [x for stage in graph.stages for x in stage.split(target.sms, target.max_unsplit_cache_bytes, add_buffer)]
    return replace(graph, stages=tuple(stages), buffers=tuple(buffers))
