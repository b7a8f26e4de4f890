"""The words that a launch reads and writes: `Sequence` in context.cuh with its lists, and the results."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from runtime_loader.scheduling.backend import Choice, Row
from runtime_loader.weights.layout import round_up

PENDING = -1
"""A result's first word until the kernel writes it."""
_GIVEN = -2
_IN_PROMPT = 1 << 31

_INTEGERS = (
    *("token", "given", "given_count", "first_position", "pages", "end_tokens", "end_token_count", "counts"),
    *("top_k", "seed_low", "seed_high", "logprobs"),
)
_FLOATS = ("inverse_temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
_SEQUENCE = np.dtype([*((name, "<u4") for name in _INTEGERS), *((name, "<f4") for name in _FLOATS)])


def encode_request(rows: Sequence[Row], vocab_size: int, skipped: int = 0, ahead: int = 0) -> NDArray[np.uint32]:
    """The rows' `token_ids` leave out the first `skipped` positions, and the last `ahead`."""
    sequences = np.zeros(len(rows), _SEQUENCE)
    parts = [sequences.view(np.uint32)]

    def append(words: Sequence[int] | NDArray[np.uint32]) -> int:
        """Returns the offset. Every list is aligned for loads of four words."""
        length = sum(map(len, parts))
        parts.extend([np.zeros(round_up(length, 4) - length, np.uint32), np.asarray(words, np.uint32)])
        return round_up(length, 4)

    for number, row in enumerate(rows):
        sampling, given = row.sampling, row.token_ids[row.cached :]
        seed_high, seed_low = divmod((sampling.seed or 0) % 2**64, 2**32)
        fields = vars(sampling) | {
            "token": given[0],
            "given": append(given),
            "given_count": len(given) + ahead,
            "first_position": skipped + row.cached,
            "pages": append(row.pages),
            "end_tokens": append(row.end_tokens),
            "end_token_count": len(row.end_tokens),
            "counts": append(_counts(row, vocab_size)) if sampling.has_penalties else 0,
            "top_k": sampling.top_k if sampling.top_k < vocab_size else 0,
            "seed_low": seed_low,
            "seed_high": seed_high,
            "logprobs": 0 if sampling.logprobs is None else 1 + sampling.logprobs,
            "inverse_temperature": 0 if sampling.is_greedy else 1 / sampling.temperature,
        }
        sequences[number] = tuple(fields[name] for name in (*_INTEGERS, *_FLOATS))
    return np.concatenate(parts, dtype=np.uint32)


def _counts(row: Row, vocab_size: int) -> NDArray[np.uint32]:
    prompt, output = np.split(np.asarray(row.token_ids), [len(row.token_ids) - row.generated])
    counts = np.bincount(output, minlength=round_up(vocab_size, 4)).astype(np.uint32)
    counts[prompt] |= _IN_PROMPT
    return counts


def result_words(rows: Sequence[Row]) -> int:
    return max((2 + 2 * row.sampling.logprobs for row in rows if row.sampling.logprobs is not None), default=1)


def decode_result(words: NDArray[np.int32], row: Row, vocab_size: int) -> Choice | None:
    if (token := int(words[0])) == _GIVEN:
        return None
    if row.sampling.logprobs is None:
        return Choice(token)
    end = 2 + 2 * min(row.sampling.logprobs, vocab_size)
    logprob, *others = words.view(np.float32)[1:end:2].tolist()
    likeliest = zip(words[2:end:2].tolist(), others, strict=True)
    return Choice(token, logprob, tuple(pair for pair in likeliest if pair[1] > -np.inf))
