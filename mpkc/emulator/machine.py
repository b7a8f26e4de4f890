"""Walks the command tables as the SMs would. Each SM runs as far as it can, so a missing wait shows at once."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from mpkc.emulator.memory import RankMemory
from mpkc.evaluation.tasks import Runner, reference
from mpkc.ir.index import Integers
from mpkc.ir.rows import Rows
from mpkc.ir.schedule import Schedule
from mpkc.ir.storage import Access, BufferRef, elements_of
from mpkc.ir.tables import Opcode, Tables
from runtime_loader.cuda.faults import Fault, FaultRecord
from runtime_loader.errors import KernelError


@dataclass(frozen=True)
class _Read:
    """Tasks that read the same region share one, so that it is checked once."""

    ref: BufferRef
    rows: tuple[int, int] | None
    """None for all that the buffer has, as any may be in the reader's subset."""
    elements: slice | Integers | None
    """None for a scattered read, which waits for the tasks that scatter."""
    tagged: bool


@dataclass(frozen=True)
class _Task:
    run: Runner
    rows: tuple[int, int]
    reads: list[_Read]
    scatters: list[int]
    """The buffers."""


class Machine:
    def __init__(self, schedule: Schedule, tables: Tables) -> None:
        self.schedule, self._stages, self._lists = schedule, schedule.graph.stages, tables.tolist()
        self._runner = cache(lambda stage, *units: reference(self._stages[stage], *units))
        self._task, self._read = cache(self._prepare), cache(self._describe_read)

    def run_step(self, ranks: Sequence[RankMemory], exchange: Callable[[], bool] = lambda: False) -> list[FaultRecord]:
        """Returns what each SM waits for, if the step cannot end.

        Whenever no SM can go on, `exchange` trades writes with other processes, and says whether there were any.
        """
        # Rows differ in their variants. The lowest reads no more than any other, and is that of some span's last row.
        stages, spans = self._stages, [span.positions for span in ranks[0].spans]
        self._variant = cache(lambda n, iteration: min(stages[n].variant_at(x[-1], iteration, x[0]) for x in spans))
        self._commands_done = 0
        self._seen_written: set[tuple[int, int, int]] = set()
        self._scattered: Counter[tuple[int, int, int]] = Counter()
        running = [self._walk(sm, memory) for memory in ranks for sm in range(len(self._lists))]
        while True:
            before = self._commands_done
            waiting = [(sm, wait) for sm in running if (wait := next(sm, None))]
            running = [sm for sm, _ in waiting]
            if self._commands_done == before and not exchange():
                return [wait for _, wait in waiting]

    def _prepare(self, number: int, first: int, count: int, variant: int) -> _Task | None:
        """None if the task has nothing to do at this position."""
        stage = self._stages[number]
        accesses = stage.accesses(first, count, variant)
        if not accesses and stage.rows.count == 1:
            return None
        reads = [self._read(access, stage.rows) for access in accesses if not access.writes]
        scatters = [access.ref.buffer for access in accesses if access.writes and access.scattered]
        return _Task(self._runner(number, first, count), stage.rows_of(first, count), reads, scatters)

    def _describe_read(self, access: Access, reader: Rows) -> _Read:
        tagged = self.schedule.memory.placements[access.ref.buffer].handoff == "tagged"
        rows = access.rows if self.schedule.graph.buffers[access.ref.buffer].rows == reader else None
        return _Read(access.ref, rows, None if access.scattered else elements_of(access.region), tagged)

    @cached_property
    def _scatterers(self) -> Counter[int]:
        """How many tasks scatter into each buffer."""
        runs = (command[1:] for commands in self._lists for command in commands if command[0] == Opcode.RUN)
        tasks = (self._task(*run, self._stages[run[0]].variant(0)) for run in runs)
        return Counter(buffer for task in tasks if task for buffer in task.scatters)

    def _walk(self, sm: int, memory: RankMemory) -> Iterator[FaultRecord]:
        commands, at, segment_start, iteration = self._lists[sm], 0, 0, 0
        while at < len(commands):
            opcode, a, b, c = commands[at]
            at += 1
            stage = a & 0xFFFF
            if opcode == Opcode.END_SEGMENT:
                iteration = (iteration + 1) % b
                at = segment_start = segment_start if iteration else at
            elif not self._stages[stage].runs_in(iteration):
                pass
            elif opcode == Opcode.RUN:
                if task := self._task(stage, b, c, self._variant(stage, iteration)):
                    yield from self._run(task, sm, stage, memory, iteration)
            elif opcode == Opcode.SIGNAL:
                memory.counters[b + iteration] += 1
                if memory.counters[b + iteration] == c:
                    for peer in memory.peers:
                        peer.take("raise_flag", b + iteration)
            elif (counter := self._awaited(opcode, a >> 16, b, iteration)) is not None:
                counts, arrivals = (memory.counters, c) if c else (memory.flags, len(memory.peers))
                while counts[counter] < arrivals:
                    yield FaultRecord(sm, Fault.EVENT, 0, iteration, stage, counter, memory.rank)
            self._commands_done += 1

    def _awaited(self, opcode: int, signalling_stage: int, counter: int, iteration: int) -> int | None:
        """The counter that a command waits for in this iteration, if any."""
        if opcode == Opcode.WAIT_PREVIOUS:
            has_run = iteration > 0 and self._stages[signalling_stage].runs_in(iteration - 1)
            return counter + iteration - 1 if has_run else None
        return None if opcode == Opcode.SKIP else counter if opcode == Opcode.WAIT_LAST else counter + iteration

    def _run(self, task: _Task, sm: int, stage: int, memory: RankMemory, iteration: int) -> Iterator[FaultRecord]:
        subset = self._stages[stage].rows
        rows = subset.in_use(task.rows, memory.count_rows(subset))
        if rows.start < rows.stop:
            for read in task.reads:
                while not self._is_written(read, subset, memory, iteration):
                    if not read.tagged:
                        raise KernelError(
                            f"Rank {memory.rank}, SM {sm}, task {self._stages[stage].name!r} read {read.ref} before it "
                            "was written: its list lacks a wait. Check the artifact with `mpkc verify`."
                        )
                    yield FaultRecord(sm, Fault.TAGS, 0, iteration, stage, 0, memory.rank)
            memory.iteration, memory.on_outputs = iteration, subset.subset == "outputs"
            task.run(memory, rows)
        self._scattered.update((buffer, iteration, memory.rank) for buffer in task.scatters)

    def _is_written(self, read: _Read, reader: Rows, memory: RankMemory, iteration: int) -> bool:
        if read.elements is None:
            return self._scattered[read.ref.buffer, iteration, memory.rank] == self._scatterers[read.ref.buffer]
        # A counted buffer may be overwritten within a step, so only tags are remembered.
        if (key := (id(read), iteration, memory.rank)) in self._seen_written:
            return True
        _, versions, version = memory.copy_of(read.ref, iteration)
        rows = reader.in_use(read.rows, len(versions)) if read.rows else slice(None)
        if reader.subset == "decoding":
            rows = slice(memory.decoding)
        if np.count_nonzero(versions[rows, read.elements] != version):
            return False
        if read.tagged:
            self._seen_written.add(key)
        return True
