"""The bodies of Ollama's requests. As in Ollama, keys that it does not know are ignored."""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Literal

from pydantic import Field, field_validator, model_validator

from runtime_loader.answering import Question
from runtime_loader.scheduling.sampling import MAX_TOP_LOGPROBS
from runtime_loader.server.constraints import ANY_OBJECT
from runtime_loader.server.errors import Json, unsupported
from runtime_loader.server.messages import FunctionCall, Shape, Tool, without_media
from runtime_loader.server.model import ServedModel
from runtime_loader.server.ollama.schemas import close_objects
from runtime_loader.server.protocol import MAX_ITEMS, Body, StopString

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty", "seed")


class Options(Shape):
    """The others say how to load a model, or tune a sampler that is off."""

    num_predict: int = -1
    stop: list[StopString] = Field(default=[], fail_fast=True, max_length=MAX_ITEMS["stop"])
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None
    """0 turns the penalty off. Otherwise it covers the whole context."""
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    mirostat: int = 0
    typical_p: float = 1
    tfs_z: float = 1


class Parameters(Body):
    ignores_unknown = True
    spellings: ClassVar[Mapping[str, str]] = {name: f"options.{name}" for name in (*_SAMPLING, "stop")} | {
        "repetition_penalty": "options.repeat_penalty",
        "max_new_tokens": "options.num_predict",
        "json_schema": "format",
        "reasoning_effort": "think",
    }

    stream: bool = True
    format: Json | None = None
    options: Options = Options()
    think: bool | str | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)

    def _question(self, model: ServedModel, **fields: Any) -> Question:
        options = self.options
        for name in ("mirostat", "typical_p", "tfs_z"):
            if getattr(options, name) != Options.model_fields[name].default:
                raise unsupported(f"options.{name}")
        if self.top_logprobs and not self.logprobs:
            raise unsupported("top_logprobs", "It needs `logprobs` to be true.")
        sampling = self.sampling(
            model.engine.default_sampling,
            repetition_penalty=1 if options.repeat_last_n == 0 else options.repeat_penalty,
            logprobs=self.top_logprobs if self.logprobs else None,
            **{name: getattr(options, name) for name in _SAMPLING},
        )
        return Question(
            template_kwargs={"enable_thinking": self.think} if isinstance(self.think, bool) else {},
            reasoning_effort=self.think if isinstance(self.think, str) else None,
            json_schema=self.format,
            stop=[text for text in options.stop if text],
            max_new_tokens=options.num_predict if options.num_predict > 0 else None,
            sampling=sampling,
            **fields,
        )

    @field_validator("format", mode="before")
    @classmethod
    def _as_schema(cls, demanded: Any) -> Any:
        if isinstance(demanded, dict):
            close_objects(demanded)
            return demanded
        if demanded not in ("", "json"):
            raise ValueError('give "json" or a JSON schema')
        return ANY_OBJECT if demanded else None


class PastCall(Shape):
    id: str | None = None
    function: FunctionCall


class Message(Shape):
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    thinking: str | None = None
    tool_calls: list[PastCall] = Field([], fail_fast=True)
    tool_name: str | None = None
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_media(cls, data: Any) -> Any:
        return without_media(data)


class OllamaTool(Tool):
    type: Literal["function"] = "function"


class OllamaChatParameters(Parameters):
    messages: list[Message] = Field([], fail_fast=True)
    tools: list[OllamaTool] = Field([], fail_fast=True)

    def questions(self, model: ServedModel) -> list[Question]:
        """A request with no messages asks only that the model be loaded."""
        if not self.messages:
            return []
        messages, tools = list(_for_template(self.messages)), [tool.model_dump() for tool in self.tools]
        is_unfinished = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        return [self._question(model, messages=messages, tools=tools, continue_final_message=is_unfinished)]


class GenerateParameters(Parameters):
    neutral_values: ClassVar[Mapping[str, list[Any]]] = {
        "context": [[]],
        "images": [[]],
        "suffix": [""],
        "template": [""],
    }
    advice: ClassVar[Mapping[str, str]] = {
        "context": "Send the earlier turns to /api/chat.",
        "images": "mpkc runs only a model's text part.",
        "template": "Fill it in yourself, and set `raw`.",
    }
    spellings: ClassVar[Mapping[str, str]] = {**Parameters.spellings, "messages": "prompt"}

    prompt: str = ""
    system: str = ""
    raw: bool = False

    def questions(self, model: ServedModel) -> list[Question]:
        """A request with no prompt asks only that the model be loaded. A base model continues the prompt as it is."""
        if not self.prompt:
            return []
        if self.raw and self.system:
            raise unsupported("system", "A raw prompt has no place for it.")
        if self.raw or not (self.system or (model.tokenizer and model.tokenizer.has_chat_template)):
            return [self._question(model, prompt=self.prompt)]
        system = [{"role": "system", "content": self.system}] if self.system else []
        return [self._question(model, messages=[*system, {"role": "user", "content": self.prompt}])]


def _for_template(messages: list[Message]) -> Iterator[Json]:
    """Most clients send no ids, which some templates need.

    A call is then named by its place, so that prompts keep their prefix. A result answers its tool's first open call.
    """
    open_calls: dict[str | None, deque[str]] = {}
    for place, message in enumerate(messages):
        ids = [call.id or f"call_{place}_{index}" for index, call in enumerate(message.tool_calls)]
        functions = [(own_id, call.function) for own_id, call in zip(ids, message.tool_calls, strict=True)]
        if functions:
            open_calls = {None: deque(ids)}
            for own_id, function in functions:
                open_calls.setdefault(function.name, deque()).append(own_id)
        call_id = message.tool_call_id
        if message.role == "tool" and not call_id and (candidates := open_calls.get(message.tool_name)):
            call_id = candidates.popleft()
        calls = [{"id": own_id, "type": "function", "function": each.model_dump()} for own_id, each in functions]
        more = {
            "reasoning_content": message.thinking,
            "tool_calls": calls,
            "name": message.tool_name,
            "tool_call_id": call_id,
        }
        yield {"role": message.role, "content": message.content} | {key: value for key, value in more.items() if value}
