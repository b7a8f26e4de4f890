"""The third IR level: a list of commands for each SM, and a place in memory for everything."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

from mpkc.ir.stages import SLOT_BYTES, StageGraph
from mpkc.ir.state import Layers
from mpkc.ir.storage import BufferRef
from mpkc.ir.tasks import Handoff, Wait
from runtime_loader.artifact.manifest import Drafting
from runtime_loader.cuda.structs import launch_struct, sequence_struct
from runtime_loader.weights.formats.bf12 import POOL_DESCRIPTION_BYTES
from runtime_loader.weights.layout import round_up

COMMAND_BYTES = 16
CONTROL_BYTES = 512
"""Shared memory for the ring's barriers and the SM's progress."""
MIN_RING_SLOTS, MAX_RING_SLOTS = 2, 16


@dataclass(frozen=True)
class Run:
    stage: int
    first: int
    count: int


@dataclass(frozen=True)
class Signal:
    event: int


@dataclass(frozen=True)
class EndSegment:
    """Goes back to the start of the segment until it has run its iterations."""


Command = Run | Wait | Signal | EndSegment


def split_segments(commands: tuple[Command, ...]) -> list[tuple[Command, ...]]:
    ends = [n for n, command in enumerate(commands) if isinstance(command, EndSegment)]
    return [commands[start + 1 : stop] for start, stop in pairwise([-1, *ends])]


@dataclass(frozen=True)
class Event:
    """A counter for each iteration of its segment. It fires in a step when it has risen by `arrivals`."""

    stage: int
    """Its tasks signal."""
    segment: int
    arrivals: int
    collective: bool = False
    """If so, it fires only when it has risen that far on every rank."""


@dataclass(frozen=True)
class Placement:
    """Where a buffer lies in the arena, in 32-bit words."""

    handoff: Handoff
    offset: int = 0
    copies: int = 0
    """Versions take turns among them."""
    copy_stride: int = 0
    layers: Layers = ()
    """If given, only these iterations have a version."""

    def copy_of(self, version: int) -> int:
        return self.layers.index(version) if self.layers else version % self.copies


@dataclass(frozen=True)
class MemoryLayout:
    placements: tuple[Placement, ...] = ()
    arena_words: int = 0
    scratch_bytes: int = 0
    ring_slots: int = 0
    slot_bytes: int = SLOT_BYTES
    copies_in_flight: tuple[int, ...] = ()
    """The limit for each number of slots that are taken."""


@dataclass(frozen=True)
class Features:
    """What the kernel may use, of the instructions that not every GPU has."""

    bulk_copies: bool
    movable_registers: bool


@dataclass(frozen=True)
class Linkage:
    """A program's place in a cubin that has a drafter, after the other programs of its kernel."""

    drafting: Drafting | None = None
    arena_start: int = 0
    counters_start: int = 0
    """Both in words."""
    first_stage: int = 0
    first_command: int = 0
    other_commands: int = 0


@dataclass(frozen=True)
class Schedule:
    graph: StageGraph
    events: tuple[Event, ...]
    lists: tuple[tuple[Command, ...], ...]
    memory: MemoryLayout
    features: Features
    linkage: Linkage = Linkage()

    @property
    def name(self) -> str:
        return self.graph.rows.name

    @property
    def kernel(self) -> str:
        """The name of the program after which its kernel is called."""
        return self.graph.rows.kind if self.graph.rows.is_in_rounds else self.name

    @property
    def entry_point(self) -> str:
        return f"mpkc_{self.kernel}"

    @property
    def list_length(self) -> int:
        return max(map(len, self.lists))

    @property
    def cluster_sms(self) -> int:
        return max(stage.cluster_sms for stage in self.graph.stages)

    @property
    def table_bytes(self) -> int:
        """As `SpanTable` in context.cuh: two sets of spans, the sequences, the output rows, and a byte for each row.

        Several rows also have a copy of the launch's argument.
        """
        graph, rows, sequence_bytes = self.graph, self.graph.rows, sequence_struct(self.graph.states).dtype.itemsize
        launch_bytes = launch_struct(graph.ranks, graph.states, len(graph.arrays)).dtype.itemsize * (rows.count > 1)
        spans_bytes = rows.spans * (2 * 16 + sequence_bytes + 4) + (rows.count if rows.spans > 1 else 0)
        return round_up(spans_bytes + launch_bytes, 16)

    @property
    def shared_bytes(self) -> int:
        lists = (self.list_length + self.linkage.other_commands) * COMMAND_BYTES
        fixed = CONTROL_BYTES + self.memory.scratch_bytes + self.table_bytes + lists
        return self.memory.ring_slots * self.memory.slot_bytes + round_up(fixed, 128)

    @cached_property
    def counter_offsets(self) -> list[int]:
        """Each event's first counter, then the number of counters."""
        return [0, *accumulate(self.graph.iterations[event.segment] for event in self.events)]

    @property
    def counter_bytes(self) -> int:
        """With several ranks, each counter is followed by a flag for each rank."""
        return 4 * self.counter_offsets[-1] * (1 if self.graph.ranks == 1 else 1 + self.graph.ranks)

    @cached_property
    def weight_offsets(self) -> list[int]:
        """Each packed weight's first byte, then the size of them all."""
        start = POOL_DESCRIPTION_BYTES * any(weight.compressed for weight in self.graph.weights)
        return [*accumulate((weight.bytes * weight.copies for weight in self.graph.weights), initial=start)]

    def commands_of(self, segment: tuple[Command, ...], iteration: int) -> Iterator[Command]:
        """Those of one SM's segment that it does in an iteration, as `applies` in commands.cuh picks them."""
        stages, pending = self.graph.stages, list[Command]()
        for command in segment:
            if isinstance(command, Run):
                yield from [*pending, command] if stages[command.stage].runs_in(iteration) else []
                pending = []
            elif isinstance(command, Signal) and stages[self.events[command.event].stage].runs_in(iteration):
                yield command
            elif isinstance(command, Wait):
                ran_before = iteration > 0 and stages[self.events[command.event].stage].runs_in(iteration - 1)
                pending += [command] if ran_before or command.instance != "previous" else []

    def address(self, ref: BufferRef, iteration: int) -> int:
        place = self.memory.placements[ref.buffer]
        version = ref.version_at(iteration, self.graph.iterations[self.graph.buffers[ref.buffer].segment])
        return place.offset + place.copy_of(version) * place.copy_stride
