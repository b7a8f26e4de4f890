"""Rewrites a value as JSON while it is being read. Models spell values in JSON, in Python, or with bare keys."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from runtime_loader.markup.cursor import Cursor, Mismatch, Reading, Sink, settled

BARE_KEY = re.compile(r"""[^:=,{}()\[\]"'<\n]*""")
CONSTANTS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}

_MAX_DEPTH = 100
_WORD = re.compile(r"[\w.+-]*")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_HEX = re.compile(r"[0-9a-fA-F]{4}")
_ESCAPES = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t"} | {same: same for same in "\\/\"'"}


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def inside_string(sink: Sink) -> Sink:
    return lambda text: sink(to_json(text)[1:-1])


@dataclass(frozen=True)
class ValueReader:
    """It forgives what has one meaning: a raw line break or an unknown escape in a string, and a trailing comma."""

    cursor: Cursor
    raw_quotes: Mapping[str, str] = field(default_factory=dict)
    """The opening and closing quotes of strings that have no escapes."""

    def value(self, sink: Sink, depth: int = 0) -> Reading[None]:
        yield from self.cursor.spaces()
        if depth > _MAX_DEPTH:
            raise Mismatch
        match (yield from self.cursor.take(*self.raw_quotes, '"', "'", "{", "[")):
            case "{":
                yield from self.members(sink, ":", "}", depth + 1)
            case "[":
                yield from self._items(sink, depth + 1)
            case str(quote):
                sink('"')
                yield from self._string(quote, inside_string(sink))
                sink('"')
            case None:
                yield from self._word(sink)

    def whole_value(self) -> Reading[str]:
        pieces: list[str] = []
        yield from self.value(pieces.append)
        return "".join(pieces)

    def members(self, sink: Sink, assignment: str, closing: str, depth: int = 0) -> Reading[None]:
        """Reads an object whose opening bracket has been read."""
        sink("{")
        separator = ""
        while not (yield from self._closes(closing, is_first=not separator)):
            sink(f"{separator}{to_json((yield from self.key()))}: ")
            yield from self.cursor.expect(assignment)
            yield from self.value(sink, depth)
            separator = ", "
        sink("}")

    def key(self) -> Reading[str]:
        yield from self.cursor.spaces()
        if quote := (yield from self.cursor.take(*self.raw_quotes, '"', "'")):
            pieces: list[str] = []
            yield from self._string(quote, pieces.append)
            return "".join(pieces)
        if key := (yield from self.cursor.span(BARE_KEY)).strip():
            return key
        raise Mismatch

    def _items(self, sink: Sink, depth: int) -> Reading[None]:
        sink("[")
        separator = ""
        while not (yield from self._closes("]", is_first=not separator)):
            sink(separator)
            yield from self.value(sink, depth)
            separator = ", "
        sink("]")

    def _closes(self, closing: str, is_first: bool) -> Reading[bool]:
        if not is_first and not (yield from self.cursor.accept(",")):
            yield from self.cursor.expect(closing)
            return True
        return (yield from self.cursor.accept(closing))

    def _word(self, sink: Sink) -> Reading[None]:
        start = self.cursor.position
        word = yield from self.cursor.span(_WORD)
        if word not in CONSTANTS and not _NUMBER.fullmatch(word):
            self.cursor.rewind(start)
            raise Mismatch
        sink(CONSTANTS.get(word, word))

    def _string(self, quote: str, sink: Sink) -> Reading[None]:
        stops = (self.raw_quotes[quote],) if quote in self.raw_quotes else (quote, "\\")
        while stop := (yield from self.cursor.until(stops, sink)):
            yield from self.cursor.take(stop)
            if stop == stops[0]:
                return
            sink((yield from self._escape()))
        raise Mismatch

    def _escape(self) -> Reading[str]:
        if letter := (yield from self.cursor.take(*_ESCAPES)):
            return _ESCAPES[letter]
        if (unit := (yield from self._code_unit("u"))) is None:
            return "\\"
        start = self.cursor.position
        if 0xD800 <= unit < 0xDC00 and (low := (yield from self._code_unit("\\u"))) and 0xDC00 <= low < 0xE000:
            return chr(0x10000 + ((unit - 0xD800) << 10) + low - 0xDC00)
        self.cursor.rewind(start)
        # Half of a surrogate pair is no character, and no response could carry it.
        return "\N{REPLACEMENT CHARACTER}" if 0xD800 <= unit < 0xE000 else chr(unit)

    def _code_unit(self, opening: str) -> Reading[int | None]:
        start = self.cursor.position
        if (yield from self.cursor.take(opening)) and _HEX.fullmatch(digits := (yield from self.cursor.characters(4))):
            return int(digits, 16)
        self.cursor.rewind(start)
        return None


def parse_value(text: str, raw_quotes: Mapping[str, str] | None = None) -> Any:
    """The one value that the whole text spells. Raises Mismatch."""
    cursor = Cursor.over(text.rstrip())
    encoded = settled(ValueReader(cursor, raw_quotes or {}).whole_value())
    with suppress(ValueError):  # Python limits the digits of an integer, and JSON has no infinity.
        if settled(cursor.is_at_end()):
            json.dumps(value := json.loads(encoded), allow_nan=False)
            return value
    raise Mismatch
