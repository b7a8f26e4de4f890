"""The contract that every kind of stage keeps, and the graph of fused stages that tiling cuts into tasks."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import ClassVar

from mpkc.ir.formula import Formula
from mpkc.ir.rows import Rows
from mpkc.ir.storage import Access, Buffer, BufferRef, CacheAccess, PackedWeight, sent_region
from runtime_loader.artifact.manifest import Array
from runtime_loader.weights.layout import ceil_div

# These mirror `codegen/device/geometry.cuh`; the generated source asserts that they agree.
WARPS = 8
THREADS = 32 * WARPS
SLOT_BYTES = 16384
PAGE_TOKENS = 64


@dataclass(frozen=True, kw_only=True)
class Stage(ABC):
    """One fused operation, made of independent units. A task runs a range of them on one SM.

    The device code is the template of the same name in its `header`; it receives `constants`.
    """

    name: str
    segment: int
    rows: Rows
    tasks: int = 0
    """The most that it is cut into, unless its units force more. 0 is for all SMs."""

    header: ClassVar[str]
    ends_step: ClassVar[bool] = False
    """Whether it is every SM's last task of a step in the token loop."""
    on_every_sm: ClassVar[bool] = False
    """Whether unit n must run on SM n."""
    waits_for_last_step: ClassVar[bool] = False
    """Whether the producer warp, which runs ahead of the tasks, first waits for its SM to end the step before."""

    kinds: ClassVar[dict[str, type["Stage"]]] = {}
    """Every subclass, by its `kind`. They are defined in `mpkc.kernels`."""

    def __init_subclass__(cls) -> None:
        Stage.kinds[cls.__name__] = cls

    @property
    def kind(self) -> str:
        return type(self).__name__

    @property
    @abstractmethod
    def units(self) -> int: ...

    @abstractmethod
    def touches(self, first: int, count: int, variant: int) -> list[Access]:
        """What a task reads and writes in each of its rows."""

    def rows_of(self, first: int, count: int) -> tuple[int, int]:
        return self.rows.all

    def accesses(self, first: int, count: int, variant: int) -> list[Access]:
        rows = self.rows_of(first, count)
        return [replace(access, rows=rows) for access in self.touches(first, count, variant)]

    @property
    def streamed_buffers(self) -> tuple[BufferRef, ...]:
        """The buffers that the producer warp reads. If there are any, it also does the task's waits."""
        return ()

    def cache_accesses(self, first: int, count: int, variant: int) -> list[CacheAccess]:
        return []

    def constants(self) -> dict[str, object]:
        own = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in own.items() if name not in ("name", "segment")} | {
            "rows": self.rows.count
        }

    def options(self, sms: int) -> dict[str, Sequence[int]]:
        """The fields that a plan may set, with their values."""
        return {}

    def section_tasks(self, sms: int) -> int:
        """At most one for each SM, if its units allow that."""
        units = self.section_units
        grains, share = ceil_div(units, self.min_units), (self.tasks or sms) * units // self.units
        return max(min(grains, share), ceil_div(units, self.max_units))

    @property
    def section_units(self) -> int:
        """The units come in sections of this many, and a task stays within one."""
        return self.units

    @property
    def min_units(self) -> int:
        """The fewest units that are worth a task."""
        return 1

    @property
    def extra_cuts(self) -> Sequence[int]:
        """Units at which a task starts, besides those that divide the stage evenly."""
        return ()

    @property
    def max_units(self) -> int:
        """The most units that one task can run."""
        return self.units

    @property
    def scratch_bytes(self) -> int:
        """The shared memory that a task needs beside the ring."""
        return 0

    @property
    def slot_bytes(self) -> int:
        """The most that it puts into one slot of the ring."""
        return SLOT_BYTES

    def streamed_bytes(self, first: int, count: int, position: int) -> int:
        """What a task takes through the ring."""
        return 0

    def variant(self, position: int) -> int:
        """All that the regions need to know of the row's position."""
        return 0

    def variant_at(self, position: int, iteration: int) -> int:
        """The variant that a row really has. It is that of this position or an earlier one."""
        return self.variant(position)

    def telling_positions(self) -> tuple[int, ...]:
        """Positions whose variants bound all the others."""
        return (0,)

    def changing_positions(self) -> Sequence[int]:
        """Positions in rising order, among them all at which `variant_at` may change."""
        return (0,)

    def telling_iterations(self, iterations: int) -> Sequence[int]:
        """One iteration for each way in which `variant_at` follows the position."""
        return (0,)


def totals_bytes(formula: Formula) -> int:
    """Where the warps of a block meet to finish a formula's reductions."""
    return 4 * WARPS * max(1, len(formula.totals))


@dataclass(frozen=True)
class StageGraph:
    """Stages in an order that respects their dependencies, grouped into segments that run one after the other."""

    rows: Rows
    iterations: tuple[int, ...]
    """How often each segment repeats in a step."""
    stages: tuple[Stage, ...]
    buffers: tuple[Buffer, ...]
    weights: tuple[PackedWeight, ...]
    ranks: int = 1
    """All run the same tasks on the same SMs, and have the same buffers in the same places."""
    arrays: tuple[Array, ...] = ()

    def accesses(self, stage: int, first: int, count: int, variant: int) -> list[Access]:
        """A task's accesses, with each read in the terms of the writes that it depends on."""

        def as_written(access: Access) -> Access:
            buffer = self.buffers[access.ref.buffer]
            if buffer.role == "scattered" and not access.writes:
                access = replace(access, region=((0, buffer.size),), rows=self.rows.all)
            if buffer.routing and not access.writes:
                access = replace(access, region=sent_region(access.region, buffer, self.ranks))
            return access

        return [as_written(access) for access in self.stages[stage].accesses(first, count, variant)]

    @property
    def keys(self) -> list[str]:
        """The stages' names, with a number after those that came before."""
        names = [stage.name for stage in self.stages]
        return [f"{name}#{n + 1}" if (n := names[:at].count(name)) else name for at, name in enumerate(names)]

    @property
    def has_token_loop(self) -> bool:
        return self.stages[-1].ends_step

    def telling_positions(self) -> list[int]:
        return sorted({position for stage in self.stages for position in stage.telling_positions()})
