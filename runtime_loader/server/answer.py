"""One of a request's answers, which is read in pieces that each take little of the event loop."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice

from runtime_loader.answering import Piece, PlacedChoice, Prepared
from runtime_loader.scheduling import Generation
from runtime_loader.scheduling.backend import Choice
from runtime_loader.scheduling.sampling import Sampling
from runtime_loader.server.errors import engine_failure
from runtime_loader.server.turns import TURN_SECONDS
from runtime_loader.text import AnswerText

_MAX_PIECE_TOKENS = 64


@dataclass
class EchoedPiece(Piece):
    """A stretch of the prompt. The first has all its text, and its first token has no log-probability."""


@dataclass
class Echo:
    """The prompt, as the start of its answer."""

    text: str
    placer: AnswerText | None
    """Finds the prompt's tokens in the text, if their log-probabilities are wanted."""
    is_all: bool
    """Whether no new tokens are wanted. The engine still chooses one, which is dropped."""

    def pieces(self, first_token: int, scores: list[Choice]) -> Iterator[Piece]:
        yield EchoedPiece(content=self.text)
        choices = chain([Choice(first_token)], scores)
        while self.placer and (batch := list(islice(choices, _MAX_PIECE_TOKENS))):
            piece = EchoedPiece()
            for choice in batch:
                self.placer.push(choice.token)
                piece.choices.append(PlacedChoice(choice, min(self.placer.offset, len(self.text))))
            yield piece


class Answer:
    def __init__(self, index: int, prepared: Prepared, sampling: Sampling, echo: Echo | None, is_rerun: bool) -> None:
        self.index, self.is_rerun = index, is_rerun
        """`is_rerun` says that an earlier answer has the same prompt."""
        self.prompt_tokens = len(prepared.prompt_ids)
        self.tokens = self.reasoning_tokens = 0
        self.finish_reason: str | None = None
        self.reader = prepared.reader()
        self.generation: Generation | None = None
        self._prepared: Prepared | None = prepared
        self._first_token, self._sampling, self._echo = prepared.prompt_ids[0], sampling, echo
        self._echoed: Iterator[Piece] | None = None
        self._unread: deque[Choice] = deque()

    @property
    def cached_tokens(self) -> int:
        return self.generation.cached_tokens if self.generation else 0

    @property
    def needs_engine(self) -> bool:
        """False once only the client's reading remains, so that a slow reader takes no place in the queue."""
        return self.generation is None or self.generation.finish_reason is None

    @property
    def is_behind(self) -> bool:
        return bool(self._unread)

    def submit(self, notify: Callable[[], None]) -> None:
        """Lets go of the question, so that a request in the queue holds little more than its token ids."""
        assert self._prepared is not None, "an answer is submitted once"
        self.generation, self._prepared = self._prepared.submit(notify, self._sampling), None

    def take(self) -> Piece | None:
        """The tokens since the last piece, up to a turn's work. None if there is nothing new."""
        generation = self.generation
        assert generation is not None, "an answer is submitted before it is read"
        if not self._unread:
            try:
                self._unread += generation.poll()
            except Exception as error:  # The scheduler passes on whatever the backend raised.
                raise engine_failure(error) from None
        if self._echo and self._unread and (echoed := self._take_echo(self._echo, generation)):
            return echoed
        piece = Piece()
        self.reader.read(self._next_choices(piece), piece)
        self.tokens += len(piece.choices)
        has_ended = not self._unread and generation.done and generation.finish_reason in ("stop", "length")
        if has_ended or self.reader.has_stopped:
            self.reader.finish(piece, generation.finish_reason)
            self.finish_reason = piece.finish_reason
            generation.cancel()
        return piece if piece.choices or piece.finish_reason else None

    def _take_echo(self, echo: Echo, generation: Generation) -> Piece | None:
        """The prompt's scores are complete, as the first choice has come."""
        self._echoed = self._echoed or echo.pieces(self._first_token, generation.prompt_scores)
        if piece := next(self._echoed, None):
            return piece
        self._echo = None
        if not echo.is_all:
            return None
        self.finish_reason = "length"
        return Piece(finish_reason=self.finish_reason)

    def _next_choices(self, piece: Piece) -> Iterator[Choice]:
        """The unread tokens for one piece. There are fewer if reading them is slow, as it is with long stop strings."""
        count, reasoned = min(len(self._unread), _MAX_PIECE_TOKENS), 0
        deadline = time.thread_time() + 5 * TURN_SECONDS if count > 1 else math.inf
        for _ in range(count):
            yield self._unread.popleft()
            if len(piece.reasoning) > reasoned:
                reasoned, self.reasoning_tokens = len(piece.reasoning), self.tokens + len(piece.choices)
            if self._unread and time.thread_time() > deadline:
                return
