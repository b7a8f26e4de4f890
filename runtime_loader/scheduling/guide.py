"""Follows a sequence through its grammar, and says which tokens may come next.

A mask has a bit for each token, from the lowest bit of its first word on. A token whose bit is 0 is not chosen.
"""

import os
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain, takewhile

import numpy as np
from llguidance import LLExecutor, LLMatcher
from numpy.typing import NDArray

from runtime_loader.errors import UsageError

_MOST_THREADS = 16


def mask_threads() -> int:
    return min(_MOST_THREADS, len(os.sched_getaffinity(0)))


@dataclass(eq=False)
class Grammar:
    """Any number of requests may use it."""

    matchers: deque[LLMatcher]
    """The copies of one matcher share its lexer, and take turns at that. So there are several, for as many threads."""
    vocab_size: int
    end_tokens: tuple[int, ...]
    mask_words: int
    """Enough for the model's vocabulary and for the tokenizer's."""
    has_failed: bool = False
    """A lexer that has run into its limit on states fails every later copy too."""


class Guide:
    """One sequence's place in a grammar. A grammar that is complete, or has failed, allows only its end tokens."""

    def __init__(self, grammar: Grammar, prompt_length: int) -> None:
        grammar.matchers.rotate()
        original = grammar.matchers[0]
        self.grammar, self.matcher, self.lexer, self._length = (
            grammar,
            original.deep_copy(),
            id(original),
            prompt_length,
        )

    @property
    def error(self) -> UsageError | None:
        if not self.matcher.is_error():
            return None
        self.grammar.has_failed = True
        return UsageError(f"The grammar could not be followed to its end: {self.matcher.get_error().splitlines()[0]}")

    def follow(self, token_ids: Sequence[int], known: int) -> None:
        """Takes those of the sequence's known tokens that it has not seen, or gives back those that were cut off."""
        if self._length > known:
            self.matcher.rollback(self._length - known)
            self._length = known
        self.take(token_ids[self._length : known])

    def take(self, tokens: Sequence[int]) -> None:
        for token in takewhile(lambda token: token not in self.grammar.end_tokens, tokens):
            self.matcher.consume_token(token)
            self._length += 1


def fill_masks(guides: Sequence[Guide], drafts: Sequence[Sequence[int]], masks: NDArray[np.int32]) -> None:
    """Each guide gets a row for its next token, and one for the token after each of its drafts.

    The rows after a draft that the grammar forbids mean nothing: that draft can't be accepted.
    """
    by_lexer, row = defaultdict(list), 0
    for guide, own in zip(guides, drafts, strict=True):
        by_lexer[guide.lexer].append((guide.matcher, row, list(own)))
        row += 1 + len(own)
    jobs = list(chain(*by_lexer.values()))  # A thread takes neighbours.
    assert masks.flags.c_contiguous and len(masks) == row
    executor, memory = _executor(os.getpid()), (masks.ctypes.data, masks[0].nbytes, row)
    if plain := [(matcher, first) for matcher, first, own in jobs if not own]:
        executor.unsafe_compute_mask_ptr(plain, *memory)
    if drafted := [job for job in jobs if job[2]]:
        executor.unsafe_compute_mask_ptr_with_draft_token(drafted, *memory)


def allowed_tokens(guide: Guide, tokens: Sequence[int], drafts: Sequence[int]) -> NDArray[np.bool_]:
    """[row, token], for a backend that samples on the host. `tokens` are all those that are known."""
    guide.follow(tokens, len(tokens))
    masks = np.zeros((1 + len(drafts), guide.grammar.mask_words), np.int32)
    fill_masks([guide], [drafts], masks)
    return np.unpackbits(masks.view(np.uint8), axis=1, bitorder="little").astype(np.bool_)


@cache
def _executor(process: int) -> LLExecutor:
    """A forked child lacks its parent's threads."""
    return LLExecutor(mask_threads())
