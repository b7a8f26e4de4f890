"""The tokens that a checkpoint's configs name: those that they add to tokenizer.json, and those that end an answer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from runtime_loader.checkpoint import Checkpoint
from runtime_loader.errors import MpkcError
from runtime_loader.text.files import (
    GENERATION_CONFIG,
    MODEL_CONFIG,
    SPECIAL_TOKENS_MAP,
    TOKENIZER,
    TOKENIZER_CONFIG,
    config_levels,
    convention_for,
)

if TYPE_CHECKING:
    import tokenizers

Token = dict[str, Any]
"""The keyword arguments of a `tokenizers.AddedToken`."""

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True)
class DeclaredTokens:
    """`named` tokens have a role, such as "bos_token". They and `unnamed` are special; `added` ones say if they are."""

    added: dict[int, Token]
    named: dict[str, Token]
    unnamed: list[Token]
    chat_control: list[str]
    """Added tokens that only a chat template may write, though they need not be special."""

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        config = checkpoint.read_json(TOKENIZER_CONFIG) or {}
        defaults = convention_for(checkpoint, config).default_tokens
        # transformers reads the older file only if the config doesn't list the added tokens itself.
        older = None if "added_tokens_decoder" in config else checkpoint.read_json(SPECIAL_TOKENS_MAP)
        try:
            return cls._from_config({**defaults, **config, **(older or {})})
        except (AttributeError, TypeError, ValueError) as error:
            raise MpkcError(
                f"The special tokens of {checkpoint.source} are malformed ({error}). "
                f"Correct {TOKENIZER_CONFIG} and {SPECIAL_TOKENS_MAP}, or fetch them again."
            ) from error

    @classmethod
    def _from_config(cls, config: Mapping[str, Any]) -> Self:
        by_id = sorted((config.get("added_tokens_decoder") or {}).items(), key=lambda item: int(item[0]))
        extras = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
        roles = {key: value for key, value in config.items() if key.endswith("_token")}
        if isinstance(extras, dict):
            roles, extras = roles | extras, config.get("additional_special_tokens") or []
        return cls(
            added={int(token_id): _token(value) for token_id, value in by_id},
            named={role: _token(value) for role, value in roles.items() if isinstance(value, str | dict)},
            unnamed=[_token(value) for value in extras],
            chat_control=[_token(value)["content"] for value in config.get("chat_control_tokens") or []],
        )

    def template_variables(self) -> dict[str, str]:
        return {role: token["content"] for role, token in self.named.items()}

    def register(self, backend: "tokenizers.Tokenizer") -> None:
        from tokenizers import AddedToken

        backend.add_tokens([AddedToken(**token) for token in self.added.values()])
        known = {token.content for token in backend.get_added_tokens_decoder().values()}
        special: list[Token] = [token | {"special": True} for token in (*self.named.values(), *self.unnamed)]
        backend.add_tokens([AddedToken(**token) for token in special if token["content"] not in known])


def end_token_ids(checkpoint: Checkpoint) -> tuple[int, ...]:
    """The tokens that end an answer: those of the generation config and the model's config, and the `eos_token`.

    A model that was tuned from a base model often names the token that ends its turn only in its tokenizer.
    """
    ids = [
        token_id
        for name in (GENERATION_CONFIG, MODEL_CONFIG)
        for level in config_levels(checkpoint, name)
        for token_id in _end_tokens(level.get("eos_token_id"), checkpoint.source.describe_file(name))
    ]
    return tuple(dict.fromkeys(ids + _tokenizer_end_tokens(checkpoint)))


def _end_tokens(value: Any, where: str) -> list[int]:
    if value is None:
        return []
    ids = value if isinstance(value, list) else [value]
    if not all(type(token_id) is int for token_id in ids):
        raise MpkcError(f"eos_token_id is {value!r} in {where}. Make it a token id or a list of token ids.")
    return [token_id for token_id in ids if token_id >= 0]  # Some checkpoints write -1 for none.


def _tokenizer_end_tokens(checkpoint: Checkpoint) -> list[int]:
    """Reads the id of `eos_token` from the files, since building a large tokenizer would hold up the first request."""
    declared = DeclaredTokens.from_checkpoint(checkpoint)
    if (name := declared.template_variables().get("eos_token")) is None:
        return []
    if ids := [token_id for token_id, token in declared.added.items() if token["content"] == name]:
        return ids
    match checkpoint.read_json(TOKENIZER):
        case {"added_tokens": [*added], "model": {"vocab": dict() | list() as vocabulary}}:
            entries = [(token.get("content"), token.get("id")) for token in added if isinstance(token, dict)]
            if isinstance(vocabulary, dict):
                entries.append((name, vocabulary.get(name)))
            else:  # Unigram lists each piece with its score.
                entries += [(piece[0], token_id) for token_id, piece in enumerate(vocabulary)]
            return [token_id for content, token_id in entries if content == name and type(token_id) is int][:1]
    return []


def _token(value: object) -> Token:
    match value:
        case str():
            return {"content": value}
        case {"content": str(content), **rest} if all(isinstance(rest.get(flag, False), bool) for flag in _FLAGS):
            return {"content": content} | {flag: rest[flag] for flag in _FLAGS if flag in rest}
    raise ValueError(f"{value!r} is not a token")
