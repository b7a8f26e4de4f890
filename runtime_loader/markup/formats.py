"""The formats of reasoning and of tool calls, as data. The parser and the grammars both work from it.

A format is made of words: tags, or other fixed text. A word that is white space stands for optional white space.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from runtime_loader.markup.parts import Json
from runtime_loader.markup.values import to_json
from runtime_loader.text.control_tokens import CALL, END_CALL, END_THINK, THINK

Words = tuple[str, ...]


@dataclass(frozen=True)
class ReasoningFormat:
    opening: Words
    closing: str


class Slot(Enum):
    NAME = auto()


@dataclass(frozen=True)
class CallId:
    """An id behind this tag, which the model may leave out. We give each call an id of our own."""

    tag: str


@dataclass(frozen=True)
class Envelope:
    """A JSON object that holds both the name and the arguments."""

    arguments_key: str = "arguments"
    name_key: str = "name"


@dataclass(frozen=True)
class Bracketed:
    """Arguments whose values show their own types, as in JSON or Python."""

    opening: str = "{"
    assignment: str = ":"
    closing: str = "}"
    raw_quote: str | None = None
    """The quote of strings that have no escapes."""
    sorts_keys: bool = False


@dataclass(frozen=True)
class Tagged:
    """Arguments as plain text between tags. The tool's schema gives each its type."""

    before_key: str
    before_value: Words
    after_value: str
    padding: str = ""
    """What stands on each side of a value, and is not part of it."""


Piece = str | Slot | CallId | Envelope | Bracketed | Tagged


@dataclass(frozen=True)
class CallFormat:
    """A block is the opening, the calls and the closing. An answer may have several."""

    opening: Words
    """With none, a block stands at the start of the content, or behind `lead`."""
    call: tuple[Piece, ...]
    closing: Words = ()
    separator: Words | None = None
    """What stands between the calls of one block. With None, a block has one call."""
    lead: str | None = None
    ends: Words = ()
    """Tags that end the turn. Not every checkpoint lists them among its end tokens."""
    has_short_ids: bool = False
    """Whether templates demand ids of nine letters or digits."""
    variants: tuple["CallFormat", ...] = ()
    """What models of this format also write, though their templates don't."""

    @property
    def trigger(self) -> str | None:
        return self.opening[0] if self.opening else self.lead

    @property
    def tags(self) -> list[str]:
        words = [*self.opening, *self.closing, *self.ends, self.lead or ""]
        for piece in self.call:
            match piece:
                case str(tag) | CallId(tag) | Bracketed(raw_quote=str(tag)):
                    words.append(tag)
                case Tagged():
                    words += [piece.before_key, *piece.before_value, piece.after_value]
        return list(filter(is_tag, words))

    def write(self, functions: Sequence[Json]) -> str:
        """The calls as the model would write them. Each function has a `name`, and its `arguments` as a dict."""
        calls = ["".join(_write(piece, function) for piece in self.call) for function in functions]
        bodies = calls if self.separator is None else ["".join(self.separator).join(calls)]
        return "\n".join("".join((*self.opening, body, *self.closing)) for body in bodies)


def is_tag(word: str) -> bool:
    """Whether the word has the shape of one that a vocabulary may hold as an added token."""
    return bool(re.fullmatch(r"<.+>|\[.+\]", word))


def _write(piece: Piece, function: Json) -> str:
    match piece:
        case str():
            return piece
        case Slot.NAME:
            return str(function["name"])
        case CallId():
            return ""
        case Envelope():
            return to_json({piece.name_key: function["name"], piece.arguments_key: function["arguments"]})
        case Bracketed():
            return piece.opening + ", ".join(_members(piece, function["arguments"])) + piece.closing
        case Tagged():
            return "".join(_tagged(piece, key, value) for key, value in function["arguments"].items())


def _members(syntax: Bracketed, arguments: Json) -> Iterator[str]:
    for key, value in arguments.items():
        quote = syntax.raw_quote if isinstance(value, str) else None
        spelling = quote + value + quote if quote else to_json(value)
        yield f"{to_json(key) if syntax == JSON else key}{syntax.assignment}{spelling}"


def _tagged(syntax: Tagged, key: str, value: Any) -> str:
    padded = syntax.padding + (value if isinstance(value, str) else to_json(value)) + syntax.padding
    return "".join((syntax.before_key, key, *syntax.before_value, padded, syntax.after_value, "\n"))


THINK_TAGS = ReasoningFormat((THINK,), END_THINK)
THINK_CHUNKS = ReasoningFormat(("[THINK]",), "[/THINK]")
REASONING_FORMATS = (THINK_TAGS, THINK_CHUNKS, ReasoningFormat(("<|channel>", "thought"), "<channel|>"))

NAME, JSON, PYTHON = Slot.NAME, Bracketed(), Bracketed("(", "=", ")")
_COMMA = (",", " ")
_QWEN_CALL = (NAME, ">", "\n", Tagged("<parameter=", (">",), "</parameter>", padding="\n"), "</function>")
_CALLS, _END_CALLS, _CALL, _END_CALL, _SEP = (
    f"<\N{FULLWIDTH VERTICAL LINE}tool\N{LOWER ONE EIGHTH BLOCK}{name}\N{FULLWIDTH VERTICAL LINE}>"
    for name in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")
)

CALL_FORMATS = {
    "Hermes": CallFormat((CALL, "\n"), (Envelope(),), ("\n", END_CALL)),
    "Qwen XML": CallFormat(
        (CALL, "\n"),
        ("<function=", *_QWEN_CALL),
        ("\n", END_CALL),
        variants=(CallFormat(("<function=",), _QWEN_CALL, ("\n", END_CALL)),),
    ),
    "GLM": CallFormat(
        (CALL,),
        (NAME, "\n", Tagged("<arg_key>", ("</arg_key>", "\n", "<arg_value>"), "</arg_value>")),
        (END_CALL,),
        ends=("<|observation|>",),
    ),
    "MiniMax": CallFormat(
        ("<minimax:tool_call>", "\n"),
        ('<invoke name="', NAME, '">', "\n", Tagged('<parameter name="', ('">',), "</parameter>"), "</invoke>"),
        ("\n", "</minimax:tool_call>"),
        separator=("\n",),
    ),
    "Gemma 4": CallFormat(
        ("<|tool_call>",),
        ("call:", NAME, Bracketed(raw_quote='<|"|>', sorts_keys=True)),
        ("<tool_call|>",),
        ends=("<|tool_response>",),
    ),
    "Mistral list": CallFormat(("[TOOL_CALLS]", " ", "["), (Envelope(),), ("]",), _COMMA, has_short_ids=True),
    "Mistral": CallFormat(("[TOOL_CALLS]",), (NAME, CallId("[CALL_ID]"), "[ARGS]", JSON), has_short_ids=True),
    "DeepSeek-V3.1": CallFormat((_CALLS,), (_CALL, NAME, _SEP, JSON, _END_CALL), (_END_CALLS,), separator=()),
    "DeepSeek-V3": CallFormat(
        (_CALLS,),
        (_CALL, "function", _SEP, NAME, "\n", "```json", "\n", JSON, "\n", "```", _END_CALL),
        (_END_CALLS,),
        separator=("\n",),
    ),
    "LFM2": CallFormat(("<|tool_call_start|>", "["), (NAME, PYTHON), ("]", "<|tool_call_end|>"), _COMMA),
    "Olmo 3": CallFormat(("<function_calls>",), (NAME, PYTHON), ("</function_calls>",), separator=("\n",)),
    "Nemotron": CallFormat(("<TOOLCALL>", "["), (Envelope(),), ("]", "</TOOLCALL>"), _COMMA),
    "Granite 3": CallFormat(("<|tool_call|>", "["), (Envelope(),), ("]",), _COMMA),
    "Llama 3": CallFormat(
        (), (Envelope("parameters"),), separator=(";", " "), lead="<|python_tag|>", ends=("<|eom_id|>",)
    ),
}
