"""What the next step holds: a row for each request that decodes, and chunks of prompts up to a token budget."""

from collections.abc import Callable
from contextlib import closing

from runtime_loader.errors import NonFiniteLogits
from runtime_loader.scheduling.admission import RequestQueue
from runtime_loader.scheduling.backend import Backend, Span
from runtime_loader.scheduling.request import Request
from runtime_loader.scheduling.sequence import positions_that_fit

MAX_STEPS = 4096
CHUNK_BESIDE_DECODING = 512
_CROWD = 16
"""This many readers get a step's tokens only once the next step runs. Woken sooner, they would keep the GIL from the
thread that has to start it."""


def widest_chunk(backend: Backend, position: int) -> int:
    """The most rows for one span. Without a prefill kernel, one run of many steps beats a launch for each few rows."""
    rows = backend.max_rows(position)
    return rows if rows > backend.max_spans else 1


class Scheduler:
    def __init__(self, backend: Backend, queue: RequestQueue, prefill_chunk: int | None) -> None:
        self._backend, self._queue, self._prefill_chunk = backend, queue, prefill_chunk
        self._to_deliver: list[Request] = []

    def advance(self, is_needed_elsewhere: Callable[[], bool]) -> None:
        """One run: a step with chunks, or steps of one row a request until there is something else to do."""
        queue = self._queue
        queue.secure_next_step()
        has_room = queue.admit()
        if not queue.running:
            return
        rows = {request: 1 for request in queue.running if request.is_decoding}
        prompts = [request for request in queue.running if request not in rows]
        position = max(len(request.token_ids) for request in queue.running)
        room = self._backend.max_rows(position) - len(rows)
        budget = min(room, self._prefill_chunk or (CHUNK_BESIDE_DECODING if rows else room))
        widest = min(budget, widest_chunk(self._backend, position))
        rows |= _share(prompts, budget) if widest > 1 else dict.fromkeys(prompts[:budget], 1)
        is_steady = len(rows) == len(queue.running) and (widest <= 1 or all(each.uncached == 1 for each in prompts))
        steps = _steps_for(queue.running) if is_steady else 1
        spans = {request: request.span(count, steps) for request, count in rows.items()}
        self._run(spans, steps, lambda: is_needed_elsewhere() or (has_room and bool(queue.waiting)))

    def _run(self, spans: dict[Request, Span], steps: int, interrupted: Callable[[], bool]) -> None:
        failures: dict[Request, BaseException] = {}

        def while_it_runs() -> bool:
            self._deliver()
            return interrupted()

        with closing(self._backend.run(list(spans.values()), steps, interrupted=while_it_runs)) as run:
            for outcomes in run:
                for request, outcome in zip(spans, outcomes, strict=True):
                    self._queue.totals.generated_tokens += len(outcome.choices)
                    request.record(outcome)
                    if outcome.failed_at is not None:
                        failures[request] = NonFiniteLogits.at(outcome.failed_at)
                self._to_deliver = [*self._to_deliver, *spans]
                if len(spans) < _CROWD:
                    self._deliver()
        for request in spans:
            if request not in failures:
                request.end_run()
                if reason := request.finish_reason():
                    self._queue.dismiss([request], reason)
        if failures:
            self._queue.fail_alone(failures, self._backend.needs_finite_state)

    def _deliver(self) -> None:
        requests, self._to_deliver = self._to_deliver, []
        for request in requests:
            request.deliver()


def _share(prompts: list[Request], budget: int) -> dict[Request, int]:
    """The oldest prompt is sure of half the budget, so it can't starve. The rest goes to the shortest first."""
    # Of the prompts that would fill the same page, only the oldest does. The others reuse it afterwards.
    leaders: dict[object, Request] = {}
    for request in prompts:
        leaders.setdefault(request.state.next_key(request.token_ids) or request, request)
    rows = {request: request.state.reserve(min(request.uncached, budget // 2)) for request in prompts[:1]}
    for request in sorted(leaders.values(), key=lambda request: request.uncached):
        if allowed := budget - sum(rows.values()) + rows.get(request, 0):
            rows[request] = request.state.reserve(min(request.uncached, allowed))
    return rows


def _steps_for(requests: list[Request]) -> int:
    """An idle prefix is not given up for steps that an end token may cut off."""
    wanted = min(MAX_STEPS, *(request.steps_on_its_state for request in requests))
    may_evict = not any(request.end_tokens for request in requests)
    return positions_that_fit([request.state for request in requests], wanted, may_evict)
