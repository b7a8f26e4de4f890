"""Reads what a user supplies as text: a template, a schema, a prompt on stdin, or a file of prompts."""

import codecs
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runtime_loader.errors import MpkcError, UsageError
from runtime_loader.support.files import parse_json
from runtime_loader.text.media import media_refusal

MAX_PIPED_BYTES = 64 << 20

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_WHITESPACE = re.compile(r"\s*")
_JSON_FORMS = 'Each prompt is a JSON string, or an object with only a "prompt" string.'


@dataclass(frozen=True)
class Prompt:
    text: str
    where: str | None = None
    """The prompt's file and its place there, for messages."""

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except MpkcError as error:
            if self.where is None:
                raise
            raise type(error)(f"{self.where}: {error.message}") from None


def decode_text(data: bytes, where: str) -> str:
    """Decodes UTF-8, or what a byte-order mark says. Every line ending becomes a line feed."""
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        raise UsageError(f"{where} is not UTF-8 text. Save or convert it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_standard_input(read: Callable[[int], bytes]) -> str:
    """Reads one prompt. A pipe may never end, so it is read only up to a limit."""
    if len(data := read(MAX_PIPED_BYTES + 1)) > MAX_PIPED_BYTES:
        raise MpkcError(
            f"The prompt on standard input is longer than the limit of {MAX_PIPED_BYTES >> 20} MiB. Shorten it."
        )
    return decode_text(data, "Standard input")


def read_schema(path: Path) -> dict[str, Any]:
    where = repr(str(path))
    try:
        return parse_json(decode_text(path.read_bytes(), where).encode(), where)
    except MpkcError as error:
        raise UsageError(error.message) from None


def read_prompts(path: Path) -> list[Prompt]:
    """A file has one prompt a line, or JSON if its name says so. Blank lines are skipped."""
    where = repr(str(path))
    text = decode_text(path.read_bytes(), where)
    if path.suffix.lower() in _JSON_SUFFIXES:
        prompts = _json_prompts(text, where)
    else:
        lines = enumerate(text.split("\n"), 1)
        prompts = [Prompt(line.strip(), f"{where}, line {number}") for number, line in lines if line.strip()]
    if not prompts:
        raise UsageError(f"{where} has no prompts. Write one on each line.")
    return prompts


def _json_prompts(text: str, where: str) -> list[Prompt]:
    """Reads any number of JSON values, however they are laid out. An array stands for its items."""
    values: list[object] = []
    decoder, position = json.JSONDecoder(), 0
    while (position := _skip_whitespace(text, position)) < len(text):
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise UsageError(f"{where}, line {error.lineno}, is not valid JSON: {error.msg}. {_JSON_FORMS}") from None
        except (ValueError, RecursionError):  # Python refuses a number of thousands of digits, and deep nesting.
            line = text.count("\n", 0, position) + 1
            raise UsageError(f"{where}, line {line}, starts a value that is not a prompt. {_JSON_FORMS}") from None
        values += value if isinstance(value, list) else [value]
    return [_json_prompt(value, f"{where}, prompt {number}") for number, value in enumerate(values, 1)]


def _json_prompt(value: object, where: str) -> Prompt:
    match value:
        case dict() if refusal := media_refusal(value):
            raise UsageError(f"{where}, {refusal}.")
        case str(text):
            return Prompt(text, where)
        case {"prompt": str(text), **others} if not others:
            return Prompt(text, where)
        case {"prompt": str(), **others}:
            raise UsageError(f"{where}, has the key {next(iter(others))!r}, which would be ignored. {_JSON_FORMS}")
    raise UsageError(f"{where}, is not a prompt. {_JSON_FORMS}")


def _skip_whitespace(text: str, position: int) -> int:
    match = _WHITESPACE.match(text, position)
    assert match is not None, "the pattern matches the empty string"
    return match.end()
