"""The caller's end of a request."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from typing import Literal, Self

from runtime_loader.scheduling.backend import Choice

logger = logging.getLogger("mpkc")

FinishReason = Literal["stop", "length", "cancelled"]


class Generation:
    """A blocking iterator of a request's choices, the end token included. Any thread may use it.

    Choices queue up without bound, so a reader that stalls holds up nobody. `poll`, `done`, `cancel`, `finish_reason`
    and `cached_tokens` are public; the other methods are the scheduler's.
    """

    def __init__(self, notify: Callable[[], None] | None, on_cancel: Callable[[], None]) -> None:
        self.finish_reason: FinishReason | None = None
        """None while it runs, and if it failed."""
        self.cached_tokens = 0
        """How much of the prompt was found in the KV cache."""
        self._notify, self._on_cancel = notify, on_cancel
        self._changed = threading.Condition()
        self._choices: deque[Choice] = deque()
        self._error: BaseException | None = None
        self._error_was_raised = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Choice:
        with self._changed:
            self._changed.wait_for(lambda: self._choices or self._has_ended)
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
        """Ends it now, unless it has ended. Its slot and its pages are free after the current step."""
        with self._changed:
            if self._has_ended:
                return
            self.finish_reason = "cancelled"
            self._changed.notify_all()
        self._on_cancel()

    def deliver(self, choice: Choice) -> None:
        with self._changed:
            if self._has_ended:
                return
            self._choices.append(choice)
            self._changed.notify_all()
        self._announce()

    def end(self, outcome: FinishReason | BaseException) -> None:
        with self._changed:
            if not self._has_ended:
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
    def _has_ended(self) -> bool:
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
