"""The two ends of a request: the caller's `Generation` and the scheduler's `Request`."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, Self

from runtime_loader.scheduling.backend import Choice, Outcome, Span
from runtime_loader.scheduling.guide import Guide
from runtime_loader.scheduling.rounds import DrafterState
from runtime_loader.scheduling.sampling import Sampling
from runtime_loader.scheduling.sequence import SequenceState

logger = logging.getLogger("mpkc")

FinishReason = Literal["stop", "length", "cancelled"]


class Generation:
    """A blocking iterator of a request's choices, the end token included. Any thread may use it.

    Choices queue up without bound, so a reader that stalls holds up nobody. `poll`, `done`, `cancel`, `finish_reason`,
    `cached_tokens`, `prompt_scores`, `steps`, `drafted_tokens` and `accepted_tokens` are public; the other methods are
    the scheduler's.
    """

    def __init__(self, notify: Callable[[], None] | None, on_cancel: Callable[[], None]) -> None:
        self.finish_reason: FinishReason | None = None
        """Why it ended. It is None while the request runs, and if it failed."""
        self.cached_tokens = 0
        """How much of the prompt was found in the KV cache."""
        self.prompt_scores: list[Choice] = []
        """If they were asked for: the prompt's tokens after the first. All are here before any choice arrives."""
        self.steps = 0
        """The passes through the model that have chosen tokens."""
        self.drafted_tokens = self.accepted_tokens = 0
        self._notify, self._on_cancel = notify, on_cancel
        self._changed = threading.Condition()
        self._choices: deque[Choice] = deque()
        self._error: BaseException | None = None
        self._error_was_raised = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Choice:
        with self._changed:
            self._changed.wait_for(lambda: self._choices or self.has_ended)
            if self._choices:
                return self._choices.popleft()
            self._raise_any_error()
            raise StopIteration

    def poll(self) -> list[Choice]:
        """Takes what has arrived, without waiting. Raises the request's error once nothing else is left."""
        with self._changed:
            if not self._choices:
                self._raise_any_error()
            choices, self._choices = list(self._choices), deque()
            return choices

    @property
    def done(self) -> bool:
        """Whether it has ended and everything was taken. An error is taken by being raised."""
        with self._changed:
            return not self._choices and (self.finish_reason is not None or self._error_was_raised)

    def cancel(self) -> None:
        """Ends it now, unless it has ended. Its place in the batch and its state are free after the current step."""
        with self._changed:
            if self.has_ended:
                return
            self.finish_reason = "cancelled"
            self._changed.notify_all()
        self._on_cancel()

    def deliver(self, choices: list[Choice]) -> None:
        with self._changed:
            if self.has_ended:
                return
            self._choices += choices
            self._changed.notify_all()
        self._announce()

    def end(self, outcome: FinishReason | BaseException) -> None:
        with self._changed:
            if not self.has_ended:
                if isinstance(outcome, BaseException):
                    self._error = outcome
                else:
                    self.finish_reason = outcome
                self._changed.notify_all()
        self._announce()

    def end_in_forked_child(self, error: BaseException) -> None:
        """A thread that the child lacks may have held the lock, and `notify` is meant for the parent."""
        self._changed, self._notify = threading.Condition(), None
        self.end(error)

    @property
    def has_ended(self) -> bool:
        return self.finish_reason is not None or self._error is not None

    def _raise_any_error(self) -> None:
        if self._error is not None:
            self._error_was_raised = True
            raise self._error

    def _announce(self) -> None:
        if self._notify is None:
            return
        try:
            self._notify()
        except BaseException as error:  # One caller's fault, or its `sys.exit()`, must not end the scheduler.
            logger.warning("A request is cancelled because its notify callback raised %r.", error)
            self._notify = None
            self.cancel()


@dataclass(eq=False, kw_only=True)
class Request:
    token_ids: list[int]
    """The prompt, then the output of the runs that have ended. A span refers to this list while it runs."""
    prompt_length: int
    max_positions: int
    """The most positions that the request can fill. Its last token is chosen but never fed."""
    sampling: Sampling
    end_tokens: tuple[int, ...]
    min_tokens: int = 0
    guide: Guide | None = None
    scores_prompt: bool = False
    generation: Generation
    short_context: int | None
    """The model's `short_context`, past which the request's state is computed again."""
    is_running: bool = False
    was_preempted: bool = False
    state: SequenceState = field(init=False)
    """The request's pages and slots, while it is among the running ones."""
    drafter: DrafterState | None = None
    """The same of its drafter, from its first round on."""
    _is_presumed: bool = False
    _stand_ins: int = 0
    _last_anchor: int | None = None
    _fed_in_run: int = 0
    _chosen_in_run: list[int] = field(default_factory=list)
    _undelivered: list[Choice] = field(default_factory=list)

    @property
    def generated(self) -> int:
        return len(self.token_ids) - self.prompt_length

    @property
    def uncached(self) -> int:
        return len(self.token_ids) - self.state.length

    @property
    def is_decoding(self) -> bool:
        return self.generated > 0 and self.uncached == 1

    @property
    def is_scoring(self) -> bool:
        return self.scores_prompt and len(self.generation.prompt_scores) < self.prompt_length - 1

    @property
    def reusable(self) -> list[int]:
        """The tokens to look for in the cache. A row that is still to be scored has to be computed."""
        return self.token_ids[: len(self.generation.prompt_scores) + 1] if self.is_scoring else self.token_ids

    @property
    def is_spent(self) -> bool:
        """Whether its last row is in a step that has started."""
        return self.state.length == self.max_positions

    @property
    def tokens_so_far(self) -> int:
        """How many positions it needs for its known tokens and for the steps of the current run that have ended."""
        return max(len(self.token_ids), self.state.length + self._fed_in_run)

    @property
    def salt(self) -> bytes:
        """A sequence past `short_context` has other keys and values, so it shares no prefix with short ones."""
        return b"long" if self.short_context is not None and len(self.token_ids) > self.short_context else b""

    @property
    def steps_on_its_state(self) -> int:
        """How many steps it can take before it ends or its salt changes."""
        stop = self.max_positions
        return (stop if self.salt else min(stop, self.short_context or stop)) - self.state.length

    def span(self, rows: int, steps: int, round_drafts: int = 0) -> Span:
        fields = {"generated": self.generated, "sampling": self.sampling, "end_tokens": self.end_tokens}
        fields |= {"min_tokens": self.min_tokens, "guide": self.guide} | ({"outputs": rows} if self.is_scoring else {})
        if self.drafter and round_drafts:
            return self.drafter.span(self.token_ids, round_drafts, steps, **fields)
        return self.state.span(self.token_ids, rows, steps, **fields)

    def presume(self, span: Span) -> None:
        """Ends a run of one step early. `record` replaces the token that stands in for its choice.

        The stand-in is the last token, which is in no page's key.
        """
        if self.is_running:
            self._stand_ins = int(span.stop == span.known)
            self._fed_in_run, self._chosen_in_run = span.rows, [0] * self._stand_ins
            self.end_run()
            self._is_presumed = True

    def note_round(self, outcome: Outcome) -> Outcome:
        """Gives what `record` is to take. The limit of its length may lie inside a round."""
        self._last_anchor = self.state.length + self._fed_in_run
        return outcome.cut(self.steps_on_its_state - self._fed_in_run)

    def record(self, outcome: Outcome) -> None:
        self._undelivered += outcome.choices
        if not self._is_presumed:
            self._fed_in_run += outcome.fed
            self._chosen_in_run += [choice.token for choice in outcome.choices]
        elif outcome.choices:
            self.token_ids[-1] = outcome.choices[0].token
        if outcome.scores and self.is_scoring:  # After a preemption, it may have some of them already.
            first = self.state.length + self._fed_in_run - len(outcome.choices) - len(outcome.scores)
            self.generation.prompt_scores += outcome.scores[len(self.generation.prompt_scores) - first :]

    def deliver(self) -> None:
        if self._undelivered:
            choices, self._undelivered = self._undelivered, []
            self.generation.deliver(choices)

    def stop_running(self) -> None:
        self.is_running = False
        self.release_state()
        self.deliver()

    def release_state(self) -> None:
        self.state.release()
        if self.drafter:
            self.drafter.own.release()
        self.drafter = None

    def lose_run(self) -> None:
        """Keeps the tokens that were recorded. Its state must then be computed again."""
        if self._is_presumed:
            del self.token_ids[len(self.token_ids) - self._stand_ins :]
        self.token_ids += self._chosen_in_run
        self._is_presumed, self._last_anchor, self._fed_in_run, self._chosen_in_run = False, None, 0, []

    def end_run(self) -> None:
        if self._is_presumed:
            self._is_presumed = False
            return
        has_ended_prompt = not self.generated and self._chosen_in_run
        self.token_ids += self._chosen_in_run
        fed, self._fed_in_run, self._chosen_in_run = self._fed_in_run, 0, []
        self.state.advance(self.token_ids, fed)
        if self.drafter and self._last_anchor is not None:
            self.drafter.advance(self.token_ids, self._last_anchor)
        self._last_anchor = None
        if has_ended_prompt:  # A chat's next turn parts from it here if the template drops the answer's reasoning.
            self.state.bookmark()

    def ending(self) -> FinishReason | BaseException | None:
        if self.generated and self.token_ids[-1] in self.end_tokens:
            return (self.guide and self.guide.error) or "stop"
        return "length" if self.is_spent else None
