"""One sequence's share of the pools: its pages and its slots, and the spans that refer to them."""

from array import array
from bisect import bisect_right
from collections.abc import Sequence
from hashlib import sha256
from typing import Any

from runtime_loader.scheduling.backend import Slots, Span, Table
from runtime_loader.scheduling.pool import Key, Pool
from runtime_loader.weights.layout import ceil_div

WORKING_SLOTS = 2
"""A span of several rows reads a recurrent state from one slot and writes it to another."""


def working_slots(round_drafts: int) -> int:
    """In rounds, a ring has a slot for each row and one to read."""
    return WORKING_SLOTS + (round_drafts and round_drafts + 1)


class _PageTable:
    """A sequence's pages of a paged or a windowed state. Full ones may be shared, and are never written again."""

    def __init__(self, pool: Pool, length: int) -> None:
        self.pool = pool
        self._first = self._window_start(length)
        """The place of the first page that it holds. The entries before it mean nothing."""
        self._pages = [0] * self._first

    def horizon(self, length: int, known: int) -> int:
        """The position up to which it holds pages between runs: all known tokens, or a window's worth."""
        return min(known, (self._window_start(length) + self.pool.lookback + 1) * self.pool.page_tokens)

    def shortfall(self, stop: int, round_drafts: int = 0) -> int:
        """How many more pages it needs for `stop` positions. Negative if it has more than that."""
        return ceil_div(stop, self.pool.page_tokens) - len(self._pages)

    def extend(self, stop: int, round_drafts: int = 0) -> None:
        if (count := self.shortfall(stop)) > 0:
            self._pages += self.pool.take(count)

    @property
    def pages(self) -> list[int]:
        return self._pages.copy()

    def table(self, span: Span, may_publish: bool) -> list[int]:
        return self.pages

    def advance(self, start: int, length: int, known: int, keys: Sequence[Key]) -> None:
        for place in range(start // self.pool.page_tokens, len(keys)):
            self._pages[place] = self.pool.publish(keys[place], self._pages[place])
        first, stop = self._window_start(length), ceil_div(self.horizon(length, known), self.pool.page_tokens)
        if first != self._first or stop < len(self._pages):
            self.pool.release(self._pages[self._first : first] + self._pages[stop:][::-1])
            self._first = first
            del self._pages[stop:]

    def resume(self, keys: Sequence[Key]) -> None:
        first = self._window_start(len(keys) * self.pool.page_tokens)
        shared = [self.pool.share(key) for key in keys[first:]]
        self.pool.release(self._pages[self._first : len(keys)])
        self._pages[: len(keys)], self._first = [0] * first + shared, first

    def release(self) -> None:
        """The last page goes first, so that a prefix is evicted from its end."""
        self.pool.release(self._pages[self._first :][::-1])
        self._pages, self._first = [], 0

    def _window_start(self, length: int) -> int:
        """The window is that of the last page boundary, since another request can resume only from there."""
        return max(0, length // self.pool.page_tokens - self.pool.lookback)


class _SlotTable:
    """A sequence's slots of a recurrent state, and its latest snapshot, which may be shared and is never written."""

    def __init__(self, pool: Pool, length: int) -> None:
        self.pool = pool
        self._working: list[int] = []
        """The first one holds the sequence's state, unless it has just resumed from the snapshot."""
        self._snapshot: list[int] = []
        self._next_snapshot: list[int] = []
        self._is_at_snapshot = False

    def horizon(self, length: int, known: int) -> int:
        return known

    def shortfall(self, stop: int, round_drafts: int = 0) -> int:
        return max(0, working_slots(round_drafts) - len(self._working))

    def extend(self, stop: int, round_drafts: int = 0) -> None:
        self._working += self.pool.take(self.shortfall(stop, round_drafts))

    def table(self, span: Span, may_publish: bool) -> Slots:
        """A snapshot only saves later work, so a run goes without one if no slot is left."""
        ring_stop = len(span.drafts) + working_slots(span.round_drafts)
        self._working += self.pool.take(max(0, ring_stop - len(self._working)))
        if may_publish and not self._next_snapshot and self.pool.available:
            self._next_snapshot = self.pool.take(1)
        initial = (self._snapshot if self._is_at_snapshot else self._working)[0]
        ring = self._working[:1] if span.rows == 1 and not span.round_drafts else self._working[1:ring_stop]
        self._slots, self._span = Slots(initial, ring, *self._next_snapshot), span
        return self._slots

    def advance(self, start: int, length: int, known: int, keys: Sequence[Key]) -> None:
        self._working.sort(key=lambda slot: slot != self._slots.at(length))
        self.pool.release(self._working[WORKING_SLOTS:])
        del self._working[WORKING_SLOTS:]
        # If rejected drafts filled a page that the sequence has not filled since, the new snapshot holds those drafts.
        size, furthest = self.pool.page_tokens, max(self._span.stop, length + self._span.round_drafts)
        if self._next_snapshot and len(keys) > start // size and len(keys) >= furthest // size:
            self.pool.release(self._snapshot)
            self._snapshot = [self.pool.publish(keys[-1], self._next_snapshot.pop())]
        self.pool.release(self._next_snapshot)
        self._next_snapshot, self._is_at_snapshot = [], False

    def resume(self, keys: Sequence[Key]) -> None:
        self.pool.release(self._snapshot)
        self._snapshot, self._is_at_snapshot = [self.pool.share(keys[-1])], True

    def release(self) -> None:
        self.pool.release(self._working + self._snapshot + self._next_snapshot)
        self._working, self._snapshot, self._next_snapshot = [], [], []


class SequenceState:
    """A run goes: `span`, then the backend, then `advance`. Between calls, `token_ids` may only grow."""

    def __init__(self, pools: Sequence[Pool | None], page_tokens: int, shares: bool, salt: bytes, length: int) -> None:
        """It has no part in the states without a pool. It `shares` prefixes only with sequences of the same `salt`."""
        self.length = length
        """How many positions the state holds."""
        self.salt, self._shares, self._page_tokens = salt, shares, page_tokens
        self._by_state = [x and (_SlotTable if x.kind == "recurrent" else _PageTable)(x, length) for x in pools]
        self._tables = [table for table in self._by_state if table]
        self._keys: list[Key] = []
        self._fork = 0
        """Where it parts from an earlier sequence. If some state could not resume there, a chunk ends there with a
        bookmark, so that the next sequence with that prefix can."""

    def reuse(self, token_ids: Sequence[int]) -> int:
        """Skips the positions that others have computed, and says how many. The last token is always left to feed."""
        keys = self._keys_of(token_ids, len(token_ids) - 1)
        found = [{0, *table.pool.resumable(keys)} for table in self._tables] or [{0}]
        pages, self._fork = max(set.intersection(*found)), max(map(max, found)) * self._page_tokens
        if (skipped := pages * self._page_tokens - self.length) <= 0:
            return 0
        for table in self._tables:
            table.resume(keys[:pages])
        self.length += skipped
        self.bookmark()
        return skipped

    def next_key(self, token_ids: Sequence[int]) -> Key | None:
        """Names the page that it fills next, if it could as well wait for another sequence to fill it."""
        keys, place = self._keys_of(token_ids, len(token_ids) - 1), self.length // self._page_tokens
        has_pages = any(isinstance(table, _PageTable) for table in self._tables)
        return keys[place] if has_pages and place < len(keys) else None

    def secure(self, known: int) -> bool:
        """Takes what a sequence of `known` tokens holds between runs, which is enough for a row. All or nothing."""
        if all(table.shortfall(known) <= 0 for table in self._tables):
            return True
        stops = {table: table.horizon(self.length, known) for table in self._tables}
        if any(table.shortfall(stop) > table.pool.available for table, stop in stops.items()):
            return False
        for table, stop in stops.items():
            table.extend(stop)
        return True

    def reserve(self, rows: int) -> int:
        """Takes pages for a chunk of up to that many rows, and says how many it may have."""
        rows = positions_that_fit([self], min(rows, self._fork - self.length) if self._fork > self.length else rows)
        self.extend(rows)
        return rows

    def extend(self, positions: int, round_drafts: int = 0) -> None:
        for table in self._tables:
            table.extend(self.length + positions, round_drafts)

    def page_tables(self) -> list[Table]:
        """For another sequence's span that reads these pages."""
        return [table.pages if isinstance(table, _PageTable) else () for table in self._by_state]

    def span(self, token_ids: Sequence[int], rows: int = 1, steps: int = 1, **fields: Any) -> Span:
        """Takes what a run needs. `fields` are those of `Span`. The outputs default to the rows that choose."""
        fields.setdefault("outputs", max(0, self.length + rows + 1 - len(token_ids)))
        tables: list[Table] = []
        span = Span(token_ids=token_ids, start=self.length, rows=rows, tables=tables, **fields)
        stop = span.reach(steps)
        may_publish = self._shares and stop // self._page_tokens > self.length // self._page_tokens
        self.extend(stop - self.length, span.round_drafts)
        tables += (table.table(span, may_publish) if table else () for table in self._by_state)
        return span

    def advance(self, token_ids: Sequence[int], fed: int) -> None:
        """Keeps the first `fed` rows of the run, and takes back the rest. `token_ids` include the run's choices."""
        start, self.length = self.length, self.length + fed
        keys = self._keys_of(token_ids, self.length)
        for table in self._tables:
            table.advance(start, self.length, len(token_ids), keys)
        if self.length == self._fork:
            self.bookmark()

    def bookmark(self) -> None:
        """Says that a later request is likely to resume from the last page boundary."""
        for table in self._tables:
            table.pool.bookmark(self._keys[: self.length // self._page_tokens])

    def release(self) -> None:
        self.bookmark()
        for table in self._tables:
            table.release()

    def retract(self) -> None:
        """Lets no later request resume from any part of it."""
        for table in self._tables:
            for key in self._keys:
                table.pool.forget(key)

    def surplus(self, pool: Pool, tokens: int) -> int:
        """How many of the pool's pages it holds beyond that many positions."""
        return sum(max(0, -table.shortfall(tokens)) for table in self._tables if table.pool is pool)

    def _keys_of(self, token_ids: Sequence[int], length: int) -> list[Key]:
        """A key for each whole page in the first `length` tokens."""
        if not self._shares:
            return []
        size = self._page_tokens
        for place in range(len(self._keys), length // size):
            tokens = array("I", token_ids[place * size : (place + 1) * size])
            self._keys.append(sha256((self._keys[-1] if place else self.salt) + tokens.tobytes()).digest())
        return self._keys[: length // size]


def positions_that_fit(
    states: Sequence[SequenceState], wanted: int, may_evict: bool = True, round_drafts: int = 0
) -> int:
    """How many of the wanted positions all these sequences can add. Without `may_evict`, bookmarks stay."""

    def is_too_many(positions: int) -> bool:
        for tables in zip(*(state._tables for state in states), strict=True):
            stops = (state.length + positions for state in states)
            needed = sum(max(0, table.shortfall(stop, round_drafts)) for table, stop in zip(tables, stops, strict=True))
            if needed > (tables[0].pool.available if may_evict else tables[0].pool.spare):
                return True
        return False

    return bisect_right(range(1, wanted + 1), False, key=is_too_many) if is_too_many(wanted) else wanted
