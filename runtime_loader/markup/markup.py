"""A checkpoint's markup, of one of three kinds: tags that we know, Harmony, or the checkpoint's own template of it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from runtime_loader.checkpoint import Checkpoint
from runtime_loader.errors import MpkcError, UsageError
from runtime_loader.markup import harmony
from runtime_loader.markup.formats import CALL_FORMATS, CallFormat, ReasoningFormat
from runtime_loader.markup.grammar import Demand, after_reasoning, answer_rule
from runtime_loader.markup.history import History
from runtime_loader.markup.lark import Lark
from runtime_loader.markup.parser import Parser
from runtime_loader.markup.parts import Json, ToolChoice
from runtime_loader.markup.probe import FUNCTION, REPLY, THOUGHT, TOOLS, Probe, reads
from runtime_loader.markup.region_parser import RegionParser
from runtime_loader.markup.response_template import CALLS, CONTENT, REASONING, ResponseTemplate
from runtime_loader.markup.tag_parser import Layout, TagParser
from runtime_loader.text.control_tokens import TAGS
from runtime_loader.text.files import TOKENIZER_CONFIG
from runtime_loader.text.template import Message
from runtime_loader.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Markup(ABC):
    tags: tuple[str, ...]
    """The special tokens that the parser must see, by name."""
    reads_calls: bool
    _history: History
    _tokens: Mapping[str, int]

    @staticmethod
    def of(tokenizer: Tokenizer, checkpoint: Checkpoint) -> "Markup":
        """It renders a dozen short conversations, so keep the result."""
        probe = Probe(tokenizer)
        if probe.prompt.rstrip().endswith(harmony.TURN) and harmony.CHANNEL in probe.tokens:
            return _Harmony(harmony.TAGS, True, probe.history(()), probe.tokens, harmony.Headers.of(tokenizer))
        if (spec := (checkpoint.read_json(TOKENIZER_CONFIG) or {}).get("response_template")) is None:
            return _Tags.with_layout(probe, Layout(probe.reasoning, probe.calls))
        try:
            template = ResponseTemplate.of(spec, probe.end_token)
        except ValueError as error:
            where = checkpoint.source.describe_file(TOKENIZER_CONFIG)
            raise MpkcError(f"The response_template in {where} can't be used: {error}. Correct or remove it.") from None
        return _by_template(probe, template)

    def for_template(self, messages: Sequence[Message]) -> list[Json]:
        """The messages, with their calls and reasoning as the chat template takes them."""
        return self._history.adapt(messages)

    def tools_for_template(self, tools: Sequence[Json]) -> list[Json]:
        return self._history.adapt_tools(tools)

    @abstractmethod
    def parser(self, prompt_text: str, tools: Sequence[Json] | None = None, one_call: bool = False) -> Parser:
        """A parser for one answer to this prompt. With no tools, calls are text."""

    def grammar(
        self,
        prompt_text: str,
        content: str | None = None,
        tools: Sequence[Json] | None = None,
        tool_choice: ToolChoice = "auto",
        one_call: bool = False,
    ) -> str | None:
        """Lark source for the whole answer, or None if nothing is constrained. `content` is the content's rule."""
        if (demand := Demand.of(content, tools or (), tool_choice, one_call)) is None:
            return None
        lark = Lark(self._tokens)
        try:
            return lark.source(self._rule(lark, demand, prompt_text))
        except RecursionError:
            raise UsageError("A tool's schema can't be honoured: it is nested too deeply.") from None

    @abstractmethod
    def _rule(self, lark: Lark, demand: Demand, prompt_text: str) -> str: ...


@dataclass(frozen=True)
class _Tags(Markup):
    _layout: Layout
    _may_reason: bool
    _turn: str

    @staticmethod
    def with_layout(probe: Probe, layout: Layout) -> "_Tags":
        reasoning = layout.reasoning
        tags = (*TAGS, reasoning.opening[0], reasoning.closing, *(tag for each in layout.calls for tag in each.tags))
        history = probe.history(layout.calls)
        return _Tags(tags, bool(layout.calls), history, probe.tokens, layout, probe.may_reason(reasoning), probe.turn)

    def parser(self, prompt_text: str, tools: Sequence[Json] | None = None, one_call: bool = False) -> Parser:
        return TagParser(self._layout, self._open_reasoning(prompt_text), tools or (), one_call)

    def _rule(self, lark: Lark, demand: Demand, prompt_text: str) -> str:
        return self.rule_between(lark, demand, prompt_text, ("", ""))

    def rule_between(self, lark: Lark, demand: Demand, prompt_text: str, content_tags: tuple[str, str]) -> str:
        if demand.tools and not self._layout.calls:
            raise UsageError("mpkc has no grammar for this model's calls, so it can't force one or keep one strict.")
        syntax = self._layout.reasoning
        answer = answer_rule(lark, demand, self._layout.calls, syntax.opening[:1], content_tags)
        is_open = self._open_reasoning(prompt_text) is not None
        is_over = prompt_text.rstrip().endswith(syntax.closing)
        # A system message may ask for reasoning from a model whose template and vocabulary show none.
        if is_open or (not is_over and (self._may_reason or syntax.opening[0] in prompt_text)):
            return after_reasoning(lark, syntax, is_open, answer)
        return answer

    def _open_reasoning(self, prompt_text: str) -> str | None:
        """The reasoning that the prompt has begun and not ended."""
        syntax = self._layout.reasoning
        before, opening, reasoning = prompt_text.rpartition("".join(syntax.opening))
        if not opening or syntax.closing in reasoning:
            return None
        # A message may only mention the tag. Reasoning starts a turn, and no other turn follows it.
        is_this_turn = self._turn and before.rstrip().endswith(self._turn) and self._turn not in reasoning
        return reasoning.strip() if is_this_turn or not reasoning.strip() else None


@dataclass(frozen=True)
class _Harmony(Markup):
    _headers: harmony.Headers

    def parser(self, prompt_text: str, tools: Sequence[Json] | None = None, one_call: bool = False) -> Parser:
        return harmony.HarmonyParser(self._headers, prompt_text, tools or (), one_call)

    def _rule(self, lark: Lark, demand: Demand, prompt_text: str) -> str:
        return harmony.harmony_rule(lark, demand, self._headers, prompt_text)


@dataclass(frozen=True)
class _Regions(Markup):
    _template: ResponseTemplate
    _nearest: _Tags
    """The known formats that the template reads. Grammars are made from them."""
    _content_tags: tuple[str, str] | None
    """What to write around the content. None if no known way leads to it."""

    def parser(self, prompt_text: str, tools: Sequence[Json] | None = None, one_call: bool = False) -> Parser:
        return RegionParser(self._template, prompt_text, tools or (), one_call, self._history.has_short_ids)

    def _rule(self, lark: Lark, demand: Demand, prompt_text: str) -> str:
        if self._content_tags is None:
            raise UsageError("The model's response_template marks content with a pattern, which no grammar can follow.")
        return self._nearest.rule_between(lark, demand, prompt_text, self._content_tags)


def _by_template(probe: Probe, template: ResponseTemplate) -> Markup:
    """A template that describes known formats and nothing else is parsed as those, whose arguments stream."""

    def read(text: str) -> tuple[str, str, bool]:
        return reads(RegionParser(template, "", TOOLS, False, False), text)

    def thought(syntax: ReasoningFormat) -> str:
        return "".join((*syntax.opening, "\n", THOUGHT, syntax.closing))

    def reads_thought(syntax: ReasoningFormat) -> bool:
        """A template may know no opening tag, where every prompt has it."""
        return read(thought(syntax))[0].removeprefix("".join(syntax.opening)).strip() == THOUGHT

    reasonings = list(filter(reads_thought, (probe.reasoning, *template.reasoning_formats())))
    reasoning = next(iter(reasonings), probe.reasoning)
    before = thought(reasoning) if reasonings else ""

    def reads_call(syntax: CallFormat) -> bool:
        return read(before + syntax.write([FUNCTION]))[1:] == ("", True)

    # A template may describe only the reasoning. The chat template then tells the calls, as it does with none.
    calls = probe.calls
    if CALLS in template.regions:
        first = next(filter(reads_call, (*calls, *CALL_FORMATS.values(), *template.call_formats())), None)
        calls = (first, *first.variants) if first else ()
    nearest = _Tags.with_layout(probe, Layout(reasoning, calls))
    if reasonings:
        nearest = replace(nearest, _may_reason=True)

    candidates = [("", ""), template.tags_of(CONTENT) or ("", "")]
    content_tags = next((tags for tags in candidates if read(before + REPLY.join(tags))[1] == REPLY), None)
    known = {CONTENT, *([CALLS] if calls else []), *(REASONING if reasonings else [])}
    is_outside = content_tags == ("", "") or CONTENT not in template.regions
    if is_outside and template.regions.keys() <= known and read(REPLY)[0] == "":
        return nearest
    tags = tuple(name for name in probe.tokenizer.special_names.values() if template.spells(name))
    return _Regions(
        tags, CALLS in template.regions, probe.history(calls), probe.tokens, template, nearest, content_tags
    )
