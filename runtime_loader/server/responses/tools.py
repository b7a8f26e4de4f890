"""The kinds of tool that a response may offer, each as a function, which is all that a model's template knows."""

from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from runtime_loader.server.errors import Json
from runtime_loader.server.messages import Shape, by_type, function_tool

INPUT = "input"
"""The one argument of the function that stands for a custom tool."""


class Function(Shape):
    type: Literal["function"]
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False

    def as_function(self, name: str) -> Json:
        return function_tool(name, self.description, self.parameters, self.strict)


class InputFormat(Shape):
    type: Literal["text", "grammar"] = "text"
    syntax: str | None = None
    definition: str | None = None


class Custom(Shape):
    """It takes free text. The model is shown its grammar, but is not held to it."""

    type: Literal["custom"]
    name: str = Field(min_length=1)
    description: str | None = None
    format: InputFormat = InputFormat()

    def as_function(self, name: str) -> Json:
        text = {"type": "string"}
        if self.format.definition:
            text["description"] = f"Text in this {self.format.syntax} grammar:\n{self.format.definition}"
        parameters = {"type": "object", "properties": {INPUT: text}, "required": [INPUT]}
        return function_tool(name, self.description, parameters)


class Namespace(Shape):
    type: Literal["namespace"]
    name: str = Field(min_length=1)
    description: str = ""
    tools: list[Annotated[Function | Custom, by_type(Function, Custom)]] = Field(fail_fast=True)


class Hosted(Shape):
    """Agents offer these unasked. The model is not told of them, so it answers as if it had chosen not to use them."""

    type: Literal["web_search", "web_search_preview", "image_generation", "tool_search"]


Tool = Annotated[Function | Custom | Namespace | Hosted, by_type(Function, Custom, Namespace, Hosted)]


class Origin(NamedTuple):
    """How the client knows a function."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def flatten(tools: list[Tool]) -> dict[str, tuple[Json, Origin]]:
    """By the name that the model knows. A later tool replaces an earlier one of that name."""
    members: list[tuple[Function | Custom, str | None]] = []
    for tool in tools:
        if isinstance(tool, Namespace):
            members += [(member, tool.name) for member in tool.tools]
        elif not isinstance(tool, Hosted):
            members.append((tool, None))
    flat = {}
    for member, space in members:
        name = flat_name(member.name, space)
        flat[name] = member.as_function(name), Origin(member.name, space, isinstance(member, Custom))
    return flat
