"""Attention for the spans of a prefill that do not decode: first their keys and values go into the cache."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mpkc.ir.formula import Formula
from mpkc.ir.ops import Window
from mpkc.ir.stages import WARPS, ItemStage, RowStage
from mpkc.ir.state import PAGE_TOKENS, StateAccess
from mpkc.ir.storage import Access, BufferRef, WeightRef
from mpkc.kernels.attention.tasks import Cache
from runtime_loader.weights.layout import ceil_div


@dataclass(frozen=True, kw_only=True)
class Append(RowStage):
    keys: Formula
    values: Formula | None
    """None for a latent."""
    cache: Cache
    appended: BufferRef | None = None
    """Stands for the cache in the dependencies, if the step attends to it. Nothing is stored in it."""

    header = "attention/append.cuh"

    def touches(self, first: int, count: int, variant: int) -> list[Access]:
        reads = [read for formula in (self.keys, self.values) if formula for read in formula.all_reads]
        return [*reads, Access(self.appended, ((0, 1),), writes=True)] if self.appended else reads

    def constants(self, movable_registers: bool = True) -> dict[str, object]:
        return super().constants(movable_registers) | {"is_attended": self.appended is not None}

    @property
    def scratch_bytes(self) -> int:
        return 2 * WARPS * self.cache.entry.padded_size if self.cache.entry.is_fp8 else 0

    def state_accesses(self, first: int, count: int, variant: int) -> list[StateAccess]:
        return [StateAccess(self.cache.parts, range(self.cache.heads), "write")]


@dataclass(frozen=True, kw_only=True)
class PrefillAttend(ItemStage):
    """The tasks take the items in turn.

    An item is a block of one span's positions for one head, or for half its values if it is too wide for the registers.
    The columns of a wide head are shared among teams of warps instead, which makes the blocks shorter.
    """

    queries: BufferRef
    heads: int
    scale: float
    window: Window
    cap: float
    cache: Cache
    appended: BufferRef
    output: BufferRef
    sinks: WeightRef | None = None
    has_wgmma: bool = False

    header = "attention/prefill_attend.cuh"

    @property
    def uses_wgmma(self) -> bool:
        """It takes its keys and values from shared memory as they are, and larger heads would not fit the registers."""
        entry = self.cache.entry
        return self.has_wgmma and entry.padded_size in (64, 128) and entry.vectors == 2 and not entry.is_fp8

    @property
    def fewest_ring_slots(self) -> int:
        """With `wgmma`, from one page's values to the keys of the second after it."""
        return 4 if self.uses_wgmma else 2

    @property
    def _block_rows(self) -> int:
        return 16 * WARPS // (4 if self.cache.entry.is_wide else 1)

    @property
    def _parts(self) -> int:
        return 2 if self.cache.entry.size > 128 and not self.cache.entry.is_wide else 1

    @property
    def scratch_bytes(self) -> int:
        """Two sets of each warp's part of the scores."""
        return 2 * 4 * WARPS * 16 * self.cache.piece_tokens if self.cache.entry.is_wide else 0

    @property
    def slot_bytes(self) -> int:
        return self.cache.slot_bytes

    def constants(self, movable_registers: bool = True) -> dict[str, object]:
        return super().constants(movable_registers) | {"has_sinks": self.sinks is not None}

    def items(self, task: int, spans: Sequence[range]) -> Iterator[tuple[int, range, int, range]]:
        """For each of a task's items: its span, its positions, its head and its range of that head's values.

        `spans` has each span's positions. `for_each_item` in prefill_attend.cuh is the same rule.
        """
        grain = PAGE_TOKENS if self.uses_wgmma else 16
        blocks = [
            (number, range(max(start, span.start), min(start + self._block_rows, span.stop)))
            for number, span in enumerate(spans)
            for start in reversed(range(span.start // grain * grain, span.stop, self._block_rows))
        ]
        per_block, width = self.heads * self._parts, self.cache.entry.padded_value_size // self._parts
        for turn in range(ceil_div(len(blocks) * per_block, self.tasks)):
            block, within = divmod(turn * self.tasks + (self.tasks - 1 - task if turn % 2 else task), per_block)
            head, part = divmod(within, self._parts)
            if block < len(blocks):
                yield *blocks[block], head, range(part * width, min((part + 1) * width, self.cache.entry.value_size))

    def touches(self, first: int, count: int, variant: int) -> list[Access]:
        written = Access(self.output, ((0, self.heads * self.cache.entry.value_size),), writes=True, scattered=True)
        return [
            Access(self.appended, ((0, 1),)),
            Access(self.queries, ((0, self.heads * self.cache.entry.size),)),
            written,
        ]

    @property
    def streamed_buffers(self) -> tuple[BufferRef, ...]:
        return (self.appended,)

    def state_accesses(self, first: int, count: int, variant: int) -> list[StateAccess]:
        return [StateAccess(self.cache.parts, range(self.cache.heads), "read_all", by_producer=True)]

    def streamed_bytes(self, first: int, count: int, position: int) -> int:
        """If one span has all the rows."""
        tokens = sum(item[1].stop for item in self.items(first, [range(position, position + self.rows.count)]))
        return tokens * self.cache.token_bytes

    def busy_tasks(self, sms: int, position: int) -> int:
        return self.rows.count // self._block_rows * self.heads * self._parts

    def step_bytes(self, position: int) -> int:
        return self.busy_tasks(0, position) * (position + self._block_rows) * self.cache.token_bytes
