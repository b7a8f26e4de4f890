"""Turns the records of a kernel that gave up into a message."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum

from runtime_loader.artifact.manifest import EntryPoint
from runtime_loader.errors import KernelError, NonFiniteLogits


class Fault(IntEnum):
    NONE = 0
    EVENT = 1
    TAGS = 2
    LOGITS = 3
    RING = 4


@dataclass(frozen=True)
class FaultRecord:
    sm: int
    fault: int
    step: int
    iteration: int
    stage: int
    detail: int
    """The counter of an event, or the row of logits."""
    rank: int = 0


def explain(records: Iterable[FaultRecord], entry: EntryPoint, first_positions: Sequence[int]) -> KernelError:
    """One stuck task stalls all that come after it, so the earliest record names the cause."""

    def precedence(record: FaultRecord) -> tuple[int, ...]:
        segment = entry.stages[record.stage][0]
        is_logits, is_ring = record.fault == Fault.LOGITS, record.fault == Fault.RING
        return is_logits, is_ring, record.step, segment, record.iteration, record.stage

    first = min(records, key=precedence)
    position = first_positions[first.detail if first.fault == Fault.LOGITS else 0] + first.step
    if first.fault == Fault.LOGITS:
        error = NonFiniteLogits(
            f"The logits at position {position} are not finite. Check the weights for NaN and infinity."
        )
        error.row = first.detail
        return error
    awaited = {Fault.EVENT: f"the event at counter {first.detail}", Fault.TAGS: "the tags of its input"}
    return KernelError(
        f"Rank {first.rank}, SM {first.sm}, task {entry.stages[first.stage][1]!r} (iteration {first.iteration}, "
        f"position {position}) gave up waiting for {awaited.get(Fault(first.fault), 'a slot of its ring')}. "
        "Check the artifact with `mpkc verify`."
    )
