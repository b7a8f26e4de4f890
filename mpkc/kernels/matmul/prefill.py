"""`epilogue(matrix @ operand)` for a prefill, whose tasks divide the work by the rows that the step has."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

from mpkc.ir.rows import PREFILL_BLOCK_ROWS
from mpkc.ir.stages import SLOT_BYTES, ItemStage, RowStage, Stage
from mpkc.ir.storage import Access, Buffer, BufferRef
from mpkc.kernels.matmul.tasks import ManyRowMatmulBase, MatmulBase
from runtime_loader.weights.layout import BF16, STRIP_COLUMNS, TILE_ROWS, ceil_div, round_up

GROUP_TILES = 16
_ROW_GRAIN = 32
_CUT_COST = 6
"""Writing and adding the parts of an item takes as long as this many strips."""
_FEWEST_STRIPS, _MOST_PARTS = 2, 12
_FEWEST_OPERAND_SLOTS = 3


class Part(NamedTuple):
    """Some strips of an item."""

    item: int
    strips: range


@dataclass(frozen=True)
class Division:
    """How the tasks share a step. `Division` in division.cuh is the same rule.

    An item is a group of 16 tiles for one block of rows. The tasks take whole items in turn. If the last turn would
    leave enough of them idle, its items are laid end to end along their columns, and cut into a run for each task.
    """

    tasks: int
    strips: int
    blocks: int
    block_rows: int
    whole_items: int
    cut_items: int
    task_strips: int

    def parts(self, task: int) -> Iterator[Part]:
        yield from (Part(item, range(self.strips)) for item in range(task, self.whole_items, self.tasks))
        start, stop = (min(n * self.task_strips, self.cut_items * self.strips) for n in (task, task + 1))
        for cut in range(start // self.strips, ceil_div(stop, self.strips)) if start < stop else ():
            first = cut * self.strips
            yield Part(self.whole_items + cut, range(max(start - first, 0), min(stop - first, self.strips)))

    @property
    def partial_sums(self) -> int:
        """Task t has those of cut item i in place t + i."""
        places = self.cut_items and ceil_div(self.cut_items * self.strips, self.task_strips) + self.cut_items - 1
        return places * self.block_rows * GROUP_TILES * TILE_ROWS


@dataclass(frozen=True, kw_only=True)
class _Divided(MatmulBase):
    sms: int
    block_rows: int
    """The most in one item."""
    partials: BufferRef | None = None
    """The sums of the items that are cut, if any can be. It runs on through the rows of its buffer."""

    @property
    def groups(self) -> int:
        """The tiles of a group belong to one head, so the last group of a head may have fewer than 16."""
        return self.heads * ceil_div(self.epilogue.vectors // self.heads, GROUP_TILES * TILE_ROWS // self.ways)

    def outputs_of(self, group: int) -> range:
        (head, within), size = divmod(group, self.groups // self.heads), self.epilogue.vectors // self.heads
        start = head * size + within * GROUP_TILES * TILE_ROWS // self.ways
        return range(start, min(start + GROUP_TILES * TILE_ROWS // self.ways, (head + 1) * size))

    def division(self, rows: int) -> Division:
        strips, blocks = ceil_div(self.operand.size, STRIP_COLUMNS), ceil_div(rows, self.block_rows)
        rest = self.groups * blocks % self.sms
        task_strips = max(ceil_div(rest * strips, self.sms), _FEWEST_STRIPS, strips // _MOST_PARTS)
        cut = rest if task_strips + _CUT_COST < strips else 0
        block_rows = round_up(ceil_div(rows, blocks), _ROW_GRAIN)
        return Division(self.sms, strips, blocks, block_rows, self.groups * blocks - cut, cut, task_strips)

    def constants(self, movable_registers: bool = True) -> dict[str, object]:
        rule = {"row_grain": _ROW_GRAIN, "cut_cost": _CUT_COST, "fewest_strips": _FEWEST_STRIPS}
        rule |= {"most_parts": _MOST_PARTS, "cuts": self.partials is not None, "columns": self.operand.size}
        return super().constants(movable_registers) | rule


@dataclass(frozen=True, kw_only=True)
class PrefillMatmulBase(ItemStage, _Divided, ManyRowMatmulBase):
    """A task stores the outputs of its whole items, and leaves its parts of the others to `FinishMatmul`."""

    @property
    def section_units(self) -> int:
        return self.units

    @property
    def _most_items(self) -> int:
        return self.groups * ceil_div(self.rows.count, self.block_rows)

    def touches(self, first: int, count: int, variant: int) -> list[Access]:
        written = [Access(self.output, ((0, self.epilogue.vectors),), writes=True, scattered=True)]
        written += [Access(self.partials, ((0, 1),), writes=True, scattered=True)] if self.partials else []
        return [*self.operand.all_reads, *self.epilogue.all_reads, *written]

    def split(self, sms: int, unsplit_bytes: int, add_buffer: Callable[[Buffer], int]) -> list[Stage]:
        counts = range(_ROW_GRAIN, self.rows.count + _ROW_GRAIN, _ROW_GRAIN)
        if not (words := max(self.division(rows).partial_sums for rows in counts)):
            return [replace(self, tasks=min(self.tasks, self._most_items))]
        buffer = Buffer("partials", ceil_div(words, self.rows.count), self.segment, self.rows)
        stage = replace(self, partials=BufferRef(add_buffer(buffer), "current" if self.segment % 2 else "first"))
        shared = {x.name: getattr(stage, x.name) for x in fields(_Divided) if x.name not in ("name", "tasks")}
        return [stage, FinishMatmul(name="finish", **shared)]

    def busy_tasks(self, sms: int, position: int) -> int:
        return self._most_items

    def step_bytes(self, position: int) -> int:
        columns = self.operand.size
        operand = min(self.block_rows, self.rows.count) // TILE_ROWS * BF16.tile_bytes(columns)
        return self._most_items * (GROUP_TILES * self.encoding.tile_bytes(columns) + operand)

    def streamed_bytes(self, first: int, count: int, position: int) -> int:
        """The weights, if the step has one block of rows."""
        strips = sum(len(part.strips) for part in self.division(1).parts(first))
        return strips * GROUP_TILES * self.encoding.strip_bytes


@dataclass(frozen=True, kw_only=True)
class PrefillMatmul(PrefillMatmulBase):
    block_rows: int = PREFILL_BLOCK_ROWS

    header = "matmul/prefill_matmul.cuh"

    @property
    def uses_wgmma(self) -> bool:
        return True

    @property
    def fewest_ring_slots(self) -> int:
        """Two strips."""
        return 4

    @property
    def shared_code(self) -> Hashable:
        return self.kind, self.encoding.device_type

    @property
    def streams_operand(self) -> bool:
        return True

    @property
    def scratch_bytes(self) -> int:
        return _FEWEST_OPERAND_SLOTS * SLOT_BYTES


@dataclass(frozen=True, kw_only=True)
class MmaPrefillMatmul(PrefillMatmulBase):
    """For a GPU without `wgmma`, whose warps have to keep their operands in registers beside the sums."""

    block_rows: int = PREFILL_BLOCK_ROWS // 2

    header = "matmul/mma_prefill_matmul.cuh"

    @property
    def streamed_buffers(self) -> tuple[BufferRef, ...]:
        return (self.source,)

    @property
    def slot_bytes(self) -> int:
        return SLOT_BYTES


@dataclass(frozen=True, kw_only=True)
class FinishMatmul(RowStage, _Divided):
    """Adds up the parts of the items that were cut, in the order of their columns, and runs the epilogue on them."""

    header = "matmul/finish_matmul.cuh"

    @property
    def section_units(self) -> int:
        return self.units

    def touches(self, first: int, count: int, variant: int) -> list[Access]:
        """It claims all of its rows' outputs. Those of whole items were written before the parts that it waits for."""
        return [*self.epilogue.all_reads, Access(self.output, ((0, self.epilogue.vectors),), writes=True)]

    def accesses(self, first: int, count: int, variant: int) -> list[Access]:
        assert self.partials is not None
        return [
            Access(self.partials, ((0, 1),), rows=self.rows.all, scattered=True),
            *super().accesses(first, count, 0),
        ]

    def constants(self, movable_registers: bool = True) -> dict[str, object]:
        return super().constants(movable_registers) | {"operand": None}

    def busy_tasks(self, sms: int, position: int) -> int:
        """Its time counts as the matmul's."""
        return 0

    def streamed_bytes(self, first: int, count: int, position: int) -> int:
        return 0
