"""Checks a prompt against the model that it is for."""

import operator
from collections.abc import Iterable, Sized
from itertools import islice

from runtime_loader.artifact.manifest import ModelInfo
from runtime_loader.errors import MpkcError, UsageError, option


class PromptTooLong(MpkcError):
    @classmethod
    def of(cls, tokens: int | None, positions: int) -> "PromptTooLong":
        """`tokens` is None if they were not counted to the end."""
        room = ", which leaves no room for a new one" if tokens == positions else ""
        return cls(
            f"The prompt has {tokens or f'more than {positions}'} tokens and the artifact is built for {positions} "
            f"positions{room}. Shorten it, or build with a larger {option('max_seq_len')}."
        )


def check_prompt(model: ModelInfo, prompt: Iterable[int], new_tokens: int) -> list[int]:
    """Reads no further than the context reaches."""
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
