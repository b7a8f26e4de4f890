"""Keeps a step under way on each host of a model that is divided by its layers.

A request's next row needs the token that its last one chooses, so the requests take turns in as many batches as there
are hosts. All hosts take the steps in one order. So a page or a slot that one step leaves can go to any later one.
"""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Protocol, runtime_checkable

from runtime_loader.scheduling.admission import RequestQueue
from runtime_loader.scheduling.backend import Backend, Span, StepLost
from runtime_loader.scheduling.request import Request
from runtime_loader.scheduling.scheduler import Plan, Scheduler
from runtime_loader.weights.layout import ceil_div


@runtime_checkable
class Pipeline(Protocol):
    """What the backend of several hosts has in addition."""

    hosts: int

    def start(self, spans: Sequence[Span]) -> None:
        """Sends a step on its way. Steps that have started must be given to `run` in the same order, or be dropped."""

    def drop_started(self) -> None:
        """Waits for them. They leave the state of their spans spoilt."""


class PipelineScheduler(Scheduler):
    def __init__(self, backend: Backend, queue: RequestQueue, prefill_chunk: int | None) -> None:
        assert isinstance(backend, Pipeline)
        super().__init__(backend, queue, prefill_chunk)
        self._pipeline, self._hosts = backend, backend.hosts

    def advance(self, is_needed_elsewhere: Callable[[], bool]) -> None:
        """Goes on until the hosts have to stand still: to preempt, to grow a pool, or for another thread."""
        self._queue.secure_next_step()
        self._queue.admit()
        started, may_start = deque[Plan](), True
        try:
            while True:
                while may_start and len(started) < self._hosts and (plan := self._next_batch(self._idle(started))):
                    self._start(plan)
                    started.append(plan)
                self._deliver()
                if not started:
                    return
                self._finish(started.popleft())
                may_start = may_start and not is_needed_elsewhere() and self._make_room_gently(self._idle(started))
        except StepLost:
            self._queue.start_over()
        finally:
            self._pipeline.drop_started()

    def _idle(self, started: Sequence[Plan]) -> list[Request]:
        busy = {request for plan in started for request, span in plan.items() if span.outputs}
        return [request for request in self._queue.running if request not in busy]

    def _next_batch(self, idle: list[Request]) -> Plan:
        share = ceil_div(sum(request.is_decoding for request in self._queue.running), self._hosts)
        left_out = set([request for request in idle if request.is_decoding][share:])
        chosen = [request for request in idle if request not in left_out]
        return {request: request.span(rows, 1) for request, rows in self._share_step(chosen)[0].items()} if idle else {}

    def _start(self, plan: Plan) -> None:
        """A chunk without outputs has no result to wait for, so its prompt's next chunk can follow at once."""
        self._pipeline.start(list(plan.values()))
        for request, span in plan.items():
            if not span.outputs:
                request.state.advance(request.token_ids, span.rows)

    def _finish(self, plan: Plan) -> None:
        with closing(self._backend.run(list(plan.values()))) as run:
            (outcomes,) = run
        awaited = {request: outcome for request, outcome in zip(plan, outcomes, strict=True) if plan[request].outputs}
        failures = self._record(plan, awaited)
        self._to_deliver += awaited
        self._end_runs(list(awaited), failures)
        self._dismiss_ended()
