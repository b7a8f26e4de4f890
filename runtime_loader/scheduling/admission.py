"""Which requests run and which wait: admission, preemption and departure."""

from collections.abc import Sequence

from runtime_loader.scheduling.generation import FinishReason
from runtime_loader.scheduling.kv_cache import KvCache
from runtime_loader.scheduling.pool import PageTable
from runtime_loader.scheduling.request import Request
from runtime_loader.scheduling.stats import Stats, Totals

_EXPECTED_OUTPUT = 4096
"""When the pool grows for a batch, no request is taken to write more than this. It grows again if they do."""


class Roster:
    """`running + waiting` is always in order of arrival, and only the newest gives way. So nobody starves.

    Any thread may append to `waiting` and ask for `stats`.
    """

    def __init__(self, cache: KvCache, max_batch: int) -> None:
        self.running: list[Request] = []
        self.waiting: list[Request] = []
        self.totals = Totals()
        self._cache, self._max_batch = cache, max_batch

    def secure_next_step(self) -> None:
        """Gives every running request the pages for its tokens so far, at the cost of the newest if need be."""
        for request in self.running.copy():
            if request.table.is_long != request.is_long:
                request.table.trim(0)
                request.table, request.was_preempted = PageTable(self._cache.pool, request.is_long), True
            while request in self.running and not request.table.extend(len(request.token_ids)):
                if self._cache.can_grow:
                    self._grow()
                else:
                    self._preempt_newest()

    def admit(self) -> bool:
        """Starts the requests that fit. Says whether one more would have a chance."""
        while len(self.running) < self._max_batch:
            if not self.waiting:
                return True
            request = self.waiting[0]
            if not self._should_grow_first() and self._start(request):
                continue
            if self._cache.can_grow:
                self._grow()
            elif self.running:
                break
            else:  # Another process has taken memory since the request was accepted.
                self.dismiss([request], self._cache.out_of_memory(len(request.token_ids)))
        return False

    def credit_reuse(self, request: Request, tokens: int) -> None:
        if not request.was_preempted:
            request.generation.cached_tokens += tokens
            self.totals.cached_tokens += tokens

    def preempt_all(self) -> None:
        while self.running:
            self._preempt_newest()

    def dismiss(self, requests: Sequence[Request], outcome: FinishReason | BaseException) -> None:
        """Callers hear of it last, so that `stats` is already true for them."""
        for request in requests:
            if request in self.running:
                self.running.remove(request)
                request.table.trim(0)
            else:
                self.waiting.remove(request)
        for request in requests:
            request.generation.end(outcome)

    def dismiss_cancelled(self) -> None:
        everybody = self.running + self.waiting
        self.dismiss([request for request in everybody if request.generation.finish_reason], "cancelled")

    def fail_alone(self, request: Request, error: BaseException) -> None:
        """Its pages may hold NaN. If the kernel can't take those, the others are computed again in a new pool."""
        self.dismiss([request], error)
        if self._cache.must_stay_finite:
            self.preempt_all()
            self._cache.discard()

    def fail_all(self, error: BaseException) -> None:
        self._cache.discard()
        self.dismiss(self.running + self.waiting, error)

    def stats(self) -> Stats:
        pool, running = self._cache.pool, self.running.copy()
        reserved_ahead = sum(each.table.surplus(max(each.table.cached, len(each.token_ids))) for each in running)
        return Stats(
            running=len(running),
            waiting=len(self.waiting),
            pages_total=pool.size,
            pages_used=max(0, pool.held - reserved_ahead),
            pages_cached=pool.idle,
            preemptions_total=self.totals.preemptions,
            prompt_tokens_total=self.totals.prompt_tokens,
            cached_tokens_total=self.totals.cached_tokens,
            generated_tokens_total=self.totals.generated_tokens,
        )

    def _start(self, request: Request) -> bool:
        table = PageTable(self._cache.pool, request.is_long)
        reused = table.reuse(request.token_ids)
        if not table.extend(len(request.token_ids)):
            table.trim(0)
            return False
        request.table = table
        self.running.append(request)
        self.waiting.remove(request)
        self.credit_reuse(request, reused)
        if not request.was_preempted:
            self.totals.prompt_tokens += request.prompt_length
        return True

    def _preempt_newest(self) -> None:
        request = self.running[-1]
        self.waiting.insert(0, request)
        self.running.pop()
        request.table.trim(0)
        request.was_preempted = True
        self.totals.preemptions += 1

    def _should_grow_first(self) -> bool:
        """Growing preempts whoever runs, so it is done for a whole batch only while nobody does."""
        batch = self.waiting[: 1 if self.running else self._max_batch]
        return self._cache.can_grow and self._pages_wanted(batch) > self._cache.pool.size

    def _grow(self) -> None:
        self.preempt_all()
        self._cache.grow(self._pages_wanted(self.waiting[: self._max_batch]))

    def _pages_wanted(self, batch: Sequence[Request]) -> int:
        pages_for = self._cache.pool.pages_for
        longest = max(pages_for(each.max_positions) for each in batch)
        together = sum(pages_for(min(each.max_positions, len(each.token_ids) + _EXPECTED_OUTPUT)) for each in batch)
        return max(longest, together)
