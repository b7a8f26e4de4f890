"""Evaluates one row of a task graph, task by task: with its formulas, its lanes and its splits of the cache."""

from collections.abc import Sequence
from functools import cache
from typing import assert_never

import numpy as np

from mpkc.ir import formula as f
from mpkc.ir.stages import Stage
from mpkc.ir.storage import BufferRef
from mpkc.ir.tasks import TaskGraph
from mpkc.kernels.attention.prefill import Append, PrefillAttend
from mpkc.kernels.attention.tasks import Attend, Cache, Merge
from mpkc.kernels.elementwise.tasks import Map
from mpkc.kernels.experts.tasks import RoutedMatmul, SortByExpert, TopKRouting
from mpkc.kernels.matmul.tasks import MatmulBase
from mpkc.kernels.sampling.tasks import Advance, FinalSampling, PartialSampling
from mpkc.search.arithmetic import Arithmetic, attend, past, route
from mpkc.search.whole import ITERATIONS, step_scalar
from runtime_loader.weights.layout import TILE_ROWS


def evaluate_tasks(tasks: TaskGraph, numbers: Arithmetic, position: int) -> dict[str, np.ndarray]:
    return _Row(tasks, numbers, position).run()


class _Row:
    """The last one, since the first has the simplest share of every split."""

    def __init__(self, tasks: TaskGraph, numbers: Arithmetic, position: int) -> None:
        self._tasks, self._graph, self._numbers, self._position = tasks.tasks, tasks.graph, numbers, position
        self._row, self._iteration = self._graph.rows.count - 1, 0
        self._iterations = [min(iterations, ITERATIONS) for iterations in self._graph.iterations]
        self._buffers: dict[tuple[int, int], np.ndarray] = {}
        self._appended: dict[Cache, list[np.ndarray]] = {}
        self._matmul, self._random = cache(self._whole_matmul), cache(numbers.random)

    def run(self) -> dict[str, np.ndarray]:
        graph = self._graph
        for segment, iterations in enumerate(self._iterations):
            for self._iteration in range(iterations):
                for task in self._tasks:
                    stage = graph.stages[task.stage]
                    if stage.segment == segment and self._row in range(*stage.rows_of(task.first, task.count)):
                        self._run(stage, task.first, task.count)
        self._iteration = 0
        if deciding := next((stage for stage in graph.stages if isinstance(stage, FinalSampling)), None):
            return {"next_token": self._read(deciding.logits)[: deciding.vocabulary]}
        return {x.name: self._read(BufferRef(n, "first")) for n, x in enumerate(graph.buffers) if x.role == "output"}

    def _run(self, stage: Stage, first: int, count: int) -> None:
        match stage:
            case Map():
                vectors = self._result(stage.formula, *stage.vectors_of(first, count))
                self._write(stage.output, stage.outputs(first, count)[0], vectors[:, :1] if stage.reduces else vectors)
            case TopKRouting():
                self._write(stage.routes, 0, route(self._numbers, self._read(stage.scores), stage.choices))
            case MatmulBase():
                (start, stop), is_routed = stage.outputs(first, count), isinstance(stage, RoutedMatmul)
                expert, unit = stage.locate(first) if isinstance(stage, RoutedMatmul) else (0, 0)
                accumulators, operand = self._matmul(stage, self._iteration, expert)
                own = accumulators[:, unit * TILE_ROWS if is_routed else start :][:, : stop - start, None]
                self._write(stage.output, start, self._result(stage.epilogue, start, stop - start, own, operand))
            case Attend():
                self._attend(stage, first)
            case Merge():
                if (splits := stage.variant_at(self._position, self._iteration)) > 1:
                    self._merge(stage, *stage.outputs(first, count), splits)
            case Append():
                self._appended[stage.cache] = [self._result(x, 0, x.vectors) for x in (stage.keys, stage.values)]
            case PrefillAttend():
                self._prefill_attend(stage, first)
            case SortByExpert() | PartialSampling() | FinalSampling() | Advance():
                pass  # They sort rows by expert and sample. One row's logits depend on neither.
            case _:
                raise AssertionError(f"{stage.kind} has no form in the search")

    def _whole_matmul(self, stage: MatmulBase, iteration: int, expert: int) -> tuple[np.ndarray, list[np.ndarray]]:
        """All outputs by lane, of which each task takes its own, and the values of the operand's formula."""
        values = self._values(stage.operand, expert % stage.operand.vectors, 1)
        operand = np.broadcast_to(values[stage.operand.result], (1, stage.operand.size))[0]
        weight = self._graph.weights[stage.matrix.weight]
        parts = [self._numbers.linear(x.origin.at(iteration, expert), x.shape[0], operand) for x in weight.parts]
        return np.stack(parts) if weight.interleaved else np.concatenate(parts)[None], values

    def _attend(self, stage: Attend, unit: int) -> None:
        split, splits = stage.split_of(unit, self._row), stage.variant_at(self._position, self._iteration)
        if split >= splits:
            return
        (head, cache_head), size = stage.heads_of(unit), stage.cache.head_size
        positions = stage.cached_positions(split, self._position, self._iteration)
        keys, values = (whole[cache_head, positions] for whole in self._cache(stage.cache))
        if stage.keys and stage.values and split == splits - 1:
            keys = np.vstack([keys, self._result(stage.keys, cache_head, 1)])
            values = np.vstack([values, self._result(stage.values, cache_head, 1)])
        queries = self._result(stage.queries, head, stage.group_heads)
        weighted, largest, weight = attend(self._numbers, queries, keys, values, stage.scale, stage.cap)
        if splits == 1 or stage.records is None:
            self._write(stage.output, head * size, self._numbers.apply("div", weighted, weight))
            return
        for n in range(stage.group_heads):
            self._write(stage.records, start := stage.record(head + n, split), weighted[n])
            self._write(stage.records, start + 4 * stage.quads, np.concatenate([largest[n], weight[n]]))

    def _merge(self, stage: Merge, start: int, stop: int, splits: int) -> None:
        numbers, words = self._numbers, self._read(stage.records)
        heads, elements = divmod(np.arange(start, stop)[:, None], stage.cache.head_size)
        records = (heads * stage.splits + np.arange(splits)) * stage.record_size
        largest, weight = (words[records + 4 * stage.quads + n] for n in range(2))
        factors = numbers.apply("exp", numbers.apply("sub", largest, numbers.reduce("max", largest)))
        sums = (numbers.reduce("sum", numbers.apply("mul", factors, x)) for x in (words[records + elements], weight))
        self._write(stage.output, start, numbers.apply("div", *sums))

    def _prefill_attend(self, stage: PrefillAttend, unit: int) -> None:
        (head, start, stop), size = stage.locate(unit), stage.cache.head_size
        own = head * stage.cache.heads // stage.heads
        first = stage.window.first_visible(self._position, self._iteration)
        both = zip(self._cache(stage.cache), self._appended[stage.cache], strict=True)
        keys, values = (np.vstack([earlier[own, first:], appended[own]]) for earlier, appended in both)
        queries = self._read(stage.queries)[None, head * size : (head + 1) * size]
        weighted, _, weight = attend(self._numbers, queries, keys, values[:, start:stop], stage.scale, stage.cap)
        self._write(stage.output, head * size + start, self._numbers.apply("div", weighted, weight))

    def _cache(self, cache: Cache) -> tuple[np.ndarray, np.ndarray]:
        if cache.given:
            return self._array(cache.given.keys), self._array(cache.given.values)
        return past(self._numbers, cache.offset, self._iteration, (cache.heads, self._position, cache.head_size))

    def _array(self, number: int) -> np.ndarray:
        array = self._graph.arrays[number]
        return self._random(array.name, tuple(size or self._position for size in array.shape))

    def _read(self, ref: BufferRef) -> np.ndarray:
        """What no task has written is noise."""
        buffer = self._graph.buffers[ref.buffer]
        key = ref.buffer, ref.version_at(self._iteration, self._iterations[buffer.segment])
        if key not in self._buffers:
            self._buffers[key] = self._numbers.random("noise", (buffer.size,)).copy()
        return self._buffers[key]

    def _write(self, ref: BufferRef, start: int, values: np.ndarray) -> None:
        copies = self._graph.ranks if self._graph.buffers[ref.buffer].routing else 1
        self._read(ref).reshape(copies, -1)[:, start : start + values.size] = values.ravel()

    def _result(
        self,
        formula: f.Formula,
        first: int,
        count: int,
        accumulators: np.ndarray | None = None,
        operand: Sequence[np.ndarray] = (),
    ) -> np.ndarray:
        return np.broadcast_to(
            self._values(formula, first, count, accumulators, operand)[formula.result], (count, formula.size)
        )

    def _values(
        self,
        formula: f.Formula,
        first: int,
        count: int,
        accumulators: np.ndarray | None = None,
        operand: Sequence[np.ndarray] = (),
    ) -> list[np.ndarray]:
        numbers, variables = self._numbers, formula.variables(first, count)
        values: list[np.ndarray] = []
        for instruction in formula.instructions:
            operands = [values[n] for n in instruction.operands]
            match instruction:
                case f.Number(number):
                    value = numbers.constant([[number]])
                case f.Scalar(name):
                    value = numbers.constant([[step_scalar(name, self._position)]])
                case f.Accumulator(way):
                    value = np.asarray(accumulators)[way]
                case f.OperandTotal(total):
                    value = operand[total]
                case f.Apply(function):
                    value = numbers.apply(function, *operands)
                case f.Select(index, bound):
                    value = np.where(index.evaluate(variables) < bound, *operands)
                case f.Total(reduction):
                    value = numbers.reduce(reduction, np.broadcast_to(operands[0], (count, formula.size)))
                case _:
                    value = self._source(instruction)[np.atleast_2d(instruction.index.evaluate(variables))]
            values.append(value)
        return values

    def _source(self, read: f.Read) -> np.ndarray:
        match read:
            case f.ReadBuffer(ref):
                return self._read(ref)
            case f.ReadArray(array):
                return self._array(array).ravel()
            case f.ReadTable(table, _, stride):
                return self._numbers.constant(table[self._iteration * stride :][: stride or None])
            case f.ReadVector(reference):
                (weight,) = self._graph.weights[reference.weight].parts
                return self._numbers.parameter(weight.origin.at(self._iteration), weight.shape).ravel()
            case f.ReadRow(reference, row):
                (weight,) = self._graph.weights[reference.weight].parts
                return self._random(f"{weight.origin.at(self._iteration).name} {row}", weight.shape[1:])
            case _:
                assert_never(read)
