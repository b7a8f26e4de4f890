"""The JSON of answers, whole and streamed."""

import time
from abc import ABC, abstractmethod
from bisect import bisect_right
from dataclasses import replace
from typing import ClassVar

from runtime_loader.scheduling.backend import Choice
from runtime_loader.server.answer_reader import Piece, PlacedChoice
from runtime_loader.server.errors import Json
from runtime_loader.server.job import Job
from runtime_loader.server.markup import ToolCall
from runtime_loader.server.model import ServedModel
from runtime_loader.server.parameters import Parameters

_LEAST_LOGPROB = -9999.0
"""JSON has no infinity, and this is what OpenAI sends in its place."""


class Format(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, job: Job, model: ServedModel, parameters: Parameters) -> None:
        self._job, self._model, self._parameters = job, model, parameters
        self._head = {"id": job.id, "created": int(time.time()), "model": model.name}
        self._is_first = True

    def whole(self, piece: Piece) -> Json:
        choice = self._choice(piece, self._message(piece))
        return self._head | {"object": self.whole_object, "choices": [choice], "usage": self._usage()}

    def chunks(self, piece: Piece) -> list[Json]:
        """The finish reason comes in a chunk of its own, since some clients ignore the text beside it."""
        parts = [piece]
        if piece.finish_reason:
            parts = [replace(piece, finish_reason=None), Piece(finish_reason=piece.finish_reason)]
        chunks: list[Json] = [{"choices": [self._choice(part, self._delta(part))]} for part in parts]
        if self._parameters.stream_options.include_usage:
            chunks = [chunk | {"usage": None} for chunk in chunks]
            chunks += [{"choices": [], "usage": self._usage()}] if piece.finish_reason else []
        return [self._head | {"object": self.chunk_object} | chunk for chunk in chunks]

    @abstractmethod
    def _message(self, piece: Piece) -> Json: ...

    @abstractmethod
    def _delta(self, piece: Piece) -> Json: ...

    @abstractmethod
    def _logprobs(self, piece: Piece) -> Json: ...

    def _choice(self, piece: Piece, text: Json) -> Json:
        logprobs = None if self._parameters.alternatives is None else self._logprobs(piece)
        choice = {"index": 0, **text, "logprobs": logprobs, "finish_reason": piece.finish_reason}
        if self._parameters.return_token_ids:
            choice["token_ids"] = [chosen.token for chosen, _ in piece.choices]
        self._is_first = False
        return choice

    def _usage(self) -> Json:
        prompt_tokens = len(self._job.prompt_ids)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._job.completion_tokens,
            "total_tokens": prompt_tokens + self._job.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._job.cached_tokens},
        }

    def _token_text(self, token: int) -> str:
        return self._model.token_bytes(token).decode(errors="backslashreplace")


class ChatFormat(Format):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _message(self, piece: Piece) -> Json:
        content = piece.content or (None if piece.tool_calls else "")
        message: Json = {"role": "assistant", "content": content, **_reasoning(piece)}
        if piece.tool_calls:
            message["tool_calls"] = [_tool_call(call) for call in piece.tool_calls]
        return {"message": message}

    def _delta(self, piece: Piece) -> Json:
        delta: Json = {"role": "assistant", "content": ""} if self._is_first else {}
        if piece.content:
            delta["content"] = piece.content
        if piece.tool_calls:
            delta["tool_calls"] = [{"index": call.index, **_tool_call(call)} for call in piece.tool_calls]
        return {"delta": delta | _reasoning(piece)}

    def _logprobs(self, piece: Piece) -> Json:
        entries = [
            self._entry(choice.token, choice.logprob)
            | {"top_logprobs": [self._entry(*alternative) for alternative in choice.top_logprobs]}
            for choice, _ in piece.choices
        ]
        return {"content": entries}

    def _entry(self, token: int, logprob: float | None) -> Json:
        spelling = list(self._model.token_bytes(token))
        return {"token": self._token_text(token), "logprob": _finite(logprob), "bytes": spelling}


class CompletionFormat(Format):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, job: Job, model: ServedModel, parameters: Parameters) -> None:
        super().__init__(job, model, parameters)
        self._text_length = 0
        self._waiting: list[PlacedChoice] = []

    def _message(self, piece: Piece) -> Json:
        return {"text": piece.content}

    _delta = _message

    def _logprobs(self, piece: Piece) -> Json:
        """A token that starts past the text so far waits for it. One whose text a stop string took is at the end."""
        self._text_length += len(piece.content)
        waiting = self._waiting + piece.choices
        reached = bisect_right(waiting, self._text_length, key=lambda placed: placed.text_offset)
        due = len(waiting) if piece.finish_reason else reached
        placed, self._waiting = waiting[:due], waiting[due:]
        return {
            "tokens": [self._token_text(choice.token) for choice, _ in placed],
            "token_logprobs": [_finite(choice.logprob) for choice, _ in placed],
            "top_logprobs": [self._top_logprobs(choice) for choice, _ in placed],
            "text_offset": [min(offset, self._text_length) for _, offset in placed],
        }

    def _top_logprobs(self, choice: Choice) -> dict[str, float]:
        """The alternatives and the chosen token, by their text. Of tokens with the same text, the likeliest counts."""
        by_text: dict[str, float] = {}
        for token, logprob in (*choice.top_logprobs, (choice.token, choice.logprob)):
            by_text.setdefault(self._token_text(token), _finite(logprob))
        return by_text


def _reasoning(piece: Piece) -> Json:
    """OpenAI's API has no field for reasoning, and clients read one name or the other."""
    return {"reasoning_content": piece.reasoning, "reasoning": piece.reasoning} if piece.reasoning else {}


def _tool_call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _finite(logprob: float | None) -> float:
    assert logprob is not None, "the request asked for log-probabilities"
    return max(_LEAST_LOGPROB, float(logprob))
