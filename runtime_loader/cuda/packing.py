"""Follows the manifest's pack steps."""

from collections.abc import Sequence
from math import prod

from runtime_loader.artifact.manifest import Kernel, PackStep
from runtime_loader.checkpoint import Checkpoint
from runtime_loader.cuda.device import argument
from runtime_loader.cuda.packing_codes import CodePacker
from runtime_loader.cuda.rank import Rank
from runtime_loader.cuda.staging import STAGING_BYTES, THREADS, Staging, pieces_of
from runtime_loader.cuda.structs import Struct
from runtime_loader.support.progress import byte_progress
from runtime_loader.weights.layout import CODE_BITS
from runtime_loader.weights.origins import Origin


def pack_weights(ranks: Sequence[Rank], kernel: Kernel, checkpoint: Checkpoint | None) -> None:
    """The ranks' weights are zeros, which stay as padding. With no checkpoint, the weights are random."""
    largest = max((4 * prod(step.origin.shape) for step in kernel.pack_steps), default=0)
    widest = max((4 * step.origin.shape[-1] for step in kernel.pack_steps), default=0)
    stagings = [Staging(rank.device) for rank in ranks]
    for staging in stagings:
        staging.reserve("floats", max(widest, min(largest, STAGING_BYTES)))
    code_packers = [CodePacker(rank, staging, checkpoint) for rank, staging in zip(ranks, stagings, strict=True)]
    with byte_progress(
        "Loading weights", sum(_bytes_of(step) * step.copies * step.experts for step in kernel.pack_steps)
    ) as advance:
        for step in kernel.pack_steps:
            for origin, offset in step.placements():
                # Rank by rank within a tensor, whose pages the system then still has at hand.
                for rank in ranks:
                    if origin.scheme:
                        code_packers[rank.number].pack(step, origin, offset)
                    else:
                        _pack_floats(rank, stagings[rank.number], step, origin, checkpoint, offset)
                advance(_bytes_of(step))
    for staging in stagings:
        staging.close()


def _bytes_of(step: PackStep) -> int:
    return prod(step.origin.shape) * CODE_BITS[step.encoding.code] // 8


def _pack_floats(
    rank: Rank, staging: Staging, step: PackStep, origin: Origin, checkpoint: Checkpoint | None, offset: int
) -> None:
    tensor = origin.read_floats(checkpoint).reshape(-1, origin.shape[-1]) if checkpoint else None
    pieces, columns = pieces_of(step, rank.number)
    for rows in pieces:
        source, source_type = staging.put_floats(origin, tensor, rows, columns)
        width, first_row = columns.at + columns.stop - columns.start, step.first_row + rows.start - pieces[0].start
        job = argument(source, rank.bound["weights"] + offset, source_type, width, first_row, step.tile_stride)
        rank.device.launch("mpkc_pack", len(rows), THREADS, job)


PACK_STRUCTS: list[Struct] = []
"""The arguments of the kernels that pack weights."""
