"""Drives a backend with rows whose KV pages the test picks itself. It suits models without recurrent state."""

from collections.abc import Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass

import numpy as np

from mpkc.ir.state import PAGE_TOKENS
from runtime_loader.errors import NonFiniteLogits
from runtime_loader.scheduling.backend import Span
from runtime_loader.scheduling.sampling import Sampling
from runtime_loader.weights.layout import ceil_div


@dataclass(frozen=True, kw_only=True)
class Row:
    token_ids: Sequence[int]
    cached: int = 0
    pages: Sequence[int]
    generated: int = 0
    sampling: Sampling = Sampling()  # noqa: RUF009 (it is frozen)
    end_tokens: Sequence[int] = ()

    def span(self, engine, **changes):
        """It has the same pages in every pool."""
        fields = {name: value for name, value in vars(self).items() if name not in ("cached", "pages")}
        tables = [self.pages] * len(engine.artifact.manifest.kernel.states)
        return Span(**fields | {"start": self.cached, "tables": tables} | changes)


@contextmanager
def borrowed_pages(engine, tokens):
    """Empty pools of just that size. The pages come last to first, so that no number is its place in a sequence."""
    count = ceil_div(tokens, PAGE_TOKENS)
    with engine.exclusive(0):
        engine.backend.resize_states([count] * len(engine.artifact.manifest.kernel.states))
        try:
            yield list(reversed(range(count)))
        finally:
            engine._worker.cache.discard()


def run(engine, spans, steps=1, **options):
    with closing(engine.backend.run(spans, steps, **options)) as running:
        for outcomes in running:
            for outcome in outcomes:
                if outcome.failed_at is not None:
                    raise NonFiniteLogits.at(outcome.failed_at)
            yield outcomes


def decode(engine, rows, steps, **options):
    """Yields each step's choices, with None for a row whose next token was known."""
    for outcomes in run(engine, [row.span(engine) for row in rows], steps, **options):
        yield [next(iter(outcome.choices), None) for outcome in outcomes]


def logits_of(engine, rows, steps):
    """[step, row, vocabulary]"""
    running = run(engine, [row.span(engine) for row in rows], steps, logits=True)
    return np.array([[outcome.logits[0] for outcome in outcomes] for outcomes in running])


def prefill(engine, row, chunk=None):
    """Feeds all that the row takes for cached, in chunks without outputs."""
    chunk = min(chunk or row.cached or 1, engine.backend.max_rows(row.cached))
    for start in range(0, row.cached, chunk):
        list(run(engine, [row.span(engine, start=start, rows=min(chunk, row.cached - start), outputs=0)]))


def prefill_tokens(engine, tokens, pages):
    prefill(engine, Row(token_ids=[*tokens, 0], cached=len(tokens), pages=pages))


def has_prefill_kernel(engine):
    return engine.artifact.manifest.kernel.rows("prefill") > 0
