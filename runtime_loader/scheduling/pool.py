"""Who holds which page of the KV pool, and which prefix a full page stands for."""

from collections import Counter, OrderedDict
from collections.abc import Sequence

from runtime_loader.weights.layout import ceil_div

Prefix = tuple[int | None, tuple[int, ...]]
"""The page before, and this page's tokens. It names all tokens from position 0 exactly, with no hash to collide."""
_LONG = -1
"""Stands before the first page of a long sequence."""


class PagePool:
    """A page is free, held by one or more sequences, or idle: held by nobody but still known by its prefix.

    Whoever holds a page holds those before it, and releases them last to first. So a page is always evicted before
    the one that its `Prefix` names, and no `Prefix` ever names a page that has been refilled.
    """

    def __init__(self, size: int, page_tokens: int, prefix_reuse: bool) -> None:
        self.size, self.page_tokens = size, page_tokens
        self._prefix_reuse = prefix_reuse
        # Taken from the end, so that no code can come to rely on a page's number being its place in the sequence.
        self._free = list(range(size))
        self._holders: Counter[int] = Counter()
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._page_of: dict[Prefix, int] = {}
        self._prefix_of: dict[int, Prefix] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def held(self) -> int:
        return len(self._holders)

    @property
    def idle(self) -> int:
        return len(self._idle)

    @property
    def available(self) -> int:
        return self.free + self.idle

    def pages_for(self, tokens: int) -> int:
        return ceil_div(tokens, self.page_tokens)

    def take(self, count: int) -> list[int]:
        """Free pages first, then those that have been idle longest."""
        pages = [self._free.pop() if self._free else self._evict() for _ in range(count)]
        self._holders.update(pages)
        return pages

    def hold(self, page: int) -> None:
        self._idle.pop(page, None)
        self._holders[page] += 1

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page] == 0:
                del self._holders[page]
                if page in self._prefix_of:
                    self._idle[page] = None
                else:
                    self._free.append(page)

    def find(self, prefix: Prefix) -> int | None:
        return self._page_of.get(prefix)

    def publish(self, prefix: Prefix, page: int) -> int:
        """The page that stands for `prefix` from now on: this one, unless another was filled first."""
        if self._prefix_reuse and prefix not in self._page_of:
            self._page_of[prefix], self._prefix_of[page] = page, prefix
        return self._page_of.get(prefix, page)

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._page_of[self._prefix_of.pop(page)]
        return page


class PageTable:
    """One sequence's pages. The leading full ones may be shared, and are never written again."""

    def __init__(self, pool: PagePool, is_long: bool = False) -> None:
        self.is_long = is_long
        """Whether its keys are those of a sequence past the model's `short_context`. Short ones share none of them."""
        self.pages: list[int] = []
        self.cached = 0
        """How many positions are filled."""
        self._pool = pool
        self._shared = 0

    def missing(self, tokens: int) -> int:
        return max(0, self._pool.pages_for(tokens) - len(self.pages))

    def surplus(self, tokens: int) -> int:
        return max(0, len(self.pages) - self._pool.pages_for(tokens))

    def extend(self, tokens: int) -> bool:
        """Takes the pages for that many positions, or none if there are too few."""
        if (count := self.missing(tokens)) > self._pool.available:
            return False
        self.pages += self._pool.take(count)
        return True

    def trim(self, tokens: int) -> None:
        kept = self._pool.pages_for(tokens)
        self._pool.release(self.pages[kept:])
        del self.pages[kept:]

    def reuse(self, token_ids: Sequence[int]) -> int:
        """Skips the positions that others have filled, and says how many. The last token is always left to feed."""
        while self._next_page_end < len(token_ids) and (page := self._pool.find(self._prefix(token_ids))) is not None:
            self._share(page)
        skipped = max(0, self._shared * self._pool.page_tokens - self.cached)
        self.cached += skipped
        return skipped

    def publish(self, token_ids: Sequence[int]) -> None:
        """Offers its full pages to others. No launch may be using the table."""
        while self._next_page_end <= self.cached:
            self._share(self._pool.publish(self._prefix(token_ids), self.pages[self._shared]))

    @property
    def _next_page_end(self) -> int:
        return (self._shared + 1) * self._pool.page_tokens

    def _prefix(self, token_ids: Sequence[int]) -> Prefix:
        end = self._next_page_end
        page_before = self.pages[self._shared - 1] if self._shared else _LONG if self.is_long else None
        return page_before, tuple(token_ids[end - self._pool.page_tokens : end])

    def _share(self, page: int) -> None:
        """Puts `page` in the place of the first private page, if there is one."""
        place = slice(self._shared, self._shared + 1)
        self._pool.hold(page)
        self._pool.release(self.pages[place])
        self.pages[place] = [page]
        self._shared += 1
