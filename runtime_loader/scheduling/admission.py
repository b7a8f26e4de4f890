"""Which requests run and which wait: admission, preemption and departure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from runtime_loader.scheduling.kv_cache import KvCache, Size
from runtime_loader.scheduling.request import FinishReason, Request

_EXPECTED_OUTPUT = 4096
"""When the pools grow for a batch, no request is taken to write more than this. They grow again if one does."""


@dataclass(frozen=True, kw_only=True)
class Stats:
    """What an engine is doing, and has done since it was loaded. The pages are those of `KvCache.main_pool`."""

    running: int
    waiting: int
    pages_total: int
    pages_used: int
    """The pages that requests hold for the tokens that they have so far."""
    pages_cached: int
    """The pages that nobody holds, which are kept for a later request with the same prefix."""
    preemptions_total: int
    prompt_tokens_total: int
    cached_tokens_total: int
    """The prompt tokens that were found in the KV cache."""
    generated_tokens_total: int
    steps_total: int = 0
    """The passes through the model that have chosen tokens, counted once for each request in them."""
    drafted_tokens_total: int = 0
    accepted_tokens_total: int = 0


@dataclass
class Totals:
    preemptions: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    steps: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class RequestQueue:
    """`running + waiting` is always in order of arrival, and only the newest gives way. So nobody starves.

    Any thread may append to `waiting` and ask for `stats`.
    """

    def __init__(self, cache: KvCache, max_batch: int) -> None:
        self.running: list[Request] = []
        self.waiting: list[Request] = []
        self.totals = Totals()
        self._cache, self._max_batch = cache, max_batch

    @property
    def is_full(self) -> bool:
        return len(self.running) >= self._max_batch

    @property
    def would_grow(self) -> bool:
        """Whether the oldest requests need larger pools, and there is room for those."""
        return self._cache.would_grow(*self._oldest_demand())

    def secure_next_step(self, gently_for: Sequence[Request] | None = None) -> bool:
        """Gives every running request the state for its next row, at the cost of the newest if need be.

        Done `gently_for` some of them, it costs nobody their state, and gives up instead.
        """
        gently = gently_for is not None
        requests = [request for request in (self.running if gently_for is None else gently_for) if not request.is_spent]
        for request in requests:
            if request.state.salt != request.salt:
                if gently:
                    return False
                request.release_state()
                request.state, request.was_preempted = self._cache.sequence(request.salt), True
            if not request.is_decoding:  # Others may have computed more of its prefix by now.
                self._credit_reuse(request, request.state.reuse(request.reusable))
        for request in requests:
            while request.is_running and not request.state.secure(len(request.token_ids)):
                if gently:
                    return False
                if not self._grow():
                    self._preempt_newest()
        return True

    def admit(self, gently: bool = False) -> bool:
        """Starts the requests that fit. Says whether one more would have a chance. Done `gently`, no pool grows."""
        while not self.is_full:
            if not self.waiting:
                return True
            request = self.waiting[0]
            if gently:
                if (self._should_grow_first() and self.would_grow) or not self._start(request):
                    break
                continue
            if (self._should_grow_first() and self._grow()) or self._start(request) or self._grow():
                continue
            if self.running:
                break
            # Another process has taken memory since the request was accepted.
            self.dismiss([request], self._cache.out_of_memory(len(request.token_ids)))
        return False

    def preempt_all(self) -> None:
        while self.running:
            self._preempt_newest()

    def start_over(self) -> None:
        """After a run that ended with its state spoilt."""
        for request in self.running:
            request.lose_run()
        self.preempt_all()
        self._cache.forget_contents()

    def dismiss(self, requests: Sequence[Request], outcome: FinishReason | BaseException) -> None:
        """Callers hear of it last, so that `stats` is already true for them."""
        for request in requests:
            if request.is_running:
                self.running.remove(request)
                request.stop_running()
            else:
                self.waiting.remove(request)
        for request in requests:
            request.generation.end(outcome)

    def dismiss_cancelled(self) -> None:
        everybody = self.running + self.waiting
        self.dismiss([request for request in everybody if request.generation.finish_reason], "cancelled")

    def fail_alone(self, errors: Mapping[Request, BaseException], needs_finite_state: bool) -> None:
        """Their state may hold NaN. If the kernel can't take such pages, the others are computed again in new pools."""
        for request, error in errors.items():
            request.state.retract()
            self.dismiss([request], error)
        if needs_finite_state:
            self.preempt_all()
            self._cache.discard()

    def fail_all(self, error: BaseException) -> None:
        self._cache.discard()
        self.dismiss(self.running + self.waiting, error)

    def stats(self) -> Stats:
        pool, running = self._cache.main_pool, self.running.copy()
        used = pool.held - sum(each.state.surplus(pool, each.tokens_so_far) for each in running) if pool else 0
        return Stats(
            running=len(running),
            waiting=len(self.waiting),
            pages_total=pool.size if pool else 0,
            pages_used=max(0, used),
            pages_cached=pool.idle if pool else 0,
            preemptions_total=self.totals.preemptions,
            prompt_tokens_total=self.totals.prompt_tokens,
            cached_tokens_total=self.totals.cached_tokens,
            generated_tokens_total=self.totals.generated_tokens,
            steps_total=self.totals.steps,
            drafted_tokens_total=self.totals.drafted_tokens,
            accepted_tokens_total=self.totals.accepted_tokens,
        )

    def credit_step(self, request: Request, tokens: int, drafts: int) -> None:
        self.totals.generated_tokens += tokens
        for counts in (self.totals, request.generation) if tokens else ():
            counts.steps += 1
            counts.drafted_tokens += drafts
            counts.accepted_tokens += tokens - 1

    def _start(self, request: Request) -> bool:
        state = self._cache.sequence(request.salt)
        reused = state.reuse(request.reusable)
        if not state.secure(len(request.token_ids)):
            state.release()
            return False
        request.state, request.is_running = state, True
        self.running.append(request)
        self.waiting.remove(request)
        self._credit_reuse(request, reused)
        if not request.was_preempted:
            self.totals.prompt_tokens += request.prompt_length
        return True

    def _credit_reuse(self, request: Request, tokens: int) -> None:
        if not request.was_preempted:
            request.generation.cached_tokens += tokens
            self.totals.cached_tokens += tokens

    def _preempt_newest(self) -> None:
        request = self.running[-1]
        self.waiting.insert(0, request)
        self.running.pop()
        request.stop_running()
        request.was_preempted = True
        self.totals.preemptions += 1

    def _should_grow_first(self) -> bool:
        """Growing preempts whoever runs, so it is done for a whole batch only while nobody does."""
        batch = self.waiting[: 1 if self.running else self._max_batch]
        return self._cache.would_grow(*self._demand(batch, len(self.running) + len(batch)))

    def _grow(self) -> bool:
        """Makes larger pools for the oldest requests, unless they need none or there is no more room."""
        if would_grow := self._cache.would_grow(*(demand := self._oldest_demand())):
            self.preempt_all()
            self._cache.grow(*demand)
        return would_grow

    def _oldest_demand(self) -> tuple[Size, int]:
        batch = (self.running + self.waiting)[: self._max_batch]
        return self._demand(batch, len(batch))

    def _demand(self, batch: Sequence[Request], sequences: int) -> tuple[Size, int]:
        pages_for = self._cache.pages_for
        longest = max(pages_for(each.max_positions) for each in batch)
        expected = (min(each.max_positions, len(each.token_ids) + _EXPECTED_OUTPUT) for each in batch)
        together = sum(pages_for(positions + self._cache.most_drafts) for positions in expected)
        return Size(max(longest, together), sequences), longest
