"""Attention for successive positions of one sequence: first all keys and values go into the cache, then all attend."""

from collections.abc import Sequence
from dataclasses import dataclass

from mpkc.ir.formula import Formula
from mpkc.ir.ops import Window
from mpkc.ir.stages import WARPS, Stage
from mpkc.ir.storage import Access, BufferRef, CacheAccess
from mpkc.kernels.attention.tasks import Cache


@dataclass(frozen=True, kw_only=True)
class Append(Stage):
    """A unit is a row."""

    keys: Formula
    values: Formula
    cache: Cache
    appended: BufferRef
    """Stands for the cache in the dependencies. Nothing is stored in it."""

    header = "attention/append.cuh"

    @property
    def units(self) -> int:
        return self.rows.count

    @property
    def min_units(self) -> int:
        return self.rows.grain

    @property
    def extra_cuts(self) -> Sequence[int]:
        return self.rows.short_prompt_cuts

    def rows_of(self, first: int, count: int) -> tuple[int, int]:
        return first, first + count

    def touches(self, first: int, count: int, variant: int) -> list[Access]:
        return [*self.keys.all_reads, *self.values.all_reads, Access(self.appended, ((0, 1),), writes=True)]

    def cache_accesses(self, first: int, count: int, variant: int) -> list[CacheAccess]:
        return [CacheAccess(self.cache.offset, range(self.cache.heads), "append")]


@dataclass(frozen=True, kw_only=True)
class PrefillAttend(Stage):
    """A unit is 16 rows for each warp, of one head, or of half its values if the head is too wide for the registers."""

    queries: BufferRef
    heads: int
    scale: float
    window: Window
    cap: float
    cache: Cache
    appended: BufferRef
    output: BufferRef

    header = "attention/prefill_attend.cuh"

    _UNIT_ROWS = 16 * WARPS

    @property
    def _parts(self) -> int:
        return 2 if self.cache.padded_size > 128 else 1

    @property
    def units(self) -> int:
        return self.rows.count // self._UNIT_ROWS * self.heads * self._parts

    @property
    def max_units(self) -> int:
        return 1

    def rows_of(self, first: int, count: int) -> tuple[int, int]:
        start = first // (self.heads * self._parts) * self._UNIT_ROWS
        return start, start + self._UNIT_ROWS

    def locate(self, unit: int) -> tuple[int, int, int]:
        """A unit's head, and the range of that head's values."""
        (head, part), width = (
            divmod(unit % (self.heads * self._parts), self._parts),
            self.cache.padded_size // self._parts,
        )
        return head, part * width, min((part + 1) * width, self.cache.head_size)

    def touches(self, first: int, count: int, variant: int) -> list[Access]:
        (head, start, stop), size = self.locate(first), self.cache.head_size
        written = Access(self.output, ((head * size + start, head * size + stop),), writes=True)
        return [Access(self.queries, ((head * size, (head + 1) * size),)), written]

    def accesses(self, first: int, count: int, variant: int) -> list[Access]:
        # Later rows are masked, not read. Claiming them makes one event for all tasks out of one for each block.
        return [Access(self.appended, ((0, 1),), rows=self.rows.all), *super().accesses(first, count, variant)]

    @property
    def streamed_buffers(self) -> tuple[BufferRef, ...]:
        return (self.appended,)

    def cache_accesses(self, first: int, count: int, variant: int) -> list[CacheAccess]:
        head = self.locate(first)[0] * self.cache.heads // self.heads
        return [CacheAccess(self.cache.offset, range(head, head + 1), "read_all")]

    def streamed_bytes(self, first: int, count: int, position: int) -> int:
        return (position + self.rows_of(first, count)[1]) * self.cache.token_bytes
