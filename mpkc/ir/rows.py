"""The rows of a step. One graph is lowered once for each of these, and each becomes a program of the cubin."""

from dataclasses import dataclass, replace
from typing import Literal

from runtime_loader.artifact.manifest import EntryKind

BATCH_ROWS = 16
"""The M of an `mma` tile."""
MAX_DRAFTS = BATCH_ROWS - 1
PREFILL_BLOCK_ROWS = 256
"""The largest N of a `wgmma` tile."""

Subset = Literal["all", "outputs", "decoding"]
"""The rows of a prefill that a stage runs on. The decoding ones are the spans of one row with which a step starts."""


Role = Literal["model", "verify", "follow", "draft", "catch_up"]
"""What a program is for. `verify` is the model's batch in a kernel that also has the next two, the drafter's part of a
round. `catch_up` is the drafter's prefill."""


@dataclass(frozen=True)
class Rows:
    """A launch may use fewer than `count`; the tasks of the others then do nothing but signal."""

    kind: EntryKind = "single"
    """It decides the inner loops and the hand-offs."""
    count: int = 1
    prefill_spans: int = 1
    """The most spans, and the most output rows, of a prefill."""
    shares: int = 0
    """A prefill divides the rows that a step has into this many even shares. Its tasks name those, and not rows."""
    subset: Subset = "all"
    role: Role = "model"
    rewinds: bool = False
    """Whether a row may have a lower position than in the step before, as after drafts are rejected."""

    @property
    def is_drafters(self) -> bool:
        return self.role not in ("model", "verify")

    @property
    def is_in_rounds(self) -> bool:
        return self.role in ("verify", "follow", "draft")

    @property
    def name(self) -> str:
        """Of its program."""
        return self.role if self.is_drafters else self.kind

    def shared_by(self, sms: int) -> "Rows":
        return replace(self, shares=min(sms, self.count)) if self.kind == "prefill" else self

    @property
    def spans(self) -> int:
        return self.prefill_spans if self.kind == "prefill" else self.count

    @property
    def outputs(self) -> "Rows":
        """The rows that get logits. Only a prefill has so many that it leaves some out."""
        if self.kind != "prefill":
            return self
        return replace(self, count=self.spans, shares=min(self.shares, self.spans), subset="outputs")

    @property
    def decoding(self) -> "Rows | None":
        """They take the inner loops that a batch has for its state."""
        return Rows("batch", self.spans, subset="decoding") if self.kind == "prefill" and self.spans > 1 else None

    @property
    def all(self) -> tuple[int, int]:
        return 0, self.shares or self.count

    def in_use(self, named: tuple[int, int], rows: int) -> slice:
        """Which of a step's rows a task has. `rows_of` in context.cuh is the same rule."""
        start, stop = (n * rows // self.shares if self.shares else min(n, rows) for n in named)
        return slice(start, stop)


SINGLE = Rows()
