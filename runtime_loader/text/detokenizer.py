"""Decodes tokens as they arrive, in chunks that join to the text of decoding them all at once."""

import re
from collections.abc import Callable, Sequence
from itertools import islice

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 4  # A UTF-8 character has at most four bytes, and a token has at least one.
_PROMPT_TOKENS = 256
"""How much of a prompt is context. It covers the run of fallback bytes that the prompt may end with."""

FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
SPACE_MARK = "\N{LOWER ONE EIGHTH BLOCK}"

# A byte-level vocabulary spells the printable bytes as themselves, and the others as the characters from U+0100 on.
_PRINTABLE = (*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100))
_UNPRINTABLE = tuple(byte for byte in range(256) if byte not in _PRINTABLE)
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + n): byte for n, byte in enumerate(_UNPRINTABLE)}


class TextStream:
    """The incremental decoder that `Tokenizer.stream` returns.

    A token's text depends on those before it: it may complete a character, and a decoder may strip the first space.
    So new tokens are decoded behind a few earlier ones, and the chunk is what they add. Two things are held back:

    - A replacement character at the end, which may be the start of a character.
    - A run of fallback bytes, because one invalid byte turns the whole run into replacement characters.

    The earlier tokens are at first the prompt's. A character that it only begins is part of the first chunk.
    """

    _context: list[int]
    _pending: list[int]
    _sent: list[str]
    """The context's text that the reader has. If that may end inside a character, the texts without it follow."""

    def __init__(
        self, decode: Callable[[Sequence[int]], str], visible_token: Callable[[int], str | None], prompt: Sequence[int]
    ) -> None:
        self._decode = decode
        self._visible_token = visible_token
        self._continue_after(prompt)

    def push(self, token_id: int) -> str:
        """The text that this token settles, which may be none."""
        if not self._visible_token(token_id):
            return ""
        self._pending.append(token_id)
        if self._is_fallback_byte(token_id):
            return ""
        text = self._decode(self._context + self._pending)
        if text == self._sent[0] and len(self._pending) < _CONTEXT_TOKENS:
            return ""  # The prompt's last character may still be open.
        chunk = self._unsent_part(text).removesuffix(_REPLACEMENT)
        self._context, self._pending = (self._context + self._pending)[-_CONTEXT_TOKENS:], []
        self._sent = [self._decode(self._context).removesuffix(_REPLACEMENT)]
        return chunk

    def flush(self) -> str:
        """The text that was held back. Further tokens continue it."""
        tokens = self._context + self._pending
        chunk = self._unsent_part(self._decode(tokens))
        self._continue_after(tokens)
        return chunk

    def _continue_after(self, tokens: Sequence[int]) -> None:
        """The context starts with a character, since a run of fallback bytes that starts inside one is invalid."""
        context = list(islice(filter(self._visible_token, reversed(tokens)), _PROMPT_TOKENS))[::-1]
        if len(context) == _PROMPT_TOKENS:
            starts = (index for index in range(_CONTEXT_TOKENS) if not self._is_later_byte(context[index]))
            context = context[next(starts, 0) :]
        self._context, self._pending = context, []
        self._sent = [self._decode(self._context)]
        if self._sent[0].endswith(_REPLACEMENT):
            shorter = (self._decode(self._context[:-count]) for count in range(1, _CONTEXT_TOKENS))
            self._sent += [self._sent[0][:-1], *shorter]

    def _unsent_part(self, text: str) -> str:
        for sent in self._sent:
            if text.startswith(sent):
                return text[len(sent) :]
        return self._decode(self._pending)  # An invalid byte spoilt a run that the prompt began. Its text stays.

    def _is_fallback_byte(self, token_id: int) -> bool:
        return bool(FALLBACK_BYTE.fullmatch(self._visible_token(token_id) or ""))

    def _is_later_byte(self, token_id: int) -> bool:
        """Whether the token is a fallback byte that continues a character."""
        match = FALLBACK_BYTE.fullmatch(self._visible_token(token_id) or "")
        return match is not None and int(match[1], 16) & 0xC0 == 0x80


def piece_bytes(piece: str, byte_level: bool) -> bytes:
    """The bytes behind a vocabulary entry, which need not be whole characters."""
    if byte_level:
        return bytes(map(_BYTE_OF.__getitem__, piece)) if _BYTE_OF.keys() >= set(piece) else piece.encode()
    if fallback := FALLBACK_BYTE.fullmatch(piece):
        return bytes.fromhex(fallback[1])
    return piece.replace(SPACE_MARK, " ").encode()
