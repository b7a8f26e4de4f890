"""A model's prefill is run only for the KV cache that it fills, so the stages that do not lead to one are dropped."""

from dataclasses import replace

from mpkc.ir.stages import StageGraph
from mpkc.kernels.attention.prefill import Append
from mpkc.targets.target import Target


def prune_prefill(graph: StageGraph, target: Target) -> StageGraph:
    if graph.rows.kind != "prefill" or graph.arrays:
        return graph
    touched = [stage.accesses(0, 1, 0) for stage in graph.stages]
    needed = {number for number, stage in enumerate(graph.stages) if isinstance(stage, Append)}
    while True:
        read = {access.ref.buffer for number in needed for access in touched[number] if not access.writes}
        writers = {n for n, accesses in enumerate(touched) if any(a.writes and a.ref.buffer in read for a in accesses)}
        if writers <= needed:
            return replace(graph, stages=tuple(graph.stages[number] for number in sorted(needed)))
        needed |= writers
