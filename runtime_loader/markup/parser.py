"""Takes a model's reasoning and its tool calls (Hermes format) out of its text, wherever that is cut into chunks."""

import json
import re
import uuid
from enum import Enum, auto

from runtime_loader.markup.parts import CallDelta, Parts
from runtime_loader.text.control_tokens import CALL, END_CALL, END_THINK, THINK

_POSSIBLE_CALL = re.compile(rf"{CALL}\s*(?:\{{|\Z)")


class _Section(Enum):
    START = auto()
    REASONING = auto()
    CONTENT = auto()
    TOOL_CALL = auto()


class Parser:
    """Reasoning counts only at the start. White space next to a tag is dropped. A broken call stays in the content."""

    def __init__(self, *, in_reasoning: bool, tools: bool, one_call: bool = False) -> None:
        self.calls = 0
        self._tools, self._one_call = tools, one_call
        self._section = _Section.REASONING if in_reasoning else _Section.START
        self._unread = ""
        self._gap = ""
        """The white space before the open call, which comes back if the call is broken."""
        self._after_tag = in_reasoning

    @property
    def is_complete(self) -> bool:
        """Whether further text would be ignored."""
        return self._one_call and self.calls > 0

    def push(self, text: str) -> Parts:
        """The parts that this text settles."""
        return self._read(text, last=False)

    def finish(self, text: str, is_cut_off: bool) -> Parts:
        """Reads the last text, and holds nothing back.

        Calls within reasoning are drafts, unless the model ends its turn there. What surrounds them is still reasoning.
        """
        parts = self._read(text, last=False)
        if self._section is _Section.REASONING and not is_cut_off:
            self._section = _Section.CONTENT
            rest = self._read("", last=True)
            rest.reasoning, rest.content = rest.content, ""
        else:
            rest = self._read("", last=True)
        parts.extend(rest)
        return parts

    def _read(self, text: str, last: bool) -> Parts:
        readers = {
            _Section.START: self._read_start,
            _Section.REASONING: self._read_reasoning,
            _Section.CONTENT: self._read_content,
            _Section.TOOL_CALL: self._read_tool_call,
        }
        parts, section = Parts(), None
        self._unread += text
        while section != self._section and not self.is_complete:
            section = self._section
            if self._after_tag:
                self._unread = self._unread.lstrip()
                self._after_tag = not self._unread
            readers[section](parts, last)
        return parts

    def _read_start(self, parts: Parts, last: bool) -> None:
        opening = self._unread.lstrip()
        if opening.startswith(THINK):
            self._enter(_Section.REASONING, opening.removeprefix(THINK))
        elif last or not THINK.startswith(opening):
            self._section = _Section.CONTENT

    def _read_reasoning(self, parts: Parts, last: bool) -> None:
        reasoning, tag, rest = self._unread.partition(END_THINK)
        if tag:
            parts.reasoning += reasoning.rstrip()
            self._enter(_Section.CONTENT, rest)
        elif last:
            parts.reasoning += self._take()
        elif not self._tools:
            parts.reasoning += self._take(END_THINK)
        elif call := _POSSIBLE_CALL.search(self._unread):
            reasoning = self._unread[: call.start()].rstrip()
            parts.reasoning += reasoning
            self._unread = self._unread[len(reasoning) :]
        else:
            parts.reasoning += self._take(END_THINK, CALL)

    def _read_content(self, parts: Parts, last: bool) -> None:
        content, tag, rest = self._unread.partition(CALL)
        if tag and self._tools:
            parts.content += content.rstrip()
            self._section, self._gap, self._unread = _Section.TOOL_CALL, content[len(content.rstrip()) :], rest
        else:
            parts.content += self._take(CALL) if self._tools and not last else self._take()

    def _read_tool_call(self, parts: Parts, last: bool) -> None:
        end = _find_end_of_call(self._unread)
        if end is None and not last:
            return
        body, rest = (self._unread, "") if end is None else (self._unread[:end], self._unread[end:])
        if call := _parse_call(self.calls, body):
            parts.calls.append(call)
            self.calls += 1
            self._enter(_Section.CONTENT, rest.removeprefix(END_CALL))
        else:
            parts.content += self._gap + CALL + body
            self._section, self._unread = _Section.CONTENT, rest

    def _enter(self, section: _Section, unread: str) -> None:
        self._section, self._unread, self._after_tag = section, unread, True

    def _take(self, *awaited_tags: str) -> str:
        """The unread text, short of an ending that may turn out to be white space and one of the tags."""
        text, end = self._unread, len(self._unread)
        if awaited_tags:
            begun = max(size for tag in awaited_tags for size in range(len(tag)) if text.endswith(tag[:size]))
            end = len(text[: end - begun].rstrip())
        self._unread = text[end:]
        return text[:end]


def _find_end_of_call(text: str) -> int | None:
    """The first closing tag that is not inside a JSON string."""
    end = -1
    while (end := text.find(END_CALL, end + 1)) >= 0:
        if text[:end].replace("\\\\", "").replace('\\"', "").count('"') % 2 == 0:
            return end
    return None


def _parse_call(index: int, body: str) -> CallDelta | None:
    try:
        match json.loads(body, strict=False):  # Models put raw line breaks into strings.
            case {"name": str(name), **rest} if name:
                arguments = rest.get("arguments") or rest.get("parameters") or {}
                arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
                encoded = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
                (name + encoded).encode()  # An escape can spell a lone surrogate, which no response could carry.
                return (
                    CallDelta(index, f"call_{uuid.uuid4().hex[:24]}", name, encoded)
                    if isinstance(arguments, dict)
                    else None
                )
    except (ValueError, RecursionError):
        pass
    return None
