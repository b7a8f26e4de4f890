"""One admitted request. It carries tokens from the scheduler's thread to the event loop, on which it takes turns."""

import asyncio
import time
import uuid
from collections import deque
from collections.abc import AsyncIterator, Iterator
from typing import NamedTuple

from runtime_loader.engine import Engine
from runtime_loader.errors import MpkcError
from runtime_loader.scheduling import Generation
from runtime_loader.scheduling.backend import Choice
from runtime_loader.scheduling.sampling import Sampling
from runtime_loader.server.answer_reader import Piece, Reader
from runtime_loader.server.errors import ApiError, engine_failure
from runtime_loader.server.model import AnyParameters, ServedModel

TURN_SECONDS = 0.002

_MAX_PIECE_TOKENS = 64


class Turns:
    """A queue for short stretches of work. However many tasks wait in it, the loop runs all others between two."""

    def __init__(self) -> None:
        self._queue = asyncio.Lock()
        self._ends_at = 0.0

    async def wait(self) -> None:
        """Returns at once while the current turn lasts."""
        if time.monotonic() >= self._ends_at:
            async with self._queue:
                await asyncio.sleep(0)
            self._ends_at = time.monotonic() + TURN_SECONDS


class Alarm:
    """Sets events from other threads. The loop is woken once for all that come while it is busy."""

    def __init__(self) -> None:
        self._due: deque[asyncio.Event] = deque()
        self._is_ringing = False

    def ring(self, loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> None:
        self._due.append(event)
        if not self._is_ringing:
            self._is_ringing = True
            loop.call_soon_threadsafe(self._set_all)

    def _set_all(self) -> None:
        """The flag is cleared first, so an event that finds it set is still seen."""
        self._is_ringing = False
        for _ in range(len(self._due)):
            self._due.popleft().set()


class Prepared(NamedTuple):
    parameters: AnyParameters
    sampling: Sampling
    prompt_ids: list[int]
    reader: Reader


class Job:
    """Only `prepare` and `abort` may be called from outside the event loop."""

    def __init__(self, id_prefix: str, alarm: Alarm) -> None:
        self.id = f"{id_prefix}-{uuid.uuid4().hex[:24]}"
        self.prompt_ids: list[int] = []
        self.completion_tokens = 0
        self.finish_reason: str | None = None
        self.arrived_at = time.monotonic()
        self.first_token_at: float | None = None
        self.last_token_at: float | None = None
        self._loop, self._alarm = asyncio.get_running_loop(), alarm
        self._changed = asyncio.Event()
        self._wake_is_pending = False
        self._generation: Generation | None = None
        self._unread: deque[Choice] = deque()
        self._error: ApiError | None = None

    @property
    def cached_tokens(self) -> int:
        return self._generation.cached_tokens if self._generation else 0

    @property
    def has_started(self) -> bool:
        return self._generation is not None

    @property
    def needs_engine(self) -> bool:
        """False once only the client's reading remains, so that a slow reader takes no place in the queue."""
        return self._generation is not None and self._generation.finish_reason is None

    def prepare(self, model: ServedModel, parameters_type: type[AnyParameters], body: bytearray) -> Prepared:
        """Does all the work that grows with the body. Of the body, only the token ids remain."""
        self._raise_if_aborted()
        parameters = parameters_type.parse(body)
        model.require_name(parameters.model)
        sampling = parameters.sampling(model.engine.default_sampling)
        prompt = model.prompt(parameters)
        return Prepared(parameters.without_prompt(), sampling, prompt.token_ids, model.reader(parameters, prompt))

    def start(self, engine: Engine, prepared: Prepared, turns: Turns) -> AsyncIterator[Piece]:
        """Submits the request, or refuses it. A piece holds the tokens since the last piece, up to a turn's work."""
        self._raise_if_aborted()
        parameters = prepared.parameters
        try:
            self._generation = engine.submit(
                prepared.prompt_ids,
                max_new_tokens=parameters.token_limit,
                sampling=prepared.sampling,
                ignore_eos=parameters.ignore_eos,
                notify=self._wake,
            )
        except MpkcError as error:
            raise parameters.refusal(error) from None
        self.prompt_ids = prepared.prompt_ids
        return self._pieces(self._generation, prepared.reader, turns)

    def abort(self, error: ApiError) -> None:
        self._error = self._error or error
        self.release()
        self._wake()

    def release(self) -> None:
        """Gives the request's row and pages back to the engine."""
        if self._generation:
            self._generation.cancel()

    async def _pieces(self, generation: Generation, reader: Reader, turns: Turns) -> AsyncIterator[Piece]:
        while self.finish_reason is None:
            await self._changed.wait()
            self._changed.clear()
            self._wake_is_pending = False
            began, was_behind = time.thread_time(), bool(self._unread)
            piece = self._take(generation, reader)
            if piece.choices:
                self.completion_tokens += len(piece.choices)
                self.last_token_at = time.monotonic()
                self.first_token_at = self.first_token_at or self.last_token_at
                # A failure behind these tokens shows only in a later poll.
                if was_behind or self._unread or generation.has_ended:
                    self._wake()
            if piece.choices or piece.finish_reason:
                self.finish_reason = piece.finish_reason
                yield piece
            if time.thread_time() - began > TURN_SECONDS:  # A stream that keeps up costs far less, and never queues.
                await turns.wait()

    def _take(self, generation: Generation, reader: Reader) -> Piece:
        if not self._unread:
            try:
                self._unread += generation.poll()
            except Exception as error:  # The scheduler passes on whatever the backend raised.
                raise engine_failure(error) from None
        piece = Piece()
        reader.read(self._next_choices(), piece)
        has_ended = not self._unread and generation.done and generation.finish_reason in ("stop", "length")
        if has_ended or reader.has_stopped:
            reader.finish(piece, generation.finish_reason)
            self.release()
        else:
            self._raise_if_aborted()
        return piece

    def _next_choices(self) -> Iterator[Choice]:
        """The unread tokens for one piece. There are fewer if reading them is slow, as it is with long stop strings."""
        deadline = time.thread_time() + 5 * TURN_SECONDS
        for _ in range(min(len(self._unread), _MAX_PIECE_TOKENS)):
            yield self._unread.popleft()
            if time.thread_time() > deadline:
                return

    def _raise_if_aborted(self) -> None:
        if self._error:
            raise self._error

    def _wake(self) -> None:
        """`_wake_is_pending` is cleared before each poll, so a change that finds it set is still seen."""
        if not self._wake_is_pending:
            self._wake_is_pending = True
            self._alarm.ring(self._loop, self._changed)
