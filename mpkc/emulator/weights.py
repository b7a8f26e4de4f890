"""The emulator's copy of the weights: rounded as the pack kernel rounds them, then kept in FP32."""

from collections.abc import Sequence
from itertools import product

import ml_dtypes
import numpy as np

from mpkc.ir.ops import Weight
from mpkc.ir.storage import PackedWeight
from runtime_loader.checkpoint import Checkpoint
from runtime_loader.scheduling.backend import Floats
from runtime_loader.weights.new_tensors import Update


def convert(weight: PackedWeight, layer: int, expert: int, checkpoint: Checkpoint | None, ranks: int) -> list[Floats]:
    """What each rank holds."""
    tensors = [(part, part.origin.at(layer, expert).values(checkpoint)) for part in weight.parts]
    return [_laid_out(weight, [_shard(part, tensor, rank) for part, tensor in tensors]) for rank in range(ranks)]


def replace_weights(weights: Sequence[PackedWeight], ranks: Sequence[list[list[Floats]]], update: Update) -> None:
    """`ranks` has each rank's `Resident.weights`. All new copies are made before any takes the place of an old one."""
    update.check_ties()
    replacements = []
    for number, weight in enumerate(weights):
        for copy, (layer, expert) in enumerate(product(weight.layers, range(weight.experts))):
            origins = [part.origin.at(layer, expert) for part in weight.parts]
            tensors = [origin.values(update) if update.replaces(origin) else None for origin in origins]
            for rank, held in enumerate(ranks) if any(tensor is not None for tensor in tensors) else ():
                parts = [
                    old if tensor is None else _shard(part, tensor, rank)
                    for part, old, tensor in zip(
                        weight.parts, _parts_of(weight, held[number][copy]), tensors, strict=True
                    )
                ]
                replacements.append((held[number], copy, _laid_out(weight, parts)))
    for copies, copy, values in replacements:
        copies[copy] = values


def _parts_of(weight: PackedWeight, held: Floats) -> list[Floats]:
    """Undoes `_laid_out`."""
    if weight.layout == "vector":
        return [held]
    return np.split(
        held.reshape(-1, weight.columns), np.cumsum([part.shape[0] for part in weight.parts[:-1]], dtype=int)
    )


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
