"""The rows of a step. One graph is lowered once for each of these, and each becomes an entry point of the cubin."""

from dataclasses import dataclass

from runtime_loader.artifact.manifest import MAX_BATCH, EntryKind

BATCH_ROWS = MAX_BATCH
"""The M of an `mma` tile."""
PREFILL_BLOCK_ROWS = 256
"""The N of a `wgmma` tile."""
SHORT_PROMPT_ROWS = 64
"""The most rows for which prefill_matmul.cuh uses a `wgmma` with an N of 64."""


@dataclass(frozen=True)
class Rows:
    """A launch may use fewer than `count`; the tasks of the others then do nothing but signal."""

    kind: EntryKind = "single"
    """It decides the inner loops and the hand-offs."""
    count: int = 1
    prefill_spans: int = 1
    """The most spans, and the most output rows, of a prefill."""

    @property
    def spans(self) -> int:
        return self.prefill_spans if self.kind == "prefill" else self.count

    @property
    def outputs(self) -> "Rows":
        """The rows that get logits. Only a prefill has so many that it leaves some out."""
        return Rows("batch", self.spans) if self.kind == "prefill" else self

    @property
    def block(self) -> int:
        """The rows that a matmul multiplies at once."""
        return {"single": 1, "batch": BATCH_ROWS, "prefill": PREFILL_BLOCK_ROWS}[self.kind]

    @property
    def grain(self) -> int:
        """The fewest rows that are worth a task of their own."""
        return 16 if self.kind == "prefill" else 1

    @property
    def short_prompt_cuts(self) -> range:
        """A prefill's first rows get smaller tasks, so that a short prompt reaches more than a few SMs."""
        return range(0, SHORT_PROMPT_ROWS if self.kind == "prefill" else 0, 2)

    @property
    def all(self) -> tuple[int, int]:
        return 0, self.count


SINGLE = Rows()
