"""Messages and tools as clients send them, and as chat templates expect them."""

from typing import Annotated, Any, Literal, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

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


def by_type(*shapes: type[Shape]) -> BeforeValidator:
    """Chooses among a union's shapes by `type`. Pydantic's discriminator would add the type to an error's path."""
    by_name = {name: shape for shape in shapes for name in get_args(shape.model_fields["type"].annotation)}

    def validate(data: Any, info: ValidationInfo) -> Shape:
        match data:
            case {"type": str(name)} if name in by_name:
                return by_name[name].model_validate(data, context=info.context)
            case {"type": str(name)}:
                raise ValueError(f"the type `{name}` is not supported, only {', '.join(by_name)}")
        raise ValueError("give an object with a `type`")

    return BeforeValidator(validate)


def decode_object(value: Json | str, info: ValidationInfo) -> Json | str:
    """The JSON object that a string holds. Any other value stays as it is."""
    if not isinstance(value, str):
        return value
    assert isinstance(info.context, BoundedJson), "the request's parser comes with it"
    try:
        decoded = info.context.parse(value.encode() or b"{}")
    except ValueError:
        return value
    return decoded if isinstance(decoded, dict) else value


Arguments = Annotated[Json | str, AfterValidator(decode_object)]
"""OpenAI's APIs carry arguments as a string, which a template's `tojson` would quote a second time."""


class FunctionCall(Shape):
    name: str
    arguments: Arguments = {}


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
        return without_media(data)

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


def without_media(data: Any) -> Any:
    if isinstance(data, dict) and (refusal := media_refusal(data)):
        raise ValueError(f"it {refusal}")
    return data


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool = False) -> Json:
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


class Conversation:
    """Gathers the blocks or items that a protocol lists one by one into the turns that templates expect.

    Neighbours of one role join, since many templates demand that roles alternate. Many also take a system message only
    at the start, so a later one becomes the user's text. Moving it to the start would undo the cached prefix.
    """

    def __init__(self) -> None:
        self._turns: list[Json] = []

    def add_text(self, role: str, text: str) -> None:
        if role in ("system", "developer"):
            role = "system" if not self._turns or self._turns[-1]["role"] == "system" else "user"
        if text or role != "system":
            self._turn(role)["content"].append(text)

    def add_reasoning(self, text: str) -> None:
        if text:
            self._turn("assistant").setdefault("reasoning_content", []).append(text)

    def add_call(self, call_id: str, name: str, arguments: Json | str) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._turn("assistant").setdefault("tool_calls", []).append(call)

    def add_result(self, call_id: str, text: str) -> None:
        self._turns.append({"role": "tool", "content": [text], "tool_call_id": call_id})

    def messages(self) -> list[Json]:
        texts = ("content", "reasoning_content")
        return [
            turn | {key: "\n\n".join(filter(None, turn[key])) for key in texts if key in turn} for turn in self._turns
        ]

    def _turn(self, role: str) -> Json:
        if not self._turns or self._turns[-1]["role"] != role:
            self._turns.append({"role": role, "content": []})
        return self._turns[-1]


def _text_of(part: object) -> str:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
    raise ValueError('only parts of the form {"type": "text", "text": "..."} are supported')
