"""Follows the manifest's pack steps: stages each weight on the GPU, where a kernel of the cubin lays it out.

Artifacts carry their own pack kernels, so the names of those and the byte layouts of their arguments cannot change.
"""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from math import prod

import numpy as np

from runtime_loader.artifact.manifest import Kernel, PackStep
from runtime_loader.checkpoint import Checkpoint
from runtime_loader.cuda.rank import Rank
from runtime_loader.cuda.spills import SPILLS_JOB, SpillPool
from runtime_loader.cuda.staging import (
    CHECK_JOB,
    GATHER_JOB,
    RANDOM_COLUMNS_JOB,
    RANDOM_JOB,
    STAGING_BYTES,
    THREADS,
    Staging,
)
from runtime_loader.cuda.structs import Struct
from runtime_loader.errors import MpkcError
from runtime_loader.support.progress import byte_progress
from runtime_loader.weights.codes import Codes, Offsets, as_slice
from runtime_loader.weights.dlpack import Array
from runtime_loader.weights.formats import QuantizedFormat, quantized_formats
from runtime_loader.weights.formats.bf12 import SPILL_BYTES
from runtime_loader.weights.layout import BF12, STRIP_COLUMNS, TILE_ROWS, Encoding, Shard, ceil_div, round_up
from runtime_loader.weights.origins import Origin

PACK_JOB = Struct(
    "PackJob",
    source="const void*",  # [row, column], with a row for each block.
    target="char*",
    source_type="u64",
    columns="u64",
    first_row="u64",  # The target's row for the first block.
    tile_stride="u64",  # In bytes, or 0 for the vector layout.
)
COMPRESS_JOB = Struct("CompressJob", rows=PACK_JOB, count="u64", matrix_columns="u64", spills="struct Spills*")
QUANTIZE_JOB = Struct(
    "QuantizeJob",
    source="const void*",  # [row, column], with a row for each block.
    codes="unsigned char*",  # [row, column], each in whole bytes.
    scales="float*",  # [row, group], in the format's `scale_type`.
    extras="unsigned char*",  # Zero points as [row, group], an FP32 global scale for each row, or null.
    source_type="u32",
    packer="u32",  # An index into MPKC_PACKERS.
    columns="u64",
    group="u64",
)
CODES_JOB = Struct(
    "CodesJob",
    codes="const unsigned char*",
    scales="const float*",  # [row, scales_in_row], in the format's `scale_type`.
    extras="const unsigned char*",  # Zero points as [row, scales_in_row], an FP32 global scale for each row, or null.
    # Three tables let one kernel read every container. In them, ~0 marks padding.
    row_offsets="const u32*",  # One for each block.
    column_offsets="const u32*",  # One for each column of the target. With a row's offset, it gives a code's place.
    scale_columns="const u32*",  # For each group of the target, its column in `scales`.
    target="char*",
    tile_stride="u64",
    source_bits="u32",  # The size of a code in `codes`.
    packer="u32",  # An index into MPKC_PACKERS.
    scales_in_row="u64",
    groups="u64",
    group="u64",
    strip_bytes="u64",
    first_row="u64",  # The target's row for the first block.
)
READ_JOB = Struct("ReadJob", source="const char*", sink="u32*")
PACK_STRUCTS = [PACK_JOB, COMPRESS_JOB, QUANTIZE_JOB, CODES_JOB, RANDOM_JOB, RANDOM_COLUMNS_JOB, READ_JOB]
PACK_STRUCTS += [GATHER_JOB, CHECK_JOB, SPILLS_JOB]

_StoredCodes = tuple[Codes, range]

_PADDING = 0xFFFFFFFF
_MOST_SPILLED = 0.02

logger = logging.getLogger("mpkc")


def pack_declarations(encodings: Iterable[Encoding]) -> list[str]:
    """The C++ that the pack kernels need in a cubin whose weights have these encodings."""
    packers = ", ".join(each.packer_type for each in _quantized_among(encodings))
    return [*(struct.declaration for struct in PACK_STRUCTS), f"#define MPKC_PACKERS {packers}"]


def _quantized_among(encodings: Iterable[Encoding]) -> list[QuantizedFormat]:
    """The compiler and the loader both number a cubin's packers by this list, which is sorted by name."""
    names = {encoding.code for encoding in encodings}
    return [each for name, each in quantized_formats().items() if name in names]


def pack_weights(ranks: Sequence[Rank], kernel: Kernel, checkpoint: Checkpoint | None) -> None:
    """The ranks' weight buffers must hold zeros, which stay as padding. With no checkpoint, the weights are random."""
    steps = kernel.pack_steps
    for rank in ranks if any(step.encoding == BF12 for step in steps) else ():
        rank.spills = SpillPool(rank.device, rank.bound["weights"])
    total = sum(_bytes_of(step) * step.copies * step.experts for step in steps)
    with ExitStack() as stack, byte_progress("Loading weights", total) as advance:
        packers = [RankPacker(rank, kernel, stack.enter_context(Staging(rank.device))) for rank in ranks]
        for step in steps:
            for origin, offset in step.placements():
                read = origin.read_codes if origin.stored_scheme else origin.read_matrix
                source = read(checkpoint) if checkpoint else None
                # All ranks take a tensor in turn, while the system still has its pages cached.
                for packer in packers:
                    packer.pack(step, origin, offset, source)
                advance(_bytes_of(step))
    spills = sum(rank.spills.used for rank in ranks if rank.spills)
    if strips := sum(packer.compressed_strips for packer in packers):
        bits = 8 * (BF12.strip_bytes + SPILL_BYTES * spills / strips) / (TILE_ROWS * STRIP_COLUMNS)
        logger.info("Compressed to %.3f bits a weight", bits)
    if spills > _MOST_SPILLED * strips:
        logger.warning(
            "These weights compress badly: %.0f%% of them take 16 bits, and are slow to read. Their results are still "
            "exact. A build with --no-compress is likely to be faster.",
            100 * spills / strips,
        )


def compressed_tiles(rank: Rank, kernel: Kernel) -> Iterator[dict[str, int]]:
    """Where each compressed matrix of a rank is, by the first fields of `SPILLS_JOB`."""
    for step in kernel.pack_steps:
        if step.encoding == BF12 and (rows := sum(map(len, _pieces_of(step, rank.number)[0]))):
            start = rank.bound["weights"] + step.first_row // TILE_ROWS * step.tile_stride
            tiles, strips = _strips_of(step.first_row, rows, 1), ceil_div(step.columns, STRIP_COLUMNS)
            for _, offset in step.placements():
                yield {"first_tile": start + offset, "tile_stride": step.tile_stride, "tiles": tiles, "strips": strips}


def _strips_of(first_row: int, rows: int, columns: int) -> int:
    return ceil_div(first_row % TILE_ROWS + rows, TILE_ROWS) * ceil_div(columns, STRIP_COLUMNS)


def _bytes_of(step: PackStep) -> int:
    return prod(step.origin.shape) * step.encoding.bits // 8


@dataclass(frozen=True)
class _StagedCodes:
    """Some rows of a quantized matrix on the GPU, and the tables that say where their codes and scales are."""

    fields: dict[str, int]
    """The fields of `CODES_JOB` that describe the staged buffers."""
    row_offsets: Offsets
    column_offsets: Offsets
    column_groups: np.ndarray


class RankPacker:
    def __init__(self, rank: Rank, kernel: Kernel, staging: Staging) -> None:
        self.rank, self.staging, self.compressed_strips, steps = rank, staging, 0, kernel.pack_steps
        self._packers = _quantized_among(step.encoding for step in steps)
        self._orders: dict[int, np.ndarray] = {}
        largest = max((4 * prod(step.origin.shape) for step in steps), default=0)
        widest = max((4 * step.origin.shape[-1] for step in steps), default=0)
        self.staging.reserve("floats", max(widest, min(largest, STAGING_BYTES)))

    def pack(self, step: PackStep, origin: Origin, offset: int, source: Array | _StoredCodes | None) -> None:
        """`source` is a matrix of floats, a checkpoint's codes, or None for random weights."""
        if origin.scheme:
            self._pack_codes(step, origin, offset, source)
        else:
            assert not isinstance(source, tuple)
            self._pack_floats(step, origin, offset, source)

    def put_floats(self, origin: Origin, matrix: Array | None, rows: range, columns: Shard) -> dict[str, int]:
        return self.staging.put_floats(origin, matrix, rows, columns)

    def write(self, kernel: str, blocks: int, job: bytes) -> None:
        """This and `compress` are the only methods that change weights."""
        self.rank.device.launch(kernel, blocks, THREADS, job)

    def compress(self, fields: dict[str, int], rows: int, columns: int) -> None:
        assert self.rank.spills
        self.rank.spills.fill(lambda: self.launch_compress(fields, rows, columns, self.rank.bound["weights"]))
        self.compressed_strips += _strips_of(fields["first_row"], rows, columns)

    def launch_compress(self, fields: dict[str, int], rows: int, columns: int, spills: int) -> None:
        job = COMPRESS_JOB.pack(rows=PACK_JOB.record(fields), count=rows, matrix_columns=columns, spills=spills)
        warps = _strips_of(fields["first_row"], rows, columns)
        self.rank.device.launch("mpkc_compress", ceil_div(32 * warps, THREADS), THREADS, job)

    def _pack_floats(self, step: PackStep, origin: Origin, offset: int, matrix: Array | None) -> None:
        pieces, columns = _pieces_of(step, self.rank.number)
        for rows in pieces:
            fields = self.put_floats(origin, matrix, rows, columns) | {
                "target": self.rank.bound["weights"] + offset,
                "columns": columns.at + columns.stop - columns.start,
                "first_row": step.first_row + rows.start - pieces[0].start,
                "tile_stride": step.tile_stride,
            }
            if step.encoding == BF12:
                self.compress(fields, len(rows), step.columns)
            else:
                self.write("mpkc_pack", len(rows), PACK_JOB.pack(**fields))

    def _pack_codes(self, step: PackStep, origin: Origin, offset: int, source: Array | _StoredCodes | None) -> None:
        """A checkpoint's codes go to the GPU as they are stored. Floats go there too, and are quantized there."""
        pieces, columns = _pieces_of(step, self.rank.number)
        target, order = self.rank.bound["weights"] + offset, np.arange(columns.stop - columns.start)
        if step.encoding.reordered:
            order = np.argsort(source[0].groups, kind="stable") if isinstance(source, tuple) else order
            self._put_order(order, target - step.offset + step.order_offset, origin)
        for rows in pieces:
            if isinstance(source, tuple):
                staged = self._stage(source[0], source[1][rows.start : rows.stop], columns)
            else:
                staged = self._quantize(origin, source, rows, columns)
            self._lay_out(staged, step, order, columns.at, target, step.first_row + rows.start - pieces[0].start)

    def _put_order(self, order: np.ndarray, address: int, origin: Origin) -> None:
        if not np.array_equal(self._orders.setdefault(address, order), order):
            raise MpkcError(
                f"The g_idx of {origin.name!r} differs from that of a matrix with the same input, which is not "
                "supported. Use a checkpoint without desc_act."
            )
        self.rank.device.upload(address, np.argsort(order).astype(np.uint32))

    def _stage(self, codes: Codes, rows: range, columns: Shard) -> _StagedCodes:
        piece, row_offsets, column_offsets = codes.packing.piece(codes.tensor, rows, range(columns.start, columns.stop))
        put, part = self.staging.put, as_slice(rows)
        extras = codes.global_scales if codes.format.has_global_scales else codes.zeros
        fields = {
            "codes": put("codes", piece),
            "scales": put("scales", codes.scales[part]),
            "extras": 0 if extras is None else put("extras", extras[part]),
            "packer": self._packers.index(codes.format),
            "source_bits": 4 if codes.packing.words_along else 8 * piece.itemsize,
            "scales_in_row": codes.scales.shape[1],
        }
        return _StagedCodes(fields, row_offsets, column_offsets, codes.groups[columns.start : columns.stop])

    def _quantize(self, origin: Origin, matrix: Array | None, rows: range, columns: Shard) -> _StagedCodes:
        """Quantizes all that shares a scale, so that a shard gets the same codes as the whole matrix would."""
        assert origin.scheme is not None
        format, group, reserve = origin.scheme.format, origin.scheme.group_at_load, self.staging.reserve
        shared = origin.shape[1] if format.has_global_scales else group
        whole = Shard(columns.start // shared * shared, min(round_up(columns.stop, shared), origin.shape[1]))
        source, width = self.put_floats(origin, matrix, rows, whole), whole.stop - whole.start
        groups, code_bytes = ceil_div(width, group), ceil_div(format.bits, 8)
        extra_bytes = 4 if format.has_global_scales else groups if format.has_zero_points else 0
        fields = {
            "codes": reserve("codes", len(rows) * width * code_bytes),
            "scales": reserve("scales", 4 * len(rows) * groups),
            "extras": reserve("extras", len(rows) * extra_bytes) if extra_bytes else 0,
            "packer": self._packers.index(format),
            "source_bits": 8 * code_bytes,
            "scales_in_row": groups,
        }
        job = QUANTIZE_JOB.pack(**source, **fields, columns=width, group=group)
        self.rank.device.launch("mpkc_quantize", len(rows), THREADS, job)
        own = np.arange(columns.start, columns.stop, dtype=np.uint32) - whole.start
        return _StagedCodes(fields, np.arange(len(rows), dtype=np.uint32) * width, own, own // group)

    def _lay_out(
        self, staged: _StagedCodes, step: PackStep, order: np.ndarray, at: int, target: int, first_row: int
    ) -> None:
        """The target's columns are `at` of padding, the staged ones in `order`, and padding to a whole strip."""
        rows, group, padding = len(staged.row_offsets), step.encoding.group, (at, -(at + len(order)) % STRIP_COLUMNS)
        column_offsets = np.pad(staged.column_offsets[order], padding, constant_values=_PADDING)
        groups = np.pad(staged.column_groups[order].astype(np.uint32), padding, constant_values=_PADDING)[::group]
        tables = self.staging.put("tables", np.concatenate([staged.row_offsets, column_offsets, groups]))
        job = CODES_JOB.pack(
            **staged.fields,
            row_offsets=tables,
            column_offsets=tables + 4 * rows,
            scale_columns=tables + 4 * (rows + len(column_offsets)),
            target=target,
            tile_stride=step.tile_stride,
            groups=len(groups),
            group=group,
            strip_bytes=step.encoding.strip_bytes,
            first_row=first_row,
        )
        self.write("mpkc_pack_codes", rows, job)


def _pieces_of(step: PackStep, rank: int) -> tuple[list[range], Shard]:
    """A rank's rows of the weight seen as a matrix, cut into pieces that fit the staging buffer, and its columns."""
    shape = step.origin.shape
    rows, columns = range(prod(shape[:-1])), Shard(0, shape[-1])
    if step.shards and step.shards.axis == len(shape) - 1:
        columns = step.shards.spans[rank]
    elif step.shards:
        shard, rows_in_each = step.shards.spans[rank], len(rows) // shape[0]
        rows = rows[shard.start * rows_in_each : shard.stop * rows_in_each]
    if columns.start == columns.stop:
        return [], columns
    at_once = max(1, STAGING_BYTES // (4 * (columns.at + columns.stop - columns.start)))
    return [rows[start : start + at_once] for start in range(0, len(rows), at_once)], columns
