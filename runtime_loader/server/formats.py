"""The JSON of OpenAI's completions and chat completions, whole and streamed."""

import time
from abc import abstractmethod
from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import ClassVar

from runtime_loader.answering import Piece, PlacedChoice
from runtime_loader.markup import CallDelta
from runtime_loader.scheduling.backend import Choice
from runtime_loader.server.answer import Answer, EchoedPiece
from runtime_loader.server.errors import ApiError, Json, openai_error
from runtime_loader.server.job import Job
from runtime_loader.server.model import ServedModel
from runtime_loader.server.parameters import Parameters
from runtime_loader.server.protocol import Format
from runtime_loader.server.wire import Encoded, data_events, encode

_LEAST_LOGPROB = -9999.0
"""JSON has no infinity, and this is what OpenAI sends in its place."""


@dataclass
class _Collected:
    text: Piece = field(default_factory=Piece)
    logprobs: defaultdict[str, Encoded] = field(default_factory=lambda: defaultdict(lambda: Encoded([])))
    token_ids: Encoded = field(default_factory=lambda: Encoded([]))


class _OpenAiFormat(Format[Parameters]):
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, job: Job, model: ServedModel, body: Parameters) -> None:
        super().__init__(job, model, body)
        self._has_logprobs, self._has_token_ids = body.alternatives is not None, body.return_token_ids
        self._streams_usage = body.stream_options.include_usage
        self._head = {"id": job.id, "created": int(time.time()), "model": model.name}
        self._chunk_head = self._head | {"object": self.chunk_object} | ({"usage": None} if self._streams_usage else {})
        self._chunk_start = b'data: %s,"choices":[' % encode(self._chunk_head).removesuffix(b"}")
        self._begun: set[int] = set()
        self._collected = defaultdict[int, _Collected](_Collected)

    def events(self, answer: Answer, piece: Piece) -> bytes:
        """The finish reason comes in a chunk of its own, since some clients ignore the text beside it."""
        if not piece.finish_reason:
            return self._chunk(answer.index, piece)
        parts = replace(piece, finish_reason=None), Piece(finish_reason=piece.finish_reason)
        return b"".join(self._chunk(answer.index, part) for part in parts)

    def ending(self, failure: ApiError | None) -> bytes:
        last = [self._chunk_head | {"choices": [], "usage": self._usage()}] if self._streams_usage else []
        return data_events([openai_error(failure)] if failure else last) + b"data: [DONE]\n\n"

    def collect(self, answer: Answer, piece: Piece) -> None:
        collected = self._collected[answer.index]
        collected.text.extend(piece)
        if self._has_logprobs:
            for name, entries in self._logprobs(answer.index, piece).items():
                collected.logprobs[name].extend(entries)
        if self._has_token_ids:
            collected.token_ids.extend(_token_ids(piece))

    def whole(self) -> Json:
        choices = []
        for answer in self._job.answers:
            collected = self._collected[answer.index]
            choice = {"index": answer.index, **self._message(collected.text), "logprobs": collected.logprobs or None}
            choice["finish_reason"] = answer.finish_reason
            choices.append(choice | ({"token_ids": collected.token_ids} if self._has_token_ids else {}))
        return self._head | {"object": self.whole_object, "choices": choices, "usage": self._usage()}

    @abstractmethod
    def _message(self, piece: Piece) -> Json: ...

    @abstractmethod
    def _delta(self, piece: Piece, is_first: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, index: int, piece: Piece) -> Json: ...

    def _chunk(self, index: int, piece: Piece) -> bytes:
        logprobs = self._logprobs(index, piece) if self._has_logprobs else None
        delta = self._delta(piece, index not in self._begun)
        choice = {"index": index, **delta, "logprobs": logprobs, "finish_reason": piece.finish_reason}
        if self._has_token_ids:
            choice["token_ids"] = _token_ids(piece)
        self._begun.add(index)
        return b"%s%s]}\n\n" % (self._chunk_start, encode(choice))

    def _usage(self) -> Json:
        job = self._job
        return {
            "prompt_tokens": job.prompt_tokens,
            "completion_tokens": job.completion_tokens,
            "total_tokens": job.prompt_tokens + job.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": job.cached_tokens},
        }


class ChatFormat(_OpenAiFormat):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def _message(self, piece: Piece) -> Json:
        content = piece.content or (None if piece.calls else "")
        message: Json = {"role": "assistant", "content": content, **_reasoning(piece)}
        if piece.calls:
            message["tool_calls"] = [_tool_call(call) for call in piece.calls]
        return {"message": message}

    def _delta(self, piece: Piece, is_first: bool) -> Json:
        delta: Json = {"role": "assistant", "content": ""} if is_first else {}
        if piece.content:
            delta["content"] = piece.content
        if piece.calls:
            delta["tool_calls"] = [{"index": call.index, **_tool_call(call)} for call in piece.calls]
        return {"delta": delta | _reasoning(piece)}

    def _logprobs(self, index: int, piece: Piece) -> Json:
        return {"content": logprob_entries(self._model, piece)}


@dataclass
class _Placing:
    """How far an answer's text has come, and the tokens that start past that."""

    length: int = 0
    echo_length: int = 0
    waiting: list[PlacedChoice] = field(default_factory=list)


class CompletionFormat(_OpenAiFormat):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, job: Job, model: ServedModel, body: Parameters) -> None:
        super().__init__(job, model, body)
        self._placings = defaultdict[int, _Placing](_Placing)

    def _message(self, piece: Piece) -> Json:
        return {"text": piece.content}

    def _delta(self, piece: Piece, is_first: bool) -> Json:
        return {"text": piece.content}

    def _logprobs(self, index: int, piece: Piece) -> Json:
        placed = self._place(self._placings[index], piece)
        return {
            "tokens": [self._model.token_text(choice.token) for choice, _ in placed],
            "token_logprobs": [None if choice.logprob is None else _finite(choice.logprob) for choice, _ in placed],
            "top_logprobs": [None if choice.logprob is None else self._top_logprobs(choice) for choice, _ in placed],
            "text_offset": [offset for _, offset in placed],
        }

    @staticmethod
    def _place(placing: _Placing, piece: Piece) -> list[PlacedChoice]:
        """A token that starts past the text so far waits for it. One whose text a stop string took is at the end."""
        if isinstance(piece, EchoedPiece):
            placing.echo_length += len(piece.content)
            return piece.choices
        placing.length += len(piece.content)
        waiting = placing.waiting + piece.choices
        reached = bisect_right(waiting, placing.length, key=lambda placed: placed.text_offset)
        due = len(waiting) if piece.finish_reason else reached
        placing.waiting = waiting[due:]
        return [PlacedChoice(choice, placing.echo_length + min(at, placing.length)) for choice, at in waiting[:due]]

    def _top_logprobs(self, choice: Choice) -> dict[str, float]:
        """The alternatives and the chosen token, by their text. Of tokens with the same text, the likeliest counts."""
        by_text: dict[str, float] = {}
        for token, logprob in (*choice.top_logprobs, (choice.token, choice.logprob)):
            by_text.setdefault(self._model.token_text(token), _finite(logprob))
        return by_text


def logprob_entries(model: ServedModel, piece: Piece) -> list[Json]:
    def entry(token: int, logprob: float | None) -> Json:
        return {"token": model.token_text(token), "logprob": _finite(logprob), "bytes": list(model.token_bytes(token))}

    return [
        entry(choice.token, choice.logprob) | {"top_logprobs": [entry(*other) for other in choice.top_logprobs]}
        for choice, _ in piece.choices
    ]


def _token_ids(piece: Piece) -> list[int]:
    return [] if isinstance(piece, EchoedPiece) else [chosen.token for chosen, _ in piece.choices]


def _reasoning(piece: Piece) -> Json:
    """OpenAI's API has no field for reasoning, and clients read one name or the other."""
    return {"reasoning_content": piece.reasoning, "reasoning": piece.reasoning} if piece.reasoning else {}


def _tool_call(call: CallDelta) -> Json:
    if call.name is None:
        return {"function": {"arguments": call.arguments}}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _finite(logprob: float | None) -> float:
    assert logprob is not None, "the request asked for log-probabilities"
    return max(_LEAST_LOGPROB, float(logprob))
