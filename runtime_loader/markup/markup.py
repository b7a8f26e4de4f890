"""A checkpoint's markup."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from runtime_loader.checkpoint import Checkpoint
from runtime_loader.markup.parser import Parser
from runtime_loader.markup.parts import Json, Named, ToolChoice
from runtime_loader.text.control_tokens import CALL, END_CALL, END_THINK, TAGS, THINK
from runtime_loader.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Markup:
    _added: Mapping[str, int]
    tags: tuple[str, ...] = TAGS
    reads_calls: bool = True

    @classmethod
    def of(cls, tokenizer: Tokenizer, checkpoint: Checkpoint) -> Self:
        return cls({name: token for token, name in tokenizer.special_names.items()})

    def for_template(self, messages: Sequence[Mapping[str, Any]]) -> list[Json]:
        return [dict(message) for message in messages]

    def parser(self, prompt_text: str, tools: Sequence[Json] | None = None, one_call: bool = False) -> Parser:
        return Parser(in_reasoning=prompt_text.rstrip().endswith(THINK), tools=bool(tools), one_call=one_call)

    def grammar(
        self,
        prompt_text: str,
        content: str | None = None,
        tools: Sequence[Json] | None = None,
        tool_choice: ToolChoice = "auto",
        one_call: bool = False,
    ) -> str | None:
        if tools and tool_choice not in ("auto", "none"):
            functions = [tool["function"] for tool in tools]
            schemas = [
                {
                    "type": "object",
                    "properties": {"name": {"const": f["name"]}, "arguments": f.get("parameters", {"type": "object"})},
                    "required": ["name", "arguments"],
                    "additionalProperties": False,
                }
                for f in functions
                if not isinstance(tool_choice, Named) or f["name"] == tool_choice.name
            ]
            content = f"{self._tag(CALL)} %json {json.dumps({'anyOf': schemas})} {self._tag(END_CALL)}"
        if content is None:
            return None
        if prompt_text.rstrip().endswith(THINK):
            return f"start: /[^<]*/ {self._tag(END_THINK)} answer\nanswer: {content}"
        return f"start: {content}"

    def _tag(self, tag: str) -> str:
        return f"<[{self._added[tag]}]>" if tag in self._added else json.dumps(tag)
