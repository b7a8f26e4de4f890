"""Whether a build compresses its weights, unless it is told. The limits come from docs/performance.md."""

from math import prod

from mpkc.ir import ops
from mpkc.ir.graph import Graph
from mpkc.targets.target import Target

_FEWEST_BYTES = {1: 1_000_000_000, 16: 2_000_000_000, 64: 6_000_000_000}
"""For up to so many sequences: the BF16 that a step must read on each GPU, for its time to follow its bytes."""


def pays_to_compress(graph: Graph, target: Target) -> bool:
    """Only where it is known to: on Hopper, and without quantized weights, which are bound by their decoding."""
    matmuls = [(value.op, value.iterations) for value in graph.values if isinstance(value.op, ops.MatMul)]
    if not target.wgmma or any(weight.scheme for op, _ in matmuls for weight in op.weights):
        return False
    size = 2 * sum(prod(weight.shape) * max(1, op.choices) * runs for op, runs in matmuls for weight in op.weights)
    rows = max(target.max_batch, 1 + graph.drafter.rules.tokens if graph.drafter else 1)
    return any(rows <= most and size >= fewest * target.gpus for most, fewest in _FEWEST_BYTES.items())
