"""The attention tasks in numpy."""

from collections.abc import Callable

import numpy as np

from mpkc.emulator.formulas import Evaluator
from mpkc.emulator.state import State
from mpkc.ir.index import Integers
from mpkc.ir.state import PAGE_TOKENS
from mpkc.kernels.attention.prefill import Append, PrefillAttend
from mpkc.kernels.attention.tasks import Attend, Cache, Merge
from runtime_loader.scheduling.backend import Floats

Runner = Callable[[State, int, slice], None]
"""Runs a task in an iteration, for those of its rows that are in use."""


def attend(stage: Attend, unit: int) -> Runner:
    (head, cache_head), size = stage.heads_of(unit), stage.cache.head_size
    queries, own = Evaluator(stage.queries, head, stage.group_heads), _appender(stage, cache_head, 1)

    def run_row(state: State, iteration: int, row: int, split: int, splits: int) -> None:
        position = int(state.position[row])
        positions = stage.cached_positions(split, position, iteration)
        keys, values = _cached(state, stage.cache, iteration, row, cache_head, positions)
        if stage.keys and split == splits - 1:
            ((key, value),) = own(state, iteration, slice(row, row + 1))
            keys, values = np.concatenate([keys, key]), np.concatenate([values, value])
        scores = _scores(stage, state.to_bf16(queries(state, iteration, slice(row, row + 1))[0][0]), keys)
        weighted, largest, weight = _softmax(state, scores, values)
        if splits == 1 or stage.records is None:
            state.write(stage.output, iteration, row, head * size, (weighted / weight)[None])
            return
        records = np.zeros((stage.group_heads, stage.record_size), np.float32)
        records[:, :size], records[:, -4:-2] = weighted, np.hstack([largest, weight])
        for n, record in enumerate(records):
            state.write(stage.records, iteration, row, stage.record(head + n, split), record[None])

    def run(state: State, iteration: int, rows: slice) -> None:
        for row in range(rows.start, rows.stop):
            if (split := stage.split_of(unit, row)) < (splits := stage.variant_at(int(state.position[row]), iteration)):
                run_row(state, iteration, row, split, splits)

    return run


def merge(stage: Merge, first: int, count: int) -> Runner:
    start, stop = stage.outputs(first, count)
    heads, elements = divmod(np.arange(start, stop), stage.cache.head_size)

    def run(state: State, iteration: int, rows: slice) -> None:
        for row in range(rows.start, rows.stop):
            if (splits := stage.variant_at(int(state.position[row]), iteration)) == 1:
                continue
            words = state.read(stage.records, iteration)[row]
            records = (heads * stage.splits + np.arange(splits)[:, None]) * stage.record_size
            largest, weight = (words[records + 4 * stage.quads + n] for n in range(2))
            factors = np.exp(largest - largest.max(axis=0))
            merged = (factors * words[records + elements]).sum(axis=0) / (factors * weight).sum(axis=0)
            state.write(stage.output, iteration, row, start, merged[None])

    return run


def append(stage: Append) -> Runner:
    store = _appender(stage, 0, stage.cache.heads)

    def run(state: State, iteration: int, rows: slice) -> None:
        store(state, iteration, rows)
        state.write(stage.appended, iteration, rows.start, 0, np.zeros(rows.stop - rows.start, np.float32))

    return run


def prefill_attend(stage: PrefillAttend, unit: int) -> Runner:
    (head, start, stop), size = stage.locate(unit), stage.cache.head_size

    def run(state: State, iteration: int, rows: slice) -> None:
        positions = np.arange(state.position[rows][-1] + 1)
        keys, values = _cached(state, stage.cache, iteration, 0, head * stage.cache.heads // stage.heads, positions)
        queries = state.to_bf16(state.read(stage.queries, iteration)[rows, head * size : (head + 1) * size])
        ages = state.position[rows, None] - positions
        visible = (ages >= 0) & (ages < (stage.window.size_at(iteration) or len(positions)))
        scores = np.where(visible, _scores(stage, queries, keys), np.float32(-np.inf))
        # Zero times NaN is NaN, and a value must reach only the rows that see it.
        finite = np.isfinite(values).all(axis=1, keepdims=True)
        weighted, _, weight = _softmax(state, scores, np.where(finite, values[:, start:stop], 0))
        weighted[(visible & ~finite.T).any(axis=1)] = np.nan
        state.write(stage.output, iteration, rows.start, head * size + start, weighted / weight)

    return run


def _appender(stage: Attend | Append, first_head: int, heads: int) -> Callable[[State, int, slice], Floats]:
    """It gives the rows' keys and values as [row, key or value, head, element]. Only the pool is written to."""
    evaluators = [Evaluator(formula, first_head, heads) for formula in (stage.keys, stage.values) if formula]

    def run(state: State, iteration: int, rows: slice) -> Floats:
        both = state.to_bf16(np.stack([evaluate(state, iteration, rows)[0] for evaluate in evaluators], axis=1))
        for row, vectors in () if stage.cache.given else enumerate(both, rows.start):
            page, token = divmod(state.position[row], PAGE_TOKENS)
            pool = state.memory.caches[stage.cache.offset][iteration]
            pool[state.pages[row][page], :, first_head : first_head + heads, token] = vectors
        return both

    return run


def _cached(
    state: State, cache: Cache, iteration: int, row: int, head: int, positions: Integers
) -> tuple[Floats, Floats]:
    if given := cache.given:
        return state.arrays[given.keys][row, head, positions], state.arrays[given.values][row, head, positions]
    pages, tokens = divmod(positions, PAGE_TOKENS)
    both = state.memory.caches[cache.offset][iteration][state.pages[row][pages], :, head, tokens]
    return both[:, 0], both[:, 1]


def _scores(stage: Attend | PrefillAttend, queries: Floats, keys: Floats) -> Floats:
    scores, cap = queries @ keys.T * np.float32(stage.scale), np.float32(stage.cap)
    return cap * np.tanh(scores / cap) if cap else scores


def _softmax(state: State, scores: Floats, values: Floats) -> tuple[Floats, Floats, Floats]:
    largest = scores.max(axis=1, keepdims=True)
    weights = np.exp(scores - largest)
    return state.to_bf16(weights) @ values, largest, weights.sum(axis=1, keepdims=True)
