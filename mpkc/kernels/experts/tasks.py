"""Matmuls whose matrices are chosen at run time, and the stages that choose them."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import asdict, dataclass

from mpkc.ir.formula import Formula
from mpkc.ir.ops import Route
from mpkc.ir.rows import BATCH_ROWS, Rows
from mpkc.ir.stages import WARPS, ItemStage, RowStage, Stage, Wish
from mpkc.ir.storage import Access, BufferRef
from mpkc.kernels.matmul.tasks import BatchMatmulBase, ManyRowMatmulBase, MatmulBase, SingleMatmulBase
from runtime_loader.weights.layout import STRIP_COLUMNS, TILE_ROWS, ceil_div


def block_pairs(rows: Rows) -> int:
    """A pair is a row and one of its choices. This many with the same expert are multiplied at once."""
    return BATCH_ROWS * (WARPS if rows.kind == "prefill" else 1)


def block_words(rows: Rows, choices: int, experts: int) -> int:
    """The number of blocks, and then each block's header and pairs. Only an expert's last block is not full."""
    return 1 + (rows.count * choices // block_pairs(rows) + experts) * (1 + block_pairs(rows))


@dataclass(frozen=True, kw_only=True)
class _Routing(Stage):
    experts: int
    choices: int
    routes: BufferRef


@dataclass(frozen=True, kw_only=True)
class TopKRouting(RowStage, _Routing):
    op: Route
    scores: Formula
    bias: Formula
    scales: Formula
    """Each formula has a vector of size 1 for each expert, or one for all."""

    header = "experts/top_k_routing.cuh"

    @property
    def min_units(self) -> int:
        return 1 if self.rows.shares else WARPS

    @property
    def chosen_experts(self) -> BufferRef:
        return self.routes

    def touches(self, first: int, count: int, variant: int) -> list[Access]:
        reads = (read for formula in (self.scores, self.bias, self.scales) for read in formula.all_reads)
        return [*reads, Access(self.routes, ((0, 2 * self.choices),), writes=True)]

    def constants(self, movable_registers: bool = True) -> dict[str, object]:
        return super().constants(movable_registers) | {"op": None} | asdict(self.op)


@dataclass(frozen=True, kw_only=True)
class SortByExpert(_Routing):
    """Sorts the pairs into blocks that have the same expert."""

    blocks: BufferRef
    """It runs on through the rows of its buffer, and the first element of each stands for it in the dependencies."""

    header = "experts/sort_by_expert.cuh"

    @property
    def units(self) -> int:
        return 1

    def touches(self, first: int, count: int, variant: int) -> list[Access]:
        return [Access(self.routes, ((0, self.choices),)), Access(self.blocks, ((0, 1),), writes=True)]

    @property
    def handoffs(self) -> dict[int, Wish]:
        return {self.blocks.buffer: "local events"}

    @property
    def scratch_bytes(self) -> int:
        return 4 * (self.experts + 1)

    def constants(self, movable_registers: bool = True) -> dict[str, object]:
        return super().constants(movable_registers) | {"block_pairs": block_pairs(self.rows)}


@dataclass(frozen=True, kw_only=True)
class _OfExperts(MatmulBase):
    """The outputs come in sections: one for each choice, and that again for each weight that is not interleaved."""

    experts: int
    choices: int
    section_outputs: int

    @property
    def matrix_units(self) -> int:
        """The units of one expert."""
        return self.epilogue.vectors // TILE_ROWS // self.choices

    def constants(self, movable_registers: bool = True) -> dict[str, object]:
        return super().constants(movable_registers) | {"matrix_units": self.matrix_units}


@dataclass(frozen=True, kw_only=True)
class RoutedMatmul(_OfExperts, SingleMatmulBase):
    """For one row. Every choice has the same SMs, whichever expert it is, so no routing is more skewed than another."""

    routes: BufferRef
    reads_expert_vectors: bool = False
    """Whether the epilogue does, for which the task warps need the choice too."""

    header = "experts/routed_matmul.cuh"
    waits_for_last_step = True

    @property
    def streamed_buffers(self) -> tuple[BufferRef, ...]:
        return (self.routes,)

    @property
    def section_units(self) -> int:
        return self.section_outputs // TILE_ROWS

    def locate(self, unit: int) -> tuple[int, int]:
        """Its choice, and its place among the units of the chosen matrix."""
        (weight, choice), within = divmod(unit // self.section_units, self.choices), unit % self.section_units
        return choice, weight * self.section_units + within

    def touches(self, first: int, count: int, variant: int) -> list[Access]:
        return [Access(self.routes, ((0, self.choices),)), *super().touches(first, count, variant)]


@dataclass(frozen=True, kw_only=True)
class GroupedMatmulBase(ItemStage, _OfExperts, ManyRowMatmulBase):
    """For many rows. An item is some units for one block of pairs."""

    blocks: BufferRef

    @abstractmethod
    def items(self, task: int, blocks: int) -> Iterator[tuple[int, range]]:
        """The block and the units of each of a task's items."""

    @property
    def streamed_buffers(self) -> tuple[BufferRef, ...]:
        return (self.blocks,)

    def output_of(self, choice: int, unit: int) -> int:
        weight, within = divmod(unit * TILE_ROWS, self.section_outputs)
        return (weight * self.choices + choice) * self.section_outputs + within

    def touches(self, first: int, count: int, variant: int) -> list[Access]:
        written = Access(self.output, ((0, self.epilogue.vectors),), writes=True, scattered=True)
        return [Access(self.blocks, ((0, 1),)), *self.operand.all_reads, *self.epilogue.all_reads, written]

    def streamed_bytes(self, first: int, count: int, position: int) -> int:
        """If the rows' choices spread evenly."""
        pairs = self.rows.count * self.choices
        blocks = max(min(pairs, self.experts), ceil_div(pairs, block_pairs(self.rows)))
        return super().streamed_bytes(0, blocks * self.matrix_units, position) // self.tasks

    def constants(self, movable_registers: bool = True) -> dict[str, object]:
        return super().constants(movable_registers) | {
            "operand_parts": self.operand.vectors,
            "block_pairs": block_pairs(self.rows),
        }


@dataclass(frozen=True, kw_only=True)
class GroupedMatmul(GroupedMatmulBase, BatchMatmulBase):
    header = "experts/grouped_matmul.cuh"

    def items(self, task: int, blocks: int) -> Iterator[tuple[int, range]]:
        """The blocks' units are laid end to end, and each task has an even share of them."""
        size = self.matrix_units
        start, stop = (n * blocks * size // self.tasks for n in (task, task + 1))
        for block in range(start // size, ceil_div(stop, size)):
            yield block, range(max(start - block * size, 0), min(stop - block * size, size))


@dataclass(frozen=True, kw_only=True)
class _GroupedPrefillBase(GroupedMatmulBase):
    @property
    def scratch_bytes(self) -> int:
        """A strip of a whole block's operands, and the words of two blocks."""
        return 2 * block_pairs(self.rows) * STRIP_COLUMNS + 2 * 4 * (1 + block_pairs(self.rows))

    def items(self, task: int, blocks: int) -> Iterator[tuple[int, range]]:
        """An item has 16 tiles, and the tasks take them in turn."""
        starts = range(0, self.matrix_units, 16 // self.ways)
        for block, part in (divmod(item, len(starts)) for item in range(task, blocks * len(starts), self.tasks)):
            yield block, range(starts[part], min(starts[part] + starts.step, self.matrix_units))


@dataclass(frozen=True, kw_only=True)
class GroupedPrefillMatmul(_GroupedPrefillBase):
    header = "experts/grouped_prefill_matmul.cuh"

    @property
    def uses_wgmma(self) -> bool:
        return True


@dataclass(frozen=True, kw_only=True)
class MmaGroupedPrefillMatmul(_GroupedPrefillBase):
    header = "experts/mma_grouped_prefill_matmul.cuh"
