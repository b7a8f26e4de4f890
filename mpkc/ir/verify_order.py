"""Plays a schedule with vector clocks: no deadlock, every read after its write, no overwrite of what is in use.

Order is derived only from an SM's own list and from events, as the memory model allows: a tag makes its reader wait,
and vouches for its own word, but orders nothing else. Waits only ever become true, so if one interleaving completes,
all do. Commands refer to the current, the previous or the last iteration, and a buffer that is reused alternates
between at most two places. Two steps and a loop's telling iterations, which for one body are three, therefore contain
every case. Two steps are played at each telling position in one launch, so that attention starts to split between two.

An SM's producer warp runs ahead of its tasks, so it has a clock of its own, which knows only what that warp has waited
for. Its reads end before their task does, as the task takes what they bring.

All ranks run the same lists, and a collective event treats all alike, so what one rank knows of itself and of any other
holds for each of them. One rank is played, and its clocks have two rows: its own SMs, and those of another rank.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product

import numpy as np

from mpkc.ir.cells import CellIndex, Cells
from mpkc.ir.index import Integers
from mpkc.ir.rows import Subset
from mpkc.ir.schedule import Run, Schedule, Signal, split_segments
from mpkc.ir.state import StateAccess, part_at
from mpkc.ir.storage import Access
from mpkc.ir.tasks import Wait
from runtime_loader.errors import MpkcError

_STEPS = 2
_OWN_RANK = 0
_any = np.count_nonzero
"""On the small arrays here, of which there are millions, it takes a fraction of the time of `any`."""

_Head = tuple[int, int, int, int, Subset]
"""A state, a part's offset in it, an iteration, a head, and the rows. A sequence stays in one subset for a launch."""


class ScheduleError(MpkcError):
    def __init__(self, problem: str) -> None:
        super().__init__(f"unsafe schedule: {problem}")


def verify_order(schedule: Schedule) -> None:
    positions = schedule.graph.telling_positions()
    if schedule.graph.has_token_loop:
        _Player(schedule, [position for position in positions for _ in range(_STEPS)]).play()
    else:
        for position in positions:
            _Player(schedule, [position]).play()


@dataclass
class _Memory:
    """One copy of a buffer. Its epochs number the versions of all steps."""

    epoch: Integers
    writer: Integers
    time: Integers
    """For each cell: the epoch, the SM and that SM's time of its last write."""
    read_epoch: Integers
    """For each row of cells."""
    scattered_times: Integers
    """For each SM: the time of its last scattered write."""
    used_epochs: list[int] = field(default_factory=list)
    used_until: list[Integers] = field(default_factory=list)
    """For each of those, in rising order: when each SM last touched each row of cells, in it or an earlier one."""
    scattered_epoch: int = -1
    scatterers: int = 0
    """The epoch of the latest scattered writes, and how many of them there are."""

    def why_not_writable(self, cells: CellIndex, epoch: int, known: Integers, scattered: bool) -> str | None:
        if not scattered and _any(self.epoch[cells] >= epoch):
            return "writes elements of {} that are already written"
        earlier = bisect_left(self.used_epochs, epoch)
        if earlier and _any(known < self.used_until[earlier - 1][cells[0]]):
            return "overwrites {} while the step or iteration before may still use it"
        # A reader of a scattered version cannot tell that a write is missing, so the write has to.
        if (scattered or self.scattered_epoch == epoch) and _any(self.read_epoch[cells[0]] >= epoch):
            return "writes {} with nothing to order it before the read"
        return None

    def write(self, cells: CellIndex, epoch: int, sm: int, now: int, scattered: bool) -> None:
        if not scattered:
            self.epoch[cells], self.writer[cells], self.time[cells] = epoch, sm, now
            return
        if self.scattered_epoch != epoch:
            self.scattered_epoch, self.scatterers, self.scattered_times[:] = epoch, 0, 0
        self.scatterers += 1
        self.scattered_times[sm] = now

    def note_use(self, cells: CellIndex, epoch: int, sm: int, now: int) -> None:
        at = bisect_left(self.used_epochs, epoch)
        if self.used_epochs[at : at + 1] != [epoch]:
            shape = len(self.epoch), len(self.scattered_times)
            self.used_epochs.insert(at, epoch)
            self.used_until.insert(at, self.used_until[at - 1].copy() if at else np.zeros(shape, np.int64))
        for times in self.used_until[at:]:
            times[cells[0], sm] = now

    def has_arrived(self, cells: CellIndex, epoch: int, scatterers: int) -> bool:
        if scatterers:
            return (self.scattered_epoch, self.scatterers) >= (epoch, scatterers)
        return not _any(self.epoch[cells] < epoch)

    def is_readable(self, cells: CellIndex, epoch: int, known: Integers | None) -> bool:
        """`known` is None for a reader of tags."""
        epochs, is_scattered = self.epoch[cells], self.scattered_epoch == epoch
        if self.scattered_epoch > epoch or _any(epochs > epoch if is_scattered else epochs != epoch):
            return False
        if known is None:
            return True
        unordered = known.take(self.writer[cells]) < self.time[cells]
        if is_scattered:
            return not _any(known < self.scattered_times) and not _any(unordered & (epochs == epoch))
        return not _any(unordered)


@dataclass
class _Clocks:
    """What one SM's task warps and its producer warp know to have happened, as [own or other rank, SM]."""

    tasks: Integers
    producer: Integers
    last_step: Integers
    """What the task warps knew when they ended the step before."""


class _StateLog:
    """A step writes no state that it reads as past, so it is enough that each read is ordered after its writes."""

    def __init__(self, steps: int, sms: int) -> None:
        self._writes: dict[_Head, Integers] = defaultdict(lambda: np.zeros((steps, sms), np.int64))
        """The time of each SM's last write in each step."""
        self._reads: list[tuple[str, list[_Head], int, Integers]] = []

    def note(
        self, access: StateAccess, rows: Subset, task: str, sm: int, clocks: _Clocks, step: int, iteration: int
    ) -> None:
        part = part_at(access.parts, iteration)
        heads = [(part.state, part.offset, part.layer_at(iteration), head, rows) for head in access.heads]
        if access.kind == "write":
            for head in heads:
                self._writes[head][step, sm] = clocks.tasks[_OWN_RANK, sm]
        else:
            reader, known = (
                (f"the producer warp of {task}", clocks.producer) if access.by_producer else (task, clocks.tasks)
            )
            self._reads.append((reader, heads, step + (access.kind == "read_all"), known[_OWN_RANK].copy()))

    def check(self) -> None:
        """It comes last, because a write that nothing orders may be played after the read."""
        for reader, heads, steps, known in self._reads:
            writes = np.array([self._writes[head][:steps] for head in heads])
            if not writes.any(axis=2).all():
                raise ScheduleError(f"{reader} reads state that a step does not write")
            if (known < writes).any():
                raise ScheduleError(f"{reader} may read its state before it is written")


class _Player:
    def __init__(self, schedule: Schedule, positions: Sequence[int]) -> None:
        """Plays a step at each position."""
        self._schedule, self._graph, self._sms = schedule, schedule.graph, len(schedule.lists)
        self._iterations = list(map(self._graph.telling_iterations, range(len(self._graph.iterations))))
        self._variants = [[stage.variant(position) for stage in self._graph.stages] for position in positions]
        runs = {run for commands in schedule.lists for run in commands if isinstance(run, Run)}
        accesses = {
            (run, variant): self._graph.accesses(run.stage, run.first, run.count, variant)
            for run in runs
            for variant in {of_step[run.stage] for of_step in self._variants}
        }
        self._cells = Cells(self._graph, (access for some in accesses.values() for access in some))
        self._accesses = {key: [(a, self._cells.of(a)) for a in some] for key, some in accesses.items()}
        self._scatterers = [
            Counter(
                access.ref.buffer
                for run in runs
                for access in accesses[run, of_step[run.stage]]
                if access.writes and access.scattered
            )
            for of_step in self._variants
        ]
        self._memories: dict[tuple[int, int], _Memory] = {}
        self._epochs_in_step = max(self._iterations) + 1
        self._signals: dict[tuple[int, int, int], tuple[int, Integers]] = {}
        self._state = _StateLog(len(positions), self._sms)
        self._commands_done = 0
        self._last_tasks = np.zeros((len(positions), self._sms), np.int64)
        """For each step and SM: the time of its last task before the one that ends the step."""
        self._known_at_ends = np.zeros((len(positions), self._sms, self._sms), np.int64)
        """For each step and SM: what each SM knows of it, on every rank, as it ends that step."""

    def play(self) -> None:
        running = {sm: self._play_list(sm) for sm in range(self._sms)}
        while running:
            before = self._commands_done
            waits = {sm: next(commands, None) for sm, commands in running.items()}
            running = {sm: running[sm] for sm, wait in waits.items() if wait}
            if running and self._commands_done == before:
                sm = min(running)
                raise ScheduleError(f"deadlock: {len(running)} SMs wait for ever, SM {sm} for {waits[sm]}")
        self._check_complete()

    def _play_list(self, sm: int) -> Iterator[str]:
        """Yields what it waits for, as long as it cannot go on."""
        clocks = _Clocks(*np.zeros((3, min(2, self._graph.ranks), self._sms), np.int64))
        turns = [
            (iteration, list(self._schedule.commands_of(body, iteration)))
            for body, iterations in zip(split_segments(self._schedule.lists[sm]), self._iterations, strict=True)
            for iteration in range(iterations)
        ]
        for step, (iteration, commands) in product(range(len(self._variants)), turns):
            acquired: list[Integers] = []
            for command in commands:
                if isinstance(command, Run):
                    yield from self._run(command, sm, clocks, acquired, step, iteration)
                    acquired = []
                elif isinstance(command, Wait):
                    yield from self._wait(command, acquired, step, iteration)
                elif isinstance(command, Signal):
                    key = command.event, step, iteration
                    arrivals, released = self._signals.get(key, (0, clocks.tasks))
                    self._signals[key] = arrivals + 1, np.maximum(released, clocks.tasks)
                self._commands_done += 1

    def _wait(self, wait: Wait, acquired: list[Integers], step: int, iteration: int) -> Iterator[str]:
        """Adds what the event releases to `acquired`, for the next task."""
        event = self._schedule.events[wait.event]
        instances = {"current": iteration, "previous": iteration - 1, "last": self._iterations[event.segment] - 1}
        instance = wait.instance if isinstance(wait.instance, int) else instances[wait.instance]
        while self._signals.get((wait.event, step, instance), (0,))[0] < event.arrivals:
            yield f"e{wait.event}"
        released = self._signals[wait.event, step, instance][1]
        acquired.append(released.max(axis=0) if event.collective else released)

    def _run(
        self, run: Run, sm: int, clocks: _Clocks, acquired: list[Integers], step: int, iteration: int
    ) -> Iterator[str]:
        stage, variant = self._graph.stages[run.stage], self._variants[step][run.stage]
        task, streamed = f"{stage.name!r} on SM {sm}", stage.streamed_buffers
        for clock in (clocks.tasks, clocks.producer) if streamed else (clocks.tasks,):
            for released in acquired:
                np.maximum(clock, released, out=clock)
        clocks.tasks[_OWN_RANK, sm] = now = clocks.tasks[_OWN_RANK, sm] + 1
        state_accesses = stage.state_accesses(run.first, run.count, variant)
        if stage.waits_for_last_step and (streamed or state_accesses):
            np.maximum(clocks.producer, clocks.last_step, out=clocks.producer)
        if stage.ends_step:
            clocks.last_step = clocks.tasks.copy()
            self._known_at_ends[step, :, sm], self._last_tasks[step, sm] = clocks.tasks.min(axis=0), now - 1
        for state_access in state_accesses:
            self._state.note(state_access, stage.rows.subset, task, sm, clocks, step, iteration)
        for access, cells in self._accesses[run, variant]:
            clock = clocks.producer if access.ref in streamed and not access.writes else clocks.tasks
            handoff = self._schedule.memory.placements[access.ref.buffer].handoff
            memory, epoch = self._memory(access, step, iteration)
            # Every rank writes to an exchanged buffer and every rank reads it, so all must be known to have done so.
            known = clock.min(axis=0) if self._graph.buffers[access.ref.buffer].routing else clock[_OWN_RANK]
            if access.writes:
                if problem := memory.why_not_writable(cells, epoch, known, access.scattered):
                    raise ScheduleError(f"{task} {problem.format(access.ref)}")
                memory.write(cells, epoch, sm, now, access.scattered)
            else:
                scatterers = self._scatterers[step][access.ref.buffer]
                while handoff == "tagged" and not memory.has_arrived(cells, epoch, scatterers):
                    yield f"the tags of {access.ref}"
                if handoff == "tagged" and clock is clocks.producer and _any(clock < clocks.last_step):
                    raise ScheduleError(f"the producer warp of {task} may take a tag of {access.ref} that is steps old")
                if not memory.is_readable(cells, epoch, None if handoff == "tagged" else known):
                    raise ScheduleError(f"{task} reads {access.ref} with nothing to order it after the write")
                memory.read_epoch[cells[0]] = epoch
            memory.note_use(cells, epoch, sm, now)

    def _memory(self, access: Access, step: int, iteration: int) -> tuple[_Memory, int]:
        number = access.ref.buffer
        buffer, place = self._graph.buffers[number], self._schedule.memory.placements[number]
        version = access.ref.version_at(iteration, self._iterations[buffer.segment])
        key = number, place.copy_of(version)
        if key not in self._memories:
            grid = self._cells.grid(number)
            self._memories[key] = _Memory(
                grid, grid.copy(), grid.copy(), grid[:, 0].copy(), np.zeros(self._sms, np.int64)
            )
        return self._memories[key], step * self._epochs_in_step + version

    def _check_steps_end_together(self) -> None:
        """Another program may take the next step, and read whatever this one has put into state.

        The few tasks between a step's two last events write no state, and are left out by counting from the first.
        """
        if not self._graph.rows.is_in_rounds or len(self._graph.stages) == 1:
            return
        first_of_end = len(self._graph.stages) - 2
        late = [sum(isinstance(x, Run) and x.stage == first_of_end for x in own) for own in self._schedule.lists]
        if (self._known_at_ends.min(axis=2) < self._last_tasks - late).any():
            raise ScheduleError("an SM may end a step while another still has tasks of it to do")

    def _check_complete(self) -> None:
        self._state.check()
        self._check_steps_end_together()
        units = [0] * len(self._graph.stages)
        for run in (command for commands in self._schedule.lists for command in commands if isinstance(command, Run)):
            units[run.stage] += run.count
        for number, buffer in enumerate(self._graph.buffers):
            memory = self._memories.get((number, 0))
            if buffer.role == "output" and (memory is None or max(memory.epoch.min(), memory.scattered_epoch) < 0):
                raise ScheduleError(f"part of the output {buffer.name!r} is never written")
        for stage, count in zip(self._graph.stages, units, strict=True):
            if count != stage.units:  # No read shows this where a stage scatters, or only the host takes its results.
                raise ScheduleError(f"a task of {stage.name!r} is {'missing' if count < stage.units else 'repeated'}")
