"""Parses an answer by the formats of `formats.py`.

A call's arguments stream, so a call can't be taken back. It begins once its name and the start of its arguments have
been read. What breaks before that stays text. What breaks later leaves arguments that are not JSON: to repair them
would be to guess, and the client would run the guess.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from runtime_loader.markup.cursor import Mismatch, Reading, Sink
from runtime_loader.markup.formats import (
    Bracketed,
    CallFormat,
    CallId,
    Envelope,
    ReasoningFormat,
    Slot,
    Tagged,
    Words,
    is_tag,
)
from runtime_loader.markup.parser import Parser
from runtime_loader.markup.parts import Json
from runtime_loader.markup.schemas import ANY, Branch, Schema, typed
from runtime_loader.markup.values import ValueReader, inside_string, parse_value, to_json

_LINE_BREAKS = re.compile(r"[\r\n]*")
_NAME = re.compile(r"""[^\s<>"'`(){}\[\],;]*""")


@dataclass(frozen=True)
class Layout:
    """The formats of one model's answers."""

    reasoning: ReasoningFormat
    calls: tuple[CallFormat, ...] = ()


class _Draft(Exception):
    """A call begins inside the reasoning."""


class TagParser(Parser):
    """Reasoning counts only at the start. `prefill` is the reasoning that the prompt has opened, if it has."""

    def __init__(self, layout: Layout, prefill: str | None, tools: Sequence[Json], one_call: bool) -> None:
        super().__init__(tools, one_call, any(each.has_short_ids for each in layout.calls))
        self._layout, self._prefill = layout, prefill
        self._formats = layout.calls if tools else ()
        self._triggers = [each.trigger for each in self._formats if each.trigger]
        self._leads = [each.lead for each in layout.calls if each.lead]
        self._ends = [tag for each in layout.calls for tag in each.ends]
        self._odd_names = sorted((name for name in self._schemas if not _NAME.fullmatch(name)), key=len, reverse=True)
        self._text = self._content
        """Where the text around calls goes."""
        self._is_drafting = self._has_open_arguments = False

    def _read(self) -> Reading[None]:
        if self._prefill is not None or (yield from self._cursor.accept(*self._layout.reasoning.opening)):
            if not self._prefill:
                self._reasoning.meet_tag()
            yield from self._read_reasoning()
        yield from self._block([each for each in self._formats if not each.opening])
        write = self._text.write if self._formats else self._text.write_now
        stops = [*self._triggers, *self._leads, *self._ends]
        while not self.is_complete and (tag := (yield from self._cursor.until(stops, write))):
            if tag in self._ends:
                self.is_complete = True
            elif not (yield from self._block_at(tag)) and tag not in self._leads:
                write(tag)

    def _read_reasoning(self) -> Reading[None]:
        """Calls within reasoning are drafts, unless the model ends its turn there. The text around them stays here."""
        cursor, closing = self._cursor, self._layout.reasoning.closing
        self._is_drafting = True
        while (tag := (yield from cursor.until([closing, *self._triggers], self._reasoning.write))) in self._triggers:
            start = cursor.position
            try:
                yield from self._block_at(tag)
                self._reasoning.write(tag)
            except _Draft:
                cursor.rewind(start)
                is_closed = yield from cursor.until([closing], len)
                cursor.rewind(start)
                if is_closed or self._is_cut_off:
                    yield from cursor.until([closing], self._reasoning.write)
                else:
                    self._text = self._reasoning
                break
        self._is_drafting = False
        if (yield from cursor.take(closing)):
            self._reasoning.meet_tag()
            yield from cursor.span(_LINE_BREAKS)  # Other white space may be an indentation, or a pattern's.

    def _block_at(self, tag: str) -> Reading[bool]:
        """Reads the block that this tag starts, or else the tag alone."""
        if tag in self._leads:
            yield from self._cursor.take(tag)
        if (yield from self._block([each for each in self._formats if each.trigger == tag])):
            return True
        if tag not in self._leads:
            yield from self._cursor.take(tag)
        return False

    def _block(self, formats: Sequence[CallFormat]) -> Reading[bool]:
        start, calls_before = self._cursor.position, self.calls
        for each in formats:
            try:
                yield from self._cursor.expect(*each.opening)
                yield from self._call(each)
                while each.separator is not None and not self._one_call and (yield from self._next_call(each)):
                    pass
                if each.separator is None or not self._one_call:
                    yield from self._cursor.expect(*each.closing)
            except Mismatch:
                if self.calls == calls_before:
                    self._cursor.rewind(start)
                    continue
                yield from self._leave_broken_block(each)
            self.is_complete = self._one_call and not (self._has_open_arguments and self._is_cut_off)
            self._has_open_arguments = False
            return True
        return False

    def _next_call(self, syntax: CallFormat) -> Reading[bool]:
        start, calls_before = self._cursor.position, self.calls
        try:
            yield from self._cursor.expect(*syntax.separator or ())
            yield from self._call(syntax)
        except Mismatch:
            if self.calls > calls_before:
                raise
            self._cursor.rewind(start)
        return self.calls > calls_before

    def _leave_broken_block(self, syntax: CallFormat) -> Reading[None]:
        closing = list(filter(is_tag, syntax.closing))
        sink = self._write_arguments if self._has_open_arguments else self._text.write
        if (yield from self._cursor.until([*closing, *self._triggers, *self._ends], sink)) in closing:
            yield from self._cursor.take(*closing)
            self._text.meet_tag()

    def _call(self, syntax: CallFormat) -> Reading[None]:
        cursor, name = self._cursor, ""
        for index, piece in enumerate(syntax.call):
            match piece:
                case str():
                    yield from cursor.expect(piece)
                case Slot.NAME:
                    yield from cursor.spaces()
                    if not (name := (yield from cursor.take(*self._odd_names)) or (yield from cursor.span(_NAME))):
                        raise Mismatch
                case CallId(tag):
                    if (yield from cursor.accept(tag)):
                        yield from cursor.span(_NAME)
                case Envelope():
                    yield from self._envelope(piece, is_bare=not syntax.opening)
                case Bracketed():
                    yield from self._bracketed(name, piece)
                case Tagged():
                    later = (word for word in (*syntax.call[index + 1 :], *syntax.closing) if isinstance(word, str))
                    yield from self._tagged(name, piece, tuple(filter(is_tag, later)))

    def _begin_call(self, name: str) -> None:
        if self._is_drafting:
            raise _Draft
        super()._begin_call(name)
        self._text.meet_tag()
        self._has_open_arguments = True

    def _bracketed(self, name: str, syntax: Bracketed) -> Reading[None]:
        yield from self._cursor.expect(syntax.opening)
        self._begin_call(name)
        values = ValueReader(self._cursor, {syntax.raw_quote: syntax.raw_quote} if syntax.raw_quote else {})
        yield from values.members(self._write_arguments, syntax.assignment, syntax.closing)
        self._has_open_arguments = False

    def _envelope(self, syntax: Envelope, is_bare: bool) -> Reading[None]:
        """With no tag around it, an object is a call only if it names a tool, has arguments, and has little else."""
        cursor, values, calls_before = self._cursor, ValueReader(self._cursor), self.calls
        name, arguments = None, None
        yield from cursor.expect("{")
        while True:
            key = yield from values.key()
            yield from cursor.expect(":")
            yield from cursor.spaces()
            is_arguments = key in (syntax.arguments_key, "arguments", "parameters") and self.calls == calls_before
            if is_arguments and name and (yield from cursor.peek("{")):
                yield from self._bracketed(name, Bracketed())
            elif is_arguments:
                arguments = _held_arguments((yield from values.whole_value()))
            elif key == syntax.name_key and self.calls == calls_before:
                name = yield from values.key()
                if is_bare and name not in self._schemas:
                    raise Mismatch
            elif is_bare and key not in ("type", "id") and self.calls == calls_before:
                raise Mismatch
            else:
                yield from values.value(len)
            if not (yield from cursor.accept(",")):
                break
        yield from cursor.expect("}")
        if self.calls == calls_before:
            if not name or (is_bare and arguments is None):
                raise Mismatch
            self._begin_call(name)
            self._write_arguments(arguments or "{}")
            self._has_open_arguments = False

    def _tagged(self, name: str, syntax: Tagged, closings: Words) -> Reading[None]:
        cursor, schema = self._cursor, self._schemas.get(name, Schema(ANY))
        yield from cursor.spaces()
        if not (yield from cursor.peek(syntax.before_key, *closings)):
            raise Mismatch
        self._begin_call(name)
        self._write_arguments("{")
        separator = ""
        while (yield from cursor.accept(syntax.before_key)):
            pieces: list[str] = []
            yield from cursor.until(syntax.before_value[:1], pieces.append)
            key = "".join(pieces)
            self._write_arguments(f"{separator}{to_json(key)}: ")
            yield from cursor.expect(*syntax.before_value)
            yield from cursor.take(syntax.padding)
            yield from self._tagged_value(syntax, schema.argument(key), closings)
            separator = ", "
        yield from cursor.spaces()
        if not (yield from cursor.peek(*closings)) and self._is_cut_off:
            raise Mismatch  # More arguments may have been to come.
        self._write_arguments("}")
        self._has_open_arguments = False

    def _tagged_value(self, syntax: Tagged, branches: list[Branch], closings: Words) -> Reading[None]:
        """A value that must be a string streams. Any other is held, since only all of it shows its type."""
        is_string = all(branch.is_raw_string or branch.type == "null" for branch in branches)
        if is_string and any(branch.type == "null" for branch in branches):
            is_string = not (yield from self._cursor.peek("null", "None"))
        if is_string:
            self._write_arguments('"')
            yield from self._plain_text(syntax, closings, inside_string(self._write_arguments))
            self._write_arguments('"')
            return
        pieces: list[str] = []
        if not any(branch.is_free_text for branch in branches):
            pieces.append((yield from self._value_before(syntax.after_value)))
        try:
            yield from self._plain_text(syntax, closings, pieces.append)
        except Mismatch:
            self._write_arguments(to_json("".join(pieces))[:-1])
            raise
        self._write_arguments(to_json(typed("".join(pieces), branches)))

    def _value_before(self, tag: str) -> Reading[str]:
        """Reads a value whose strings may hold any tag, if this one follows it. Otherwise it reads nothing."""
        cursor, start, end = self._cursor, self._cursor.position, self._cursor.position
        with suppress(Mismatch):
            yield from ValueReader(cursor).value(len)
            position = cursor.position
            yield from cursor.expect(tag)
            end = position
        cursor.rewind(start)
        return (yield from cursor.characters(end - start))

    def _plain_text(self, syntax: Tagged, closings: Words, sink: Sink) -> Reading[None]:
        """The value may itself hold the closing tag, which counts only where the format can go on."""
        cursor, stops = self._cursor, (syntax.padding + syntax.after_value, syntax.after_value)
        while stop := (yield from cursor.until(stops, sink)):
            yield from cursor.take(stop)
            end = cursor.position
            yield from cursor.spaces()
            if (yield from cursor.is_at_end()) or (yield from cursor.peek(syntax.before_key, *closings)):
                return
            cursor.rewind(end)
            sink(stop)
        raise Mismatch


def _held_arguments(encoded: str) -> str:
    """Arguments that came before the name, or as a string of JSON, or as null."""
    if encoded.startswith('"'):
        encoded = to_json(parse_value(json.loads(encoded) or "{}"))
    if encoded != "null" and not encoded.startswith("{"):
        raise Mismatch
    return "{}" if encoded == "null" else encoded
