"""Packs quantized weights. The codes go to the GPU as they are stored, with tables that say where each one is."""

from dataclasses import dataclass

import numpy as np

from runtime_loader.artifact.manifest import PackStep
from runtime_loader.checkpoint import Checkpoint
from runtime_loader.cuda.device import argument
from runtime_loader.cuda.rank import Rank
from runtime_loader.cuda.staging import THREADS, Staging, pieces_of
from runtime_loader.errors import MpkcError
from runtime_loader.weights.codes import Codes, Offsets
from runtime_loader.weights.layout import Shard, ceil_div, round_up
from runtime_loader.weights.origins import Origin

_NONE = 0xFFFFFFFF
"""In a table of `mpkc_pack_codes`: padding."""


@dataclass(frozen=True)
class _Staged:
    """A piece on the GPU, with the offsets of its rows and of its columns, and each column's group."""

    codes: int
    bits: int
    scales: int
    zeros: int
    scales_in_row: int
    of_rows: Offsets
    of_columns: Offsets
    groups: np.ndarray


class CodePacker:
    def __init__(self, rank: Rank, staging: Staging, checkpoint: Checkpoint | None) -> None:
        self._rank, self._staging, self._checkpoint = rank, staging, checkpoint
        self._orders: dict[int, np.ndarray] = {}

    def pack(self, step: PackStep, origin: Origin, offset: int) -> None:
        pieces, columns = pieces_of(step, self._rank.number)
        checkpoint, weights = self._checkpoint, self._rank.bound["weights"]
        stored = origin.read_codes(checkpoint) if checkpoint and origin.stored_scheme else None
        order = np.arange(columns.stop - columns.start)
        if step.encoding.reordered:
            order = np.argsort(stored[0].groups, kind="stable") if stored else order
            self._put_order(order, weights + offset - step.offset + step.order_offset, origin)
        for rows in pieces:
            if stored:
                staged = self._stage(stored[0], stored[1][rows.start : rows.stop], columns)
            else:
                staged = self._quantize(origin, rows, columns)
            self._lay_out(
                staged, step, order, columns.at, weights + offset, step.first_row + rows.start - pieces[0].start
            )

    def _put_order(self, order: np.ndarray, address: int, origin: Origin) -> None:
        if not np.array_equal(self._orders.setdefault(address, order), order):
            raise MpkcError(
                f"The g_idx of {origin.name!r} differs from that of a matrix with the same input, which is not "
                "supported. Use a checkpoint without desc_act."
            )
        self._rank.device.upload(address, np.argsort(order).astype(np.uint32))

    def _stage(self, codes: Codes, rows: range, columns: Shard) -> _Staged:
        piece, of_rows, of_columns = codes.packing.piece(codes.tensor, rows, range(columns.start, columns.stop))
        put, part = self._staging.put, slice(rows.start, rows.stop)
        return _Staged(
            codes=put("codes", piece),
            bits=4 if codes.packing.words_along else 8,
            scales=put("scales", codes.scales[part]),
            zeros=0 if codes.zeros is None else put("zeros", codes.zeros[part]),
            scales_in_row=codes.scales.shape[1],
            of_rows=of_rows,
            of_columns=of_columns,
            groups=codes.groups[columns.start : columns.stop],
        )

    def _quantize(self, origin: Origin, rows: range, columns: Shard) -> _Staged:
        """Takes whole groups, so that a shard has the same codes as the whole matrix."""
        assert origin.scheme is not None
        staging, group = self._staging, origin.scheme.for_floats.group
        whole = Shard(columns.start // group * group, min(round_up(columns.stop, group), origin.shape[1]))
        tensor = origin.read_floats(self._checkpoint) if self._checkpoint else None
        source, source_type = staging.put_floats(origin, tensor, rows, whole)
        width, own = whole.stop - whole.start, np.arange(columns.start, columns.stop, dtype=np.uint32) - whole.start
        count = ceil_div(width, group)
        codes, scales = staging.reserve("codes", len(rows) * width), staging.reserve("scales", 4 * len(rows) * count)
        zeros = staging.reserve("zeros", len(rows) * count) if origin.scheme.code == "int4" else 0
        job = argument(source, codes, scales, zeros, source_type, width, group)
        staging.device.launch("mpkc_quantize", len(rows), THREADS, job)
        return _Staged(codes, 8, scales, zeros, count, np.arange(len(rows), dtype=np.uint32) * width, own, own // group)

    def _lay_out(
        self, staged: _Staged, step: PackStep, order: np.ndarray, at: int, target: int, first_row: int
    ) -> None:
        group = step.encoding.group
        padding = at, -(at + len(order)) % group
        of_columns = np.pad(staged.of_columns[order], padding, constant_values=_NONE)
        groups = np.pad(staged.groups[order].astype(np.uint32), padding, constant_values=_NONE)[::group]
        tables = self._staging.put("tables", np.concatenate([staged.of_rows, of_columns, groups]))
        rows, strip_bytes = len(staged.of_rows), step.encoding.strip_bytes
        job = argument(
            *(
                staged.codes,
                staged.scales,
                staged.zeros,
                tables,
                tables + 4 * rows,
                tables + 4 * (rows + len(of_columns)),
            ),
            *(target, step.tile_stride, staged.bits, staged.scales_in_row, len(groups), group, strip_bytes, first_row),
        )
        self._staging.device.launch("mpkc_pack_codes", rows, THREADS, job)
