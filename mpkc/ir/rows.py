"""The rows of a step. One graph is lowered once for each of these, and each becomes an entry point of the cubin."""

from dataclasses import dataclass

from runtime_loader.artifact.manifest import MAX_BATCH, EntryKind

BATCH_ROWS = MAX_BATCH
"""The tall side of an `mma` tile."""
PREFILL_BLOCK_ROWS = 256
"""The wide side of a `wgmma` tile."""
SHORT_PROMPT_ROWS = 64
"""The most rows for which prefill_matmul.cuh uses its narrow `wgmma`."""


@dataclass(frozen=True)
class Rows:
    """A launch may use fewer than `count`; the tasks of the others then do nothing but signal."""

    kind: EntryKind = "single"
    """A batch has a row for each of several sequences. A prefill has successive positions of one, and only fills its
    KV cache."""
    count: int = 1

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
