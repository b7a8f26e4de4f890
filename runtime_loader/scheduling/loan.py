"""The backend and the pools, as `Engine.exclusive` lends them to a thread that makes its own spans."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

from runtime_loader.artifact.manifest import Drafter
from runtime_loader.errors import NonFiniteLogits
from runtime_loader.scheduling.backend import Backend, Outcome, Span
from runtime_loader.scheduling.kv_cache import KvCache
from runtime_loader.scheduling.rounds import DrafterState
from runtime_loader.scheduling.scheduler import MAX_STEPS, widest_chunk
from runtime_loader.scheduling.sequence import SequenceState, positions_that_fit


class Loan:
    """It is valid only inside `exclusive`. All pages and slots are free at its start, and are taken back at its end."""

    def __init__(self, backend: Backend, cache: KvCache, prefill_chunk: int | None, drafter: Drafter | None) -> None:
        self.backend, self._cache, self._prefill_chunk, self._drafter = backend, cache, prefill_chunk, drafter

    def sequence(self, length: int = 0) -> SequenceState:
        """A new sequence. Its first `length` positions count as computed, whatever its pages and slots hold."""
        return self._cache.sequence(length=length)

    def drafter(self, state: SequenceState, token_ids: Sequence[int], length: int = 0) -> DrafterState:
        """The drafter's state for such a sequence."""
        assert self._drafter
        return DrafterState(self._drafter, self._cache, state, token_ids, length)

    def run(self, spans: Sequence[Span], steps: int = 1, *, logits: bool = False) -> Iterator[list[Outcome]]:
        """As `Backend.run`, but logits that are not finite raise an error."""
        with closing(self.backend.run(spans, steps, logits=logits)) as run:
            for outcomes in run:
                for outcome in outcomes:
                    if outcome.failed_at is not None:
                        raise NonFiniteLogits.at(outcome.failed_at)
                yield outcomes

    def prefill(self, state: SequenceState, token_ids: Sequence[int], stop: int, **fields: Any) -> Iterator[Outcome]:
        """Feeds the tokens before `stop` in chunks. If they end the sequence, the last outcome has a choice."""
        while left := stop - state.length:
            widest = widest_chunk(self.backend, stop)
            chunk = min(self._prefill_chunk or widest, widest)
            count = max(1, positions_that_fit([state], min(left, chunk if chunk > 1 else MAX_STEPS)))
            rows, steps = (count, 1) if chunk > 1 else (1, count)
            yield from (outcome for (outcome,) in self.run([state.span(token_ids, rows, steps, **fields)], steps))
            state.advance(token_ids, count)

    def score(self, state: SequenceState, token_ids: Sequence[int], max_steps: int) -> Iterator[Outcome]:
        """Feeds the remaining tokens one row a step, with logits, in runs of up to `max_steps`."""
        while left := len(token_ids) - state.length:
            steps = max(1, positions_that_fit([state], min(left, max_steps)))
            span = state.span(token_ids, 1, steps, outputs=1)
            yield from (outcome for (outcome,) in self.run([span], steps, logits=True))
            state.advance(token_ids, steps)
