"""The bodies of Anthropic's requests."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

from runtime_loader.answering import Question
from runtime_loader.markup import Named, ToolChoice
from runtime_loader.server.errors import Json, invalid
from runtime_loader.server.lookups import Lookup
from runtime_loader.server.messages import Conversation, Shape, by_type, function_tool, without_media
from runtime_loader.server.model import ServedModel
from runtime_loader.server.protocol import MAX_ITEMS, Body, StopString, require_at_most

_BILLING_LINE = "x-anthropic-billing-header:"
"""Starts a line of Claude Code's system prompt that differs in each request, and so would defeat the cached prefix."""


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Text(Shape):
    type: Literal["text"]
    text: str


Texts = Annotated[list[Text], Field(fail_fast=True), BeforeValidator(_as_blocks)]


class Thinking(Shape):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUse(Shape):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json = Field({})


class FoundTool(Shape):
    """A search's result, which loads a deferred tool."""

    type: Literal["tool_reference"]
    tool_name: str

    @property
    def text(self) -> str:
        return f"The tool {self.tool_name} is now available."


ResultBlock = Annotated[Text | FoundTool, by_type(Text, FoundTool)]


class ToolResult(Shape):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[ResultBlock], BeforeValidator(_as_blocks)] = Field([], fail_fast=True)
    is_error: bool = False

    @model_validator(mode="before")
    @classmethod
    def _refuse_media(cls, data: Any) -> Any:
        return without_media(data)


class Tool(Shape):
    name: str = Field(min_length=1)
    description: str | None = None
    input_schema: Json
    strict: bool = False
    defer_loading: bool = False

    @model_validator(mode="before")
    @classmethod
    def _refuse_built_in(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("type") not in (None, "custom"):
            raise ValueError("the server has no built-in tools, so give tools with an `input_schema`")
        return data


class ToolReference(Shape):
    type: Literal["tool_reference"]
    name: str


class ToolDefinition(Shape):
    type: Literal["tool_definition"]
    definition: Tool

    @property
    def name(self) -> str:
        return self.definition.name


class ToolChange(Shape):
    type: Literal["tool_addition", "tool_removal"]
    tool: Annotated[ToolReference | ToolDefinition, by_type(ToolReference, ToolDefinition)]


ContentBlock = Annotated[
    Text | Thinking | ToolUse | ToolResult | ToolChange, by_type(Text, Thinking, ToolUse, ToolResult, ToolChange)
]


class Message(Shape):
    role: Literal["system", "user", "assistant"]
    content: Annotated[list[ContentBlock], Field(fail_fast=True), BeforeValidator(_as_blocks)]

    @model_validator(mode="before")
    @classmethod
    def _refuse_media(cls, data: Any) -> Any:
        return without_media(data)

    def add_to(self, conversation: Conversation) -> None:
        for block in self.content:
            match block:
                case Text():
                    conversation.add_text(self.role, block.text)
                case Thinking():
                    conversation.add_reasoning(block.thinking)
                case ToolUse():
                    conversation.add_call(block.id, block.name, block.input)
                case ToolResult():
                    text = "\n".join(part.text for part in block.content)
                    conversation.add_result(block.tool_use_id, f"Error: {text}" if block.is_error else text)


class Choice(Shape):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    @property
    def demand(self) -> ToolChoice:
        if self.type == "tool":
            return Named(self.name)
        return "required" if self.type == "any" else self.type


class ThinkingConfig(Shape):
    """A budget is a wish that no template can pass on."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"


class OutputFormat(Shape):
    type: Literal["json_schema"]
    json_schema: Json = Field(alias="schema")


class OutputConfig(Shape):
    effort: str | None = None
    format: OutputFormat | None = None


class _PromptParameters(Body):
    ignored = frozenset(
        {"metadata", "cache_control", "service_tier", "speed", "inference_geo", "diagnostics", "context_management"}
    )
    neutral_values: ClassVar[Mapping[str, list[Any]]] = {"mcp_servers": [[]]}
    spellings: ClassVar[Mapping[str, str]] = {
        "max_new_tokens": "max_tokens",
        "stop": "stop_sequences",
        "json_schema": "output_config.format",
        "reasoning_effort": "output_config.effort",
        "continue_final_message": "messages",
    }

    messages: list[Message] = Field(min_length=1, fail_fast=True)
    system: Texts = Field([])
    tools: list[Tool] = Field([], fail_fast=True)
    tool_choice: Choice = Choice()
    thinking: ThinkingConfig = ThinkingConfig()
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    """The first name of `output_config.format`."""

    def _question(self) -> Question:
        conversation = Conversation()
        for block in self.system:
            text = block.text.partition("\n")[2] if block.text.startswith(_BILLING_LINE) else block.text
            conversation.add_text("system", text)
        for message in self.messages:
            message.add_to(conversation)
        if not (messages := conversation.messages()):
            raise invalid("messages", "they have no content")
        last, demanded = messages[-1], self.output_config.format or self.output_format
        return Question(
            messages=messages,
            tools=self._offered_tools(),
            tool_choice=self.tool_choice.demand,
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            template_kwargs={"enable_thinking": self.thinking.type != "disabled"},
            reasoning_effort=self.output_config.effort,
            continue_final_message=last["role"] == "assistant" and "tool_calls" not in last,
            json_schema=demanded.json_schema if demanded else None,
        )

    def _offered_tools(self) -> list[Json]:
        """The tools as the conversation leaves them: a template has one list for all its turns."""
        known = {tool.name: tool for tool in self.tools}
        offered = {tool.name for tool in self.tools if not tool.defer_loading}
        for block in (block for message in self.messages for block in message.content):
            match block:
                case ToolResult():
                    offered.update(part.tool_name for part in block.content if isinstance(part, FoundTool))
                case ToolChange(type="tool_removal"):
                    offered.discard(block.tool.name)
                case ToolChange():
                    offered.add(block.tool.name)
                    if isinstance(block.tool, ToolDefinition):
                        known[block.tool.name] = block.tool.definition
        require_at_most(MAX_ITEMS["tools"], len(known), "tools")
        if self.tool_choice.type == "tool":
            offered.add(self.tool_choice.name)
        tools = (tool for name, tool in known.items() if name in offered)
        return [function_tool(tool.name, tool.description, tool.input_schema, tool.strict) for tool in tools]


class MessageParameters(_PromptParameters):
    max_tokens: int = Field(ge=1)
    stop_sequences: list[StopString] = Field([])
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None

    def questions(self, model: ServedModel) -> list[Question]:
        asked = {"temperature": self.temperature, "top_k": self.top_k, "top_p": self.top_p}
        sampling = self.sampling(model.engine.default_sampling, **asked)
        return [replace(self._question(), max_new_tokens=self.max_tokens, stop=self.stop_sequences, sampling=sampling)]


class CountParameters(_PromptParameters, Lookup):
    neutral_values: ClassVar[Mapping[str, list[Any]]] = {**_PromptParameters.neutral_values, **Lookup.neutral_values}

    def reply(self, model: ServedModel) -> Json:
        return {"input_tokens": len(model.tokenize(self._question()))}
