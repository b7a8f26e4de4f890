"""How large the KV pool is: fixed, or growing with what requests need."""

import logging

from runtime_loader.artifact.manifest import Manifest
from runtime_loader.errors import MpkcError, option
from runtime_loader.scheduling.backend import Backend
from runtime_loader.scheduling.options import SchedulingOptions
from runtime_loader.scheduling.pool import PagePool
from runtime_loader.support.progress import format_bytes

logger = logging.getLogger("mpkc")

_SERVING_SHARE = 0.9


class KvCache:
    """Any thread may ask `max_tokens` and `require_room`. All else is for the one whose turn it is on the backend."""

    def __init__(self, backend: Backend, manifest: Manifest, options: SchedulingOptions) -> None:
        self._backend, self._kernel, self._options = backend, manifest.kernel, options
        self.pool = self._empty_pool(0)
        context = manifest.model.max_seq_len if manifest.model else 0
        self._full_batch_pages = options.batch_on(backend) * self.pool.pages_for(context)
        self._fixed_tokens = options.kv_cache_tokens
        self.must_stay_finite = manifest.kernel.needs_finite_cache
        self._capacity = backend.page_capacity() if context else 0

    @property
    def max_tokens(self) -> int:
        """The most positions that one request could have."""
        return self._fixed_tokens or self._capacity * self._kernel.page_tokens

    @property
    def can_grow(self) -> bool:
        return self.pool.size < self._largest_size

    def require_room(self, tokens: int) -> None:
        if self._fixed_tokens is not None and tokens > self._fixed_tokens:
            raise MpkcError(
                f"This request needs a KV cache of {tokens} tokens, and {option('kv_cache_tokens')} is "
                f"{self._fixed_tokens}. Raise it, shorten the prompt, or lower {option('max_new_tokens')}."
            )
        if self.pool.pages_for(wanted := self._fixed_tokens or tokens) > self._capacity:
            raise self.out_of_memory(wanted)

    def out_of_memory(self, tokens: int) -> MpkcError:
        size = format_bytes(self.pool.pages_for(tokens) * self._kernel.page_bytes)
        return MpkcError(
            f"A KV cache of {tokens} tokens takes {size}, and there is free memory for "
            f"{self._capacity * self._kernel.page_tokens} tokens. "
            f"Shorten the prompt, or lower {option('max_new_tokens')} or {option('kv_cache_tokens')}."
        )

    def grow(self, pages: int) -> None:
        """Empties the pool, and brings it as near to `pages` as it may be. Nobody may hold any."""
        self._capacity = self._backend.page_capacity()
        if self._fixed_tokens is not None:
            self.require_room(self._fixed_tokens)
            self._resize(self._largest_size)
        else:
            # Doubling keeps the work that growing throws away within a constant factor of the work done.
            self._resize(min(max(pages, 2 * self.pool.size), self._largest_size))

    def take(self, tokens: int) -> list[int]:
        """Pages for that many positions. Nobody may hold any."""
        if (pages := self.pool.pages_for(tokens)) > self.pool.size:
            self.grow(pages)
            self.require_room(tokens)
        return self.pool.take(pages)

    def fix_for_serving(self) -> None:
        if self._fixed_tokens is None:
            pages = min(self._full_batch_pages, int(_SERVING_SHARE * self._backend.page_capacity()))
            self._fixed_tokens = max(1, pages) * self._kernel.page_tokens
        self.grow(0)

    def forget_contents(self) -> None:
        self.pool = self._empty_pool(self.pool.size)

    def discard(self) -> None:
        """The next request gets a new pool from the backend."""
        self.pool = self._empty_pool(0)

    @property
    def _largest_size(self) -> int:
        if self._fixed_tokens is not None:
            return self.pool.pages_for(self._fixed_tokens)
        return min(self._capacity, self._full_batch_pages)

    def _resize(self, pages: int) -> None:
        if pages and pages != self.pool.size:
            self.discard()
            self._backend.resize_cache(pages)
            size = format_bytes(pages * self._kernel.page_bytes)
            logger.info("KV cache: %d tokens, %s", pages * self._kernel.page_tokens, size)
        self.pool = self._empty_pool(pages)

    def _empty_pool(self, pages: int) -> PagePool:
        return PagePool(pages, self._kernel.page_tokens, self._options.prefix_reuse)
