"""One admitted request. It carries tokens from the scheduler's thread to the event loop, on which it takes turns."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator

from runtime_loader.answering import Piece
from runtime_loader.server.answer import Answer
from runtime_loader.server.errors import ApiError
from runtime_loader.server.turns import TURN_SECONDS, Alarm, Turns


class Job:
    """Only `abort` and `raise_if_aborted` may be called from outside the event loop."""

    def __init__(self, id_prefix: str, alarm: Alarm) -> None:
        self.id = f"{id_prefix}{uuid.uuid4().hex[:24]}"
        self.answers: list[Answer] = []
        self.has_started = False
        self.arrived_at = time.monotonic()
        self.first_token_at: float | None = None
        self.last_token_at: float | None = None
        self._loop, self._alarm = asyncio.get_running_loop(), alarm
        self._changed = asyncio.Event()
        self._wake_is_pending = False
        self._error: ApiError | None = None

    @property
    def prompt_tokens(self) -> int:
        """Each prompt counts once, however many answers it has."""
        return sum(answer.prompt_tokens for answer in self.answers if not answer.is_rerun)

    @property
    def cached_tokens(self) -> int:
        return sum(answer.cached_tokens for answer in self.answers if not answer.is_rerun)

    @property
    def completion_tokens(self) -> int:
        return sum(answer.tokens for answer in self.answers)

    @property
    def finish_reasons(self) -> list[str]:
        return sorted({answer.finish_reason for answer in self.answers if answer.finish_reason})

    @property
    def places(self) -> int:
        """How many places it takes in the batch and the queue."""
        return sum(answer.needs_engine for answer in self.answers)

    async def start(self, answers: list[Answer], turns: Turns) -> None:
        """Takes all its places at once, and submits in turns: the engine checks every token of each prompt."""
        self.answers = answers
        for answer in answers:
            if answer.index:
                await turns.wait()
            self.raise_if_aborted()
            answer.submit(self._wake)
        self.has_started = True

    async def pieces(self, turns: Turns) -> AsyncIterator[tuple[Answer, Piece]]:
        running = self.answers
        while running:
            await self._changed.wait()
            self._changed.clear()
            self._wake_is_pending = False
            began = time.thread_time()
            for answer in running:
                was_behind = answer.is_behind
                if (piece := answer.take()) is None:
                    continue
                if not piece.finish_reason:
                    self.raise_if_aborted()
                    # A failure behind these tokens shows only in a later poll.
                    if was_behind or answer.is_behind or (answer.generation and answer.generation.has_ended):
                        self._wake()
                if piece.choices:
                    self.last_token_at = time.monotonic()
                    self.first_token_at = self.first_token_at or self.last_token_at
                yield answer, piece
                if time.thread_time() - began > TURN_SECONDS:  # A stream that keeps up costs far less: it never queues.
                    await turns.wait()
                    began = time.thread_time()
            if running := [answer for answer in running if answer.finish_reason is None]:
                self.raise_if_aborted()

    def abort(self, error: ApiError) -> None:
        self._error = self._error or error
        self.release()
        self._wake()

    def release(self) -> None:
        """Gives the request's rows and pages back to the engine."""
        for answer in self.answers:
            if answer.generation:
                answer.generation.cancel()

    def raise_if_aborted(self) -> None:
        if self._error:
            raise self._error

    def _wake(self) -> None:
        """`_wake_is_pending` is cleared before each poll, so a change that finds it set is still seen."""
        if not self._wake_is_pending:
            self._wake_is_pending = True
            self._alarm.ring(self._loop, self._changed)
