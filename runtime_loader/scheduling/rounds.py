"""What a sequence needs for rounds of speculation: the drafter's state, which lags while the model runs alone."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from runtime_loader.artifact.manifest import Drafter, Manifest
from runtime_loader.scheduling.backend import Backend, Span, Table
from runtime_loader.scheduling.kv_cache import KvCache
from runtime_loader.scheduling.sequence import SequenceState, positions_that_fit


class DrafterState:
    """Rounds go: `catch_up`, `make_room`, `span`, the backend, `advance`. The last token is always the anchor."""

    def __init__(
        self, drafter: Drafter, cache: KvCache, model: SequenceState, token_ids: Sequence[int], length: int = 0
    ) -> None:
        self._drafter, self.model = drafter, model
        # Its tokens may start after the first, on which the model's hidden states depend all the same.
        self.own = cache.sequence(model.salt + repr(token_ids[: drafter.shift]).encode(), length, of_drafter=True)

    def catch_up(self, backend: Backend, token_ids: Sequence[int]) -> bool:
        """Feeds the drafter up to the position before the anchor. It gives up where its pools have no room."""
        tokens, entry = self._own_tokens(token_ids), self._drafter.catch_up
        if entry is None:
            return True
        self.own.reuse(tokens)
        while left := len(tokens) - 1 - self.own.length:
            if not (rows := self.own.reserve(min(left, entry.rows, backend.max_rows(len(tokens))))):
                return False
            span = self.own.span(tokens, rows, outputs=0, catches_up=True)
            list(backend.run([replace(span, tables=_joined(span.tables, self.model.page_tables()))]))
            self.own.advance(tokens, rows)
        return True

    def span(self, token_ids: Sequence[int], drafts: int, steps: int, **fields: Any) -> Span:
        span = self.model.span(token_ids, 1, steps, round_drafts=drafts, **fields)
        own = self.own.span((), 1, steps + 1, outputs=0, round_drafts=drafts)
        return replace(span, tables=_joined(span.tables, own.tables))

    def advance(self, token_ids: Sequence[int], last_anchor: int) -> None:
        if self._drafter.catch_up:
            self.own.advance(self._own_tokens(token_ids), last_anchor - self.own.length)

    def _own_tokens(self, token_ids: Sequence[int]) -> Sequence[int]:
        """One for each position before the anchor."""
        return token_ids[self._drafter.shift : len(token_ids) - 1 + self._drafter.shift]


def drafts_that_fit(manifest: Manifest, anchors: Sequence[int]) -> tuple[int, int]:
    """The drafts of each sequence in a round, and by how many positions such rounds can move on in the context."""
    drafter, model = manifest.kernel.drafter, manifest.model
    assert drafter and model
    room = min(model.max_seq_len, drafter.max_positions or model.max_seq_len) - max(anchors)
    drafts = max(0, min(drafter.tokens, manifest.kernel.rows("batch") // len(anchors) - 1, room - 1))
    return drafts, room - drafts


def make_room(states: Sequence[DrafterState], steps: int, drafts: int, may_evict: bool) -> int:
    """Takes what rounds need in order to move on by up to `steps` positions, and says by how many they may."""
    # The drafter starts a position earlier.
    for sequences, extra in (([x.model for x in states], drafts), ([x.own for x in states], drafts + 1)):
        spare, most = (positions_that_fit(sequences, steps + extra, x, drafts) - extra for x in (may_evict, True))
        steps = max(0, spare, min(1, most))
    for state in states if steps else ():
        state.model.extend(steps + drafts, drafts)
        state.own.extend(steps + drafts + 1, drafts)
    return steps


def _joined(first: Sequence[Table], second: Sequence[Table]) -> list[Table]:
    return [one or other for one, other in zip(first, second, strict=True)]
