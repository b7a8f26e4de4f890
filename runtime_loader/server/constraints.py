"""How OpenAI's APIs and vLLM's extensions of them spell structured output and the choice of a tool."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from runtime_loader.markup import Named, ToolChoice
from runtime_loader.server.errors import Json, invalid, unsupported
from runtime_loader.server.messages import Shape, decode_object

ANY_OBJECT = {"type": "object"}
MAX_CHOICES = 10_000

Schema = Annotated[Json, BeforeValidator(decode_object)]
"""vLLM takes a schema as an object, or as the text of one."""
Choices = Annotated[list[str], Field(fail_fast=True, max_length=MAX_CHOICES)]


class NamedSchema(Shape):
    """The schema is enforced whatever `strict` says."""

    json_schema: Json | None = Field(None, alias="schema")


class ResponseFormat(Shape):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None
    bare_schema: Json | None = Field(default=None, alias="schema")
    """llama.cpp's spelling, with either type of JSON."""

    @model_validator(mode="after")
    def _require_schema(self) -> Self:
        if self.type == "json_schema" and self.demanded_schema is None:
            raise ValueError("the type json_schema needs `json_schema.schema`")
        return self

    @property
    def demanded_schema(self) -> Json | None:
        if self.type != "text" and self.bare_schema is not None and self.json_schema is None:
            return self.bare_schema
        if self.type == "json_schema":
            return self.json_schema.json_schema if self.json_schema else None
        return ANY_OBJECT if self.type == "json_object" else None


class StructuredOutputs(Shape):
    json_schema: Schema | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None


def read_tool_choice(choice: Any, tools: list[Json]) -> tuple[ToolChoice, list[Json]]:
    """The choice and the tools that it allows. Chat completions nest what responses keep flat."""
    match choice:
        case "auto":
            return "auto", tools
        case "none":
            return "none", tools
        case "required":
            return "required", tools
        case {"type": "allowed_tools", "allowed_tools": dict(allowed)} | ({"type": "allowed_tools"} as allowed):
            return _allowed_tools(allowed, tools)
    return Named(_tool_name(choice)), tools


def _allowed_tools(allowed: Json, tools: list[Json]) -> tuple[ToolChoice, list[Json]]:
    if allowed.get("mode") not in ("auto", "required") or not isinstance(allowed.get("tools"), list):
        raise invalid("tool_choice", 'allowed tools need `tools`, and a `mode` of "auto" or "required"')
    names = set(map(_tool_name, allowed["tools"]))
    if missing := names - {tool["function"]["name"] for tool in tools}:
        raise invalid("tool_choice", f"`{min(missing)}` is not among the tools")
    return allowed["mode"], [tool for tool in tools if tool["function"]["name"] in names]


def _tool_name(choice: Any) -> str:
    match choice:
        case {"type": "function", "function": {"name": str(name)}} | {"type": "function" | "custom", "name": str(name)}:
            return name
    raise unsupported("tool_choice", 'Use "auto", "none" or "required", or name a function.')
