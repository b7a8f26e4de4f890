"""One row with random inputs, weights and state, as both the op graph and its tasks see it."""

from dataclasses import replace
from functools import cache
from typing import Protocol

import numpy as np

from mpkc.evaluation.numbers import Numbers
from mpkc.evaluation.tasks import Memory, SpanRows, Within, reference
from mpkc.ir import ops
from mpkc.ir.graph import Value
from mpkc.ir.index import Integers
from mpkc.ir.rows import Rows
from mpkc.ir.stages import StageGraph
from mpkc.ir.state import StatePart, part_at
from mpkc.ir.storage import BufferRef, WeightRef
from mpkc.ir.tasks import TaskGraph
from runtime_loader.weights.origins import Origin


class RandomNumbers(Numbers, Protocol):
    def random(self, label: str, shape: ops.Shape) -> np.ndarray:
        """The same label gives the same numbers."""

    def parameter(self, origin: Origin, shape: ops.Shape) -> np.ndarray: ...

    def linear(self, origin: Origin, outputs: int, x: np.ndarray) -> np.ndarray:
        """A vector times a random weight, which is too large to keep."""


class RandomRow:
    def __init__(self, numbers: RandomNumbers, position: int) -> None:
        self.numbers, self.position, self._random = numbers, position, cache(numbers.random)
        self._pools: dict[tuple[StatePart, int], np.ndarray] = {}

    def scalar(self, name: ops.StepScalar) -> int:
        return {"token": 1, "position": self.position, "length": self.position + 1}[name]

    def input(self, name: str, shape: tuple[int | None, ...]) -> np.ndarray:
        return self._random(name, tuple(size or self.position for size in shape))

    def parameter(self, origin: Origin, shape: ops.Shape) -> np.ndarray:
        return self.numbers.parameter(origin, shape)

    def table_row(self, origin: Origin, index: int) -> np.ndarray:
        return self._random(f"{origin.name} {index}", origin.shape[1:])

    def linear(self, origin: Origin, outputs: int, x: np.ndarray) -> np.ndarray:
        return self.numbers.linear(origin, outputs, x)

    def history(self, value: Value, iteration: int, entry: np.ndarray) -> np.ndarray:
        entries = self.state(value, iteration, entry.shape)
        entries[-1] = entry
        return entries

    def state(self, value: Value, iteration: int, shape: ops.Shape) -> np.ndarray:
        assert isinstance(value.op, ops.StatefulOp)
        return self.pool(part_at(value.op.parts, iteration), iteration)

    def pool(self, part: StatePart, iteration: int) -> np.ndarray:
        """A recurrent state, or else the entries of all positions up to the row's. All start random."""
        part, iteration = replace(part, shared_layer=None), part.layer_at(iteration)
        if (part, iteration) not in self._pools:
            shape = (*([] if part.declared.kind == "recurrent" else [self.position + 1]), *part.declared.shape)
            self._pools[part, iteration] = self.numbers.random(f"{part} {iteration}", shape).copy()
        return self._pools[part, iteration]

    def left_state(self) -> dict[str, np.ndarray]:
        """What the row has left for later steps."""
        return {
            f"{part} in layer {iteration}": (pool if part.declared.kind == "recurrent" else pool[-1]).ravel()
            for (part, iteration), pool in self._pools.items()
        }


def evaluate_tasks(tasks: TaskGraph, row: RandomRow, most_iterations: int | None = None) -> dict[str, np.ndarray]:
    """The outputs, as `evaluate_graph` gives them. The row is the last, as the first has the simplest splits."""
    graph = tasks.graph
    memory = _OneRow(graph, row, [min(count, most_iterations or count) for count in graph.iterations])
    for segment, iterations in enumerate(memory.iterations):
        runners = [
            (stage, reference(stage, task.first, task.count))
            for task in tasks.tasks
            if (stage := graph.stages[task.stage]).segment == segment
            and stage.rows.subset != "decoding"
            and stage.rows_of(task.first, task.count)[1] == stage.rows.all[1]
        ]
        for memory.iteration in range(iterations):
            for stage, run in runners:
                if stage.runs_in(memory.iteration):
                    run(memory, slice(stage.rows.count - 1, stage.rows.count))
    outputs = {x.name: BufferRef(n, "first") for n, x in enumerate(graph.buffers) if x.role == "output"}
    return memory.sampled | {name: memory.read(ref, slice(1))[0] for name, ref in outputs.items()}


class _OneRow(Memory):
    """It holds a single row, whatever its number."""

    def __init__(self, graph: StageGraph, row: RandomRow, iterations: list[int]) -> None:
        span = SpanRows(range(graph.rows.count - 1, graph.rows.count), range(row.position, row.position + 1))
        super().__init__(row.numbers, [span])
        self._graph, self._row, self.iterations = graph, row, iterations
        self.sampled: dict[str, np.ndarray] = {}
        self._buffers: dict[tuple[int, int], np.ndarray] = {}

    def count_rows(self, rows: Rows) -> int:
        return rows.count

    def scalar(self, name: ops.StepScalar, rows: slice) -> Integers:
        return np.array([self._row.scalar(name)])

    def read(self, ref: BufferRef, rows: slice) -> np.ndarray:
        """What no task has written is noise."""
        buffer = self._graph.buffers[ref.buffer]
        key = ref.buffer, ref.version_at(self.iteration, self.iterations[buffer.segment])
        if key not in self._buffers:
            self._buffers[key] = self._row.numbers.random("noise", (1, buffer.size)).copy()
        return self._buffers[key]

    def write(self, ref: BufferRef, first_row: int, start: int, values: np.ndarray) -> None:
        copies = self._graph.ranks if self._graph.buffers[ref.buffer].routing else 1
        self.read(ref, slice(1)).reshape(copies, -1)[:, start : start + values.size] = values.ravel()

    def array(self, number: int, rows: slice) -> np.ndarray:
        return self._row.input(self._graph.arrays[number].name, self._graph.arrays[number].shape)[None]

    def vector(self, ref: WeightRef) -> np.ndarray:
        (weight,) = self._graph.weights[ref.weight].parts
        origin = weight.origin.at(self.iteration, expert := self.expert % weight.experts)
        return self.once((ref, expert), lambda: self._row.parameter(origin, weight.shape).ravel())

    def table_rows(self, ref: WeightRef, indices: Integers) -> np.ndarray:
        (weight,) = self._graph.weights[ref.weight].parts
        return self._row.table_row(weight.origin.at(self.iteration), indices.item())[None]

    def multiply(self, ref: WeightRef, operands: np.ndarray, outputs: slice, expert: int = 0) -> np.ndarray:
        def whole() -> np.ndarray:
            weight, (vector,) = self._graph.weights[ref.weight], operands
            parts = [self._row.linear(x.origin.at(self.iteration, expert), x.shape[0], vector) for x in weight.parts]
            return np.stack(parts) if weight.interleaved else np.concatenate(parts)[None]

        return self.once((ref, expert, operands.tobytes()), whole)[:, outputs, None]

    def load_entries(self, part: StatePart, row: int, positions: Integers, within: Within) -> np.ndarray:
        return self._row.pool(part, self.iteration)[:, *within].take(positions, axis=0)

    def store_entries(
        self, part: StatePart, first_row: int, within: Within, entries: np.ndarray, ahead: int = 0
    ) -> None:
        self._row.pool(part, self.iteration)[-1:, *within] = entries

    def load_state(self, part: StatePart, row: int) -> np.ndarray:
        return self._row.pool(part, self.iteration)

    def store_state(self, part: StatePart, row: int, within: Within, values: np.ndarray) -> None:
        self._row.pool(part, self.iteration)[within] = values

    def report_logits(self, rows: slice, logits: np.ndarray, offsets: np.ndarray | None = None) -> None:
        self.sampled = {"next_token": logits[0]}
