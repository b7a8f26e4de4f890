"""The drafter's steps of a round. `Context` in context.cuh gives their rows the same positions and tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from mpkc.emulator.memory import RankMemory
from mpkc.kernels.drafting.reference import look_up
from mpkc.kernels.sampling.reference import choose
from runtime_loader.artifact.manifest import Drafter
from runtime_loader.scheduling.backend import Floats, Slots, Span


@dataclass
class Drafts:
    tokens: list[int] = field(default_factory=list)
    rows: list[Floats] = field(default_factory=list)

    @property
    def logits(self) -> Floats | None:
        return np.array(self.rows) if self.rows else None


class Drafting:
    """For the rounds of one run."""

    def __init__(self, rules: Drafter, vocab_size: int, run_step: Callable[[str, Sequence[Span]], RankMemory]) -> None:
        self._rules, self._vocab_size, self._run_step = rules, vocab_size, run_step
        self._earlier_anchors: list[int] = []
        self._first: Sequence[Span] = ()

    def draft(self, spans: Sequence[Span]) -> list[Drafts]:
        rules, count = self._rules, spans[0].round_drafts
        self._first = self._first or spans
        if not rules.vocab_size:
            return [Drafts(look_up(span.token_ids, count)) for span in spans]
        if rules.follows:
            starts = self._earlier_anchors or [span.start - 1 for span in spans]
            self._run_step("follow", [self._span(n, x, [], starts[n], 1 + count) for n, x in enumerate(spans)])
        self._earlier_anchors, drafts = [span.start for span in spans], [Drafts() for _ in spans]
        for done in range(rules.steps(count)):
            rows = rules.span_rows or 1 + count
            shift = done + 1 - rules.shift - rows if rules.span_rows else 0
            own = [self._span(n, x, drafts[n].tokens, x.start + shift, rows) for n, x in enumerate(spans)]
            memory = self._run_step("draft", own)
            for span, found, numbers in zip(spans, drafts, memory.table.spans, strict=True):
                for row in numbers.rows[-1:] if rules.span_rows else numbers.rows[1:]:
                    found.rows.append(memory.logits[row])
                    found.tokens.append(self._choose(span, found.tokens, memory.logits[row], memory.token_offsets))
        return drafts

    def _span(self, number: int, span: Span, drafts: list[int], start: int, rows: int) -> Span:
        """All rows but the first count as drafts, so that each leaves its recurrent state."""
        tokens = [*span.token_ids, *drafts, *[self._rules.blank] * rows][self._rules.shift :]
        first = self._first[number]
        is_first = span is first and not drafts
        tables = [replace(x, initial=x.at(start)) if isinstance(x, Slots) and not is_first else x for x in first.tables]
        later = tokens[start + 1 : start + rows]
        return Span(token_ids=tokens[: start + 1], start=start, rows=rows, outputs=rows, drafts=later, tables=tables)

    def _choose(self, span: Span, drafts: list[int], logits: Floats, offsets: Floats | None) -> int:
        sampling, tokens = replace(span.sampling, logprobs=None), np.arange(len(logits))
        if offsets is not None:
            tokens = np.clip(np.rint(tokens + offsets), 0, self._vocab_size - 1).astype(np.intp)
            sampling = replace(sampling, repetition_penalty=1, presence_penalty=0, frequency_penalty=0, logit_bias={})
        if not np.isfinite(logits.max()):
            return 0
        scattered = np.full(self._vocab_size, -np.inf, np.float32)
        np.maximum.at(scattered, tokens, logits)
        prompt, output = np.split(np.array(span.token_ids), [len(span.token_ids) - span.generated])
        seen = drafts if self._rules.span_rows else []
        history = prompt.tolist(), [*output.tolist(), *seen]
        early = span.end_tokens if offsets is None and span.generated + len(drafts) < span.min_tokens else ()
        with np.errstate(all="ignore"):
            return choose(scattered, sampling, *history, len(drafts) - len(seen), too_early=early).token
