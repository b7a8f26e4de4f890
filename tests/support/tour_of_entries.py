"""Takes three sequences through every entry point, and compares each output row with transformers."""

from dataclasses import dataclass, field

import numpy as np

from mpkc.emulator import Emulator
from mpkc.oracle import Reference, run_reference
from tests.support.matching import EXACT_ERROR
from tests.support.toys import toy_tokens

ONE_ROW = [{0: (1, 1, 0)}] * 6
"""A tour is a list of steps. Each gives for some sequences: the rows, how many are outputs, how many are drafts."""
ALL_ENTRIES = [
    *[{0: (1, 1, 0)}] * 3,
    {0: (67, 1, 0), 1: (20, 3, 0), 2: (9, 0, 0)},
    {0: (1, 1, 0), 1: (4, 4, 3), 2: (3, 3, 0)},
    {0: (1, 1, 0), 1: (1, 1, 0)},
    {0: (1, 1, 0), 1: (3, 3, 2), 2: (18, 1, 0)},
    *[{n: (1, 1, 0)} for n in (0, 1, 2, 0)],
]
LONG = [*ALL_ENTRIES, {0: (400, 2, 0), 2: (100, 1, 0)}, {0: (500, 1, 0)}, {0: (1, 1, 0), 2: (1, 1, 0)}, *ONE_ROW]


@dataclass
class _Sequence:
    tokens: list
    state: object
    logits: dict = field(default_factory=dict)
    routes: list = field(default_factory=list)

    def span(self, rows, outputs, drafts):
        known = self.state.length + rows - drafts + (outputs == 0)
        return self.state.span(self.tokens[:known], rows, outputs=outputs, drafts=self.tokens[known:][:drafts])

    def record(self, span, outcome, routes):
        """Rejected drafts are fed again by a later step, which may choose other experts for them."""
        self.state.advance(self.tokens, outcome.fed)
        self.logits |= zip(range(span.stop - span.outputs, self.state.length), outcome.logits, strict=False)
        if routes is not None:
            self.routes.append(routes[:, : outcome.fed])


def assert_tour_matches(engine, folder, tour=ALL_ENTRIES, reference_device="cpu", reference=run_reference):
    comparison = _compare_tour(engine, folder, tour, reference_device, reference)
    assert comparison.matches, str(comparison)
    if isinstance(engine.backend, Emulator):
        engine.backend.exact = True
        exact = _compare_tour(engine, folder, tour, reference_device, reference)
        engine.backend.exact = False
        assert exact.mean_error <= EXACT_ERROR and exact.routing_gap < 0.01, str(exact)


def _compare_tour(engine, folder, tour, reference_device, run):
    manifest, numbers = engine.artifact.manifest, sorted({number for step in tour for number in step})
    length, has_experts = (
        1 + sum(rows for step in tour for rows, *_ in step.values()),
        manifest.kernel.entry_points[0].routes,
    )
    with engine.exclusive(length + 64 * len(numbers), 2 * len(numbers), ahead=length) as loan:
        sequences = [_Sequence(toy_tokens(length, manifest.model.vocab_size, n), loan.sequence()) for n in numbers]
        for step in tour:
            spans = [sequences[number].span(*shape) for number, shape in step.items()]
            (outcomes,), first_row = loan.run(spans, logits=True), 0
            routes = engine.backend.last_routes() if has_experts else None
            for number, span, outcome in zip(step, spans, outcomes, strict=True):
                sequences[number].record(span, outcome, routes[:, first_row:] if has_experts else None)
                first_row += span.rows

    logits, errors, gap = [], [], 0.0
    fp8_cache = manifest.kernel.has_fp8_cache and not getattr(engine.backend, "exact", False)
    for each in sequences:
        routes = np.concatenate(each.routes, axis=1) if has_experts else None
        tokens = each.tokens[: each.state.length]
        whole = run(folder, tokens, reference_device, manifest.kernel.origins(), routes, fp8_cache)
        logits.append(whole.logits[list(each.logits)])
        errors.append(whole.bf16_errors[list(each.logits)])
        gap = max(gap, whole.routing_gap)
    reference = Reference(np.concatenate(logits), np.concatenate(errors), gap)
    return reference.compare([row for each in sequences for row in each.logits.values()])
