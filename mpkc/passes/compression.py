"""Gives the BF16 matrices of matmuls the lossless format of 12 bits.

It comes after every choice that affects a sum, so the logits keep their bits and a tuning fits either way.
"""

from dataclasses import replace

from mpkc.ir.stages import Stage, StageGraph
from mpkc.kernels.matmul.tasks import MatmulBase
from mpkc.targets.target import Target
from runtime_loader.weights.layout import BF12, BF16


def compress(graph: StageGraph, target: Target) -> StageGraph:
    if not target.compress:
        return graph
    numbers = {
        stage.matrix.weight for stage in graph.stages if isinstance(stage, MatmulBase) and stage.encoding == BF16
    }

    def compressed(stage: Stage) -> Stage:
        return replace(stage, encoding=BF12) if isinstance(stage, MatmulBase) and stage.encoding == BF16 else stage

    weights = tuple(
        replace(weight, compressed=weight.compressed or n in numbers) for n, weight in enumerate(graph.weights)
    )
    return replace(graph, stages=tuple(map(compressed, graph.stages)), weights=weights)
