"""The two gates that an engine has to pass, through each of its entry points."""

from contextlib import contextmanager

import numpy as np

from mpkc.emulator import Emulator
from mpkc.ir.state import PAGE_TOKENS
from mpkc.oracle import Reference, run_reference
from runtime_loader.weights.layout import ceil_div
from tests.support.launches import (
    Row,
    borrowed_pages,
    has_prefill_kernel,
    logits_of,
    prefill,
)

EXACT_ERROR = 2e-5
"""The mean error that the emulator may have when it rounds no activation."""
PROMPT_LENGTHS = (1, 7, 8, 9, 16, 17, 63, 64, 65, 257)


def assert_matches(engine, folder, tokens, reference_device="cpu"):
    """Returns the engine's logits."""
    return assert_passes_gates(engine, run_reference(folder, tokens, reference_device), lambda: engine.logits(tokens))


class Text:
    """Tokens with transformers' logits for them."""

    def __init__(self, folder, tokens, reference_device="cpu"):
        self.tokens, self.reference = tokens, run_reference(folder, tokens, reference_device)


def reference_after(prompts, steps):
    """A prompt is a `Text` and a length. The positions that follow each, prompt by prompt."""
    parts = [(text.reference, slice(length, length + steps)) for text, length in prompts]
    logits, errors = zip(*((whole.logits[part], whole.bf16_errors[part]) for whole, part in parts), strict=True)
    return Reference(np.concatenate(logits), np.concatenate(errors))


@contextmanager
def prefilled(engine, prompts, steps, chunk=None):
    """Gives a row for each prompt, on scattered pages of its own in an emptied pool, with room for `steps`."""
    counts = [ceil_div(length + steps, PAGE_TOKENS) for _, length in prompts]
    with borrowed_pages(engine, sum(counts) * PAGE_TOKENS) as pages:
        shares = np.split(np.random.default_rng(0).permutation(pages), np.cumsum(counts)[:-1])
        rows = [
            Row(token_ids=text.tokens, cached=length, pages=share.tolist())
            for (text, length), share in zip(prompts, shares, strict=True)
        ]
        for row in rows:
            prefill(engine, row, chunk)
        yield rows


def assert_prefill_matches(engine, text, lengths, chunk=None, steps=3):
    """The prompts have no outputs, and are judged by the steps that read their cache."""
    assert has_prefill_kernel(engine)
    prompts = [(text, length) for length in lengths]

    def run():
        with prefilled(engine, prompts, steps, chunk) as rows:
            return np.concatenate([logits_of(engine, [row], steps)[:, 0] for row in rows])

    assert_passes_gates(engine, reference_after(prompts, steps), run)


def assert_batch_matches(engine, prompts, steps=3):
    assert 1 < len(prompts) <= engine.backend.max_spans

    def run():
        with prefilled(engine, prompts, steps) as rows:
            return np.concatenate(logits_of(engine, rows, steps).swapaxes(0, 1))

    assert_passes_gates(engine, reference_after(prompts, steps), run)


def assert_passes_gates(engine, reference, run):
    logits = run()
    comparison = reference.compare(logits)
    assert comparison.matches, str(comparison)
    if isinstance(engine.backend, Emulator):
        engine.backend.exact = True
        assert reference.compare(run()).mean_error <= EXACT_ERROR
        engine.backend.exact = False
    return logits


def assert_same_bits(actual, expected):
    assert actual.shape == expected.shape
    differing_rows = np.flatnonzero((actual.view(np.uint32) != expected.view(np.uint32)).any(axis=-1))
    assert not differing_rows.size, f"{differing_rows.size} rows differ, from row {differing_rows[0]} on"
