"""Gives a running kernel the masks of structured output, step by step. masks.cuh is the other end.

The masks lie in the request's memory: a word for each output row, with the offset of its mask or 0, and then the masks.
"""

import time
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from runtime_loader.cuda.rank import Rank
from runtime_loader.cuda.request import PENDING, Request
from runtime_loader.scheduling.backend import Outcome, Span
from runtime_loader.scheduling.guide import fill_masks


class MaskFeed:
    """For one launch. `staging` is pinned, and has the request's `mask_words`."""

    def __init__(self, rank: Rank, request: Request, spans: Sequence[Span], staging: NDArray[np.int32]) -> None:
        self._rank, self._spans, self._staging = rank, spans, staging
        self._offset, self._outputs = request.fields["masks"], request.fields["outputs"]
        self._guides = {number: span.guide for number, span in enumerate(spans) if span.guide}
        self._width = next(iter(self._guides.values())).grammar.mask_words
        self._steps, self._sent_at = 0, time.monotonic()
        self.longest_gap = 0.0
        """In seconds, between one step's masks and the next's."""
        for number, guide in self._guides.items():
            guide.follow(spans[number].token_ids, spans[number].known)

    def has_drafts(self, results: np.ndarray, rows: Sequence[range]) -> bool:
        """Whether the kernel has told all that the masks of this step depend on."""
        is_round = self._spans[0].round_drafts
        return not is_round or all(PENDING not in results[rows[n][1] : rows[n].stop, -1] for n in self._guides)

    def send(self, results: np.ndarray, rows: Sequence[range], positions: Sequence[int]) -> None:
        """`rows` are each span's output rows in this step, and `positions` those of its first row."""
        guides, drafts, masked_rows = [], [], list[int]()
        for number, guide in self._guides.items():
            span, own = self._spans[number], rows[number]
            if positions[number] + (1 if self._steps else span.rows) < span.known:
                continue
            guides.append(guide)
            given = () if self._steps else span.drafts
            drafts.append(results[own[1] : own.stop, -1].tolist() if span.round_drafts else given)
            masked_rows += own[-1 - len(drafts[-1]) :]
        words = self._staging[: self._outputs + len(masked_rows) * self._width]
        words[: self._outputs] = 0
        words[masked_rows] = self._offset + self._outputs + self._width * np.arange(len(masked_rows))
        if guides:
            fill_masks(guides, drafts, words[self._outputs :].reshape(-1, self._width))
        self._steps += 1
        self._rank.put_masks(self._offset, words, self._steps)
        last, self._sent_at = self._sent_at, time.monotonic()
        self.longest_gap = max(self.longest_gap, self._sent_at - last)

    def note(self, outcomes: Sequence[Outcome]) -> None:
        for number, guide in self._guides.items():
            guide.take([choice.token for choice in outcomes[number].choices])
