"""What the emulated GPU's memory holds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from mpkc.ir.schedule import Schedule
from mpkc.ir.storage import BufferRef
from runtime_loader.scheduling.backend import Choice, Floats, Row

_WITHOUT_TAG = np.uint32(0xFFFFFFFC)


@dataclass
class Memory:
    """What outlives a launch, on one rank."""

    weights: list[list[Floats]] = field(default_factory=list)
    """For each packed weight, and each copy and expert of it: a flat vector, or a matrix [lane, row, column]."""
    caches: dict[int, Floats] = field(default_factory=dict)
    """For each cache, by its offset: [iteration, page, key or value, head, token, element]."""


class State:
    """One rank in one launch. All SMs are in the same step: the emulator ends a step before it starts the next."""

    def __init__(self, schedule: Schedule, memory: Memory, rows: Sequence[Row], exact: bool, rank: int) -> None:
        self.schedule, self.memory, self.rows, self._exact = schedule, memory, rows, exact
        self.rank = rank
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
        self.outputs: list[list[int]] = [[] for _ in rows]
        """The tokens that each row has chosen in this launch."""
        self.choices: dict[int, Choice | None] = {}
        """Of this step, by row. A row whose logits are not finite has no entry."""
        self.operands: dict[tuple[int, int, int], tuple[Floats, list[Floats]]] = {}
        """In this step, by stage, iteration and first row: the prologue that a matmul's tasks share."""
        self.row_values: dict[tuple[int, int, int], list[Any]] = {}
        """In this step, by formula, iteration and first row: its values that are the same for all its tasks."""
        self.plans: dict[tuple[BufferRef, int], list[tuple[int, list[int]]]] = {}
        """By slot and iteration: the expert and the pairs of each block."""
        self._copies: dict[int, tuple[Floats, NDArray[np.int32]]] = {}
        self._located: dict[tuple[int, str, int], tuple[Floats, NDArray[np.int32], int]] = {}

    @property
    def length(self) -> NDArray[np.int64]:
        return np.asarray(np.maximum(self.position + 1, [len(row.token_ids) for row in self.rows]))

    def begin_step(self) -> None:
        for of_last_step in (self.choices, self.operands, self.row_values, self._located):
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

    def read(self, ref: BufferRef, iteration: int) -> Floats:
        return self.copy_of(ref, iteration)[0]

    def write(self, ref: BufferRef, iteration: int, first_row: int, start: int, values: Floats) -> None:
        """`values` is [row, ...]."""
        buffer, values = self.schedule.graph.buffers[ref.buffer], values.reshape(len(values), -1)
        if buffer.routing is None:
            self._store(ref, iteration, first_row, start, values)
            return
        part = buffer.size // len(self.peers)
        for peer in self.peers:
            offset = start - peer.rank * part if buffer.routing == "scatter" else start
            if (sent := values[:, max(0, -offset) : max(0, part - offset)]).size:
                peer._store(ref, iteration, first_row, self.rank * part + max(0, offset), sent)

    def _store(self, ref: BufferRef, iteration: int, first_row: int, start: int, values: Floats) -> None:
        stored, epochs, epoch = self.copy_of(ref, iteration)
        at = slice(first_row, first_row + len(values)), slice(start, start + values.shape[1])
        if not self._exact and self.schedule.memory.placements[ref.buffer].handoff == "tagged":
            values = (values.astype(np.float32, copy=False).view(np.uint32) & _WITHOUT_TAG).view(np.float32)
        stored[at], epochs[at] = values, epoch

    def weight(self, number: int, iteration: int, expert: int = 0) -> Floats:
        weight = self.schedule.graph.weights[number]
        return self.memory.weights[number][iteration % weight.copies * weight.experts + expert]

    def table_rows(self, number: int, iteration: int, rows: NDArray[np.int64]) -> Floats:
        """Each from the rank that holds it."""
        tables = [peer.weight(number, iteration)[0] for peer in self.peers]
        return np.stack([tables[rank][row] for rank, row in zip(*divmod(rows, len(tables[0])), strict=True)])

    def to_bf16(self, values: Floats) -> Floats:
        return values if self._exact else values.astype(ml_dtypes.bfloat16).astype(np.float32)
