"""The emulator's copy of the weights: rounded as the pack kernel rounds them, then kept in FP32."""

import ml_dtypes
import numpy as np

from mpkc.ir.ops import Weight
from mpkc.ir.storage import PackedWeight
from runtime_loader.checkpoint import Checkpoint
from runtime_loader.scheduling.backend import Floats


def convert(weight: PackedWeight, layer: int, expert: int, checkpoint: Checkpoint | None, ranks: int) -> list[Floats]:
    """What each rank holds."""
    tensors = [(part, part.origin.at(layer, expert).values(checkpoint)) for part in weight.parts]
    return [_laid_out(weight, [_shard(part, tensor, rank) for part, tensor in tensors]) for rank in range(ranks)]


def _shard(part: Weight, tensor: np.ndarray, rank: int) -> np.ndarray:
    if part.shards is None:
        return tensor
    axis, span, own = part.shards.axis, part.shards.spans[rank], np.zeros(part.shape, tensor.dtype)
    own.swapaxes(0, axis)[span.at :][: span.stop - span.start] = tensor.swapaxes(0, axis)[span.start : span.stop]
    return own


def _laid_out(weight: PackedWeight, parts: list[np.ndarray]) -> Floats:
    if weight.layout == "vector":
        return parts[0].astype(np.float32).ravel()
    rows = np.concatenate([part.astype(ml_dtypes.bfloat16, copy=False) for part in parts]).astype(np.float32)
    return rows.reshape(len(parts) if weight.interleaved else 1, -1, weight.columns)
