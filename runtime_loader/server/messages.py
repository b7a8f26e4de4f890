"""Messages and tools as clients send them, and as chat templates expect them."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator

from runtime_loader.server.bounded_json import BoundedJson
from runtime_loader.server.errors import Json
from runtime_loader.text.media import media_refusal


class Shape(BaseModel):
    """A client's JSON object. A null is an absent key. Unknown keys are ignored: clients send whole answers back."""

    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


class FunctionCall(Shape):
    name: str
    arguments: Json | str = {}

    @field_validator("arguments")
    @classmethod
    def _decode(cls, arguments: Json | str, info: ValidationInfo) -> Json | str:
        """The API carries arguments as a string, which a template's `tojson` would quote a second time."""
        if not isinstance(arguments, str):
            return arguments
        assert isinstance(info.context, BoundedJson), "the request's parser comes with it"
        try:
            decoded = info.context.parse(arguments.encode() or b"{}")
        except ValueError:
            return arguments
        return decoded if isinstance(decoded, dict) else arguments


class PastToolCall(Shape):
    id: str | None = None
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Shape):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[PastToolCall] = Field([], fail_fast=True)
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_media(cls, data: Any) -> Any:
        if isinstance(data, dict) and (refusal := media_refusal(data)):
            raise ValueError(f"it {refusal}")
        return data

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        return "\n".join(map(_text_of, content)) if isinstance(content, list) else content

    def for_template(self) -> Json:
        message = {
            "role": "system" if self.role == "developer" else self.role,
            "content": self.content,
            "name": self.name,
            "reasoning_content": self.reasoning_content or self.reasoning,
            "tool_calls": [call.model_dump(exclude_none=True) for call in self.tool_calls] or None,
            "tool_call_id": self.tool_call_id,
        }
        return {key: value for key, value in message.items() if value is not None}


class Tool(Shape):
    type: Literal["function"]
    function: Json
    """The description stays as it came, because templates print its keys in their order."""

    @field_validator("function")
    @classmethod
    def _require_name(cls, function: Json) -> Json:
        if not (isinstance(function.get("name"), str) and function["name"]):
            raise ValueError("it needs a name")
        return function


def _text_of(part: object) -> str:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
    raise ValueError('only parts of the form {"type": "text", "text": "..."} are supported')
