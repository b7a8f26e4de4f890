"""What to launch next: a chunk of one prompt, or steps of all the requests that are past theirs."""

from bisect import bisect_right
from collections.abc import Callable
from contextlib import closing

from runtime_loader.errors import NonFiniteLogits
from runtime_loader.scheduling.admission import Roster
from runtime_loader.scheduling.backend import Backend, Choice
from runtime_loader.scheduling.kv_cache import KvCache
from runtime_loader.scheduling.request import Request

MAX_STEPS = 4096
CHUNK_BESIDE_DECODING = 512
MAX_FED_BY_DECODE = 4
"""So few tokens are not worth a prefill launch."""


class Batcher:
    def __init__(self, backend: Backend, cache: KvCache, roster: Roster, prefill_chunk: int | None) -> None:
        self._backend, self._cache, self._roster = backend, cache, roster
        self._prefill_chunk = prefill_chunk
        self._is_turn_of_oldest = True

    def advance(self, is_needed_elsewhere: Callable[[], bool]) -> None:
        """At most one chunk, then one decode launch, which runs until there is something else to do."""
        roster = self._roster
        roster.secure_next_step()
        has_room = roster.admit()
        if prefilling := [request for request in roster.running if self._needs_prefill(request)]:
            self._prefill(self._choose(prefilling), others_decode=len(prefilling) < len(roster.running))
        if decoding := [request for request in roster.running if not self._needs_prefill(request)]:
            # Between chunks: one step, or the few that bring a newcomer to its first token.
            wanted = MAX_STEPS if decoding == roster.running else max(request.uncached for request in decoding)
            steps = self._reserve_steps(decoding, wanted)
            self._decode(decoding, steps, lambda: is_needed_elsewhere() or (has_room and bool(roster.waiting)))

    def _choose(self, prefilling: list[Request]) -> Request:
        """The oldest and the shortest take turns: a long prompt neither holds up short ones nor waits for them all."""
        self._is_turn_of_oldest = not self._is_turn_of_oldest
        return prefilling[0] if self._is_turn_of_oldest else min(prefilling, key=lambda request: request.uncached)

    def _prefill(self, request: Request, others_decode: bool) -> None:
        table, widest = request.table, self._backend.max_prefill_tokens
        # Requests that were admitted together may have filled pages for each other since.
        self._roster.credit_reuse(request, table.reuse(request.token_ids))
        if self._needs_prefill(request):
            chunk = self._prefill_chunk or (CHUNK_BESIDE_DECODING if others_decode else widest)
            count = min(self._within_pages(table.cached, min(chunk, widest)), request.uncached - 1)
            tokens = request.token_ids[table.cached : table.cached + count]
            self._backend.prefill(tokens, table.cached, table.pages, request.uncached - count)
            table.cached += count
            table.publish(request.token_ids)

    def _within_pages(self, start: int, chunk: int) -> int:
        """A chunk is whole pages, or part of one.

        Rows that a warp takes together can pass a NaN back to each other. Cut this way they lie in one page, so a page
        that is offered to others never depends on a token after it.
        """
        page_tokens = self._cache.pool.page_tokens
        if start % page_tokens or chunk < page_tokens:
            return min(chunk, page_tokens - start % page_tokens)
        return chunk // page_tokens * page_tokens

    def _reserve_steps(self, requests: list[Request], wanted: int) -> int:
        """Takes pages for as many steps as it can. `_decode` gives back those that the launch did not reach."""

        def pages_missing(steps: int) -> int:
            return sum(request.table.missing(request.table.cached + steps) for request in requests)

        # An idle prefix is not given up for steps that an end token may cut off.
        pool = self._cache.pool
        budget = pool.free if any(request.end_tokens for request in requests) else pool.available
        limit = min(wanted, *(request.steps_on_its_pages for request in requests))
        steps = bisect_right(range(1, limit + 1), budget, key=pages_missing)
        for request in requests:
            request.table.extend(request.table.cached + steps)
        return steps

    def _decode(self, requests: list[Request], steps: int, interrupted: Callable[[], bool]) -> None:
        # The rows refer to the requests' own lists, which therefore stay as they are until the launch has ended.
        outputs: list[list[int]] = [[] for _ in requests]
        failure: NonFiniteLogits | None = None
        try:
            with closing(self._backend.decode([request.row() for request in requests], steps, interrupted)) as launch:
                for choices in launch:
                    self._deliver(requests, choices, outputs)
        except NonFiniteLogits as error:
            failure = error
        for request, output in zip(requests, outputs, strict=True):
            request.token_ids += output
            request.table.trim(len(request.token_ids))
            request.table.publish(request.token_ids)
        for request in requests:
            if reason := request.finish_reason():
                self._roster.dismiss([request], reason)
        if failure:
            self._roster.fail_alone(requests[failure.row], failure)

    def _deliver(self, requests: list[Request], choices: list[Choice | None], outputs: list[list[int]]) -> None:
        for request, output, choice in zip(requests, outputs, choices, strict=True):
            request.table.cached += 1
            if choice is not None:
                output.append(choice.token)
                self._roster.totals.generated_tokens += 1
                request.generation.deliver(choice)

    def _needs_prefill(self, request: Request) -> bool:
        """The last token always goes through decode, which chooses the next."""
        return self._backend.max_prefill_tokens > 0 and request.uncached - 1 > MAX_FED_BY_DECODE
