"""The attention tasks in numpy. A position's entry in a cache is [head, key or value, element]."""

from collections.abc import Callable

import numpy as np

from mpkc.evaluation.formulas import Evaluator
from mpkc.evaluation.numbers import attend, exponentials
from mpkc.evaluation.tasks import Memory, Runner, each_row, reference
from mpkc.ir.index import Integers
from mpkc.kernels.attention.prefill import Append, PrefillAttend
from mpkc.kernels.attention.tasks import Attend, Cache, Merge


@reference.register
def _attend(stage: Attend, unit: int, count: int) -> Runner:
    (head, cache_head), size = stage.heads_of(unit), stage.cache.head_size
    queries, append = Evaluator(stage.queries, head, stage.group_heads), _appender(stage, cache_head, 1)

    def run_row(memory: Memory, row: slice, position: int, split: int, splits: int) -> None:
        positions = stage.cached_positions(split, position, memory.iteration)
        entries = _cached(memory, stage.cache, row.start, cache_head, positions)
        if stage.keys and split == splits - 1:
            entries = np.concatenate([entries, append(memory, row)[:, 0]])
        weighted, largest, weight = attend(memory.numbers, queries(memory, row)[0], entries, stage.scale, stage.cap)
        if splits == 1 or stage.records is None:
            memory.write(stage.output, row.start, head * size, memory.numbers.apply("div", weighted, weight)[None])
            return
        records = np.zeros((stage.group_heads, stage.record_size), weighted.dtype)
        records[:, :size], records[:, -4:-2] = weighted, np.hstack([largest, weight])
        for n, record in enumerate(records):
            memory.write(stage.records, row.start, stage.record(head + n, split), record[None])

    def run(memory: Memory, rows: slice) -> None:
        for row, position in zip(each_row(rows), memory.scalar("position", rows).tolist(), strict=True):
            if (split := stage.split_of(unit, row.start)) < (splits := stage.variant_at(position, memory.iteration)):
                run_row(memory, row, position, split, splits)

    return run


@reference.register
def _merge(stage: Merge, first: int, count: int) -> Runner:
    start, stop = stage.outputs(first, count)
    heads, elements = divmod(np.arange(start, stop)[:, None], stage.cache.head_size)

    def run(memory: Memory, rows: slice) -> None:
        numbers = memory.numbers
        for row, position in zip(each_row(rows), memory.scalar("position", rows).tolist(), strict=True):
            if (splits := stage.variant_at(position, memory.iteration)) == 1:
                continue
            (words,) = memory.read(stage.records, row)
            records = (heads * stage.splits + np.arange(splits)) * stage.record_size
            largest, weight = (words[records + 4 * stage.quads + n] for n in range(2))
            factors = exponentials(numbers, largest, numbers.reduce("max", largest))
            sums = numbers.reduce("sum", numbers.apply("mul", factors, np.stack([words[records + elements], weight])))
            memory.write(stage.output, row.start, start, numbers.apply("div", *sums)[None])

    return run


@reference.register
def _append(stage: Append, first: int, count: int) -> Runner:
    append = _appender(stage, 0, stage.cache.heads)

    def run(memory: Memory, rows: slice) -> None:
        append(memory, rows)
        memory.mark(stage.appended, rows)

    return run


@reference.register
def _prefill_attend(stage: PrefillAttend, unit: int, count: int) -> Runner:
    (head, start, stop), size = stage.locate(unit), stage.cache.head_size

    def run(memory: Memory, rows: slice) -> None:
        own = memory.scalar("position", rows)
        positions = np.arange(stage.window.first_visible(own[0], memory.iteration), own[-1] + 1)
        entries = _cached(memory, stage.cache, rows.start, head * stage.cache.heads // stage.heads, positions)
        queries, ages = memory.read(stage.queries, rows)[:, head * size : (head + 1) * size], own[:, None] - positions
        hidden = (ages < 0) | (ages >= (stage.window.size_at(memory.iteration) or len(positions)))
        weighted, _, weight = attend(memory.numbers, queries, entries, stage.scale, stage.cap, hidden)
        output = memory.numbers.apply("div", weighted[:, start:stop], weight)
        memory.write(stage.output, rows.start, head * size + start, output)

    return run


def _appender(stage: Attend | Append, first_head: int, heads: int) -> Callable[[Memory, slice], np.ndarray]:
    """A function that gives some heads of the rows' entries, and stores them unless the caller keeps the cache."""
    cache, evaluators = stage.cache, [Evaluator(x, first_head, heads) for x in (stage.keys, stage.values) if x]

    def append(memory: Memory, rows: slice) -> np.ndarray:
        entries = memory.numbers.to_bf16(np.stack([evaluate(memory, rows) for evaluate in evaluators], axis=2))
        if not cache.given:
            memory.store_entries(cache.offset, (cache.heads, 2, cache.head_size), rows.start, first_head, entries)
        return entries

    return append


def _cached(memory: Memory, cache: Cache, row: int, head: int, positions: Integers) -> np.ndarray:
    if given := cache.given:
        arrays = (memory.array(number, slice(row, row + 1)) for number in (given.keys, given.values))
        return np.stack([array[0, head, positions] for array in arrays], axis=1)
    return memory.load_entries(cache.offset, (cache.heads, 2, cache.head_size), row, head, positions)
