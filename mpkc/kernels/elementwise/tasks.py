from collections.abc import Sequence
from dataclasses import dataclass

from mpkc.ir.formula import Formula
from mpkc.ir.stages import THREADS, WARPS, Costs, RowStage, Stage, totals_bytes
from mpkc.ir.storage import Access, BufferRef
from runtime_loader.weights.layout import ceil_div


@dataclass(frozen=True, kw_only=True)
class Map(RowStage):
    """Stores a formula that no other stage could take in. If there is only one row, a unit is a vector."""

    formula: Formula
    reduces: bool
    """Whether it stores one element for each vector."""
    output: BufferRef
    skips_decoding_rows: bool = False

    header = "elementwise/map.cuh"

    @property
    def _by_row(self) -> bool:
        return self.rows.kind != "single"

    @property
    def units(self) -> int:
        return super().units if self._by_row else self.formula.vectors

    @property
    def min_units(self) -> int:
        return THREADS if self.formula.size == 1 and not self._by_row else 1

    def options(self, sms: int) -> dict[str, Sequence[int]]:
        return {"tasks": range(1, sms + 1)}

    def rows_of(self, first: int, count: int) -> tuple[int, int]:
        return super().rows_of(first, count) if self._by_row else self.rows.all

    def vectors_of(self, first: int, count: int) -> tuple[int, int]:
        """The first and how many."""
        return (0, self.formula.vectors) if self._by_row else (first, count)

    def outputs(self, first: int, count: int) -> tuple[int, int]:
        (first, count), width = self.vectors_of(first, count), 1 if self.reduces else self.formula.size
        return first * width, (first + count) * width

    def touches(self, first: int, count: int, variant: int) -> list[Access]:
        reads = self.formula.all_reads if self._by_row else self.formula.reads(first, count)
        return [*reads, Access(self.output, (self.outputs(first, count),), writes=True)]

    @property
    def scratch_bytes(self) -> int:
        return totals_bytes(self.formula)

    def work_seconds(self, costs: Costs) -> float:
        is_shared = self.formula.size > 512 and self.rows.kind != "prefill"
        team = 1 if self.formula.size == 1 else THREADS if is_shared else THREADS // WARPS
        busy_sms = min(self.busy_tasks(costs.sms, costs.position), costs.sms)
        vectors = ceil_div(self.formula.vectors * self.rows.count, busy_sms)
        return ceil_div(vectors, THREADS // team) * costs.sweep_seconds(self.formula, team)


@dataclass(frozen=True, kw_only=True)
class SplitMap(Stage):
    """A `Map` of one long vector with reductions. Every task repeats those, and a unit is an element."""

    operand: Formula
    """The reductions."""
    epilogue: Formula
    output: BufferRef

    header = "elementwise/split_map.cuh"

    @property
    def units(self) -> int:
        return self.epilogue.vectors

    @property
    def min_units(self) -> int:
        return THREADS

    def options(self, sms: int) -> dict[str, Sequence[int]]:
        return {"tasks": range(1, sms + 1)}

    def touches(self, first: int, count: int, variant: int) -> list[Access]:
        written = Access(self.output, ((first, first + count),), writes=True)
        return [*self.operand.all_reads, *self.epilogue.reads(first, count), written]

    @property
    def scratch_bytes(self) -> int:
        return totals_bytes(self.operand)

    def work_seconds(self, costs: Costs) -> float:
        rounds = ceil_div(self.units, self.busy_tasks(costs.sms, costs.position) * THREADS)
        return costs.sweep_seconds(self.operand, THREADS) + rounds * costs.sweep_seconds(self.epilogue, 1)
