"""Steps that mix every kind of span, against transformers."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from tests.support.matching import assert_passes_gates, reference_after

ROOM = 16
"""Sequences' worth of state, which covers the slots that drafts take."""


@contextmanager
def sequences_at(engine, prompts):
    """Gives a loan, and for each text and length a sequence that holds that much."""
    with engine.exclusive(sum(len(text.tokens) + 64 for text, _ in prompts), ROOM) as loan:
        states = [loan.sequence() for _ in prompts]
        for state, (text, length) in zip(states, prompts, strict=True):
            list(loan.prefill(state, text.tokens, length))
        yield loan, states


def assert_step_matches(engine, parts):
    """Each part is a text, a start, its rows, how many of those are outputs, and how many of those are drafts.

    The text's own tokens serve as the drafts. A second step, of one row each, shows what the first left in the state.
    """
    fed, firsts = [], []

    def run():
        if firsts:
            return firsts.pop()
        fed.clear()
        with sequences_at(engine, [part[:2] for part in parts]) as (loan, states):
            spans = []
            for state, (text, start, rows, outputs, drafts) in zip(states, parts, strict=True):
                known = start + rows - drafts if outputs else len(text.tokens)
                fields = {"outputs": outputs, "drafts": text.tokens[known:][:drafts]}
                spans.append(state.span(text.tokens[:known], rows, **fields))
            (first,) = loan.run(spans, logits=True)
            for state, (text, *_), outcome in zip(states, parts, first, strict=True):
                state.advance(text.tokens, outcome.fed)
                fed.append(state.length)
            spans = [state.span(text.tokens, outputs=1) for state, (text, *_) in zip(states, parts, strict=True)]
            (second,) = loan.run(spans, logits=True)
        return np.concatenate([outcome.logits for outcome in (*first, *second)])

    firsts.append(run())  # The reference depends on how many drafts it accepted.
    outputs = [
        (text, position)
        for text, start, rows, count, _ in parts
        for position in range(start + rows - count, start + rows)
    ]
    afterwards = [(text, length) for (text, *_), length in zip(parts, fed, strict=True)]
    assert_passes_gates(engine, reference_after(outputs + afterwards, 1), run)


def mixed_step(texts, long_prompts):
    """Two decoding rows, a prompt that ends, a prompt that goes on, scored rows, and a span of 5 sampled rows."""
    first, second = texts
    ending, going_on = (40, 150) if long_prompts else (3, 3)
    return [
        (first, 70, 1, 1, 0),
        (second, 0, ending, 1, 0),
        (first, 61, 5, 5, 4),
        (second, 9, 1, 1, 0),
        (first, 21, going_on, 0, 0),
        (second, 63, 3, 3, 0),
    ]


def generate_with_drafts(engine, text, length, drafts, steps, sampling):
    """The outcomes of one sequence, in a run that a second sequence keeps in the batch kernel."""
    with sequences_at(engine, [(text, length - 1), (text, 3)]) as (loan, (state, other)):
        span = state.span(text.tokens[:length], 1 + len(drafts), steps, drafts=drafts, sampling=sampling)
        beside = other.span(text.tokens[:4], 1, steps, sampling=replace(sampling, seed=0))
        return [outcomes[1] for outcomes in loan.run([beside, span], steps, logits=True)]
