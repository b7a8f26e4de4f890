"""What the emulated GPU's memory holds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpkc.evaluation.numbers import FloatingPoint
from mpkc.evaluation.tasks import Memory, SpanRows, Within
from mpkc.ir.index import Integers
from mpkc.ir.ops import StepScalar
from mpkc.ir.rows import Rows
from mpkc.ir.schedule import Schedule
from mpkc.ir.state import PAGE_TOKENS, StatePart
from mpkc.ir.storage import BufferRef, Version, WeightRef
from runtime_loader.scheduling.backend import Floats, Slots, Span, count_decoding

_WITHOUT_TAG = np.uint32(0xFFFFFFFC)


@dataclass
class Resident:
    """What outlives a step, on one rank."""

    weights: list[list[Floats]] = field(default_factory=list)
    """For each packed weight, and each copy and expert of it: a flat vector, or [interleaved matrix, row, column]."""
    pools: dict[tuple[int, int, int], Floats] = field(default_factory=dict)
    """By a part's state, its offset and a layer: [page, token, ...] or [slot, ...]."""

    def make_pools(self, parts: Sequence[StatePart], units: Sequence[int]) -> None:
        self.pools = {}
        for part in parts:
            tokens = () if part.declared.kind == "recurrent" else (PAGE_TOKENS,)
            for layer in part.declared.layers:
                shape = units[part.state], *tokens, *part.declared.shape
                self.pools[part.state, part.offset, layer] = np.zeros(shape, np.float32)


class StepTable:
    """A step's spans, row by row."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self.given, stops = spans, accumulate(span.rows for span in spans)
        self.spans = [
            SpanRows(range(stop - span.rows, stop), range(span.start, span.stop))
            for span, stop in zip(spans, stops, strict=True)
        ]
        self.owners = [span for span in spans for _ in range(span.rows)]
        """The span of each row."""
        self.outputs = [own.rows[span.rows - span.outputs :] for span, own in zip(spans, self.spans, strict=True)]
        """The output rows of each span."""
        self.output_rows = np.array([row for rows in self.outputs for row in rows], np.intp)
        positions = np.array([position for span in self.spans for position in span.positions])
        self.scalars: dict[StepScalar, Integers] = {
            "token": np.array([token for span in spans for token in span.fed_tokens]),
            "position": positions,
            "length": np.maximum(positions + 1, [len(span.token_ids) for span in self.owners]),
        }

    def residual(self, size: int) -> Floats:
        """A copy of what the spans bring, or room for it."""
        own = (
            np.zeros((span.rows, size), np.float32) if span.residual is None else span.residual for span in self.given
        )
        return np.concatenate(list(own))


class RankMemory(Memory):
    """One rank in one step. The emulator ends a step on all SMs before it starts the next."""

    def __init__(self, schedule: Schedule, resident: Resident, table: StepTable, exact: bool, rank: int) -> None:
        super().__init__(FloatingPoint(rounds=not exact), table.spans, rank)
        self._schedule, self._graph, self._resident, self._exact = schedule, schedule.graph, resident, exact
        self.table = table
        self.decoding = count_decoding(table.given) if self._graph.rows.decoding else 0
        self.peers: list[RankMemory] = []
        """All ranks, this one too."""
        self.counters = [0] * schedule.counter_offsets[-1]
        self.flags = [0] * schedule.counter_offsets[-1]
        """For each counter of a collective event: how many ranks have said that their own is complete."""
        self.posted: list[tuple[Any, ...]] | None = None
        """If it stands for a rank of another process: the calls that `take` is to get there."""
        self.arrays: Sequence[Floats] = ()
        """The inputs of a function, with the rows first."""
        self.on_outputs = False
        """Whether the running task numbers only the step's output rows."""
        self.logits: dict[int, Floats] = {}
        """By the row of the step."""
        self.token_offsets: Floats | None = None
        self._copies: dict[int, tuple[Floats, NDArray[np.int32]]] = {}
        self._located: dict[tuple[int, Version, int], tuple[Floats, NDArray[np.int32], int]] = {}

    def count_rows(self, rows: Rows) -> int:
        if rows.subset == "decoding":
            return self.decoding
        return len(self.table.output_rows if rows.subset == "outputs" else self.table.owners)

    def copy_of(self, ref: BufferRef, iteration: int) -> tuple[Floats, NDArray[np.int32], int]:
        """The values [row, element] in a version's place, the version that wrote each of them, and this version."""
        key = ref.buffer, ref.version, iteration
        return self._located.get(key) or self._located.setdefault(key, self._locate(ref, iteration))

    def _locate(self, ref: BufferRef, iteration: int) -> tuple[Floats, NDArray[np.int32], int]:
        address, buffer = self._schedule.address(ref, iteration), self._graph.buffers[ref.buffer]
        if address not in self._copies:
            shape = self.count_rows(buffer.rows), buffer.size
            self._copies[address] = np.zeros(shape, np.float32), np.full(shape, -1, np.int32)
        return *self._copies[address], ref.version_at(iteration, self._graph.iterations[buffer.segment])

    def _step_rows(self, rows: slice) -> slice | Integers:
        return self.table.output_rows[rows] if self.on_outputs else rows

    def scalar(self, name: StepScalar, rows: slice) -> Integers:
        return self.table.scalars[name][self._step_rows(rows)]

    def read(self, ref: BufferRef, rows: slice) -> Floats:
        is_wider = self.on_outputs and self._graph.buffers[ref.buffer].rows == self._graph.rows
        return self.copy_of(ref, self.iteration)[0][self._step_rows(rows) if is_wider else rows]

    def write(self, ref: BufferRef, first_row: int, start: int, values: Floats) -> None:
        buffer, values = self._graph.buffers[ref.buffer], values.reshape(len(values), -1)
        if buffer.routing is None:
            self._store(ref, self.iteration, first_row, start, values)
            return
        part = buffer.size // len(self.peers)
        for peer in self.peers:
            offset = start - peer.rank * part if buffer.routing == "scatter" else start
            if (sent := values[:, max(0, -offset) : max(0, part - offset)]).size:
                peer.take("_store", ref, self.iteration, first_row, self.rank * part + max(0, offset), sent)

    def take(self, method: str, *arguments: Any) -> None:
        """A write from another rank."""
        if self.posted is None:
            getattr(self, method)(*arguments)
        else:
            self.posted.append((method, *arguments))

    def raise_flag(self, counter: int) -> None:
        self.flags[counter] += 1

    def _store(self, ref: BufferRef, iteration: int, first_row: int, start: int, values: Floats) -> None:
        stored, versions, version = self.copy_of(ref, iteration)
        at = slice(first_row, first_row + len(values)), slice(start, start + values.shape[1])
        is_tagged = self._schedule.memory.placements[ref.buffer].handoff == "tagged"
        if is_tagged and not self._exact and self._graph.buffers[ref.buffer].layout == "rows":
            values = (values.astype(np.float32, copy=False).view(np.uint32) & _WITHOUT_TAG).view(np.float32)
        stored[at], versions[at] = values, version

    def array(self, number: int, rows: slice) -> Floats:
        return self.arrays[number][rows]

    def vector(self, ref: WeightRef) -> Floats:
        return self._weight(ref, self.iteration, self.expert % self._graph.weights[ref.weight].experts)

    def table_rows(self, ref: WeightRef, indices: Integers) -> Floats:
        """Each row comes from the rank that holds it."""
        tables = [peer._weight(ref, self.iteration)[0] for peer in self.peers]
        indices = np.minimum(indices, sum(map(len, tables)) - 1)  # A drafter may have fewer tokens.
        return np.stack([tables[rank][row] for rank, row in zip(*divmod(indices, len(tables[0])), strict=True)])

    def multiply(self, ref: WeightRef, operands: Floats, outputs: slice, expert: int = 0) -> Floats:
        return self._weight(ref, self.iteration, expert)[:, outputs] @ operands.T

    def _weight(self, ref: WeightRef, iteration: int, expert: int = 0) -> Floats:
        weight = self._graph.weights[ref.weight]
        copy = weight.layers.index(iteration) if weight.copies > 1 else 0
        return self._resident.weights[ref.weight][copy * weight.experts + expert]

    def load_entries(self, part: StatePart, row: int, positions: Integers, within: Within) -> Floats:
        pages, tokens = divmod(positions, PAGE_TOKENS)
        return np.asarray(self._pool(part)[:, :, *within][np.array(self._pages(part, row))[pages], tokens])

    def store_entries(self, part: StatePart, first_row: int, within: Within, entries: Floats, ahead: int = 0) -> None:
        for row, entry in enumerate(entries, first_row):
            page, token = divmod(self.table.scalars["position"][row] + ahead, PAGE_TOKENS)
            self._pool(part)[self._pages(part, row)[page], token][within] = entry

    def load_state(self, part: StatePart, row: int) -> Floats:
        if self.table.owners[row].start == 0:
            return np.zeros(part.declared.shape, np.float32)
        return np.asarray(self._pool(part)[self._slots(part, row).initial])

    def store_state(self, part: StatePart, row: int, within: Within, values: Floats) -> None:
        """`for_each_slot_after_row` in kernels/recurrent/slots.cuh is the same rule."""
        span, slots, tokens = self.table.owners[row], self._slots(part, row), self.table.scalars["position"][row] + 1
        if span.stop - tokens <= len(span.drafts):
            self._pool(part)[slots.at(tokens)][within] = values
        if slots.snapshot is not None and tokens == span.stop // PAGE_TOKENS * PAGE_TOKENS:
            self._pool(part)[slots.snapshot][within] = values

    def _pool(self, part: StatePart) -> Floats:
        return self._resident.pools[part.state, part.offset, part.layer_at(self.iteration)]

    def _pages(self, part: StatePart, row: int) -> Sequence[int]:
        pages = self.table.owners[row].tables[part.state]
        assert not isinstance(pages, Slots)
        return pages

    def _slots(self, part: StatePart, row: int) -> Slots:
        slots = self.table.owners[row].tables[part.state]
        assert isinstance(slots, Slots)
        return slots

    def report_logits(self, rows: slice, logits: Floats, offsets: Floats | None = None) -> None:
        self.token_offsets = offsets
        numbers = np.arange(len(self.table.owners))[self._step_rows(rows)]
        self.logits.update(zip(numbers.tolist(), logits.copy(), strict=True))
