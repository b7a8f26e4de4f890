"""Learns a model's formats by having its chat template render sample turns. No model's name is looked at."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from runtime_loader.errors import MpkcError
from runtime_loader.markup.formats import (
    CALL_FORMATS,
    REASONING_FORMATS,
    THINK_TAGS,
    CallFormat,
    Envelope,
    ReasoningFormat,
    is_tag,
)
from runtime_loader.markup.history import History
from runtime_loader.markup.parser import Parser
from runtime_loader.markup.parts import Json
from runtime_loader.markup.tag_parser import Layout, TagParser
from runtime_loader.markup.values import to_json
from runtime_loader.text.tokenizer import Tokenizer

QUESTION, THOUGHT, REPLY, VALUE = "Sample question", "Sample thought", "Sample reply", "Sample value"
FUNCTION: Json = {"name": "sample_tool", "arguments": {"key": VALUE}}
_PARAMETERS = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "A key."}},
    "required": ["key"],
}
TOOLS = [{"type": "function", "function": {"name": "sample_tool", "description": "A tool.", "parameters": _PARAMETERS}}]

_BARE_JSON = CallFormat((), (Envelope(),))


def reads(parser: Parser, text: str) -> tuple[str, str, bool]:
    """The reasoning, the content, and whether the one call is the sample's."""
    parts = parser.finish(text, is_cut_off=False)
    calls = [(call.name, call.arguments) for call in parts.calls]
    return parts.reasoning, parts.content, calls == [(FUNCTION["name"], to_json(FUNCTION["arguments"]))]


@dataclass(frozen=True)
class Probe:
    tokenizer: Tokenizer

    @cached_property
    def tokens(self) -> Mapping[str, int]:
        """The vocabulary's tags."""
        return {text: token for text, token in self.tokenizer.vocabulary().items() if text[:1] in "<[" and is_tag(text)}

    @cached_property
    def prompt(self) -> str:
        return self._render(tools=TOOLS) or self._render()

    @cached_property
    def turn(self) -> str:
        """What a prompt has between the user's text and the answer, short of any reasoning."""
        return self._render().rpartition(QUESTION)[2].partition(self.reasoning.opening[0])[0].strip()

    @cached_property
    def end_token(self) -> str:
        """The special token behind the assistant's text, if there is one."""
        after = self._render({"content": REPLY}).partition(REPLY)[2].lstrip()
        return max(filter(after.startswith, self.tokenizer.special_names.values()), key=len, default="")

    @cached_property
    def reasoning(self) -> ReasoningFormat:
        written = [each for each in REASONING_FORMATS if each.opening[0] in self._reasoning_samples]
        known = [each for each in REASONING_FORMATS if each.opening[0] in self.tokens]
        return next(iter(written + known), THINK_TAGS)

    def may_reason(self, syntax: ReasoningFormat) -> bool:
        return syntax.opening[0] in self.tokens or syntax.opening[0] in self._reasoning_samples

    @cached_property
    def calls(self) -> tuple[CallFormat, ...]:
        """The format that reads back the template's own call. A template that writes none may still name the tags."""
        if not self._written_call:
            return self._named_formats()
        for each in CALL_FORMATS.values():
            if self._reads_back(each):
                return (each, *each.variants)
        # A call that is a template's plain `tojson` shows nothing of the model, which most likely writes Hermes.
        return (CALL_FORMATS["Hermes"], _BARE_JSON) if self._reads_back(_BARE_JSON) else ()

    def history(self, formats: tuple[CallFormat, ...]) -> History:
        parts = [{"type": "thinking", "thinking": THOUGHT}, {"type": "text", "text": REPLY}]
        as_parts = self.reasoning.opening[0] + THOUGHT in self._render({"content": parts})
        undescribed = {"type": "function", "function": {"name": FUNCTION["name"], "parameters": _PARAMETERS}}
        history = History(
            needs_descriptions=not self._render(tools=[undescribed]),
            has_short_ids=any(each.has_short_ids for each in formats),
            has_reasoning_parts=as_parts
            and THOUGHT not in self._render({"content": REPLY, "reasoning_content": THOUGHT}),
        )
        if not self._written_call:
            return replace(history, writes_calls_as=next(iter(formats), None), needs_object_arguments=bool(formats))
        has_text_arguments = VALUE not in self._render_calls(FUNCTION["arguments"])
        arguments = to_json(FUNCTION["arguments"]) if has_text_arguments else FUNCTION["arguments"]
        return replace(
            history,
            has_text_arguments=has_text_arguments,
            needs_object_arguments=VALUE not in self._render_calls(VALUE),
            has_one_call_a_turn=self._render_calls(arguments, count=2).count(VALUE) < 2,
            has_one_text_with_calls=not self._render_calls(arguments, content=REPLY, reasoning_content=THOUGHT),
        )

    @cached_property
    def _reasoning_samples(self) -> str:
        past = self._render({"content": REPLY, "reasoning_content": THOUGHT})
        return past + self._render(enable_thinking=True) + self._render(enable_thinking=False)

    @cached_property
    def _written_call(self) -> str:
        """A conversation that ends with the sample call. Empty if the template leaves calls out."""
        texts = map(self._render_calls, (FUNCTION["arguments"], to_json(FUNCTION["arguments"])))
        return next((text for text in texts if VALUE in text), "")

    def _reads_back(self, syntax: CallFormat) -> bool:
        text = self._written_call
        name = text.rfind(FUNCTION["name"])
        if (start := text.rfind(syntax.opening[0] if syntax.opening else "{", 0, name)) < 0:
            return False
        if not syntax.opening:
            opens_turn = text[:start].removesuffix(syntax.lead or "").rstrip().endswith(self.turn)
            return opens_turn and text[start:].startswith(syntax.write([FUNCTION]))
        is_closed = all(word.strip() in text[name:] for word in syntax.closing)
        return is_closed and reads(TagParser(Layout(THINK_TAGS, (syntax,)), None, TOOLS, True), text[start:])[2]

    def _named_formats(self) -> tuple[CallFormat, ...]:
        """Of the formats whose first tag the prompt or the vocabulary has, the one with most such tags."""

        def evidence(syntax: CallFormat) -> tuple[bool, int]:
            tags = {tag for tag in (*syntax.tags, *syntax.call) if isinstance(tag, str) and tag.startswith(("<", "["))}
            return syntax.trigger in self.prompt if syntax.trigger else False, sum(map(is_named, tags))

        def is_named(tag: str | None) -> bool:
            return tag is not None and (tag in self.prompt or tag in self.tokens)

        named = [each for each in CALL_FORMATS.values() if is_named(each.trigger)]
        return (max(named, key=evidence),) if named else ()

    def _render_calls(self, arguments: Json | str, count: int = 1, **message: Any) -> str:
        function = FUNCTION | {"arguments": arguments}
        calls = [{"id": f"sample{index:03}", "type": "function", "function": function} for index in range(count)]
        return self._render({"content": "", "tool_calls": calls} | message, tools=TOOLS)

    def _render(self, answer: Json | None = None, **variables: Any) -> str:
        """Empty if the template refuses, or if there is none."""
        messages = [{"role": "user", "content": QUESTION}, *([{"role": "assistant", **answer}] if answer else [])]
        try:
            return self.tokenizer.render_chat(messages, add_generation_prompt=answer is None, **variables)
        except MpkcError:
            return ""
