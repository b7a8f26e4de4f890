"""The contract that every kind of stage keeps, and the graph of fused stages that tiling cuts into tasks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, fields, replace
from typing import ClassVar, Literal, Protocol

from mpkc.ir.formula import Formula
from mpkc.ir.graph import telling_length
from mpkc.ir.rows import Rows
from mpkc.ir.state import Layers, StateAccess, StatePart
from mpkc.ir.storage import Access, Buffer, BufferRef, PackedWeight, sent_region
from runtime_loader.artifact.manifest import Array
from runtime_loader.weights.layout import ceil_div

# These mirror `codegen/device/geometry.cuh`; the generated source asserts that they agree.
WARPS = 8
THREADS = 32 * WARPS
SLOT_BYTES = 16384

LOAD_REGISTERS = 48
"""How many words a thread loads at once in `sweep` of formula.cuh."""


Wish = Literal["tags", "events", "local events"]
"""A hand-off that a stage asks for. Among several ranks, an event is one of them all unless it is local."""


class Costs(Protocol):
    """What a stage needs in order to estimate its own time. `mpkc.cost` has the figures."""

    LOAD_SECONDS: ClassVar[float]
    INSTRUCTION_SECONDS: ClassVar[float]
    ATTEND_SECONDS: ClassVar[float]
    SPLITS_MERGED_AT_ONCE: ClassVar[int]

    @property
    def position(self) -> int: ...

    @property
    def sms(self) -> int: ...

    def sweep_seconds(self, formula: Formula, team: int) -> float: ...


@dataclass(frozen=True, kw_only=True)
class Stage(ABC):
    """One fused operation, made of independent units. A task runs a range of them on one SM.

    The device code is the template of the same name in its `header`; it receives `constants`.
    """

    name: str
    segment: int
    layers: Layers = ()
    """The iterations that run it, if its loop has several bodies."""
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

    def state_accesses(self, first: int, count: int, variant: int) -> list[StateAccess]:
        return []

    def runs_in(self, iteration: int) -> bool:
        return not self.layers or iteration in self.layers

    @property
    def handoffs(self) -> dict[int, Wish]:
        """The buffers for which it wants one kind of hand-off, whatever the number of rows."""
        return {}

    @property
    def chosen_experts(self) -> BufferRef | None:
        """Where it leaves choices of experts, for the host to read after the step."""
        return None

    @property
    def needs_cached_tokens(self) -> bool:
        """Whether a function's call with an empty cache would leave it nothing to work on."""
        return False

    def split(self, sms: int, unsplit_bytes: int, add_buffer: Callable[[Buffer], int]) -> list["Stage"]:
        """The stages that replace it, if it can spread a long sum over the SMs at run time."""
        return [self]

    def constants(self, movable_registers: bool = True) -> dict[str, object]:
        own = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in own.items() if name not in ("name", "segment", "layers")} | {
            "rows": self.rows.count,
            "shares": self.rows.shares,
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

    def home_sm(self, first: int) -> int | None:
        """Where the task that starts with this unit is to run, if not wherever it balances the load."""
        return first if self.on_every_sm else None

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

    @property
    def uses_wgmma(self) -> bool:
        return False

    @property
    def fewest_ring_slots(self) -> int:
        """How many it holds at once."""
        return 2

    @property
    def shared_code(self) -> Hashable:
        """Stages with the same key, other than None, all run the template of the first, which tells them apart."""
        return None

    @property
    def streams_operand(self) -> bool:
        """Whether its scratch is the operand ring, which a warp of its own fills once the task has started."""
        return False

    @property
    def cluster_sms(self) -> int:
        """How many neighbouring SMs fill their operand rings together. None ends its task before all have begun."""
        return 1

    def streamed_bytes(self, first: int, count: int, position: int) -> int:
        """What a task takes through the ring."""
        return 0

    def busy_tasks(self, sms: int, position: int) -> int:
        """How many of its tasks have something to do."""
        return self.section_tasks(sms) * (self.units // self.section_units)

    def step_bytes(self, position: int) -> int:
        """What all its tasks take through the ring."""
        return self.streamed_bytes(0, 1, position) * self.units

    def work_seconds(self, costs: Costs) -> float:
        """The time of an SM's share, beyond streaming and hand-offs."""
        return 0

    def variant(self, position: int) -> int:
        """All that the regions need to know of the row's position."""
        return 0

    def variant_at(self, position: int, iteration: int, past: int | None = None) -> int:
        """The variant of a row whose span starts at `past`. It is that of this position or an earlier one."""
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


@dataclass(frozen=True, kw_only=True)
class RowStage(Stage):
    """Its tasks take whole rows. In a prefill a share of the rows stays on one SM, so two such stages need no event."""

    @property
    def units(self) -> int:
        return self.rows.all[1]

    def rows_of(self, first: int, count: int) -> tuple[int, int]:
        return first, first + count

    def home_sm(self, first: int) -> int | None:
        return first if self.rows.shares else None

    def busy_tasks(self, sms: int, position: int) -> int:
        """The yardstick gives each task of a prefill at least 16 rows."""
        tasks = super().busy_tasks(sms, position)
        return min(tasks, ceil_div(self.rows.count, 16)) if self.rows.shares else tasks


@dataclass(frozen=True, kw_only=True)
class ItemStage(Stage):
    """The step decides its work, so a unit is just a task, and the tasks share out the step's items at run time."""

    @property
    def units(self) -> int:
        return self.tasks

    @property
    def max_units(self) -> int:
        return 1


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
    state_parts: tuple[StatePart, ...] = ()

    @property
    def states(self) -> int:
        return len({part.state for part in self.state_parts})

    def runs_of(self, stage: Stage) -> int:
        """How often a step runs it."""
        return len(stage.layers) or self.iterations[stage.segment]

    def layers_of_buffers(self) -> dict[int, Layers]:
        """For each buffer that only one body of a loop has: the iterations of that body."""
        named = ((ref, stage) for stage in self.stages for ref in vars(stage).values() if isinstance(ref, BufferRef))
        return {
            x.buffer: stage.layers for x, stage in named if stage.layers and self.buffers[x.buffer].role == "scratch"
        }

    def telling_iterations(self, segment: int) -> int:
        """How many iterations, from the first on, contain every case that the whole segment has."""
        bodies = sorted({stage.layers for stage in self.stages if stage.segment == segment and stage.layers})
        return telling_length(
            [sum(n * (at in body) for n, body in enumerate(bodies)) for at in range(self.iterations[segment])]
        )

    def accesses(self, stage: int, first: int, count: int, variant: int) -> list[Access]:
        """A task's accesses, with each read in the terms of the writes that it depends on."""

        def as_written(access: Access) -> Access:
            buffer = self.buffers[access.ref.buffer]
            if buffer.rows != self.stages[stage].rows:  # Any row may be in the subset.
                access = replace(access, rows=buffer.rows.all, scattered=access.scattered or access.writes)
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
