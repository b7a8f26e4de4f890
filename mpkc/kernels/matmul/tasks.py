"""`epilogue(matrix @ operand)` for one row and for a batch, and what the matmuls of all entry points share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from mpkc.ir.formula import Accumulator, Formula, ReadBuffer, count_loads
from mpkc.ir.rows import BATCH_ROWS
from mpkc.ir.stages import THREADS, WARPS, Costs, Stage, totals_bytes
from mpkc.ir.storage import Access, BufferRef, WeightRef
from runtime_loader.weights.layout import TILE_ROWS, Encoding, ceil_div, padded_columns, round_up

MAX_WAYS = 2
"""A thread holds the sums of two tiles in a `wgmma`."""


def batch_tiles(encoding: Encoding, movable_registers: bool) -> int:
    """Whole slots of the ring, and as many as the registers hold."""
    return round_up(6 if movable_registers else 4, encoding.slot_strips)


@dataclass(frozen=True, kw_only=True)
class MatmulBase(Stage):
    """A unit is 8 outputs, and so one tile from each of the interleaved `ways`."""

    matrix: WeightRef
    encoding: Encoding
    ways: int
    heads: int = 1
    """The outputs come in this many equal parts, each with a vector of the operand. A task stays within one."""
    operand: Formula
    epilogue: Formula
    output: BufferRef

    @property
    def units(self) -> int:
        return ceil_div(self.epilogue.vectors, TILE_ROWS)

    @property
    def section_units(self) -> int:
        return self.units // self.heads

    def head_of(self, unit: int) -> int:
        return unit * self.heads // self.units

    def outputs(self, first: int, count: int) -> tuple[int, int]:
        return first * TILE_ROWS, min((first + count) * TILE_ROWS, self.epilogue.vectors)

    def touches(self, first: int, count: int, variant: int) -> list[Access]:
        start, stop = self.outputs(first, count)
        written = Access(self.output, ((start, stop),), writes=True)
        operand = self.operand.reads(self.head_of(first), 1) if self.heads > 1 else self.operand.all_reads
        return [*operand, *self.epilogue.reads(start, stop - start), written]

    def streamed_bytes(self, first: int, count: int, position: int) -> int:
        return count * self.ways * self.encoding.tile_bytes(self.operand.size)

    @property
    def slot_bytes(self) -> int:
        """As many weights as four or two slots of BF16, and their scales."""
        return self.encoding.slot_strips * WARPS * self.encoding.strip_bytes

    def constants(self, movable_registers: bool = True) -> dict[str, object]:
        """The device's sums lack the format's headroom, so its epilogue puts that back."""
        headroom = self.encoding.format.headroom
        steps = (replace(x, factor=headroom) if isinstance(x, Accumulator) else x for x in self.epilogue.instructions)
        return super().constants(movable_registers) | {"epilogue": replace(self.epilogue, instructions=tuple(steps))}


@dataclass(frozen=True, kw_only=True)
class SingleMatmulBase(MatmulBase):
    """For one row. Every task computes the operand for itself, in shared memory."""

    tiles: int = 0
    """The plan's choice for `held_strips`, or 0."""

    def held_strips(self, movable_registers: bool) -> int:
        """How many strips of weights a warp holds in registers at once. They come in whole slots."""
        return self.tiles or max(4 if movable_registers else 2, self.encoding.slot_strips)

    @property
    def scratch_bytes(self) -> int:
        partial_sums = 4 * 32 * WARPS * TILE_ROWS
        return 2 * padded_columns(self.operand.size) + partial_sums + totals_bytes(self.operand)

    def constants(self, movable_registers: bool = True) -> dict[str, object]:
        return super().constants(movable_registers) | {"held_strips": self.held_strips(movable_registers)}

    def work_seconds(self, costs: Costs) -> float:
        return costs.sweep_seconds(self.operand, THREADS) + len(self.epilogue.instructions) * costs.INSTRUCTION_SECONDS


@dataclass(frozen=True, kw_only=True)
class Matmul(SingleMatmulBase):
    header = "matmul/matmul.cuh"

    def options(self, sms: int) -> dict[str, Sequence[int]]:
        return {"tasks": range(1, sms + 1), "tiles": (2, 4, 6) if self.encoding.slot_strips == 1 else (4, 8, 12)}


@dataclass(frozen=True, kw_only=True)
class ManyRowMatmulBase(MatmulBase):
    """Many rows would not fit shared memory, so the operand is a plain read of a buffer in the operand layout."""

    @cached_property
    def source(self) -> BufferRef:
        (read,) = self.operand.instructions
        assert isinstance(read, ReadBuffer)
        return read.ref

    def constants(self, movable_registers: bool = True) -> dict[str, object]:
        return super().constants(movable_registers) | {
            "operand": self.source,
            "columns": self.operand.size,
        }

    def work_seconds(self, costs: Costs) -> float:
        work, turns = self.epilogue.work_of_pass(0), ceil_div(self.busy_tasks(costs.sms, costs.position), costs.sms)
        outputs = ceil_div(self.rows.count * self.epilogue.vectors, costs.sms * THREADS)
        return turns * count_loads(work) * costs.LOAD_SECONDS + outputs * len(work) * costs.INSTRUCTION_SECONDS


@dataclass(frozen=True, kw_only=True)
class BatchMatmulBase(ManyRowMatmulBase):
    tiles: int
    """How many tiles a task multiplies at once."""

    @property
    def scratch_bytes(self) -> int:
        return 4 * self.tiles * WARPS * BATCH_ROWS * TILE_ROWS


@dataclass(frozen=True, kw_only=True)
class BatchMatmul(BatchMatmulBase):
    header = "matmul/batch_matmul.cuh"

    def options(self, sms: int) -> dict[str, Sequence[int]]:
        return {"tasks": range(1, sms + 1), "tiles": (4, 6, 8)}
