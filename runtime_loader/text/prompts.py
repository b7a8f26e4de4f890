"""A prompt's token ids: encoded within a context's worth of work, and checked against the model."""

import operator
import re
import secrets
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sized
from contextlib import suppress
from itertools import islice
from numbers import Integral
from typing import TYPE_CHECKING

from runtime_loader.artifact.manifest import ModelInfo
from runtime_loader.errors import MpkcError, UsageError, option
from runtime_loader.text.control_tokens import ChatText, any_of

if TYPE_CHECKING:
    import tokenizers

MAX_STOP_TOKENS = 256

_CHUNK_CHARACTERS = 8192
_CUT_TOKENS = 1024
"""More tokens than a text's last words can gain by being cut short."""


class PromptTooLong(MpkcError):
    @classmethod
    def of(cls, tokens: int | None, positions: int) -> "PromptTooLong":
        """`tokens` is None if the prompt was not counted to its end."""
        room = ", which leaves no room for a new one" if tokens == positions else ""
        return cls(
            f"The prompt has {tokens or f'more than {positions}'} tokens and the artifact is built for {positions} "
            f"positions{room}. Shorten it, or build with a larger {option('max_seq_len')}."
        )


def check_prompt(model: ModelInfo, prompt: Iterable[int], new_tokens: int) -> list[int]:
    """The prompt as a list of valid token ids. An iterator is read no further than the context reaches."""
    try:
        head = islice(prompt, model.max_seq_len + 1)
        tokens = None if isinstance(prompt, bytes) else [operator.index(token) for token in head]
    except TypeError:
        tokens = None
    if tokens is None:
        raise UsageError("A prompt is a list of token ids. Encode text with the model's tokenizer first.")
    if not tokens:
        raise UsageError("The prompt has no tokens. Give at least one.")
    if len(tokens) + new_tokens > model.max_seq_len:
        counted = len(tokens) if len(tokens) <= model.max_seq_len else None
        raise PromptTooLong.of(len(prompt) if isinstance(prompt, Sized) else counted, model.max_seq_len)
    if strays := [token for token in tokens if not 0 <= token < model.vocab_size]:
        raise UsageError(f"Token {strays[0]} is not in the model's vocabulary of {model.vocab_size}.")
    return tokens


def check_token_ids(model: ModelInfo, keyword: str, given: Iterable[int], limit: int) -> list[int]:
    tokens, size = list(given) if isinstance(given, Iterable) else [given], model.vocab_size
    if len(tokens) > limit:
        raise UsageError(f"{option(keyword)} has {len(tokens)} tokens, and the limit is {limit}.")
    for token in tokens:
        if not isinstance(token, Integral) or not 0 <= int(token) < size:
            raise UsageError(f"{option(keyword)} has {token!r}, and the model's token ids are 0 to {size - 1}.")
    return list(map(int, tokens))


class Encoder:
    """Encodes text, but gives up once a prefix of it is well past `max_tokens`. Callers check the exact count."""

    def __init__(self, backend: "tokenizers.Tokenizer", max_tokens: int | None) -> None:
        self.backend, self.max_tokens = backend, max_tokens
        added = backend.get_added_tokens_decoder().values()
        self._cut_tokens = _CUT_TOKENS + max((len(token.content.encode()) for token in added), default=0)
        self._stripped_space = re.compile(rf"\s*+{any_of(token.content for token in added if token.lstrip)}")

    def encode(self, text: str, add_special_tokens: bool = False) -> "tokenizers.Encoding":
        _require_unicode(text)
        if self.max_tokens is not None:
            self._refuse_excess(text, self.max_tokens)
        return self._run(text, add_special_tokens)

    def _refuse_excess(self, text: str, max_tokens: int) -> None:
        """The counts of chunks only say where to look, since a cut at a chunk's start can change all its tokens."""
        excess = next_look = max_tokens + self._cut_tokens
        estimate = 0
        for end in range(_CHUNK_CHARACTERS, len(text), _CHUNK_CHARACTERS):
            estimate += len(self._run(text[end - _CHUNK_CHARACTERS : end]))
            if estimate > next_look:
                prefix = text[:end].rstrip() if self._stripped_space.match(text, end) else text[:end]
                if len(self._run(prefix)) > excess:
                    raise PromptTooLong.of(None, max_tokens)
                next_look *= 2

    def _run(self, text: str, add_special_tokens: bool = False) -> "tokenizers.Encoding":
        try:
            # Unlike `encode`, this lets other threads run, so a long prompt does not freeze a server.
            return self.backend.encode_batch([text], add_special_tokens=add_special_tokens)[0]
        except Exception as error:  # The library raises the base class.
            raise MpkcError(f"The tokenizer can't encode the prompt ({error}). Check its tokenizer.json.") from error


class ChatEncoder:
    """Encodes a conversation so that only the template's own `control` tokens get their ids.

    Where other text spells one, a second tokenizer takes over. It shares the first one's vocabulary, and knows the
    control tokens only by secret aliases. Encoding the stretches between them one by one would not do: tokenizers
    treat the start of a text specially.
    """

    def __init__(self, encoder: Encoder, control: Mapping[int, "tokenizers.AddedToken"]) -> None:
        from tokenizers import AddedToken, Tokenizer

        self._encoder, self._control = encoder, control
        secret, backend = secrets.token_hex(16), encoder.backend
        self._aliases = {token_id: f"\ue000{secret}{token_id};" for token_id in control}
        added = backend.get_added_tokens_decoder() | {
            token_id: AddedToken(self._aliases[token_id], lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
            for token_id, token in control.items()
        }
        second = Tokenizer(backend.model)
        second.normalizer, second.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        second.add_tokens(list(added.values()))
        self._second = Encoder(second, encoder.max_tokens)
        # A SentencePiece vocabulary lists control tokens among its pieces, so the second tokenizer can still find them.
        model, unknown = backend.model, _unknown_id(backend.model)
        pieces = {model.token_to_id(token.content): token.content for token in control.values()}
        self._first_ids = {
            **{piece: _spelled_out(model, text) for piece, text in pieces.items() if piece not in (None, unknown)},
            **{second.token_to_id(token.content): [token_id] for token_id, token in added.items()},
        }

    def encode(self, chat: ChatText) -> list[int]:
        encoding = self._encoder.encode(chat)
        ids: list[int] = encoding.ids
        offsets = encoding.offsets
        found = [(token, *offsets[index]) for index, token in enumerate(ids) if token in self._control]
        marked = [
            (token, start, end)
            for token, start, end in found
            if bisect_left(chat.marks, start) < bisect_left(chat.marks, end)
        ]
        if len(marked) == len(found):
            return ids
        parts, position = [], 0
        for token, start, end in marked:
            parts += [chat[position:start], self._aliases[token]]
            position = end
        return self._encode_aliased("".join(parts) + chat[position:])

    def _encode_aliased(self, text: str) -> list[int]:
        return [first for token in self._second.encode(text).ids for first in self._first_ids.get(token, [token])]


def _spelled_out(model: "tokenizers.models.Model", spelling: str) -> list[int]:
    return [piece.id for character in spelling for piece in model.tokenize(character)]


def _unknown_id(model: "tokenizers.models.Model") -> int | None:
    """The id that stands for text outside the vocabulary, found by asking for a code point that is no character."""
    with suppress(Exception):  # The library raises the base class if the vocabulary has no such id.
        return int(model.tokenize("\U0010ffff")[0].id)
    return None


def _require_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UsageError(
            f"The prompt is not valid Unicode: it has the lone surrogate {text[error.start]!r}. "
            "Give it in UTF-8, and check the encoding of the terminal or file that it came from."
        ) from error
