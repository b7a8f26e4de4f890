"""Harmony, in which an answer is a row of messages, and each one's header says what it is."""

import base64
import os
import re
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, NamedTuple, Self

from runtime_loader.markup.argument_rules import ArgumentRules
from runtime_loader.markup.cursor import Mismatch, Reading, Sink
from runtime_loader.markup.formats import JSON
from runtime_loader.markup.grammar import Demand
from runtime_loader.markup.lark import Lark, either
from runtime_loader.markup.parser import Parser
from runtime_loader.markup.parts import Json
from runtime_loader.markup.values import ValueReader
from runtime_loader.text.grammar import literal
from runtime_loader.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from openai_harmony import HarmonyEncoding

START, CHANNEL, CONSTRAIN, MESSAGE, END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
_LAST_ENDS = ("<|call|>", "<|return|>")
_ENDS = (END, START, *_LAST_ENDS)
TAGS = (CHANNEL, CONSTRAIN, MESSAGE, *_ENDS)
TURN = f"{START}assistant"

_FUNCTIONS = "functions."
RANKS = 199_998
"""How many tokens o200k_base has. Harmony's special tokens follow them."""
FOLDER_VARIABLE = "TIKTOKEN_ENCODINGS_BASE"
_environment_lock = threading.Lock()


class Header(NamedTuple):
    channel: str | None
    recipient: str | None


@dataclass(frozen=True)
class Headers:
    """Reads headers with openai-harmony, which takes only its own vocabulary and only well-formed headers.

    Models also write others, such as one that names its channel twice. Those are read by their first two fields.
    """

    encoding: "HarmonyEncoding | None"

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> Self:
        return cls(_load_encoding(tokenizer.token_bytes) if tokenizer.token_bytes(RANKS) else None)

    def read(self, text: str) -> Header:
        """`text` lies between the author and the message's body."""
        if self.encoding is not None and text.count(CHANNEL) == 1:
            from openai_harmony import HarmonyError, Role

            tokens = self.encoding.encode(text + MESSAGE + END, allowed_special=set(TAGS), disallowed_special=())
            with suppress(HarmonyError):
                message = self.encoding.parse_messages_from_completion_tokens(tokens, Role.ASSISTANT)[0]
                # The library takes a lone content type, as in `final <|constrain|>json`, for the recipient.
                return Header(message.channel, message.recipient if "to=" in text else None)
        channel, recipient = (re.search(rf"{mark}([^\s<]+)", text) for mark in (re.escape(CHANNEL), "to="))
        return Header(channel[1] if channel else None, recipient[1] if recipient else None)


def _load_encoding(token_bytes: Callable[[int], bytes]) -> "HarmonyEncoding | None":
    """The library downloads its vocabulary unless the variable names a folder. The checkpoint has the same tokens."""
    from openai_harmony import HarmonyEncodingName, HarmonyError, load_harmony_encoding

    lines = (b"%s %d\n" % (base64.b64encode(token_bytes(rank)), rank) for rank in range(RANKS))
    with TemporaryDirectory(prefix="mpkc-harmony-") as folder, _environment_lock:
        Path(folder, "o200k_base.tiktoken").write_bytes(b"".join(lines))
        before, os.environ[FOLDER_VARIABLE] = os.environ.get(FOLDER_VARIABLE), folder
        try:
            return load_harmony_encoding(HarmonyEncodingName.HARMONY_GPT_OSS)
        except HarmonyError:  # The file's hash differs, so this is another vocabulary.
            return None
        finally:
            if before is None:
                del os.environ[FOLDER_VARIABLE]
            else:
                os.environ[FOLDER_VARIABLE] = before


def open_header(prompt_text: str) -> str | None:
    """The header of a message whose body the prompt has begun."""
    header, tag, _ = prompt_text.rpartition(TURN)[2].partition(MESSAGE)
    return header if tag else None


class HarmonyParser(Parser):
    """The analysis channel is reasoning. So is a message to a tool that the request doesn't offer, such as `python`."""

    def __init__(self, headers: Headers, prompt_text: str, tools: Sequence[Json], one_call: bool) -> None:
        super().__init__(tools, one_call)
        self._headers, self._open_header = headers, open_header(prompt_text)

    def _read(self) -> Reading[None]:
        cursor = self._cursor
        if self._open_header is not None:
            yield from self._body(self._headers.read(self._open_header))
        while not self.is_complete and not (yield from cursor.is_at_end()):
            pieces: list[str] = []
            tag = yield from cursor.until([MESSAGE, *_ENDS], pieces.append)
            yield from cursor.take(tag or "")
            text = "".join(pieces)
            if tag == MESSAGE:
                yield from self._body(self._headers.read(text))
            elif text.strip() and CHANNEL not in text and not text.lstrip().startswith("to="):
                self._content.write_now(text)  # The model wrote no header at all.
            if tag == START:
                yield from cursor.take("assistant")
            self.is_complete |= tag in _LAST_ENDS

    def _body(self, header: Header) -> Reading[None]:
        recipient = header.recipient or ""
        if self._schemas and (recipient.startswith(_FUNCTIONS) or recipient in self._schemas):
            yield from self._call(recipient.removeprefix(_FUNCTIONS))
            return
        is_private = header.channel == "analysis" or recipient not in ("", "all", "user")
        text = self._reasoning if is_private else self._content
        if text.has_begun:
            text.write("\n")
        yield from self._rest(text.write_now)

    def _call(self, name: str) -> Reading[None]:
        self._begin_call(name)
        yield from self._cursor.spaces()
        is_empty = (yield from self._cursor.peek(*_ENDS)) or (yield from self._cursor.is_at_end())
        if is_empty and not self._is_cut_off:
            self._write_arguments("{}")
        try:
            yield from self._cursor.expect("{")
            yield from ValueReader(self._cursor).members(self._write_arguments, ":", "}")
            yield from self._cursor.spaces()
        except Mismatch:
            yield from self._rest(self._write_arguments)
        else:
            yield from self._rest(self._content.write_now)
        self.is_complete = self._one_call and not self._is_cut_off

    def _rest(self, sink: Sink) -> Reading[None]:
        yield from self._cursor.until(_ENDS, sink)


def harmony_rule(lark: Lark, demand: Demand, headers: Headers, prompt_text: str) -> str:
    """A turn has one call at most, since the token that ends a call ends the turn."""
    words, free = lark.words, lark.text(_ENDS)
    content = demand.content or free
    to_next = f"{lark.text_before(END, _ENDS)} {words([START, 'assistant'])}"
    body = lark.rule(f'((" " | " "? {words([CONSTRAIN])}) "json")? {words([MESSAGE])}')
    last = [] if demand.needs_call else [f"{words([CHANNEL, 'final'])} {body} {content}"]
    commentary = words([CHANNEL, "commentary"])
    for name, schema in demand.tools.items():
        recipient, arguments = literal(f" to={_FUNCTIONS}{name}"), ArgumentRules(lark, name, schema).bracketed(JSON)
        last.append(f"({commentary} {recipient} | {recipient} {commentary}) {body} {arguments}")
    thought = f"({words([CHANNEL, 'analysis', MESSAGE])} {to_next})?"
    is_free = demand.content is None and not demand.needs_call
    preamble = f"({commentary} {words([MESSAGE])} {to_next})?" if is_free else ""
    if (header := open_header(prompt_text)) is None:
        return f"{thought} {preamble} {either(last)}"
    if headers.read(header).channel == "final" and not demand.needs_call:
        return content
    return f"{to_next} {either(last)}"
