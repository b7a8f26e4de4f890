"""Puts a conversation's past calls and reasoning into the shape that a chat template takes."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from runtime_loader.markup.cursor import Mismatch
from runtime_loader.markup.formats import CallFormat
from runtime_loader.markup.parser import SHORT_ID_LENGTH
from runtime_loader.markup.parts import Json
from runtime_loader.markup.values import parse_value, to_json
from runtime_loader.text.template import Message

_SHORT_ID = re.compile(f"[A-Za-z0-9]{{{SHORT_ID_LENGTH}}}")


@dataclass(frozen=True)
class History:
    """What a template needs. For any, arguments in JSON text become a dict, and a turn with calls has content."""

    has_short_ids: bool = False
    has_text_arguments: bool = False
    needs_object_arguments: bool = False
    """Whether the template fails on arguments that are not JSON, which a model may have written."""
    needs_descriptions: bool = False
    has_one_call_a_turn: bool = False
    has_reasoning_parts: bool = False
    """Whether reasoning is a part of the content, of type `thinking`."""
    has_one_text_with_calls: bool = False
    """Whether a turn with calls may have reasoning or content, but not both."""
    writes_calls_as: CallFormat | None = None
    """The template ignores `tool_calls`, so they are written into the content."""

    def adapt(self, messages: Sequence[Message]) -> list[Json]:
        adapted = [self._with_arguments(message) for message in messages]
        if self.has_short_ids:
            adapted = list(_with_short_ids(adapted))
        if self.has_one_call_a_turn:
            adapted = _with_single_calls(adapted)
        return list(map(self._with_text, adapted))

    def adapt_tools(self, tools: Sequence[Json]) -> list[Json]:
        if not self.needs_descriptions:
            return list(tools)
        functions = (tool["function"] | {"description": tool["function"].get("description") or ""} for tool in tools)
        return [tool | {"function": function} for tool, function in zip(tools, functions, strict=True)]

    def _with_arguments(self, message: Message) -> Json:
        if not (calls := _calls(message)):  # Templates ask whether the key is there, and not whether it holds a call.
            return {key: value for key, value in message.items() if (key, value) != ("tool_calls", [])}
        functions = (call["function"] | {"arguments": self._arguments(call["function"])} for call in calls)
        calls = [call | {"function": function} for call, function in zip(calls, functions, strict=True)]
        return {**message, "content": message.get("content") or "", "tool_calls": calls}

    def _arguments(self, function: Json) -> Any:
        arguments = function.get("arguments") or {}
        if self.has_text_arguments:
            return arguments if isinstance(arguments, str) else to_json(arguments)
        with suppress(Mismatch):
            if isinstance(arguments, str) and isinstance(decoded := parse_value(arguments), dict):
                return decoded
        is_taken = isinstance(arguments, dict) or not self.needs_object_arguments
        return arguments if is_taken else {"invalid_json": arguments}

    def _with_text(self, message: Json) -> Json:
        content, reasoning, calls = message.get("content") or "", message.get("reasoning_content"), _calls(message)
        if message.get("role") != "assistant" or not isinstance(content, str):
            return message
        if calls and self.writes_calls_as:
            written = self.writes_calls_as.write([call["function"] for call in calls])
            return message | {"content": f"{content}\n{written}" if content else written, "tool_calls": None}
        if reasoning and self.has_reasoning_parts:
            parts = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": content}]
            return message | {"content": parts}
        if reasoning and content and calls and self.has_one_text_with_calls:
            return message | {"content": "", "reasoning_content": f"{reasoning}\n{content}"}
        return message


def _calls(message: Message) -> list[Json]:
    """The calls, if all have the usual shape. Any other is the template's to take or refuse."""
    calls = message.get("tool_calls")
    if not isinstance(calls, list):
        return []
    functions = (call.get("function") if isinstance(call, dict) else None for call in calls)
    return calls if all(isinstance(function, dict) and "name" in function for function in functions) else []


def _with_short_ids(messages: list[Json]) -> Iterator[Json]:
    """An id always maps to the same short one, so prompts keep their prefix. Results with none answer in order."""
    unanswered: Iterator[str] = iter(())
    for place, message in enumerate(messages):
        if calls := _calls(message):
            ids = [_short(call.get("id") or f"{place}.{index}") for index, call in enumerate(calls)]
            unanswered = iter(ids)
            yield message | {"tool_calls": [call | {"id": short} for call, short in zip(calls, ids, strict=True)]}
        elif message.get("role") == "tool":
            in_order = next(unanswered, place)
            yield message | {"tool_call_id": _short(message.get("tool_call_id") or in_order)}
        else:
            yield message


def _short(call_id: object) -> str:
    text = str(call_id)
    return text if _SHORT_ID.fullmatch(text) else hashlib.sha256(ascii(text).encode()).hexdigest()[:SHORT_ID_LENGTH]


def _with_single_calls(messages: list[Json]) -> list[Json]:
    """Gives each call a turn of its own, and puts its result next."""
    split, place = [], 0
    while place < len(messages):
        message, place = messages[place], place + 1
        if len(calls := _calls(message)) < 2:
            split.append(message)
            continue
        results = []
        while place < len(messages) and messages[place].get("role") == "tool":
            results.append(messages[place])
            place += 1
        order = {str(call.get("id")): index for index, call in enumerate(calls)}
        results.sort(key=lambda result: order.get(str(result.get("tool_call_id")), len(calls)))
        for index, call in enumerate(calls):
            split.append((message if index == 0 else {"role": "assistant", "content": ""}) | {"tool_calls": [call]})
            split += results[index : index + 1]
        split += results[len(calls) :]
    return split
