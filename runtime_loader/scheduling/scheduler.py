"""What the next step holds: a row for each request that decodes, and chunks of prompts up to a token budget.

Where many requests come and go, every step is a run of its own, and planning one takes milliseconds. So the next step
is planned while the current one runs, with a stand-in for each token that is still being chosen.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing

from runtime_loader.errors import NonFiniteLogits
from runtime_loader.scheduling.admission import RequestQueue
from runtime_loader.scheduling.backend import Backend, Outcome, Span, StepLost
from runtime_loader.scheduling.request import FinishReason, Request
from runtime_loader.scheduling.sequence import positions_that_fit
from runtime_loader.scheduling.speculator import Speculator

MAX_STEPS = 4096
CHUNK_BESIDE_DECODING = 512
"""For each prompt that waits, so that a backlog clears sooner."""
_BLOCK_ROWS = 256
"""The tensor cores are fastest on whole blocks of rows, so decoding rows that start one leave the rest to prompts."""
CROWD = 16
"""From this many rows on, steps are planned ahead, and readers get a step's tokens only once the next step runs. Woken
sooner, they would keep the GIL from the thread that has to start it."""
CALM_STEPS = 8
"""A crowd takes this many steps without a prompt before it goes back to runs of many steps."""

Plan = dict[Request, Span]


def widest_chunk(backend: Backend, position: int) -> int:
    """The most rows for one span. Without a prefill kernel, one run of many steps beats a launch for each few rows."""
    rows = backend.max_rows(position)
    return rows if rows > backend.max_spans else 1


class Scheduler:
    def __init__(
        self, backend: Backend, queue: RequestQueue, prefill_chunk: int | None, speculator: Speculator | None = None
    ) -> None:
        self._backend, self._queue, self._prefill_chunk, self._speculator = backend, queue, prefill_chunk, speculator
        self._to_deliver: list[Request] = []
        self._calm_steps, self._has_room = 0, True
        self._next: Plan = {}
        self._ended: dict[Request, FinishReason | BaseException] = {}

    def advance(self, is_needed_elsewhere: Callable[[], bool]) -> None:
        """A run, and then each step that was planned ahead. No plan outlasts the call."""
        self._queue.secure_next_step()
        self._has_room = self._queue.admit()
        if not self._queue.running:
            return
        rows, is_steady = self._share_step(self._queue.running)
        speculator = self._speculator if is_steady and self._speculator and self._speculator.suits(rows) else None
        drafts, steps = speculator.start(self._queue.running) if speculator else (0, 0)
        steps = steps or (_steps_for(self._queue.running) if is_steady else 1)
        if self._speculator and (prompts := [request.uncached for request in rows if not request.is_decoding]):
            steps = min(steps, max(prompts))  # Rounds can start once the prompts have ended.
        plan = {request: request.span(count, steps, drafts) for request, count in rows.items()}
        try:
            while plan:
                self._run(plan, steps, is_needed_elsewhere, speculator)
                plan, self._next = self._next, {}
        except StepLost:
            self._dismiss_ended()
            self._queue.start_over()
        finally:
            self._dismiss_ended()
            if speculator:
                speculator.end()

    def _share_step(self, requests: list[Request]) -> tuple[dict[Request, int], bool]:
        """Each request's rows, and whether the same rows could go on for many steps."""
        rows = {request: 1 for request in requests if request.is_decoding}
        prompts = [request for request in requests if request not in rows]
        position = max(len(request.token_ids) for request in requests)
        room = self._backend.max_rows(position) - len(rows)
        beside = max(0, CHUNK_BESIDE_DECODING * len(prompts) - len(rows) % _BLOCK_ROWS)
        budget = min(room, self._prefill_chunk or (beside if rows else room))
        widest = min(budget, widest_chunk(self._backend, position))
        rows |= _share(prompts, budget) if widest > 1 else dict.fromkeys(prompts[:budget], 1)
        _limit_scoring(rows, self._backend.max_spans)
        is_steady = len(rows) == len(requests) and (widest <= 1 or all(each.uncached == 1 for each in prompts))
        self._calm_steps = self._calm_steps + 1 if is_steady else 0
        return rows, is_steady and (len(rows) < CROWD or self._calm_steps > CALM_STEPS)

    def _run(
        self, plan: Plan, steps: int, is_needed_elsewhere: Callable[[], bool], speculator: Speculator | None
    ) -> None:
        failures: dict[Request, BaseException] = {}
        may_plan, is_presumed = steps == 1 and len(plan) >= CROWD, False
        self._next = {}

        def while_it_runs() -> bool:
            nonlocal is_presumed
            self._deliver()
            self._dismiss_ended()
            has_newcomer = self._has_room and bool(self._queue.waiting)
            if may_plan and not is_presumed:
                is_presumed = True
                for request, span in plan.items():
                    request.presume(span)
                self._plan_ahead()
            elif may_plan and has_newcomer:
                self._plan_ahead()
            return has_newcomer or is_needed_elsewhere() or bool(speculator and speculator.wants_a_change)

        with closing(self._backend.run(list(plan.values()), steps, interrupted=while_it_runs)) as run:
            for outcomes in run:
                may_plan = False
                self._dismiss_ended()
                if speculator:
                    speculator.note(outcomes)
                failures |= self._record(plan, dict(zip(plan, outcomes, strict=True)))
                self._to_deliver = [*self._to_deliver, *plan]
                if len(plan) < CROWD:
                    self._deliver()
        self._end_runs(list(plan), failures)
        if failures or is_needed_elsewhere():
            self._next = {}

    def _record(self, plan: Plan, outcomes: Mapping[Request, Outcome]) -> dict[Request, BaseException]:
        """Gives those that have failed."""
        failures: dict[Request, BaseException] = {}
        for request, outcome in outcomes.items():
            if request.is_running:  # Otherwise it had ended by the time that its planned row ran.
                drafts = plan[request].round_drafts
                outcome = request.note_round(outcome) if drafts else outcome
                self._queue.credit_step(request, len(outcome.choices), drafts)
                request.record(outcome)
                if outcome.failed_at is not None:
                    failures[request] = NonFiniteLogits.at(outcome.failed_at)
        return failures

    def _end_runs(self, requests: Sequence[Request], failures: Mapping[Request, BaseException]) -> None:
        for request in requests:
            if request.is_running and request not in failures:
                request.end_run()
                if reason := request.ending():
                    self._ended[request] = reason
        if failures:
            self._dismiss_ended()
            self._queue.fail_alone(failures, self._backend.needs_finite_state)

    def _plan_ahead(self) -> None:
        """A unit that is freed meanwhile can be written only by a later step. That also lets a request end while its
        row is in the plan."""
        self._next = {}
        if not self._make_room_gently(self._queue.running):
            return
        if not (requests := [request for request in self._queue.running if not request.is_spent]):
            return
        rows, is_steady = self._share_step(requests)
        if not is_steady:
            self._next = {request: request.span(count, 1) for request, count in rows.items()}
            self._backend.expect(list(self._next.values()))

    def _make_room_gently(self, requests: Sequence[Request]) -> bool:
        """For their next rows and for newcomers, while steps run: nobody is preempted, and no pool grows."""
        queue, self._has_room = self._queue, False
        if not queue.secure_next_step(gently_for=requests):
            return False
        self._has_room = queue.admit(gently=True)
        # Whoever does not fit may be waiting for larger pools.
        return self._has_room or queue.is_full or not queue.would_grow

    def _dismiss_ended(self) -> None:
        """It waits until a step that was planned ahead has started."""
        while self._ended:
            request = next(iter(self._ended))
            self._queue.dismiss([request], self._ended.pop(request))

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


def _limit_scoring(rows: dict[Request, int], max_outputs: int) -> None:
    """Every row of a prompt that is scored is an output. Each request is sure of one."""
    spare = max_outputs - len(rows)
    for request in (request for request in rows if request.is_scoring and rows[request]):
        rows[request] = min(rows[request], 1 + spare)
        spare -= rows[request] - 1


def _steps_for(requests: list[Request]) -> int:
    """An idle prefix is not given up for steps that an end token may cut off."""
    wanted = min(MAX_STEPS, *(request.steps_on_its_state for request in requests))
    may_evict = not any(request.end_tokens for request in requests)
    return positions_that_fit([request.state for request in requests], wanted, may_evict)
