"""How large the pool of each state is: fixed, or growing with what requests need."""

import logging
from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from runtime_loader.artifact.manifest import Manifest, State
from runtime_loader.errors import MpkcError, option
from runtime_loader.scheduling.backend import Backend
from runtime_loader.scheduling.pool import Pool, lookback
from runtime_loader.scheduling.sequence import WORKING_SLOTS, SequenceState
from runtime_loader.support.progress import format_bytes
from runtime_loader.weights.layout import ceil_div

logger = logging.getLogger("mpkc")

_SERVING_SHARE = 0.9
_MIN_PAGES_AHEAD = 8
"""A windowed pool has this much room for the steps of a run, however small a chunk is."""
_IDLE_PREFIXES = 2
"""Fixed pools keep this many idle windows and snapshots for each sequence: the ends of a prompt and of its answer."""
_MAX_PAGES = 1 << 32


class Size(NamedTuple):
    """The work that the pools are made for."""

    pages: int
    """The length of all sequences together."""
    sequences: int


class KvCache:
    """Any thread may ask `max_tokens` and `require_room`. All else is for the one whose turn it is on the backend."""

    def __init__(
        self, backend: Backend, manifest: Manifest, tokens: int | None, max_batch: int, chunk: int | None, reuse: bool
    ) -> None:
        self._states, self.page_tokens = manifest.kernel.sequence_states, manifest.kernel.page_tokens
        self._backend = backend
        self._fixed_tokens, self._prefix_reuse = tokens, reuse
        drafter = manifest.kernel.drafter
        self.most_drafts, self._round_rows = (drafter.tokens, manifest.kernel.rows("batch")) if drafter else (0, 0)
        self._context_pages = self.pages_for(manifest.model.max_seq_len) if manifest.model else 0
        self._largest = Size(max_batch * self._context_pages, max_batch)
        self._capacity, widest = (backend.state_capacity(), backend.max_rows(0)) if manifest.model else (0, 0)
        self._pages_ahead = max(_MIN_PAGES_AHEAD, self.pages_for(min(chunk or widest, widest)))
        self.discard()

    @property
    def max_tokens(self) -> int:
        """The most positions that one request could have."""
        return self._fixed_tokens or self._pages_that_fit(_MAX_PAGES, 1, self._capacity) * self.page_tokens

    @property
    def main_pool(self) -> Pool | None:
        """The pool that the statistics count: the first paged one, else windowed, else recurrent."""
        pools = (pool for pool, state in zip(self.pools, self._states, strict=True) if not state.of_drafter)
        return min(pools, key=lambda pool: ("paged", "windowed", "recurrent").index(pool.kind), default=None)

    def pages_for(self, tokens: int) -> int:
        return ceil_div(tokens, self.page_tokens)

    def sequence(self, salt: bytes = b"", length: int = 0, of_drafter: bool = False) -> SequenceState:
        pools = [
            x if state.of_drafter == of_drafter else None for x, state in zip(self.pools, self._states, strict=True)
        ]
        return SequenceState(pools, self.page_tokens, self._prefix_reuse, salt, length)

    def require_room(self, tokens: int) -> None:
        if self._fixed_tokens is not None and tokens > self._fixed_tokens:
            raise MpkcError(
                f"This request needs a KV cache of {tokens} tokens, and {option('kv_cache_tokens')} is "
                f"{self._fixed_tokens}. Raise it, shorten the prompt, or lower {option('max_new_tokens')}."
            )
        wanted = self._fixed_tokens or tokens
        if self._bytes(self._units(Size(self.pages_for(wanted), 1))) > self._capacity:
            raise self.out_of_memory(wanted)

    def out_of_memory(self, tokens: int, sequences: int = 1) -> MpkcError:
        size = format_bytes(self._bytes(self._units(Size(self.pages_for(tokens), sequences))))
        return MpkcError(
            f"A KV cache of {tokens} tokens takes {size}, and there is free memory for "
            f"{self._pages_that_fit(_MAX_PAGES, sequences, self._capacity) * self.page_tokens} tokens. "
            f"Shorten the prompt, or lower {option('max_new_tokens')} or {option('kv_cache_tokens')}."
        )

    def would_grow(self, wanted: Size, longest: int) -> bool:
        """`longest` is the pages of the longest sequence. To fit it, the pools may serve fewer at once."""
        return self._lacks(self._units(self._plan(wanted, longest)))

    def grow(self, wanted: Size, longest: int) -> None:
        """Empties the pools, and brings them as near to `wanted` as they may be. Nobody may hold any unit."""
        self._capacity = self._backend.state_capacity()
        if self._fixed_tokens is not None:
            self.require_room(self._fixed_tokens)
        size = self._plan(wanted, longest)
        self._resize(size, self._units(size))

    def provide(self, tokens: int, sequences: int, ahead: int) -> None:
        """Makes room for all that a borrower asks for, or fails. Nobody may hold any unit."""
        wanted = Size(self.pages_for(tokens), sequences)
        if self._lacks(needed := self._units(wanted, sequences * self.pages_for(ahead))):
            self._capacity = self._backend.state_capacity()
            self.require_room(tokens)
            if self._bytes(needed) > self._capacity:
                raise self.out_of_memory(tokens, sequences)
            size = self._plan(wanted, wanted.pages)
            ample = [max(pair) for pair in zip(needed, self._units(size), strict=True)]
            self._resize(*((size, ample) if self._bytes(ample) <= self._capacity else (wanted, needed)))

    def fix_for_serving(self) -> None:
        if self._fixed_tokens is None:
            # Pools are measured as fixed ones from here on, with their room for idle prefixes.
            self._fixed_tokens = self._largest.pages * self.page_tokens
            memory = int(_SERVING_SHARE * self._backend.state_capacity())
            # Windows and slots for a full batch may shorten the longest context, but not by more than half.
            longest = min(self._context_pages, self._pages_that_fit(_MAX_PAGES, 1, memory) // 2)
            self._largest = self._fit(self._largest, longest, memory)
            self._fixed_tokens = max(1, self._largest.pages) * self.page_tokens
        self.grow(self._largest, 0)

    def forget_contents(self) -> None:
        self._empty_pools([pool.size for pool in self.pools])

    def discard(self) -> None:
        """The next request gets new pools from the backend."""
        self._size = Size(0, 0)
        self._empty_pools([0] * len(self._states))

    def _units(self, size: Size, pages_ahead: int = 0) -> list[int]:
        """The pages or slots of each state."""
        sequences = min(size.sequences, size.pages)
        idle = _IDLE_PREFIXES * sequences if self._prefix_reuse and self._fixed_tokens is not None else 0

        def units(state: State) -> int:
            if state.kind == "recurrent":  # A sequence keeps its last snapshot while a run writes the next.
                of_rounds = min(self._round_rows, sequences * (1 + self.most_drafts))
                return sequences * (WORKING_SLOTS + 2 * self._prefix_reuse) + idle + of_rounds
            # Beyond its window, a sequence has a page at each end of its chunk. A paged state's window has no end.
            window = lookback(state, self.page_tokens)
            return min(size.pages, sequences * (window + 2) + idle * window + max(self._pages_ahead, pages_ahead))

        return [units(state) for state in self._states]

    def _bytes(self, units: Sequence[int]) -> int:
        return sum(count * state.unit_bytes for count, state in zip(units, self._states, strict=True))

    def _lacks(self, units: Sequence[int]) -> bool:
        return any(count > pool.size for count, pool in zip(units, self.pools, strict=True))

    def _plan(self, wanted: Size, longest: int) -> Size:
        if self._fixed_tokens is not None:
            pages = self.pages_for(self._fixed_tokens)
            return self._fit(Size(pages, self._largest.sequences), pages, self._capacity)
        # Doubling keeps the work that growing throws away within a constant factor of the work done.
        sizes = zip(wanted, self._size, self._largest, strict=True)
        grown = Size(*(now if want <= now else min(max(want, 2 * now), most) for want, now, most in sizes))
        return self._fit(grown, longest, self._capacity)

    def _fit(self, size: Size, longest: int, memory: int) -> Size:
        """Gives up pages down to `longest`, and then sequences."""
        sequences = size.sequences
        while sequences > 1 and self._bytes(self._units(Size(longest, sequences))) > memory:
            sequences -= 1
        return Size(self._pages_that_fit(size.pages, sequences, memory), sequences)

    def _pages_that_fit(self, pages: int, sequences: int, memory: int) -> int:
        def size_in_bytes(count: int) -> int:
            return self._bytes(self._units(Size(count, sequences)))

        if size_in_bytes(pages) <= memory:
            return pages
        return bisect_right(range(1, min(pages, _MAX_PAGES)), memory, key=size_in_bytes)

    def _resize(self, size: Size, units: list[int]) -> None:
        if any(units) and units != [pool.size for pool in self.pools]:
            self.discard()
            self._backend.resize_states(units)
            logger.info("KV cache: %d tokens, %s", size.pages * self.page_tokens, format_bytes(self._bytes(units)))
        self._size = size
        self._empty_pools(units)

    def _empty_pools(self, units: Sequence[int]) -> None:
        self.pools = [Pool(state, count, self.page_tokens) for state, count in zip(self._states, units, strict=True)]
