"""Parses an answer by a checkpoint's `response_template`. Text streams, and a call comes whole when its region ends."""

import json
from collections.abc import Sequence
from typing import Any

from regex import Match

from runtime_loader.markup.cursor import Cursor, Mismatch, Reading, Sink
from runtime_loader.markup.parser import Parser, Text
from runtime_loader.markup.parts import Json, Parts
from runtime_loader.markup.response_template import CALLS, CONTENT, REASONING, Delimiter, Region, ResponseTemplate
from runtime_loader.markup.schemas import ANY, Schema, typed

_CONTEXT = 64
"""How many characters are kept behind the position, for patterns that look back."""


class _Scanner:
    """Finds delimiters in the cursor's text. A partial match shows that one may have begun."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self._text, self._index = "", 0
        self.ending = ""
        """The end of the text that delimiters may match, and that is not handed on."""

    def until(self, delimiters: Sequence[Delimiter], sink: Sink) -> Reading[tuple[int, Match[str]] | None]:
        """Hands on the text before the first delimiter, and reads that. Of those that start together, the longest."""
        while True:
            if chunk := self._cursor.take_all():
                kept = max(0, self._index - _CONTEXT)
                self._text, self._index = self._text[kept:] + chunk, self._index - kept
            waits = not self._cursor.has_ended
            held, found = len(self._text) + 1, []
            for number, delimiter in enumerate(delimiters):
                if match := delimiter.pattern.search(self._text, self._index, partial=waits):
                    if waits and (match.partial or self._may_change(delimiter, match)):
                        held = min(held, match.start())
                    else:
                        found.append((number, match))
            first = min(found, key=lambda each: (each[1].start(), -each[1].end()), default=None)
            if first and first[1].start() < held:
                self._hand_on(first[1].start(), sink)
                self._index = first[1].end()
                return first
            self._hand_on(held, sink)
            if not waits:
                return None
            yield

    def skip_character(self, sink: Sink) -> bool:
        start = self._index
        self._hand_on(start + 1, sink)
        return self._index > start

    def _hand_on(self, end: int, sink: Sink) -> None:
        sink(self._text[self._index : min(end, len(self._text) - len(self.ending))])
        self._index = min(end, len(self._text))

    def _may_change(self, delimiter: Delimiter, match: Match[str]) -> bool:
        if delimiter.literals:
            ahead = self._text[match.start() : match.start() + len(delimiter.literals[0])]
            return any(literal.startswith(ahead) and literal != ahead for literal in delimiter.literals)
        return self._text[match.end() : match.end() + 2] in ("", "\n")  # `$` also matches before a last line break.


class RegionParser(Parser):
    def __init__(
        self, template: ResponseTemplate, prompt_text: str, tools: Sequence[Json], one_call: bool, has_short_ids: bool
    ) -> None:
        super().__init__(tools, one_call, has_short_ids)
        self._regions = [region for region in template.regions.values() if tools or region.name != CALLS]
        self._scanner, self._end_token = _Scanner(self._cursor), template.end_token
        # The prompt may have opened a region. Its own text is not part of the answer.
        if ends := [match.end() for match in template.anchor.pattern.finditer(prompt_text)]:
            self._advance(prompt_text[ends[-1] :])
            self._reasoning.flush()
            self._content.flush()
            self._take()

    def finish(self, text: str, is_cut_off: bool) -> Parts:
        """An answer's text lacks its end token, which a template's delimiters may spell."""
        self._scanner.ending = "" if is_cut_off else self._end_token
        return super().finish(text + self._scanner.ending, is_cut_off)

    def _read(self) -> Reading[None]:
        outside = next((region for region in self._regions if not region.opening), None)
        watched = [(region.opening, region) for region in self._regions if region.opening]
        watched += [(outside.closing, outside)] if outside and outside.closing else []
        while not self.is_complete:
            pieces: list[str] = []
            sink = self._enter(outside, pieces)
            found = yield from self._scanner.until([delimiter for delimiter, _ in watched], sink)
            self._leave(outside, "".join(pieces), None, None)
            if found is None:
                return
            region, match = watched[found[0]][1], found[1]
            has_moved = (yield from self._region(region, match)) if region is not outside else False
            if not (has_moved or match[0] or self._scanner.skip_character(sink)):
                return  # Delimiters that match no text would match here for ever.

    def _region(self, region: Region, opening: Match[str]) -> Reading[bool]:
        pieces: list[str] = []
        found = yield from self._scanner.until([region.closing] if region.closing else [], self._enter(region, pieces))
        closing = found[1] if found else None
        self._leave(region, "".join(pieces), opening, closing)
        return bool(pieces or (closing and closing[0]))

    def _field(self, region: Region | None) -> Text | None:
        name = region.name if region else None
        return self._content if name == CONTENT else self._reasoning if name in REASONING else None

    def _enter(self, region: Region | None, pieces: list[str]) -> Sink:
        """Where the region's text goes."""
        if region is None or (field := self._field(region)) is None:
            return lambda text: pieces.append(text) if text else None
        if field.has_begun and region.opening:
            field.write_now(region.spec.get("join") or "")
        if not region.options.get("strip", True):
            return field.write_now
        field.meet_tag()
        return field.write

    def _leave(self, region: Region | None, text: str, opening: Match[str] | None, closing: Match[str] | None) -> None:
        if region and (field := self._field(region)) and region.options.get("strip", True):
            field.meet_tag()
        if region is None or region.name != CALLS:
            return
        groups = [each.groupdict() for each in (opening, closing) if each]
        captures = {name: part for each in groups for name, part in each.items() if part is not None}
        try:
            value = region.value(text, captures)
            calls = [self._function(region, call) for call in (value if isinstance(value, list) else [value])]
        except Mismatch:
            whole = (opening[0] if opening else "") + text + (closing[0] if closing else "")
            self._content.write_now(whole.removesuffix(self._scanner.ending))
            return
        for name, arguments in calls[:1] if self._one_call else calls:
            self._begin_call(name)
            self._write_arguments(arguments)
            self.is_complete = self._one_call

    def _function(self, region: Region, call: Any) -> tuple[str, str]:
        match call.get("function", call) if isinstance(call, dict) else None:
            case {"name": str(name), **rest} if name and isinstance(arguments := rest.get("arguments") or {}, dict):
                # Under `value_parser_by`, the model itself says what type each value has.
                if "value_parser_by" not in region.options:
                    schema = self._schemas.get(name, Schema(ANY))
                    has_types = region.kind in ("json", "python-call-list")
                    arguments = {key: _cast(value, schema, key, has_types) for key, value in arguments.items()}
                return name, json.dumps(arguments, ensure_ascii=False)
        raise Mismatch


def _cast(value: Any, schema: Schema, key: str, has_types: bool) -> Any:
    """As in transformers, text becomes another type only if the schema names one."""
    branches = schema.argument(key)
    types = {branch.type for branch in branches}
    if not isinstance(value, str) or {"string", "object", "null"} <= types or (has_types and "string" in types):
        return value
    return typed(value, branches)
