"""`epilogue(matrix @ operand)` for a prefill, whose tasks divide the work by the rows that the step has."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, fields, replace

from mpkc.ir.rows import PREFILL_BLOCK_ROWS
from mpkc.ir.stages import SLOT_BYTES, ItemStage, RowStage, Stage
from mpkc.ir.storage import Access, Buffer, BufferRef
from mpkc.kernels.matmul.division import FEWEST_STRIPS, GROUP_TILES, MOST_PARTS, ROW_GRAIN, Choices, Division
from mpkc.kernels.matmul.tasks import ManyRowMatmulBase, MatmulBase
from runtime_loader.weights.layout import BF16, STRIP_COLUMNS, TILE_ROWS, ceil_div, round_up

_ROUND_ROWS = 64
"""An epilogue reads this many rows at once."""
_USUAL_ROWS = 64
_FEWEST_OPERAND_SLOTS = 3


@dataclass(frozen=True, kw_only=True)
class _Divided(MatmulBase):
    sms: int
    block_rows: int
    """The most in one item."""
    cluster: int = 1
    """How many SMs share each copy of the operand."""
    division_choices: Choices = Choices()  # noqa: RUF009 (it is frozen)
    """Empty until `split` has made them."""
    partials: BufferRef | None = None
    """The sums of the items that are cut, if any can be. It runs on through the rows of its buffer."""

    @property
    def groups(self) -> int:
        """Those of a cluster belong to one head, so the last groups of a head may have fewer than 16 tiles, or none."""
        return self.heads * round_up(self._head_groups, self.cluster)

    @property
    def _head_groups(self) -> int:
        return ceil_div(self.epilogue.vectors // self.heads, GROUP_TILES * TILE_ROWS // self.ways)

    def outputs_of(self, group: int) -> range:
        (head, within), size = divmod(group, self.groups // self.heads), self.epilogue.vectors // self.heads
        start = head * size + within * GROUP_TILES * TILE_ROWS // self.ways
        return range(start, min(start + GROUP_TILES * TILE_ROWS // self.ways, (head + 1) * size))

    def division(self, rows: int) -> Division:
        return self._divide(rows, *self.division_choices.each[max(0, rows - 1) // ROW_GRAIN])

    def constants(self, movable_registers: bool = True) -> dict[str, object]:
        rule = {"row_grain": ROW_GRAIN, "fewest_strips": FEWEST_STRIPS, "most_parts": MOST_PARTS}
        own = {"cuts": self.partials is not None, "columns": self.operand.size}
        return super().constants(movable_registers) | rule | own

    def _divide(self, rows: int, block_rows: int, cuts: bool) -> Division:
        strips = ceil_div(self.operand.size, STRIP_COLUMNS)
        return Division(self.sms, self.cluster, self.groups, strips, rows, block_rows, cuts)

    def _choose(self, rows: int) -> Division:
        """All steps that fit one block are cut alike, so that a row's bits do not depend on how many others decode."""
        if rows <= self.block_rows:
            return self._divide(rows, rows, self._fastest(_USUAL_ROWS, [_USUAL_ROWS]).cuts)
        sizes, room = range(self.block_rows, 0, -ROW_GRAIN), round_up(self.rows.count, _ROUND_ROWS)
        last_starts = {size: (rows - 1) // size * size for size in sizes}
        return self._fastest(
            rows, [n for n, at in last_starts.items() if at + round_up(rows - at, _ROUND_ROWS) <= room]
        )

    def _fastest(self, rows: int, block_sizes: list[int]) -> Division:
        divisions = (self._divide(rows, size, cuts) for cuts in (False, True) for size in block_sizes)
        possible = (x for x in divisions if not x.cuts or (x.cut_items and x.item_parts > 1))
        return min(possible, key=lambda x: x.microseconds(self._width(x.block_rows)))

    def _width(self, rows: int) -> int:
        """An `mma` task always multiplies a whole block. prefill_matmul.cuh has the widths of a `wgmma`."""
        return self.block_rows if self.block_rows < PREFILL_BLOCK_ROWS else 64 if rows <= 64 else max(128, rows)


@dataclass(frozen=True, kw_only=True)
class PrefillMatmulBase(ItemStage, _Divided, ManyRowMatmulBase):
    """A task stores the outputs of its whole items, and leaves its part of another to `FinishMatmul`."""

    @property
    def cluster_sms(self) -> int:
        return self.cluster

    def home_sm(self, first: int) -> int | None:
        return first if self.cluster > 1 else None

    @property
    def section_units(self) -> int:
        return self.units

    @property
    def _most_items(self) -> int:
        """For the yardstick, which knows only the widest blocks."""
        return self.heads * self._head_groups * ceil_div(self.rows.count, self.block_rows)

    def touches(self, first: int, count: int, variant: int) -> list[Access]:
        written = [Access(self.output, ((0, self.epilogue.vectors),), writes=True, scattered=True)]
        written += [Access(self.partials, ((0, 1),), writes=True, scattered=True)] if self.partials else []
        return [*self.operand.all_reads, *self.epilogue.all_reads, *written]

    def split(self, sms: int, unsplit_bytes: int, add_buffer: Callable[[Buffer], int]) -> list[Stage]:
        divisions = [self._choose(rows) for rows in range(ROW_GRAIN, self.rows.count + ROW_GRAIN, ROW_GRAIN)]
        stage = replace(self, division_choices=Choices(tuple((x.block_rows, x.cuts) for x in divisions)))
        if not (words := max(division.partial_sums for division in divisions)):
            return [replace(stage, tasks=min(self.tasks, max(division.items for division in divisions)))]
        buffer = Buffer("partials", ceil_div(words, self.rows.count), self.segment, self.rows)
        stage = replace(stage, partials=BufferRef(add_buffer(buffer), "current" if self.segment % 2 else "first"))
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
