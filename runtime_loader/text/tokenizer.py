"""Prompts and conversations to token ids, and token ids to text."""

import json
import operator
import re
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from runtime_loader.checkpoint import Checkpoint
from runtime_loader.errors import MpkcError, UsageError, option
from runtime_loader.support.files import parse_json, refuse_lfs_pointer
from runtime_loader.text.control_tokens import TAGS, ChatText, Marker
from runtime_loader.text.detokenizer import TextStream, piece_bytes
from runtime_loader.text.files import TOKENIZER, TOKENIZER_CONFIG, Json, convention_for, has_byte_level
from runtime_loader.text.prompts import ChatEncoder, Encoder
from runtime_loader.text.special_tokens import DeclaredTokens
from runtime_loader.text.template import ChatTemplate, Message, NoTemplate, TemplateError, find_chat_template

if TYPE_CHECKING:
    import tokenizers


_ID_LIMIT = 2**32  # The tokenizers library holds ids in 32 bits.
_PUNCTUATION = re.compile(r"[^\w\s]")


@dataclass(frozen=True, eq=False)
class Tokenizer:
    """`encode` and `decode` are public."""

    _backend: "tokenizers.Tokenizer"
    _template: ChatTemplate | None
    _declared: DeclaredTokens
    _max_tokens: int | None = None
    _allow_special_tokens: bool = False
    _template_variables: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        config = checkpoint.read_json(TOKENIZER_CONFIG) or {}
        backend = _load_backend(checkpoint, config)
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = bool(config.get("split_special_tokens"))

        declared = DeclaredTokens.from_checkpoint(checkpoint)
        declared.register(backend)
        return cls(backend, find_chat_template(checkpoint, config, declared.template_variables()), declared)

    def with_chat_template(self, text: str) -> Self:
        """A tokenizer that renders conversations with this Jinja source."""
        template = ChatTemplate({"default": text}, self._declared.template_variables(), "--chat-template")
        return replace(self, _template=template)

    def with_template_variables(self, variables: Mapping[str, Any]) -> Self:
        """A tokenizer whose template has these defaults, which are trusted as the template is."""
        return replace(self, _template_variables=variables)

    def for_prompts(self, max_tokens: int, allow_special_tokens: bool) -> Self:
        """A tokenizer that gives up on text far past `max_tokens`, and that may let messages spell special tokens."""
        return replace(self, _max_tokens=max_tokens, _allow_special_tokens=allow_special_tokens)

    @property
    def has_chat_template(self) -> bool:
        return self._template is not None

    @cached_property
    def special_names(self) -> dict[int, str]:
        """The tokens that decoding leaves out."""
        return {token_id: token.content for token_id, token in self._added_tokens.items() if token.special}

    def vocabulary(self) -> dict[str, int]:
        return dict(self._backend.get_vocab())

    def definition(self) -> str:
        """As in tokenizer.json, with the tokens that other files declare."""
        return str(self._backend.to_str())

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """As transformers' `encode`. The text may spell special tokens."""
        if not isinstance(text, str):
            raise UsageError(f"Only a string can be encoded, not {reprlib.repr(text)}.")
        return list(self._encoder.encode(text, add_special_tokens).ids)

    def encode_raw(self, text: str) -> list[int]:
        """The text's ids, and those that the tokenizer adds, such as a BOS. The text may spell special tokens."""
        return self.encode(text)

    def render_chat(self, messages: Sequence[Message], /, **template_kwargs: Any) -> ChatText:
        """The conversation and the opening of the assistant's turn. The keywords, such as `tools`, go to Jinja."""
        return self._marking_template.render(messages, **template_kwargs)

    def render_unfinished_chat(self, messages: Sequence[Message], /, **template_kwargs: Any) -> ChatText:
        """The conversation with its last turn still open."""
        return self._marking_template.render_unfinished(messages, **template_kwargs)

    def encode_rendered(self, chat: ChatText) -> list[int]:
        """Only the template adds a BOS, or any other special token."""
        return self._chat_encoder.encode(chat)

    def encode_chat(self, messages: Sequence[Message], /, **template_kwargs: Any) -> list[int]:
        return self.encode_rendered(self.render_chat(messages, **template_kwargs))

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool = True) -> str:
        """Leaves out ids that the tokenizer lacks: a model's vocabulary is often padded."""
        try:
            tokens = list(map(operator.index, ids))
        except TypeError:
            raise UsageError(f"Only a list of token ids can be decoded, not {reprlib.repr(ids)}.") from None
        shown = () if skip_special_tokens else self.special_names
        visible_ids = [token for token in tokens if self._visible_token(token) or token in shown]
        text: str = self._backend.decode(visible_ids, skip_special_tokens=False)
        return text

    def token_bytes(self, token_id: int) -> bytes:
        """What one token stands for: a special token's name, and nothing for an id that the tokenizer lacks."""
        if token_id in self._added_tokens:
            return str(self._added_tokens[token_id].content).encode()
        return piece_bytes(self._visible_token(token_id) or "", self._is_byte_level)

    def stream(self, after: Sequence[int] = ()) -> TextStream:
        """An incremental decoder, whose text continues that of the tokens in `after`."""
        return TextStream(self.decode, self._visible_token, after)

    @cached_property
    def _added_tokens(self) -> "dict[int, tokenizers.AddedToken]":
        return dict(self._backend.get_added_tokens_decoder())

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self._backend, self._max_tokens)

    @cached_property
    def _chat_encoder(self) -> ChatEncoder:
        return ChatEncoder(self._encoder, self._control_tokens)

    @cached_property
    def _marking_template(self) -> ChatTemplate:
        if self._template is None:
            raise NoTemplate.new()
        marker = Marker({token.content for token in self._control_tokens.values()})
        return replace(
            self._template, marker=marker, max_tokens=self._max_tokens, own_variables=self._template_variables
        )

    @cached_property
    def _control_tokens(self) -> "dict[int, tokenizers.AddedToken]":
        """The tokens that only the template may write.

        Some checkpoints don't mark as special the tokens that frame turns, so those of a plain conversation count too.
        Other added tokens are vocabulary: runs of white space, and tags that system messages tell the model to use.
        """
        if self._allow_special_tokens or self._template is None:
            return {}
        named, frame = {*self._declared.template_variables().values(), *self._declared.chat_control}, ""
        for roles in (["user", "assistant", "user"], ["system", "user"]):
            with suppress(TemplateError):
                frame += self._template.render([{"role": role, "content": "a"} for role in roles])
        return {
            token_id: token
            for token_id, token in self._added_tokens.items()
            if token.special
            or token.content in named
            or (token.content in frame and token.content not in TAGS and _PUNCTUATION.search(token.content))
        }

    @cached_property
    def _is_byte_level(self) -> bool:
        decoder = self._backend.decoder
        return decoder is not None and has_byte_level(json.loads(decoder.__getstate__()))

    def _visible_token(self, token_id: int) -> str | None:
        if token_id in self.special_names or not 0 <= token_id < _ID_LIMIT:
            return None
        token: str | None = self._backend.id_to_token(token_id)
        return token


def _load_backend(checkpoint: Checkpoint, config: Json) -> "tokenizers.Tokenizer":
    import tokenizers

    convention = convention_for(checkpoint, config)
    data = checkpoint.read_bytes(TOKENIZER)
    if data is None:
        raise MpkcError(
            f"There is no {TOKENIZER} in {checkpoint.source}, so text can't be turned into tokens. Use a checkpoint "
            f"that has one ({option('weights')}), or make it with transformers: "
            "AutoTokenizer.from_pretrained(MODEL).save_pretrained(MODEL)."
        )
    where = checkpoint.source.describe_file(TOKENIZER)
    refuse_lfs_pointer(data, where)
    if convention.steps:
        definition = parse_json(data, where)
        data = json.dumps(definition | convention.steps(definition, config)).encode()
    try:
        return tokenizers.Tokenizer.from_str(data.decode(json.detect_encoding(data)))
    except Exception as error:  # The library raises the base class.
        raise MpkcError(
            f"{where} is not a valid tokenizer ({error}). Fetch it again, or upgrade the tokenizers package."
        ) from error
