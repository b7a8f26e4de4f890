"""The three stages that end a step: look at the vocabulary in shares, pick each row's token, tell every SM.

Rank 0 samples for all. On the other ranks, those tasks do nothing but signal.
"""

from dataclasses import dataclass

from mpkc.ir import ops
from mpkc.ir.graph import Value
from mpkc.ir.lowering import Fusion, lowers
from mpkc.ir.stages import WARPS, RowStage, Stage, Wish
from mpkc.ir.storage import Access, BufferRef, WeightRef
from runtime_loader.weights.layout import ceil_div, round_up

CANDIDATE_WORDS = 12
DECISION_WORDS = 2


@dataclass(frozen=True, kw_only=True)
class _OverVocabulary(Stage):
    sms: int
    vocabulary: int
    logits: BufferRef
    candidates: BufferRef
    offsets: WeightRef | None = None
    tokens: int = 0
    """As `ops.Sample` has them."""


@dataclass(frozen=True, kw_only=True)
class PartialSampling(_OverVocabulary):
    """Each SM sums up its share of the vocabulary, for every row."""

    header = "sampling/partial_sampling.cuh"
    on_every_sm = True

    @property
    def units(self) -> int:
        return self.sms

    def share(self, sm: int) -> tuple[int, int]:
        span = round_up(ceil_div(self.vocabulary, self.sms), 4)
        return min(sm * span, self.vocabulary), min((sm + 1) * span, self.vocabulary)

    def touches(self, first: int, count: int, variant: int) -> list[Access]:
        start, stop = self.share(first)
        written = Access(self.candidates, ((first * CANDIDATE_WORDS, (first + 1) * CANDIDATE_WORDS),), writes=True)
        return [Access(self.logits, ((start, stop),)), written] if start < stop else [written]


@dataclass(frozen=True, kw_only=True)
class FinalSampling(RowStage, _OverVocabulary):
    """Picks a row's token and hands it to the host. Only filters and log-probabilities go back to the logits."""

    decisions: BufferRef

    header = "sampling/final_sampling.cuh"

    def touches(self, first: int, count: int, variant: int) -> list[Access]:
        return [
            Access(self.candidates, ((0, self.sms * CANDIDATE_WORDS),)),
            Access(self.logits, ((0, self.vocabulary),)),
            Access(self.decisions, ((0, DECISION_WORDS),), writes=True),
        ]

    @property
    def handoffs(self) -> dict[int, Wish]:
        """A tag orders only its own word. These must order everything, so that the next step may overwrite the buffers,
        those of other ranks too, and read the state."""
        return dict.fromkeys((self.candidates.buffer, self.decisions.buffer), "events")

    @property
    def scratch_bytes(self) -> int:
        return 4 * (1 + 256 + 5 * (1 + WARPS))


@dataclass(frozen=True, kw_only=True)
class Advance(Stage):
    """Every SM moves its spans on, and learns whether to stop. All else in the step has then happened, on all SMs."""

    sms: int
    vocabulary: int
    decisions: BufferRef

    header = "sampling/advance.cuh"
    on_every_sm = ends_step = True

    @property
    def units(self) -> int:
        return self.sms

    def touches(self, first: int, count: int, variant: int) -> list[Access]:
        return [Access(self.decisions, ((0, DECISION_WORDS),))]


@dataclass(frozen=True, kw_only=True)
class KeepDrafts(Advance):
    """A drafter's step leaves the spans as they are, and adds to their tokens."""


@lowers(ops.Sample)
def add_sampling(fusion: Fusion, sample: Value, op: ops.Sample) -> None:
    (logits, *offsets), sms, ranks = sample.inputs, fusion.sms, fusion.graph.ranks
    padded = logits
    while padded.op == ops.Slice(0):  # The tasks can as well leave out the end.
        (padded,) = padded.inputs
    stored = fusion.store(padded)
    candidates = fusion.buffer(sample, "candidates", sms * CANDIDATE_WORDS)
    decisions = fusion.buffer(sample, "decisions", ranks * DECISION_WORDS, broadcast=ranks > 1)
    fields = {"sms": sms, "vocabulary": logits.size, "logits": stored, "candidates": candidates}
    fields |= {"offsets": fusion.pack(offsets[0]), "tokens": op.tokens} if offsets else {}
    fusion.add(PartialSampling, "partial_sampling", sample, **fields)
    fusion.add(FinalSampling, "final_sampling", sample, decisions=decisions, **fields)
    last = KeepDrafts if fusion.graph.rows.is_drafters else Advance
    fusion.add(last, "advance", sample, sms=sms, vocabulary=logits.size, decisions=decisions)
