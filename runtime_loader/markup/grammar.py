"""The grammar of a whole answer: free reasoning, and then the content or the calls that a request demands."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from runtime_loader.errors import UsageError
from runtime_loader.markup.argument_rules import ArgumentRules
from runtime_loader.markup.formats import Bracketed, CallFormat, CallId, Envelope, ReasoningFormat, Slot, Tagged
from runtime_loader.markup.lark import ANY_TEXT, SPACE, Lark, either
from runtime_loader.markup.parts import Json, Named, ToolChoice
from runtime_loader.text.grammar import literal

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_LINE_BREAK = "\n"
_BLANK_LINE = r"/\n{1,2}/?"
"""Templates set tags apart with line breaks. Unbounded white space would let a model go on for ever."""


@dataclass(frozen=True)
class Demand:
    """What a request allows of an answer, apart from any format."""

    content: str | None
    """The rule of the content. None leaves it free."""
    tools: Mapping[str, Json]
    """The schema of each tool that may be called."""
    needs_call: bool
    one_call: bool

    @classmethod
    def of(cls, content: str | None, tools: Sequence[Json], choice: ToolChoice, one_call: bool) -> Self | None:
        """None if every answer will do. Where the model chooses whether to call, only strict tools keep a schema."""
        functions = [] if choice == "none" else [tool["function"] for tool in tools]
        if isinstance(choice, Named):
            functions, one_call = [function for function in functions if function["name"] == choice.name], True
        needs_call = choice not in ("auto", "none")
        if needs_call and not functions:
            raise UsageError("tool_choice demands a call, and there is no such tool.")
        strict = {function["name"] for function in functions if needs_call or function.get("strict") is True}
        if content is None and not strict:
            return None
        schemas = {each["name"]: _parameters(each) if each["name"] in strict else {} for each in functions}
        return cls(content, schemas, needs_call, one_call)


def _parameters(function: Json) -> Json:
    parameters = function.get("parameters") or _NO_ARGUMENTS
    if not isinstance(parameters, dict):
        raise UsageError(f"The parameters of the tool {function['name']!r} must be a JSON schema, which is an object.")
    return parameters


def after_reasoning(lark: Lark, syntax: ReasoningFormat, is_open: bool, answer: str) -> str:
    """Reasoning that the prompt has opened must be closed. Any other may be left out."""
    rest = f"{lark.text_before(syntax.closing)} {_BLANK_LINE}"
    return f"{rest} {answer}" if is_open else f"({_BLANK_LINE} {lark.words(syntax.opening)} {rest})? {answer}"


def answer_rule(
    lark: Lark, demand: Demand, formats: Sequence[CallFormat], banned: Sequence[str], content_tags: tuple[str, str]
) -> str:
    """What follows the reasoning. `banned` are the tags that free content may not spell, besides those of calls."""
    formats = formats if demand.tools else ()
    is_free = demand.content is None and not demand.needs_call
    banned = [*banned, *(each.trigger for each in formats if each.trigger)]
    # Where a call has no tag, a brace at the start must begin one, or the model could write a call as free text.
    shape = ANY_TEXT if all(each.opening for each in formats) else r"/\s*(?:[^\s{](?s:.*))?/"
    alternatives = [] if demand.needs_call else [demand.content or lark.text(banned, shape)]
    if alternatives and demand.content and (opening := content_tags[0]):
        alternatives = [f"{lark.words((opening, _LINE_BREAK))} {demand.content} {lark.words(content_tags[1:])}"]
    rests = {each: _after_trigger(lark, demand, each) for each in formats}
    repeated = [each for each in formats if each.opening and each.separator is None]
    later = [f"{lark.words(each.opening[:1])} {rests[each]}" for each in repeated]
    more = f"({SPACE} {either(later)})*" if later and not demand.one_call else ""
    for each, rest in rests.items():
        calls = f"{rest} {more} {SPACE}"  # A model that ends its calls with a line break could otherwise not stop.
        if not each.opening:
            alternatives.append(calls)
        if each.trigger:
            trigger = lark.text_before(each.trigger, banned, shape) if is_free else lark.words([each.trigger])
            alternatives.append(f"{trigger} {calls}")
    return lark.rule(either(alternatives))


def _after_trigger(lark: Lark, demand: Demand, syntax: CallFormat) -> str:
    call = lark.rule(either(_call(lark, syntax, name, schema) for name, schema in demand.tools.items()))
    more = "" if demand.one_call or syntax.separator is None else f"({lark.words(syntax.separator)} {call})*"
    return lark.rule(f"{lark.words(syntax.opening[1:])} {call} {more} {lark.words(syntax.closing)}")


def _call(lark: Lark, syntax: CallFormat, name: str, schema: Json) -> str:
    arguments, rules = ArgumentRules(lark, name, schema), []
    for piece in syntax.call:
        match piece:
            case str():
                rules.append(lark.words([piece]))
            case Slot.NAME:
                rules.append(literal(name))
            case CallId(tag):
                rules.append(f"({lark.words([tag])} /[A-Za-z0-9]{{9}}/)?")
            case Envelope():
                rules.append(arguments.envelope(piece, syntax.has_short_ids))
            case Bracketed():
                rules.append(arguments.bracketed(piece))
            case Tagged():
                rules.append(arguments.tagged(piece))
    return lark.rule(" ".join(rules))
