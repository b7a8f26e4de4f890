"""Attention for rows of different sequences, each split along its cache as its length calls for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from math import gcd

import numpy as np

from mpkc.ir.cache_entry import CacheEntry
from mpkc.ir.formula import Formula
from mpkc.ir.index import Integers
from mpkc.ir.ops import Window
from mpkc.ir.rows import BATCH_ROWS
from mpkc.ir.stages import SLOT_BYTES, THREADS, WARPS, Costs, ItemStage, Stage, Wish
from mpkc.ir.state import PAGE_TOKENS, StateAccess, StatePart, layers_type
from mpkc.ir.storage import Access, Buffer, BufferRef, WeightRef
from runtime_loader.weights.layout import ceil_div, round_up

CHUNK_TOKENS = 16
_MAX_GROUP_HEADS = 8
"""The N of an `mma` tile."""
_MAX_GROUP_ELEMENTS = 1024
"""Bounds the shared memory in which a task's warps combine their results."""
_WIDE_ROUND_CHUNKS = 2
"""How many chunks of a wide head a task's warps take at once."""


@dataclass(frozen=True)
class CallerCache:
    """The numbers of the caller's arrays with the keys and the values."""

    keys: int
    values: int
    length: int
    """0 if each call gives it, as the rows' position."""


@dataclass(frozen=True)
class Cache:
    """One attention's state, or the caller's arrays. cache.cuh has the layout."""

    heads: int
    entry: CacheEntry
    parts: tuple[StatePart, ...] = ()
    """Two if only some layers have a window."""
    callers: CallerCache | None = None

    @property
    def device_type(self) -> str:
        if callers := self.callers:
            return f"CallerCache<{callers.keys}, {callers.values}, {callers.length}, {self.heads}, {self.entry.size}>"
        part = ", ".join(part.device_type for part in self.parts)
        if len(self.parts) > 1:
            part = f"EitherPart<{layers_type(self.parts[0].declared.layers)}, {part}>"
        return f"PagedCache<{part}, {self.heads}, {self.entry.device_type}>"

    @property
    def is_shared(self) -> bool:
        """Whether an earlier layer writes it. It then holds the step's own positions too."""
        return any(part.shared_layer is not None for part in self.parts)

    def tokens(self, past: int) -> int:
        """How many it holds for a span that starts at position `past`."""
        return (self.callers and self.callers.length) or past

    def group_sizes(self, query_heads: int) -> list[int]:
        """The numbers of query heads that a task can take. Wide heads have fewer sets of results to combine."""
        entry = self.entry
        most = _MAX_GROUP_HEADS if entry.is_wide else min(_MAX_GROUP_HEADS, _MAX_GROUP_ELEMENTS // entry.padded_size)
        return [n for n in range(1, most + 1) if query_heads // self.heads % n == 0]

    @property
    def token_bytes(self) -> int:
        """For one head."""
        return self.entry.bytes

    @property
    def piece_tokens(self) -> int:
        """How many positions of one head go through the ring together."""
        return next((n for n in (PAGE_TOKENS, 32) if self._fits_a_slot(n)), CHUNK_TOKENS)

    @property
    def piece_slots(self) -> int:
        return 1 if self._fits_a_slot(CHUNK_TOKENS) else 2

    @property
    def slot_bytes(self) -> int:
        return max(SLOT_BYTES, round_up(self.piece_tokens * self.token_bytes // self.piece_slots, 128))

    def _fits_a_slot(self, tokens: int) -> bool:
        """Scales are left out, as a slot grows by them."""
        return tokens * self.entry.vectors * self.entry.padded_size * (1 if self.entry.is_fp8 else 2) <= SLOT_BYTES


@dataclass(frozen=True, kw_only=True)
class _SplitStage(Stage):
    """Split s of n takes the pieces s, s + n, s + 2n... of a cache, and leaves a record for each head.

    The pieces count from the one in which the row's window begins.
    """

    cache: Cache
    window: Window
    max_splits: int = 1
    """It has this many units for each group of heads."""
    splits: int = 0
    """The most that one row uses. 0 until a plan or `split_stages` says."""
    max_unsplit_pieces: int = 1
    split_pieces: int = 1
    """A row gets a split for this many pieces, until it has the most."""
    shares_spans: bool = False
    """Whether the rows of a round's span share their way through the cache. Only the device divides that otherwise."""
    output: BufferRef

    @property
    def quads(self) -> int:
        return ceil_div(self.cache.entry.value_size, 4)

    @property
    def record_size(self) -> int:
        """The weighted values, then the largest score, the sum of weights and padding."""
        return 4 * self.quads + 4

    def record(self, head: int, split: int) -> int:
        return (head * self.splits + split) * self.record_size

    def variant(self, position: int) -> int:
        """The splits. They must never fall as the position grows, which `verify_tags` proves."""
        pieces = ceil_div(self.cache.tokens(position), self.cache.piece_tokens)
        return 1 if pieces <= self.max_unsplit_pieces else min(ceil_div(pieces, self.split_pieces), self.splits)

    def variant_at(self, position: int, iteration: int, past: int | None = None) -> int:
        # By the cached tokens in the window, and not by its pieces, whose number goes up and down.
        return self.variant(
            max(0, (position if past is None else past) - self.window.first_visible(position, iteration))
        )

    def telling_positions(self) -> tuple[int, ...]:
        return 0, max(self.max_unsplit_pieces + 1, self.max_splits * self.split_pieces) * self.cache.piece_tokens

    def changing_positions(self) -> Sequence[int]:
        """Until it is fully split, and the first pieces over which the window moves."""
        moving = range(self.window.size, self.window.size + 2 * self.cache.piece_tokens)
        return sorted({*range(max(self.telling_positions()) + 1), *moving})

    def telling_iterations(self, iterations: int) -> Sequence[int]:
        return list({self.window.size_at(iteration): iteration for iteration in range(iterations)}.values())


@dataclass(frozen=True, kw_only=True)
class Attend(_SplitStage):
    """Appends a key and a value to each row's cache and attends over it.

    The units of one group of query heads take the splits of all rows in turn. Those have about one size, so rows of
    any lengths load the SMs evenly. A row with one split gets its output here; the others get records to be merged.
    The last split also takes the keys and values of the row's span, up to its own. A shared cache has those already,
    and they stream with the rest.
    """

    queries: Formula
    keys: Formula | None
    values: Formula | None
    """None where the row adds none to the cache."""
    scale: float
    cap: float
    group_heads: int
    sees_span: bool = False
    sinks: WeightRef | None = None
    """Split 0 counts them."""
    records: BufferRef | None = None
    appended: BufferRef | None = None
    """Stands for a cache that layers share, in the dependencies. Nothing is stored in it."""
    appended_size: int = 0

    header = "attention/attend.cuh"
    waits_for_last_step = True

    @property
    def groups(self) -> int:
        return self.queries.vectors // self.group_heads

    @property
    def units(self) -> int:
        return self.groups * self.max_splits

    @property
    def max_units(self) -> int:
        return 1

    def options(self, sms: int) -> dict[str, Sequence[int]]:
        return {"splits": range(1, sms + 1), "group_heads": self.cache.group_sizes(self.queries.vectors)}

    @property
    def has_long_spans(self) -> bool:
        """Whether a span may have several rows. They then fit one chunk."""
        return self.rows.count > 1 and self.rows.subset == "all" and not self.cache.callers

    @property
    def needs_cached_tokens(self) -> bool:
        return self.keys is None and self.cache.tokens(0) == 0 and not self.cache.is_shared

    @property
    def streamed_buffers(self) -> tuple[BufferRef, ...]:
        return (self.appended,) if self.appended and self.cache.is_shared else ()

    @property
    def handoffs(self) -> dict[int, Wish]:
        """A tag would not order the writes to the cache. Rows that rewind may leave records unwritten for a step."""
        wishes: dict[int, Wish] = {self.appended.buffer: "events"} if self.appended else {}
        return wishes | ({self.records.buffer: "local events"} if self.records and self.rows.rewinds else {})

    def appended_share(self, unit: int) -> tuple[int, int]:
        return self.appended_size * unit // self.units, self.appended_size * (unit + 1) // self.units

    def constants(self, movable_registers: bool = True) -> dict[str, object]:
        own = {"has_own": self.keys is not None, "long_spans": self.has_long_spans}
        own |= {"has_sinks": self.sinks is not None, "is_shared": self.cache.is_shared}
        return super().constants(movable_registers) | own

    def split_of(self, unit: int, earlier_splits: int = 0) -> int:
        """For a row after others that have this many splits in all. The row may have too few to reach it."""
        return (unit // self.groups - earlier_splits) % self.max_splits

    def heads_of(self, unit: int) -> tuple[int, int]:
        """The first query head and the cache head."""
        head = unit % self.groups * self.group_heads
        return head, head * self.cache.heads // self.queries.vectors

    def cached_positions(self, split: int, position: int, iteration: int, past: int | None = None) -> Integers:
        """Those that a split takes from the cache, for a row whose span starts at `past`: by default, at the row."""
        tokens, size = self.cache.tokens(position if past is None else past), self.cache.piece_tokens
        tokens = position + 1 if self.cache.is_shared else tokens
        first = min(self.window.first_visible(position, iteration), tokens)
        pieces = np.arange(first, tokens) // size - first // size
        return first + np.flatnonzero(pieces % self.variant_at(position, iteration, past) == split)

    def touches(self, first: int, count: int, variant: int) -> list[Access]:
        """Any split may be the last, so all of them claim the key and the value."""
        head, cache_head = self.heads_of(first)
        own = [read for formula in (self.keys, self.values) if formula for read in formula.reads(cache_head, 1)]
        shared = [Access(ref, ((0, self.appended_size),)) for ref in self.streamed_buffers]
        return self.queries.reads(head, self.group_heads) + own + shared

    def accesses(self, first: int, count: int, variant: int) -> list[Access]:
        writes = [replace(write, rows=self.rows.all) for write in self._writes(first, variant)]
        accesses = super().accesses(first, count, variant) + writes if writes else []
        if self.appended and not self.cache.is_shared:
            accesses.append(Access(self.appended, (self.appended_share(first),), writes=True, rows=self.rows.all))
        return accesses

    def state_accesses(self, first: int, count: int, variant: int) -> list[StateAccess]:
        """The first group of a cache head's queries appends to it, in whichever split is the last."""
        if self.cache.callers or (self.rows.count == 1 and self.split_of(first) >= variant):
            return []
        head, cache_head = self.heads_of(first)
        write = StateAccess(self.cache.parts, range(cache_head, cache_head + 1), "write")
        read = replace(write, kind="read_all" if self.cache.is_shared else "read_past", by_producer=True)
        return [read] if self.cache.is_shared or head % (self.queries.vectors // self.cache.heads) else [read, write]

    def split(self, sms: int, unsplit_bytes: int, add_buffer: Callable[[Buffer], int]) -> list[Stage]:
        heads, most = self.queries.vectors, max(1, sms // self.groups)
        piece_bytes = self.cache.piece_tokens * self.cache.token_bytes
        piece_bytes = 2 * SLOT_BYTES if self.cache.entry.is_wide else min(SLOT_BYTES, piece_bytes)
        if self.cache.callers or self.rows.count == 1:
            # Rows that are not split keep as many SMs busy as there are rows, so more rows can stay whole for longer.
            # The caller's caches all have one length, so the fewest splits that load the SMs evenly are enough.
            pieces, split_pieces = max(1, unsplit_bytes * (1 + self.rows.count // 4) // piece_bytes), 1
            usual = most // gcd(most, self.rows.count)
        else:
            # Among many rows, longer splits are still enough for all SMs.
            pieces = split_pieces = max(1, unsplit_bytes * (1 if self.rows.subset == "all" else 2) // piece_bytes)
            usual = most
        stage = replace(self, max_splits=most, splits=min(most, self.splits or usual), max_unsplit_pieces=pieces)
        stage = replace(stage, split_pieces=split_pieces)
        if stage.variant(max(stage.telling_positions())) == 1:
            return [replace(stage, splits=1)]
        buffer = Buffer("records", heads * stage.splits * stage.record_size, stage.segment, stage.rows)
        records = BufferRef(add_buffer(buffer), stage.output.version)
        shared = {x.name: getattr(stage, x.name) for x in fields(_SplitStage) if x.name not in ("name", "tasks")}
        shared |= {"name": "merge", "heads": heads, "records": records}
        merge = (
            Merge(**shared) if self.rows.count == 1 else MergeRows(tasks=min(sms, heads * self.rows.count), **shared)
        )
        return [replace(stage, records=records), merge]

    def busy_tasks(self, sms: int, position: int) -> int:
        return min(self.units, self.groups * self.rows.count * self.variant(position))

    def step_bytes(self, position: int) -> int:
        tokens = self.cache.tokens(position) - self.window.first_visible(position, 0)
        return self.rows.count * self.groups * tokens * self.cache.token_bytes

    def work_seconds(self, costs: Costs) -> float:
        busy_sms = min(self.busy_tasks(costs.sms, costs.position), costs.sms)
        turns = ceil_div(self.groups * self.rows.count * self.variant(costs.position), busy_sms)
        return turns * (costs.ATTEND_SECONDS + costs.sweep_seconds(self.queries, THREADS // WARPS))

    def _writes(self, unit: int, splits: int) -> list[Access]:
        """Among several rows, the others decide which split a unit has, and may themselves have one or more."""
        head, size, split = self.heads_of(unit)[0], self.cache.entry.value_size, self.split_of(unit)
        output = Access(self.output, ((head * size, (head + self.group_heads) * size),), writes=True)
        own = range(split, split + 1) if self.rows.count == 1 else range(splits)
        region = tuple(
            (self.record(n, own.start), self.record(n, own.stop)) for n in range(head, head + self.group_heads)
        )
        records = [Access(self.records, region if splits > 1 else (), writes=True)] if self.records else []
        if self.rows.count > 1:
            return [replace(write, scattered=True) for write in (output, *records)]
        return [] if split >= splits else records if splits > 1 else [output]

    @property
    def scratch_bytes(self) -> int:
        entry = self.cache.entry
        inputs = 2 * (8 + (entry.vectors * CHUNK_TOKENS if self.has_long_spans else 8)) * entry.padded_size
        partials = 4 * self.group_heads * (entry.padded_value_size + 4)
        of_round = (
            4 * ((CHUNK_TOKENS + WARPS * max(4, self.group_heads)) * entry.padded_size + 8 * WARPS) * self.shares_spans
        )
        return max(inputs, _WIDE_ROUND_CHUNKS * partials) if entry.is_wide else max(inputs + WARPS * partials, of_round)

    @property
    def slot_bytes(self) -> int:
        return self.cache.slot_bytes

    def streamed_bytes(self, first: int, count: int, position: int) -> int:
        splits = (self.split_of(first, row * self.variant(position)) for row in range(self.rows.count))
        return sum(len(self.cached_positions(split, position, 0)) for split in splits) * self.cache.token_bytes


@dataclass(frozen=True, kw_only=True)
class _MergeBase(_SplitStage):
    """Combines the records of the rows that `Attend` has split."""

    heads: int
    records: BufferRef

    @property
    def handoffs(self) -> dict[int, Wish]:
        """Records have few readers, so tags pay for many rows too in a function, whose kernel clears them."""
        return {self.records.buffer: "tags"} if self.cache.callers else {}

    def busy_tasks(self, sms: int, position: int) -> int:
        return min(sms, ceil_div(self.heads * self.quads, WARPS)) if self.variant(position) > 1 else 0

    def work_seconds(self, costs: Costs) -> float:
        turns = ceil_div(self.rows.count * self.splits, costs.SPLITS_MERGED_AT_ONCE)
        warps = self.busy_tasks(costs.sms, costs.position) * WARPS
        return turns * ceil_div(self.heads * self.quads, warps) * costs.LOAD_SECONDS

    def _records_of(self, heads: range, splits: int) -> Access:
        return Access(self.records, tuple((self.record(head, 0), self.record(head, splits)) for head in heads))


@dataclass(frozen=True, kw_only=True)
class Merge(_MergeBase):
    """For one row. A unit is 4 outputs."""

    header = "attention/merge.cuh"

    @property
    def units(self) -> int:
        return self.heads * self.quads

    @property
    def min_units(self) -> int:
        return WARPS

    def outputs(self, first: int, count: int) -> tuple[int, int]:
        def start(unit: int) -> int:
            head, quad = divmod(unit, self.quads)
            return head * self.cache.entry.value_size + 4 * quad

        return start(first), start(first + count)

    def touches(self, first: int, count: int, variant: int) -> list[Access]:
        if variant == 1:
            return []
        heads = range(first // self.quads, (first + count - 1) // self.quads + 1)
        return [self._records_of(heads, variant), Access(self.output, (self.outputs(first, count),), writes=True)]


@dataclass(frozen=True, kw_only=True)
class MergeRows(ItemStage, _MergeBase):
    """For several rows. An item is some heads of one row, and the tasks take them in turn."""

    header = "attention/merge_rows.cuh"

    @property
    def item_heads(self) -> int:
        """Many rows have few splits each, and would otherwise give a warp several items, one after the other."""
        return gcd(self.heads, 4) if self.rows.count > BATCH_ROWS else 1

    def constants(self, movable_registers: bool = True) -> dict[str, object]:
        return super().constants(movable_registers) | {"item_heads": self.item_heads}

    def touches(self, first: int, count: int, variant: int) -> list[Access]:
        written = Access(self.output, ((0, self.heads * self.cache.entry.value_size),), writes=True, scattered=True)
        records = self._records_of(range(self.heads if variant > 1 else 0), variant)
        return [replace(records, scattered=True), written]
