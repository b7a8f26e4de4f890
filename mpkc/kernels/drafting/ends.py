"""The ends of steps that sample nothing: a barrier among all SMs, or the lookup of n-grams."""

from dataclasses import dataclass

from mpkc.ir import ops
from mpkc.ir.graph import Value
from mpkc.ir.lowering import Fusion, lowers
from mpkc.ir.stages import WARPS, Stage, Wish
from mpkc.ir.storage import Access, BufferRef

LONGEST_MATCH = 8


@dataclass(frozen=True)
class NgramLookup(ops.EndStep):
    """Drafts what followed the last tokens where they came before. The longest match wins, then the latest."""


@dataclass(frozen=True, kw_only=True)
class _OnSms(Stage):
    """A task on each of the first SMs."""

    sms: int

    header = "drafting/ends.cuh"

    @property
    def units(self) -> int:
        return self.sms

    @property
    def max_units(self) -> int:
        return 1

    def home_sm(self, first: int) -> int | None:
        return first


@dataclass(frozen=True, kw_only=True)
class Arrive(_OnSms):
    """It does nothing. Its buffers hold nothing either, and stand for its events in the dependencies."""

    output: BufferRef
    awaited: BufferRef | None = None
    awaited_size: int = 0

    def touches(self, first: int, count: int, variant: int) -> list[Access]:
        reads = [Access(self.awaited, ((0, self.awaited_size),))] if self.awaited else []
        return [*reads, Access(self.output, ((first, first + 1),), writes=True)]

    @property
    def handoffs(self) -> dict[int, Wish]:
        return {self.output.buffer: "events"}


@dataclass(frozen=True, kw_only=True)
class Depart(_OnSms):
    awaited: BufferRef

    on_every_sm = ends_step = True

    def touches(self, first: int, count: int, variant: int) -> list[Access]:
        return [Access(self.awaited, ((0, 1),))]


@dataclass(frozen=True, kw_only=True)
class LookUp(_OnSms):
    """Each SM finds the drafts for itself, which takes less time than an event."""

    longest: int = LONGEST_MATCH

    on_every_sm = ends_step = True

    def touches(self, first: int, count: int, variant: int) -> list[Access]:
        return []

    @property
    def scratch_bytes(self) -> int:
        return 4 * WARPS


@lowers(ops.EndStep)
def add_barrier(fusion: Fusion, end: Value, op: ops.EndStep) -> None:
    """Two events, as after a sample: the second tells each SM that all have passed the first."""
    arrived, released = fusion.buffer(end, "arrived", fusion.sms), fusion.buffer(end, "released", 1)
    fusion.add(Arrive, "arrive", end, sms=fusion.sms, output=arrived)
    fusion.add(Arrive, "release", end, sms=1, output=released, awaited=arrived, awaited_size=fusion.sms)
    fusion.add(Depart, "depart", end, sms=fusion.sms, awaited=released)


@lowers(NgramLookup)
def add_lookup(fusion: Fusion, end: Value, op: NgramLookup) -> None:
    fusion.add(LookUp, "look_up", end, sms=fusion.sms)
