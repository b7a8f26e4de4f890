"""The attention tasks in numpy. A position's entry in a cache is [key or value, head, element]."""

from collections.abc import Callable

import numpy as np

from mpkc.evaluation.formulas import Evaluator
from mpkc.evaluation.numbers import attend, exponentials, to_cache
from mpkc.evaluation.tasks import Memory, Runner, SpanRows, reference
from mpkc.ir.index import Integers
from mpkc.ir.state import part_at
from mpkc.kernels.attention.prefill import Append, PrefillAttend
from mpkc.kernels.attention.tasks import Attend, Cache, Merge, MergeRows


@reference.register
def _attend(stage: Attend, unit: int, count: int) -> Runner:
    (head, cache_head), size = stage.heads_of(unit), stage.cache.entry.value_size
    queries, append = Evaluator(stage.queries, head, stage.group_heads), _appender(stage, cache_head, 1)

    def run_row(memory: Memory, span: SpanRows, position: int, split: int, splits: int) -> None:
        row = span.rows_at(position, position + 1)
        positions = stage.cached_positions(split, position, memory.iteration, span.positions.start)
        entries = _cached(memory, stage.cache, row.start, cache_head, positions)
        if stage.keys and split == splits - 1:
            stop = span.positions.stop if stage.sees_span else position + 1
            visible = span.rows_at(stage.window.first_visible(position, memory.iteration), stop)
            entries = np.concatenate([entries, append(memory, visible)[:, :, 0]])
        sinks = _sinks(memory, stage, head, stage.group_heads) if split == 0 else None
        sums, largest, weight = attend(memory.numbers, queries(memory, row)[0], entries, stage.scale, stage.cap, sinks)
        weighted = sums[:, :size]
        if splits == 1 or stage.records is None:
            memory.write(stage.output, row.start, head * size, memory.numbers.apply("div", weighted, weight)[None])
            return
        records = np.zeros((stage.group_heads, stage.record_size), weighted.dtype)
        records[:, :size], records[:, -4:-2] = weighted, np.hstack([largest, weight])
        for n, record in enumerate(records):
            memory.write(stage.records, row.start, stage.record(head + n, split), record[None])

    def run(memory: Memory, rows: slice) -> None:
        earlier_splits = 0
        for span, _, position, splits in _split_rows(memory, stage, rows):
            if (split := stage.split_of(unit, earlier_splits)) < splits:
                run_row(memory, span, position, split, splits)
            earlier_splits += splits
        if stage.appended and not stage.cache.is_shared:
            start, stop = stage.appended_share(unit)
            memory.mark(stage.appended, rows, start, stop - start)

    return run


@reference.register
def _merge(stage: Merge, first: int, count: int) -> Runner:
    def run(memory: Memory, rows: slice) -> None:
        for _, row, _, splits in _split_rows(memory, stage, rows):
            _merge_outputs(memory, stage, row, splits, *stage.outputs(first, count))

    return run


@reference.register
def _merge_rows(stage: MergeRows, task: int, count: int) -> Runner:
    size, items = stage.item_heads * stage.cache.entry.value_size, stage.heads // stage.item_heads

    def run(memory: Memory, rows: slice) -> None:
        for _, row, _, splits in _split_rows(memory, stage, rows):
            for item in range((task - row * items) % stage.tasks, items, stage.tasks):
                _merge_outputs(memory, stage, row, splits, item * size, (item + 1) * size)

    return run


def _merge_outputs(memory: Memory, stage: Merge | MergeRows, row: int, splits: int, start: int, stop: int) -> None:
    if splits == 1:
        return
    heads, elements = divmod(np.arange(start, stop)[:, None], stage.cache.entry.value_size)
    numbers, (words,) = memory.numbers, memory.read(stage.records, slice(row, row + 1))
    records = (heads * stage.splits + np.arange(splits)) * stage.record_size
    largest, weight = (words[records + 4 * stage.quads + n] for n in range(2))
    factors = exponentials(numbers, largest, numbers.reduce("max", largest))
    sums = numbers.reduce("sum", numbers.apply("mul", factors, np.stack([words[records + elements], weight])))
    memory.write(stage.output, row, start, numbers.apply("div", *sums)[None])


@reference.register
def _append(stage: Append, first: int, count: int) -> Runner:
    append = _appender(stage, 0, stage.cache.heads)

    def run(memory: Memory, rows: slice) -> None:
        if (start := max(rows.start, memory.decoding)) < rows.stop:
            append(memory, slice(start, rows.stop))
        if stage.appended:
            memory.mark(stage.appended, rows)

    return run


@reference.register
def _prefill_attend(stage: PrefillAttend, task: int, count: int) -> Runner:
    size, value_size = stage.cache.entry.size, stage.cache.entry.value_size

    def run_item(memory: Memory, span: SpanRows, block: range, head: int, values: range) -> None:
        rows = span.rows_at(block.start, block.stop)
        positions = np.arange(stage.window.first_visible(block.start, memory.iteration), block.stop)
        entries = _cached(memory, stage.cache, rows.start, head * stage.cache.heads // stage.heads, positions)
        ages = np.array(block)[:, None] - positions
        hidden = (ages < 0) | (ages >= (stage.window.size_at(memory.iteration) or len(positions)))
        queries = memory.read(stage.queries, rows)[:, head * size : (head + 1) * size]
        sinks = _sinks(memory, stage, head, 1)
        weighted, _, weight = attend(memory.numbers, queries, entries, stage.scale, stage.cap, sinks, hidden)
        output = memory.numbers.apply("div", weighted[:, values.start : values.stop], weight)
        memory.write(stage.output, rows.start, head * value_size + values.start, output)

    def run(memory: Memory, rows: slice) -> None:
        for number, block, head, values in stage.items(task, [span.positions for span in memory.prompts]):
            run_item(memory, memory.prompts[number], block, head, values)

    return run


def _sinks(memory: Memory, stage: Attend | PrefillAttend, first_head: int, heads: int) -> np.ndarray | None:
    return memory.vector(stage.sinks)[first_head : first_head + heads, None] if stage.sinks else None


def _split_rows(memory: Memory, stage: Attend | Merge | MergeRows, rows: slice) -> list[tuple[SpanRows, int, int, int]]:
    """For each row: its span, its number, its position, and how many splits it has."""
    return memory.once(
        id(stage),
        lambda: [
            (span, row, position, stage.variant_at(position, memory.iteration, span.positions.start))
            for span in memory.spans_within(rows)
            for row, position in zip(span.rows, span.positions, strict=True)
        ],
    )


def _appender(stage: Attend | Append, first_head: int, heads: int) -> Callable[[Memory, slice], np.ndarray]:
    """A function that gives some heads of the rows' entries, and stores them unless the caller keeps the cache."""
    cache, evaluators = stage.cache, [Evaluator(x, first_head, heads) for x in (stage.keys, stage.values) if x]

    def append(memory: Memory, rows: slice) -> np.ndarray:
        vectors = np.stack([evaluate(memory, rows) for evaluate in evaluators], axis=1)
        entries = to_cache(memory.numbers, cache.entry, vectors)
        if not cache.callers:
            within = np.s_[:, first_head : first_head + heads]
            memory.store_entries(part_at(cache.parts, memory.iteration), rows.start, within, entries)
        return entries

    return append


def _cached(memory: Memory, cache: Cache, row: int, head: int, positions: Integers) -> np.ndarray:
    if callers := cache.callers:
        arrays = (memory.array(number, slice(row, row + 1)) for number in (callers.keys, callers.values))
        return np.stack([array[0, head, positions] for array in arrays], axis=1)
    return memory.load_entries(part_at(cache.parts, memory.iteration), row, positions, np.s_[:, head])
