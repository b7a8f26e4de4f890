"""Waits for answers on the caller's thread, as the commands and Python do."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, Self

from runtime_loader.answering.answerer import Prepared
from runtime_loader.answering.reader import Piece
from runtime_loader.scheduling.backend import Choice


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Reply:
    """A whole answer. All its members are public."""

    text: str
    token_ids: list[int]
    """All that the model wrote, with its reasoning, its calls and the token that ended it."""
    finish_reason: str
    prompt_token_ids: list[int]
    reasoning: str
    tool_calls: list[ToolCall]
    logprobs: list[Choice] | None

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, to append to the conversation."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        optional = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {key: value for key, value in optional.items() if value}


class Answer:
    """A submitted question, and the pieces of its answer that have been read."""

    def __init__(self, prepared: Prepared, on_change: "Callable[[Answer], None]") -> None:
        self.prepared, self._reader = prepared, prepared.reader()
        self.pieces: list[Piece] = []
        self.finish_reason: str | None = None
        self.changed_at: tuple[float, ...] = ()
        """When the engine delivered its first tokens and its latest, however slowly they are read."""
        self._on_change = on_change
        self.generation = prepared.submit(self._note_change)

    def read(self) -> None:
        """Turns the tokens that have arrived into a piece."""
        if self.finish_reason:
            return
        self._reader.read(self.generation.poll(), piece := Piece())
        if self._reader.has_stopped or self.generation.done:
            self._reader.finish(piece, self.generation.finish_reason)
            self.generation.cancel()
        self.pieces.append(piece)
        self.finish_reason = piece.finish_reason

    def cancel(self) -> None:
        self.generation.cancel()
        self.finish_reason = self.finish_reason or "cancelled"

    def reply(self) -> Reply:
        assert self.finish_reason is not None, "only an answer that has ended is whole"
        whole, calls = Piece(), []
        for piece in self.pieces:
            whole.extend(piece)
        for call in whole.calls:
            with suppress(ValueError):  # The answer was cut off inside this call.
                calls.append(ToolCall(call.id or "", call.name or "", json.loads(call.arguments)))
        choices = [placed.choice for piece in self.pieces for placed in piece.choices]
        return Reply(
            text=whole.content,
            token_ids=[choice.token for choice in choices],
            finish_reason=self.finish_reason,
            prompt_token_ids=self.prepared.prompt_ids,
            reasoning=whole.reasoning,
            tool_calls=calls,
            logprobs=None if self.prepared.sampling.logprobs is None else choices,
        )

    def _note_change(self) -> None:
        now = time.perf_counter()
        self.changed_at = (self.changed_at[0] if self.changed_at else now, now)
        self._on_change(self)


class Batch:
    """Answers that one thread reads. Leaving its `with` block cancels those that have not ended."""

    def __init__(self) -> None:
        self.answers: list[Answer] = []
        self._changed: SimpleQueue[Answer] = SimpleQueue()

    def submit(self, prepared: Prepared) -> Answer:
        self.answers.append(Answer(prepared, self._changed.put))
        return self.answers[-1]

    def follow(self, answer: Answer) -> Iterator[Piece]:
        """An answer's pieces as they arrive. The others are read meanwhile, so that they too end at stop strings."""
        shown = 0
        while True:
            yield from answer.pieces[shown:]
            shown = len(answer.pieces)
            if answer.finish_reason:
                return
            self._changed.get().read()

    def wait(self, answer: Answer) -> Reply:
        while not answer.finish_reason:
            self._changed.get().read()
        return answer.reply()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for answer in self.answers:
            answer.cancel()
