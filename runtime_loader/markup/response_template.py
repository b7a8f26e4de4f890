"""A checkpoint's own `response_template`, which transformers defines: regions of the answer, and what each holds."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import regex

from runtime_loader.markup.cursor import Cursor, Mismatch, settled
from runtime_loader.markup.formats import CallFormat, Envelope, ReasoningFormat
from runtime_loader.markup.parts import Json
from runtime_loader.markup.values import ValueReader, parse_value

CONTENT, CALLS, REASONING = "content", "tool_calls", ("thinking", "reasoning_content", "reasoning")

_FIXED_TEXT = regex.compile(r"(?:\\[sn][*?])?((?:[^\\.^$*+?{}()\[\]|]|\\\W)+)(?:\\[sn][*?])?")
_PLACEHOLDER = regex.compile(r"\{(\w+(?:\.\w+)*)\}")


@dataclass(frozen=True)
class Delimiter:
    pattern: "regex.Pattern[str]"
    literals: tuple[str, ...]
    """Empty if the template gives a pattern."""

    @classmethod
    def of(cls, spec: Json, key: str) -> Self | None:
        if f"{key}_pattern" in spec:
            return cls(regex.compile(spec[f"{key}_pattern"], regex.DOTALL), ())
        if key not in spec:
            return None
        literals = sorted([spec[key]] if isinstance(spec[key], str) else spec[key], key=len, reverse=True)
        if not literals or not all(literals):
            raise ValueError(f"`{key}` is empty")
        return cls(regex.compile("|".join(map(regex.escape, literals))), tuple(literals))

    @property
    def tag(self) -> str:
        """The fixed text that it matches, without the white space around it. Empty if it matches other text too."""
        if self.literals:
            return self.literals[0].strip()
        match = _FIXED_TEXT.fullmatch(self.pattern.pattern)
        return regex.sub(r"\\(.)", r"\1", match[1]) if match else ""

    def spells(self, name: str) -> bool:
        return name in self.pattern.pattern.replace("\\", "")


@dataclass(frozen=True)
class Region:
    name: str
    opening: Delimiter | None
    """A region with none takes the text that lies outside the others."""
    closing: Delimiter | None
    spec: Json

    @property
    def kind(self) -> str:
        return str(self.spec.get("content", "text"))

    @property
    def options(self) -> Json:
        return dict(self.spec.get("content_args", {}))

    def value(self, text: str, captures: Json) -> Any:
        """Raises Mismatch."""
        try:
            value, transform = _PARSERS[self.kind](text, self.options), self.spec.get("transform")
            if transform is None:
                return value
            if self.spec.get("transform_each"):
                return [_transformed(transform, captures | item) for item in value]
            return _transformed(transform, captures | {"content": value})
        except (LookupError, TypeError, ValueError) as error:
            raise Mismatch from error


@dataclass(frozen=True)
class ResponseTemplate:
    anchor: Delimiter
    """Where the assistant's turn starts. What the prompt has after it is part of the answer."""
    regions: dict[str, Region]
    end_token: str
    """The token that ends the assistant's turns."""

    @classmethod
    def of(cls, spec: Any, end_token: str) -> Self:
        """Raises ValueError with the reason."""
        try:
            if spec.get("version", 1) != 1:
                raise ValueError(f"its version is {spec['version']!r}, and only 1 is known")
            regions = {
                name: Region(name, Delimiter.of(field, "open"), Delimiter.of(field, "close"), field)
                for name, field in spec["fields"].items()
            }
            for region in regions.values():
                _check_parser(region.kind, region.options)
            if (anchor := Delimiter.of(spec, "start_anchor")) is None:
                raise ValueError("it has no start_anchor")
        except (AttributeError, KeyError, TypeError, regex.error) as error:
            raise ValueError(f"it is malformed ({error})") from None
        return cls(anchor, regions, end_token)

    def spells(self, name: str) -> bool:
        """Whether a parser must see this special token."""
        regions = self.regions.values()
        delimiters = [each for region in regions for each in (region.opening, region.closing) if each]
        texts = [text for region in regions for text in _strings(region.options)]
        return any(each.spells(name) for each in delimiters) or any(name in text.replace("\\", "") for text in texts)

    def reasoning_formats(self) -> Iterator[ReasoningFormat]:
        """The format that the template spells out, if it does."""
        for name in self.regions.keys() & REASONING:
            if (tags := self.tags_of(name)) and all(tags):
                yield ReasoningFormat((tags[0],), tags[1])

    def call_formats(self) -> Iterator[CallFormat]:
        """Guesses, for calls in JSON between fixed tags. One counts only if the template reads what it writes."""
        if (tags := self.tags_of(CALLS)) and tags[0]:
            match self.regions[CALLS].spec.get("transform"):
                case {"function": {"name": str(name), "arguments": str(arguments)}}:
                    envelope = Envelope(*(key.strip("{}").rpartition(".")[2] for key in (arguments, name)))
                case _:
                    envelope = Envelope()
            closing = (tags[1],) if tags[1] else ()
            yield CallFormat((tags[0], "\n"), (envelope,), ("\n", *closing))
            yield CallFormat((tags[0], "["), (envelope,), ("]", *closing), separator=(",", " "))

    def tags_of(self, name: str) -> tuple[str, str] | None:
        """A region's opening and closing, each empty unless it is fixed text."""
        if (region := self.regions.get(name)) is None:
            return None
        opening, closing = (each.tag if each else "" for each in (region.opening, region.closing))
        return opening, closing


def _check_parser(kind: str, options: Json) -> None:
    """A fault that showed only in an answer would turn each call into content."""
    if kind not in _PARSERS:
        raise ValueError(f"the content type {kind!r} is unknown")
    if kind == "xml-inline" and "key" not in regex.compile(options.get("tag_pattern", "")).groupindex:
        raise ValueError("xml-inline needs a tag_pattern with a group named `key`")
    by_group = options["value_parser_by"]["parsers"].values() if options.get("value_parser_by") else ()
    for inner in filter(None, (options.get("value_parser"), *by_group)):
        _check_parser(inner.get("name", "text"), inner.get("args", {}))


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def _transformed(transform: Any, scope: Json) -> Any:
    if isinstance(transform, dict):
        return {key: _transformed(item, scope) for key, item in transform.items()}
    if isinstance(transform, list):
        return [_transformed(item, scope) for item in transform]
    if not (isinstance(transform, str) and (match := _PLACEHOLDER.fullmatch(transform))):
        return transform
    value: Any = scope
    for key in match[1].split("."):
        value = value[key]
    return value


def _text(text: str, options: Json) -> str:
    return text.strip() if options.get("strip", True) else text


def _json(text: str, options: Json) -> Any:
    try:
        return parse_value(text, dict(options.get("string_delims", [])))
    except Mismatch:
        if options.get("allow_non_json"):
            return _text(text, options)
        raise


def _inner(text: str, parser: Json | None) -> Any:
    return text if parser is None else _PARSERS[parser.get("name", "text")](text, parser.get("args", {}))


def _xml(text: str, options: Json) -> Json:
    found: dict[str, list[Any]] = {}
    by_group = options.get("value_parser_by") or {"group": None, "parsers": {}}
    for match in regex.finditer(options["tag_pattern"], text, regex.DOTALL):
        groups = match.groupdict()
        parser = by_group["parsers"].get(groups.get(by_group["group"]), options.get("value_parser"))
        found.setdefault(groups["key"], []).append(_inner(groups.get("value", ""), parser))
    merges = options.get("merge_duplicates")
    return {key: values if merges and len(values) > 1 else values[-1] for key, values in found.items()}


def _lines(text: str, options: Json) -> Json:
    lines = (_text(line, options) for line in text.split(options.get("line_sep", "\n")))
    pairs = (line.partition(options.get("kv_sep", ":")) for line in lines)
    parser = options.get("value_parser")
    return {_text(key, options): _inner(_text(value, options), parser) for key, found, value in pairs if found}


def _python_calls(text: str, options: Json) -> list[Json]:
    cursor, calls = Cursor.over(text), list[Json]()
    settled(cursor.expect("["))
    while not settled(cursor.accept("]")):
        settled(cursor.expect("," if calls else ""))
        name, arguments = list[str](), list[str]()
        settled(cursor.until(["("], name.append))
        settled(cursor.expect("("))
        settled(ValueReader(cursor).members(arguments.append, "=", ")"))
        calls.append({"name": "".join(name).strip(), "arguments": parse_value("".join(arguments))})
    return calls


_PARSERS: dict[str, Any] = {
    "text": _text,
    "int": lambda text, _: int(text),
    "float": lambda text, _: float(text),
    "bool": lambda text, _: text.strip().lower() in ("true", "1"),
    "json": _json,
    "xml-inline": _xml,
    "kv-lines": _lines,
    "python-call-list": _python_calls,
}
