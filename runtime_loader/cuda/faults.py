"""Turns the records of a kernel that gave up into a message."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum

from runtime_loader.artifact.manifest import EntryPoint
from runtime_loader.errors import KernelError


class Fault(IntEnum):
    """What an SM was waiting for. `Fault` in watchdog.cuh has the same numbers."""

    EVENT = 1
    TAGS = 2
    RING = 4


@dataclass(frozen=True)
class FaultRecord:
    sm: int
    fault: int
    step: int
    iteration: int
    stage: int
    counter: int
    rank: int = 0


def explain(
    records: Iterable[FaultRecord], entry: EntryPoint, first_position: int, steps_a_round: int = 0
) -> KernelError:
    """One stuck task stalls all that come after it, so the earliest record names the cause."""
    first = min(records, key=lambda r: (r.fault == Fault.RING, r.step, entry.stages[r.stage][0], r.iteration, r.stage))
    place = f"position {first_position + first.step}"
    if steps_a_round:
        place = f"round {first.step // steps_a_round} from position {first_position}"
    awaited = {Fault.EVENT: f"the event at counter {first.counter}", Fault.TAGS: "the tags of its input"}
    return KernelError(
        f"Rank {first.rank}, SM {first.sm}, task {entry.stages[first.stage][1]!r} (iteration {first.iteration}, "
        f"{place}) gave up waiting for {awaited.get(Fault(first.fault), 'a slot of its ring')}. "
        "Check the artifact with `mpkc verify`."
    )
