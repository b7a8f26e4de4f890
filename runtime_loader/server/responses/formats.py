"""The JSON of a response, whole and streamed."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import count

from runtime_loader.answering import Piece
from runtime_loader.server.answer import Answer
from runtime_loader.server.blocks import Block, Blocks
from runtime_loader.server.errors import ApiError, Json, openai_error
from runtime_loader.server.job import Job
from runtime_loader.server.model import ServedModel
from runtime_loader.server.protocol import Format
from runtime_loader.server.responses.parameters import ResponseParameters
from runtime_loader.server.responses.tools import INPUT, Hosted, Origin, flatten
from runtime_loader.server.wire import Encoded, named_event

_ID_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}


class ResponseFormat(Format[ResponseParameters]):
    id_prefix = "resp_"

    def __init__(self, job: Job, model: ServedModel, body: ResponseParameters) -> None:
        super().__init__(job, model, body)
        self._origins = {name: origin for name, (_, origin) in flatten(body.all_tools).items()}
        self._blocks, self._numbers = Blocks(), count()
        self._head = {"id": job.id, "object": "response", "created_at": int(time.time()), "model": model.name}
        self._head |= {name: Encoded(value) for name, value in _repeated(body, model).items()}

    def opening(self) -> bytes:
        response = self._response("in_progress")
        return self._encode({"type": f"response.{step}", "response": response} for step in ("created", "in_progress"))

    def events(self, answer: Answer, piece: Piece) -> bytes:
        return self._encode(event for step in self._blocks.add(piece) for event in self._events_of(*step))

    def ending(self, failure: ApiError | None) -> bytes:
        """Agents act on `response.failed`. The official client raises only for an event that has an `error` object."""
        if failure is None:
            response = self.whole()
            return self._encode([{"type": f"response.{response['status']}", "response": response}])
        failed = self._response("failed") | {"error": {"code": "server_error", "message": str(failure)}}
        error = {"type": "error", "code": failure.code, "message": str(failure), "param": failure.param}
        return self._encode([{"type": "response.failed", "response": failed}, error | openai_error(failure)])

    def collect(self, answer: Answer, piece: Piece) -> None:
        deque(self._blocks.add(piece), maxlen=0)

    def whole(self) -> Json:
        (answer,) = self._job.answers
        usage = {
            "input_tokens": answer.prompt_tokens,
            "input_tokens_details": {"cached_tokens": answer.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": answer.tokens,
            "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
            "total_tokens": answer.prompt_tokens + answer.tokens,
        }
        outcome: Json = {"output": [self._item(block) for block in self._blocks.all], "usage": usage}
        if answer.finish_reason == "length":
            return self._response("incomplete") | outcome | {"incomplete_details": {"reason": "max_output_tokens"}}
        return self._response("completed") | outcome | {"completed_at": int(time.time())}

    def _response(self, status: str) -> Json:
        return self._head | {"status": status, "output": [], "usage": None, "error": None, "incomplete_details": None}

    def _encode(self, events: Iterable[Json]) -> bytes:
        return b"".join(named_event(event | {"sequence_number": next(self._numbers)}) for event in events)

    def _events_of(self, step: str, block: Block, text: str) -> Iterator[Json]:
        if step == "start":
            item = self._item(block) | {"status": "in_progress"}
            if block.kind != "call":
                item["content"] = []
            yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        place = {"item_id": self._item_id(block), "output_index": block.index}
        for name, fields in (self._call_events if block.kind == "call" else _text_events)(step, block, text):
            yield {"type": f"response.{name}", **place, **fields}
        if step == "stop":
            yield {"type": "response.output_item.done", "output_index": block.index, "item": self._item(block)}

    def _call_events(self, step: str, block: Block, text: str) -> Iterator[tuple[str, Json]]:
        """A custom tool's text is sent whole, as it has to be taken out of the arguments."""
        origin = self._origin(block)
        if origin.is_custom:
            if step == "stop":
                yield "custom_tool_call_input.delta", {"delta": _custom_input(block)}
                yield "custom_tool_call_input.done", {"input": _custom_input(block)}
        elif step == "delta":
            yield "function_call_arguments.delta", {"delta": text}
        elif step == "stop":
            yield "function_call_arguments.done", {"name": origin.name, "arguments": block.text}

    def _item(self, block: Block) -> Json:
        item: Json = {"id": self._item_id(block), "status": "incomplete" if block.is_cut_off else "completed"}
        if block.kind == "content":
            return item | {"type": "message", "role": "assistant", "content": [_part(block)]}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        name, namespace, is_custom = self._origin(block)
        item |= {"call_id": block.call_id, "name": name} | ({"namespace": namespace} if namespace else {})
        if is_custom:
            return item | {"type": "custom_tool_call", "input": _custom_input(block)}
        return item | {"type": "function_call", "arguments": block.text}

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._job.id.removeprefix(self.id_prefix)}{block.index}"

    def _origin(self, block: Block) -> Origin:
        """A model may call a tool that it was not offered."""
        assert block.name is not None, "a call has a name"
        return self._origins.get(block.name) or Origin(block.name)


def _text_events(step: str, block: Block, text: str) -> Iterator[tuple[str, Json]]:
    stem, fields = ("output_text", {"logprobs": list[Json]()}) if block.kind == "content" else ("reasoning_text", {})
    if step == "start":
        yield "content_part.added", {"content_index": 0, "part": _part(block)}
    elif step == "delta":
        yield f"{stem}.delta", {"content_index": 0, "delta": text, **fields}
    else:
        yield f"{stem}.done", {"content_index": 0, "text": block.text, **fields}
        yield "content_part.done", {"content_index": 0, "part": _part(block)}


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _custom_input(block: Block) -> str:
    text = block.arguments().get(INPUT)
    return text if isinstance(text, str) else block.text


def _repeated(body: ResponseParameters, model: ServedModel) -> Json:
    """What a response repeats of its request, as the server took it."""
    sampling = body.sampling(model.engine.default_sampling, **body.sampling_options)
    demanded = body.text.format
    named_schema = {"name": demanded.name, "schema": demanded.json_schema} if demanded.type == "json_schema" else {}
    return {
        "instructions": body.instructions,
        "tools": [tool.model_dump(exclude_none=True) for tool in body.tools if not isinstance(tool, Hosted)],
        "tool_choice": body.tool_choice,
        "parallel_tool_calls": body.parallel_tool_calls,
        "max_output_tokens": body.max_output_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "text": {"format": {"type": demanded.type} | named_schema},
        "reasoning": {"effort": body.reasoning.effort, "summary": None},
        "metadata": body.metadata,
        "previous_response_id": None,
        "truncation": "disabled",
        "store": False,
    }
