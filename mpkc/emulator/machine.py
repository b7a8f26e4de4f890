"""Walks the command tables as the SMs would. Each SM runs as far as it can, so a missing wait shows at once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from mpkc.emulator.state import State
from mpkc.evaluation.tasks import Runner, reference
from mpkc.ir.index import Integers
from mpkc.ir.schedule import Schedule
from mpkc.ir.storage import Access, BufferRef, elements_of
from mpkc.ir.tables import Opcode, Tables
from runtime_loader.cuda.faults import Fault, FaultRecord
from runtime_loader.errors import KernelError


@dataclass(frozen=True)
class _Read:
    """Tasks that read the same region share one, so that it is checked once."""

    ref: BufferRef
    elements: tuple[slice, slice | Integers]
    tagged: bool


@dataclass(frozen=True)
class _Task:
    run: Runner
    rows: tuple[int, int]
    reads: list[_Read]


class Machine:
    def __init__(self, schedule: Schedule, tables: Tables) -> None:
        self.schedule, self._lists = schedule, tables.tolist()
        self._runner = cache(lambda stage, *units: reference(schedule.graph.stages[stage], *units))
        self._task, self._read = cache(self._prepare), cache(self._describe_read)

    def run_step(self, ranks: Sequence[State]) -> list[FaultRecord]:
        """Returns what each SM waits for, if the step cannot end."""
        # The rows of a batch differ; the shortest reads no more than any other.
        stages, position = self.schedule.graph.stages, int(ranks[0].position.min())
        self._variant = cache(lambda stage, iteration: stages[stage].variant_at(position, iteration))
        self._commands_done = 0
        self._seen_written: set[tuple[int, int, int]] = set()
        for state in ranks:
            state.begin_step()
        running = [self._walk(sm, state) for state in ranks for sm in range(len(self._lists))]
        while running:
            before = self._commands_done
            waiting = [(sm, wait) for sm in running if (wait := next(sm, None))]
            running = [sm for sm, _ in waiting]
            if self._commands_done == before:
                return [wait for _, wait in waiting]
        return []

    def _prepare(self, number: int, first: int, count: int, variant: int) -> _Task | None:
        """None if the task has nothing to do at this position."""
        stage = self.schedule.graph.stages[number]
        accesses = stage.accesses(first, count, variant)
        if not accesses and stage.rows.count == 1:
            return None
        reads = [self._read(access) for access in accesses if not access.writes]
        return _Task(self._runner(number, first, count), stage.rows_of(first, count), reads)

    def _describe_read(self, access: Access) -> _Read:
        tagged = self.schedule.memory.placements[access.ref.buffer].handoff == "tagged"
        return _Read(access.ref, (slice(*access.rows), elements_of(access.region)), tagged)

    def _walk(self, sm: int, state: State) -> Iterator[FaultRecord]:
        commands, at, segment_start, iteration = self._lists[sm], 0, 0, 0
        while at < len(commands):
            opcode, a, b, c = commands[at]
            at += 1
            if opcode == Opcode.RUN:
                if task := self._task(a, b, c, self._variant(a, iteration)):
                    yield from self._run(task, sm, a, state, iteration)
            elif opcode == Opcode.END_SEGMENT:
                iteration = (iteration + 1) % b
                at = segment_start = segment_start if iteration else at
            elif opcode == Opcode.SIGNAL:
                state.counters[b + iteration] += 1
                if state.counters[b + iteration] == (state.step + 1) * c:
                    for peer in state.peers:
                        peer.flags[b + iteration] += 1
            elif opcode != Opcode.SKIP and (opcode != Opcode.WAIT_PREVIOUS or iteration > 0):
                counter = b if opcode == Opcode.WAIT_LAST else b + iteration - (opcode == Opcode.WAIT_PREVIOUS)
                counts, arrivals = (state.counters, c) if c else (state.flags, len(state.peers))
                while counts[counter] < (state.step + 1) * arrivals:
                    yield FaultRecord(sm, Fault.EVENT, state.step, iteration, a, counter, state.rank)
            self._commands_done += 1

    def _run(self, task: _Task, sm: int, stage: int, state: State, iteration: int) -> Iterator[FaultRecord]:
        rows = slice(task.rows[0], min(task.rows[1], len(state.rows)))
        if rows.start >= rows.stop:
            return
        for read in task.reads:
            # A counted buffer may be overwritten within a step, so only tags are remembered.
            if read.tagged and (id(read), iteration, state.rank) in self._seen_written:
                continue
            _, epochs, epoch = state.copy_of(read.ref, iteration)
            while np.count_nonzero(epochs[read.elements] != epoch):
                if not read.tagged:
                    raise KernelError(
                        f"Rank {state.rank}, SM {sm}, task {self.schedule.graph.stages[stage].name!r} read {read.ref} "
                        "before it was written: its list lacks a wait. Check the artifact with `mpkc verify`."
                    )
                yield FaultRecord(sm, Fault.TAGS, state.step, iteration, stage, 0, state.rank)
            self._seen_written.add((id(read), iteration, state.rank))
        state.iteration = iteration
        task.run(state, rows)
