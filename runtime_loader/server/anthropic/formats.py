"""The JSON of Anthropic's messages, whole and streamed."""

from collections import deque

from runtime_loader.answering import Piece
from runtime_loader.server.answer import Answer
from runtime_loader.server.anthropic.parameters import MessageParameters
from runtime_loader.server.blocks import Block, Blocks
from runtime_loader.server.errors import ApiError, Json, anthropic_error
from runtime_loader.server.job import Job
from runtime_loader.server.model import ServedModel
from runtime_loader.server.protocol import Format
from runtime_loader.server.wire import named_event

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_SIGNATURE = "unsigned"
"""The server checks no signatures, but some clients drop a block of thinking whose signature is empty."""


class MessageFormat(Format[MessageParameters]):
    id_prefix = "msg_"

    def __init__(self, job: Job, model: ServedModel, body: MessageParameters) -> None:
        super().__init__(job, model, body)
        self._max_tokens, self._stops = body.max_tokens, body.stop_sequences
        self._blocks, self._has_begun = Blocks(), False

    def events(self, answer: Answer, piece: Piece) -> bytes:
        """The first event waits for the first piece, since only then is it known how much of the prompt was cached."""
        events: list[Json] = []
        if not self._has_begun:
            self._has_begun = True
            message = self._message([]) | {"stop_reason": None, "stop_sequence": None}
            events.append({"type": "message_start", "message": message})
        for step, block, text in self._blocks.add(piece):
            if step == "start":
                events.append(_block_event("start", block, content_block=_content(block)))
            elif step == "delta":
                kind, key = _DELTAS[block.kind]
                events.append(_block_event("delta", block, delta={"type": kind, key: text}))
            else:
                if block.kind == "reasoning":
                    delta = {"type": "signature_delta", "signature": _SIGNATURE}
                    events.append(_block_event("delta", block, delta=delta))
                events.append(_block_event("stop", block))
        return b"".join(map(named_event, events))

    def ending(self, failure: ApiError | None) -> bytes:
        if failure:
            return named_event(anthropic_error(failure))
        outcome = {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        return named_event(outcome) + named_event({"type": "message_stop"})

    def collect(self, answer: Answer, piece: Piece) -> None:
        deque(self._blocks.add(piece), maxlen=0)

    def whole(self) -> Json:
        return self._message(self._blocks.all) | self._stop()

    def _message(self, blocks: list[Block]) -> Json:
        head = {"id": self._job.id, "type": "message", "role": "assistant", "model": self._model.name}
        return head | {"content": list(map(_content, blocks)), "usage": self._usage()}

    def _stop(self) -> Json:
        (answer,) = self._job.answers
        sequence = None
        if answer.finish_reason == "length":
            reason = "max_tokens" if answer.tokens == self._max_tokens else "model_context_window_exceeded"
        elif answer.finish_reason == "tool_calls":
            reason = "tool_use"
        elif answer.reader.stop_string in self._stops:  # The checkpoint's own stop strings end a turn.
            reason, sequence = "stop_sequence", answer.reader.stop_string
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> Json:
        """The three counts of input add up to the prompt."""
        job = self._job
        return {
            "input_tokens": job.prompt_tokens - job.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": job.cached_tokens,
            "output_tokens": job.completion_tokens,
        }


def describe_model(model: ServedModel) -> Json:
    names = {"type": "model", "id": model.name, "display_name": model.name}
    return names | {"created_at": model.created_at, "lifecycle": "active", "max_input_tokens": model.info.max_seq_len}


def _block_event(step: str, block: Block, **fields: Json) -> Json:
    return {"type": f"content_block_{step}", "index": block.index, **fields}


def _content(block: Block) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": block.arguments()}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE if block.text else ""}
    return {"type": "text", "text": block.text}
