"""Who holds which unit of one state's pool, and which prefix a unit stands for. A unit is a page or a slot."""

import sys
from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence

from runtime_loader.artifact.manifest import State
from runtime_loader.errors import MpkcError
from runtime_loader.weights.layout import ceil_div

Key = bytes
"""The SHA-256 that names all tokens from position 0 to the end of a page."""


def lookback(state: State, page_tokens: int) -> int:
    """How many units a row at the start of a page reads of the pages before it: all, a window's, or one snapshot."""
    if state.kind == "windowed":
        return max(1, ceil_div(state.window - 1, page_tokens))
    return sys.maxsize if state.kind == "paged" else 1


class Pool:
    """A unit is free, held by one or more sequences, or idle: held by nobody but still known by its key.

    An idle unit is bookmarked if a later request is likely to resume from it. The others were merely passed by a window
    or a newer snapshot, and are evicted first, so that one long prompt can't flush the ends of other conversations.
    """

    def __init__(self, state: State, size: int, page_tokens: int) -> None:
        self.kind, self.size, self.page_tokens = state.kind, size, page_tokens
        self.lookback = lookback(state, page_tokens)
        # Units are taken from the end, so that no code can come to rely on a page's number being its place.
        self._free = list(range(size))
        self._holders: Counter[int] = Counter()
        self._passed: OrderedDict[int, None] = OrderedDict()
        self._kept: OrderedDict[int, None] = OrderedDict()
        self._bookmarked: set[int] = set()
        self._unit_of: dict[Key, int] = {}
        self._key_of: dict[int, Key] = {}

    @property
    def held(self) -> int:
        return len(self._holders)

    @property
    def idle(self) -> int:
        return len(self._passed) + len(self._kept)

    @property
    def available(self) -> int:
        return len(self._free) + self.idle

    @property
    def spare(self) -> int:
        """How many units can be taken without evicting a bookmarked one."""
        return len(self._free) + len(self._passed)

    def take(self, count: int) -> list[int]:
        if count > self.available:
            raise MpkcError(f"A {self.kind} state needs {count} more pages or slots, and has {self.available} left.")
        while len(self._free) < count:
            self.forget(self._key_of[next(iter(self._passed or self._kept))])
        units = [self._free.pop() for _ in range(count)]
        self._holders.update(units)
        return units

    def share(self, key: Key) -> int:
        unit = self._unit_of[key]
        self._passed.pop(unit, None)
        self._kept.pop(unit, None)
        self._holders[unit] += 1
        return unit

    def release(self, units: Sequence[int]) -> None:
        """Those that become idle will be evicted in the order given."""
        for unit in units:
            self._holders[unit] -= 1
            if self._holders[unit] == 0:
                del self._holders[unit]
                if unit in self._key_of:
                    (self._kept if unit in self._bookmarked else self._passed)[unit] = None
                else:
                    self._free.append(unit)

    def publish(self, key: Key, unit: int) -> int:
        """Offers a held unit to others. If another had the key first, the caller holds and gets that one instead."""
        if key in self._unit_of:
            self.release([unit])
            return self.share(key)
        self._unit_of[key], self._key_of[unit] = unit, key
        return unit

    def forget(self, key: Key) -> None:
        if (unit := self._unit_of.pop(key, None)) is not None:
            del self._key_of[unit]
            self._bookmarked.discard(unit)
            if unit not in self._holders:
                del (self._passed if unit in self._passed else self._kept)[unit]
                self._free.append(unit)

    def resumable(self, keys: Sequence[Key]) -> Iterator[int]:
        """The numbers of leading pages after which this pool has all that a row reads."""
        found = 0
        for pages, key in enumerate(keys, 1):
            found = found + 1 if key in self._unit_of else 0
            if found >= min(pages, self.lookback):
                yield pages

    def bookmark(self, keys: Sequence[Key]) -> None:
        """Marks what a row after these pages reads."""
        for key in reversed(keys[-self.lookback :]):
            if (unit := self._unit_of.get(key)) is not None:
                self._bookmarked.add(unit)
                if unit in self._passed:
                    self._kept[unit] = self._passed.pop(unit)
