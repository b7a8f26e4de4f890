"""What the emulated GPU's memory holds."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from mpkc.evaluation.numbers import FloatingPoint
from mpkc.evaluation.tasks import Memory
from mpkc.ir.index import Integers
from mpkc.ir.ops import Shape, StepScalar
from mpkc.ir.schedule import Schedule
from mpkc.ir.stages import PAGE_TOKENS
from mpkc.ir.storage import BufferRef, WeightRef
from runtime_loader.scheduling.backend import Floats, Row

_WITHOUT_TAG = np.uint32(0xFFFFFFFC)


@dataclass
class Resident:
    """What outlives a launch, on one rank."""

    weights: list[list[Floats]] = field(default_factory=list)
    """For each packed weight, and each copy and expert of it: a flat vector, or [interleaved matrix, row, column]."""
    pages: int = 0
    pools: dict[tuple[int, int], Floats] = field(default_factory=dict)
    """For each paged state and iteration, once a task has used it: [page, token, head, ...]."""


class State(Memory):
    """One rank in one launch. All SMs are in the same step: the emulator ends a step before it starts the next."""

    def __init__(self, schedule: Schedule, resident: Resident, rows: Sequence[Row], exact: bool, rank: int) -> None:
        super().__init__(FloatingPoint(rounds=not exact), rank)
        self.schedule, self._resident, self.rows, self._exact = schedule, resident, rows, exact
        self.peers: list[State] = []
        """All ranks, this one too."""
        self.counters = [0] * schedule.counter_offsets[-1]
        self.flags = [0] * schedule.counter_offsets[-1]
        """For each counter of a collective event: how often a rank has said that its own is complete."""
        self.pages = [np.array(row.pages, np.intp) for row in rows]
        self.arrays: list[Floats] = []
        """The inputs of a function, with the rows first."""
        self.step = 0
        self.position = np.array([row.cached for row in rows])
        self.token = np.array([row.token_ids[row.cached] for row in rows])
        self.logits: dict[int, Floats] = {}
        """This step's logits, by row."""
        self.routes: dict[tuple[int, int], dict[int, Integers]] = {}
        """This step's experts, by the router's buffer and iteration, and then by row."""
        self._copies: dict[int, tuple[Floats, NDArray[np.int32]]] = {}
        self._located: dict[tuple[int, str, int], tuple[Floats, NDArray[np.int32], int]] = {}

    @property
    def length(self) -> NDArray[np.int64]:
        return np.asarray(np.maximum(self.position + 1, [len(row.token_ids) for row in self.rows]))

    def begin_step(self) -> None:
        for of_last_step in (self.logits, self.routes, self._shared, self._located):
            of_last_step.clear()

    def copy_of(self, ref: BufferRef, iteration: int) -> tuple[Floats, NDArray[np.int32], int]:
        """The values [row, element] in the slot's place, the epoch in which each was written, and the slot's epoch."""
        key = ref.buffer, ref.version, iteration
        return self._located.get(key) or self._located.setdefault(key, self._locate(ref, iteration))

    def _locate(self, ref: BufferRef, iteration: int) -> tuple[Floats, NDArray[np.int32], int]:
        address, graph = self.schedule.address(ref, iteration), self.schedule.graph
        buffer = graph.buffers[ref.buffer]
        if address not in self._copies:
            shape = len(self.rows), buffer.size
            self._copies[address] = np.zeros(shape, np.float32), np.zeros(shape, np.int32)
        iterations = graph.iterations[buffer.segment]
        return *self._copies[address], (
            self.step * (iterations + 1) + ref.version_at(iteration, iterations)
        ) % 2**30 + 1

    def scalar(self, name: StepScalar, rows: slice) -> Integers:
        return np.asarray(getattr(self, name)[rows])

    def read(self, ref: BufferRef, rows: slice) -> Floats:
        return self.copy_of(ref, self.iteration)[0][rows]

    def write(self, ref: BufferRef, first_row: int, start: int, values: Floats) -> None:
        buffer, values = self.schedule.graph.buffers[ref.buffer], values.reshape(len(values), -1)
        if buffer.routing is None:
            self._store(ref, self.iteration, first_row, start, values)
            return
        part = buffer.size // len(self.peers)
        for peer in self.peers:
            offset = start - peer.rank * part if buffer.routing == "scatter" else start
            if (sent := values[:, max(0, -offset) : max(0, part - offset)]).size:
                peer._store(ref, self.iteration, first_row, self.rank * part + max(0, offset), sent)

    def _store(self, ref: BufferRef, iteration: int, first_row: int, start: int, values: Floats) -> None:
        stored, epochs, epoch = self.copy_of(ref, iteration)
        at = slice(first_row, first_row + len(values)), slice(start, start + values.shape[1])
        if not self._exact and self.schedule.memory.placements[ref.buffer].handoff == "tagged":
            values = (values.astype(np.float32, copy=False).view(np.uint32) & _WITHOUT_TAG).view(np.float32)
        stored[at], epochs[at] = values, epoch

    def array(self, number: int, rows: slice) -> Floats:
        return self.arrays[number][rows]

    def vector(self, ref: WeightRef) -> Floats:
        return self._weight(ref, self.iteration)

    def table_rows(self, ref: WeightRef, indices: Integers) -> Floats:
        """Each row comes from the rank that holds it."""
        tables = [peer._weight(ref, self.iteration)[0] for peer in self.peers]
        return np.stack([tables[rank][row] for rank, row in zip(*divmod(indices, len(tables[0])), strict=True)])

    def multiply(self, ref: WeightRef, operands: Floats, outputs: slice, expert: int = 0) -> Floats:
        return self._weight(ref, self.iteration, expert)[:, outputs] @ operands.T

    def _weight(self, ref: WeightRef, iteration: int, expert: int = 0) -> Floats:
        weight = self.schedule.graph.weights[ref.weight]
        return self._resident.weights[ref.weight][iteration % weight.copies * weight.experts + expert]

    def load_entries(self, place: int, shape: Shape, row: int, head: int, positions: Integers) -> Floats:
        pages, tokens = divmod(positions, PAGE_TOKENS)
        return np.asarray(self._pool(place, shape)[self.pages[row][pages], tokens, head])

    def store_entries(self, place: int, shape: Shape, first_row: int, first_head: int, entries: Floats) -> None:
        for row, entry in enumerate(entries, first_row):
            page, token = divmod(self.position[row], PAGE_TOKENS)
            self._pool(place, shape)[self.pages[row][page], token, first_head : first_head + len(entry)] = entry

    def _pool(self, place: int, shape: Shape) -> Floats:
        if (key := (place, self.iteration)) not in self._resident.pools:
            self._resident.pools[key] = np.zeros((self._resident.pages, PAGE_TOKENS, *shape), np.float32)
        return self._resident.pools[key]

    def report_logits(self, first_row: int, logits: Floats) -> None:
        self.logits.update(enumerate(logits.copy(), first_row))

    def report_routes(self, ref: BufferRef, first_row: int, experts: Integers) -> None:
        self.routes.setdefault((ref.buffer, self.iteration), {}).update(enumerate(experts, first_row))
