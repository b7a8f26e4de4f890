"""The body of a request for a response."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from runtime_loader.answering import Question
from runtime_loader.server.constraints import ANY_OBJECT, read_tool_choice
from runtime_loader.server.errors import Json, unsupported
from runtime_loader.server.messages import Arguments, Conversation, Shape, by_type, without_media
from runtime_loader.server.model import ServedModel
from runtime_loader.server.parameters import LABELS, SamplingParameters, TemplateParameters
from runtime_loader.server.protocol import MAX_ITEMS, require_at_most
from runtime_loader.server.responses.tools import INPUT, Tool, flat_name, flatten

_SEND_IT_ALL = "The server stores nothing, so send the whole conversation in `input`."
_NO_LOGPROBS = "Only /v1/chat/completions and /v1/completions give log-probabilities."


def _join_parts(parts: Any) -> Any:
    if not isinstance(parts, list):
        return parts
    without_media({"content": parts})
    return "\n".join(map(_text_of, parts))


def _text_of(part: object) -> str:
    match part:
        case {"type": "input_text" | "output_text" | "reasoning_text" | "summary_text" | "text", "text": str(text)}:
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
    raise ValueError('only parts of text, such as {"type": "input_text", "text": "..."}, are supported')


Text = Annotated[str, BeforeValidator(_join_parts)]


class Message(Shape):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Text

    def add_to(self, conversation: Conversation) -> None:
        conversation.add_text(self.role, self.content)


class Reasoning(Shape):
    type: Literal["reasoning"]
    content: Text = ""
    summary: Text = ""

    def add_to(self, conversation: Conversation) -> None:
        conversation.add_reasoning(self.content or self.summary)


class Call(Shape):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: Arguments = Field({})
    input: str = ""

    def add_to(self, conversation: Conversation) -> None:
        arguments = self.arguments if self.type == "function_call" else {INPUT: self.input}
        conversation.add_call(self.call_id, flat_name(self.name, self.namespace), arguments)


class CallOutput(Shape):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Text

    def add_to(self, conversation: Conversation) -> None:
        conversation.add_result(self.call_id, self.output)


class MoreTools(Shape):
    type: Literal["additional_tools"]
    tools: list[Tool] = Field(fail_fast=True)

    def add_to(self, conversation: Conversation) -> None:
        """A template has one list of tools for all its turns, so these join the request's."""


def _with_type(item: Any) -> Any:
    """A message may leave its type out."""
    if not isinstance(item, dict):
        return item
    kind = item.get("type") or ("message" if "role" in item or "id" not in item else "item_reference")
    if kind == "item_reference":
        raise unsupported("input", f"It refers to a stored item. {_SEND_IT_ALL}")
    return item | {"type": kind}


Item = Annotated[
    Message | Reasoning | Call | CallOutput | MoreTools,
    by_type(Message, Reasoning, Call, CallOutput, MoreTools),
    BeforeValidator(_with_type),
]


class TextFormat(Shape):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = "answer"
    json_schema: Json | None = Field(default=None, alias="schema")

    @model_validator(mode="after")
    def _require_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError("the type json_schema needs a `schema`")
        return self

    @property
    def demanded_schema(self) -> Json | None:
        return {"text": None, "json_object": ANY_OBJECT, "json_schema": self.json_schema}[self.type]


class TextConfig(Shape):
    format: TextFormat = TextFormat()


class ReasoningConfig(Shape):
    effort: str | None = None


class ResponseParameters(SamplingParameters, TemplateParameters):
    ignored = (LABELS - {"metadata"}) | {"client_metadata", "access_programs", "stream_options", "max_tool_calls"}
    neutral_values: ClassVar[Mapping[str, list[Any]]] = {
        "background": [False],
        "context_management": [[]],
        "conversation": [],
        "previous_response_id": [],
        "prompt": [],
        "top_logprobs": [0],
    }
    advice: ClassVar[Mapping[str, str]] = {
        "background": "The server stores nothing, so wait for the response, or stream it.",
        "conversation": _SEND_IT_ALL,
        "previous_response_id": _SEND_IT_ALL,
        "prompt": "The server stores no prompts, so send `instructions` and `input`.",
        "top_logprobs": _NO_LOGPROBS,
    }
    spellings: ClassVar[Mapping[str, str]] = {
        "messages": "input",
        "prompt": "input",
        "max_new_tokens": "max_output_tokens",
        "json_schema": "text.format",
        "reasoning_effort": "reasoning.effort",
    }

    input: list[Item] = Field(min_length=1, fail_fast=True)
    instructions: str | None = None
    tools: list[Tool] = Field([], fail_fast=True)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: int | None = Field(None, ge=1)
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    include: list[str] = Field([], fail_fast=True)
    truncation: Literal["auto", "disabled"] = "disabled"
    """A prompt that is too long is refused either way."""
    metadata: Json = Field({})

    @property
    def all_tools(self) -> list[Tool]:
        return [*self.tools, *(tool for item in self.input if isinstance(item, MoreTools) for tool in item.tools)]

    def questions(self, model: ServedModel) -> list[Question]:
        if "message.output_text.logprobs" in self.include:
            raise unsupported("include", _NO_LOGPROBS)
        conversation = Conversation()
        conversation.add_text("system", self.instructions or "")
        for item in self.input:
            item.add_to(conversation)
        functions = [function for function, _ in flatten(self.all_tools).values()]
        require_at_most(MAX_ITEMS["tools"], len(functions), "tools")
        tool_choice, tools = read_tool_choice(self.tool_choice, functions)
        question = Question(
            messages=conversation.messages(),
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning.effort,
            json_schema=self.text.format.demanded_schema,
            max_new_tokens=self.max_output_tokens,
            sampling=self.sampling(model.engine.default_sampling, **self.sampling_options),
            **self.template_options,
        )
        return [question]

    @field_validator("input", mode="before")
    @classmethod
    def _text_is_the_users(cls, items: Any) -> Any:
        return [{"role": "user", "content": items}] if isinstance(items, str) else items
