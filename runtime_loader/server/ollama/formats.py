"""The JSON of Ollama's answers: one object, or one on each line."""

import json
import time
from abc import abstractmethod
from datetime import UTC, datetime

from pydantic_core import from_json

from runtime_loader.answering import Piece
from runtime_loader.markup import CallDelta, Parts
from runtime_loader.server.answer import Answer
from runtime_loader.server.errors import ApiError, Json, ollama_error
from runtime_loader.server.formats import logprob_entries
from runtime_loader.server.job import Job
from runtime_loader.server.model import ServedModel
from runtime_loader.server.ollama.parameters import Parameters
from runtime_loader.server.protocol import Format
from runtime_loader.server.wire import Encoded, encode


class _OllamaFormat(Format[Parameters]):
    id_prefix, stream_type = "ollama-", b"application/x-ndjson"

    def __init__(self, job: Job, model: ServedModel, body: Parameters) -> None:
        super().__init__(job, model, body)
        self._name = body.model or model.name
        self._unsent = Parts()
        self._logprobs = Encoded([]) if body.logprobs else None

    def events(self, answer: Answer, piece: Piece) -> bytes:
        """Arguments are an object here, so a call waits until the next one begins or the answer ends."""
        self._unsent.extend(piece)
        due = self._unsent
        held = [] if piece.finish_reason else due.calls[-1:]
        self._unsent, due.calls = Parts(calls=held), due.calls[: len(due.calls) - len(held)]
        logprobs = {"logprobs": logprob_entries(self._model, piece)} if self._logprobs and piece.choices else {}
        if not (due.content or due.reasoning or due.calls or logprobs):
            return b""
        return encode(self._reply(due) | logprobs | {"done": False}) + b"\n"

    def ending(self, failure: ApiError | None) -> bytes:
        return encode(ollama_error(failure) if failure else self._reply(Parts()) | self._outcome()) + b"\n"

    def collect(self, answer: Answer, piece: Piece) -> None:
        self._unsent.extend(piece)
        if self._logprobs:
            self._logprobs.extend(logprob_entries(self._model, piece))

    def whole(self) -> Json:
        return self._reply(self._unsent) | ({"logprobs": self._logprobs} if self._logprobs else {}) | self._outcome()

    @abstractmethod
    def _text(self, parts: Parts) -> Json: ...

    def _reply(self, parts: Parts) -> Json:
        now = datetime.now(UTC).isoformat().replace("+00:00", "Z")
        return {"model": self._name, "created_at": now, **self._text(parts)}

    def _outcome(self) -> Json:
        """Durations are in nanoseconds. The prompt's includes the wait in the queue."""
        job, now = self._job, time.monotonic()
        if not job.answers:
            return {"done": True, "done_reason": "load"}
        first = job.first_token_at or now
        return {
            "done": True,
            "done_reason": "length" if job.finish_reasons == ["length"] else "stop",
            "total_duration": round(1e9 * (now - job.arrived_at)),
            "load_duration": 0,
            "prompt_eval_count": job.prompt_tokens,
            "prompt_eval_duration": round(1e9 * (first - job.arrived_at)),
            "eval_count": job.completion_tokens,
            "eval_duration": round(1e9 * (now - first)),
        }


class OllamaChatFormat(_OllamaFormat):
    def _text(self, parts: Parts) -> Json:
        """A call whose arguments are no object, as when it is cut off, can only be content."""
        message: Json = {"role": "assistant", "content": parts.content, **_thinking(parts)}
        for call in parts.calls:
            if (arguments := _arguments(call)) is None:
                message["content"] += f'{{"name": {json.dumps(call.name)}, "arguments": {call.arguments}'
            else:
                function = {"index": call.index, "name": call.name, "arguments": arguments}
                message.setdefault("tool_calls", []).append({"id": call.id, "function": function})
        return {"message": message}


class GenerateFormat(_OllamaFormat):
    def _text(self, parts: Parts) -> Json:
        return {"response": parts.content, **_thinking(parts)}


def _thinking(parts: Parts) -> Json:
    return {"thinking": parts.reasoning} if parts.reasoning else {}


def _arguments(call: CallDelta) -> Json | None:
    try:
        arguments = from_json(call.arguments, allow_inf_nan=False)
    except ValueError:
        return None
    return arguments if isinstance(arguments, dict) else None
