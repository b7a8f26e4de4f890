"""What an answer is taken apart into, and what a request may demand of it."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

Json = dict[str, Any]


@dataclass(frozen=True)
class Named:
    """The `tool_choice` that demands one call of this tool."""

    name: str


ToolChoice = Literal["auto", "none", "required"] | Named


@dataclass(frozen=True)
class CallDelta:
    """A stretch of a tool call. Only a call's first one has its id and name."""

    index: int
    id: str | None = None
    name: str | None = None
    arguments: str = ""
    """A piece of the text of a JSON object."""


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[CallDelta] = field(default_factory=list)

    def extend(self, parts: "Parts") -> None:
        self.reasoning += parts.reasoning
        self.content += parts.content
        for delta in parts.calls:
            if self.calls and (last := self.calls[-1]).index == delta.index:
                self.calls[-1] = replace(last, arguments=last.arguments + delta.arguments)
            else:
                self.calls.append(delta)
