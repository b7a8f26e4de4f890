"""Routing, and the tasks of a mixture of experts, in numpy."""

from functools import cache

import numpy as np

from mpkc.evaluation.formulas import Evaluator
from mpkc.evaluation.graphs import Site, meaning
from mpkc.evaluation.numbers import Numbers, exponentials
from mpkc.evaluation.tasks import Memory, Runner, reference
from mpkc.ir.index import Integers
from mpkc.ir.ops import Route
from mpkc.ir.storage import BufferRef
from mpkc.kernels.experts.tasks import GroupedMatmulBase, RoutedMatmul, SortByExpert, TopKRouting, block_pairs
from runtime_loader.weights.layout import TILE_ROWS

_LEAST_TOTAL = 1e-20
"""Sigmoids may all round to 0."""


@meaning.register
def _route(op: Route, site: Site, *operands: np.ndarray) -> np.ndarray:
    numbers = site.row.numbers
    scores, bias, scales = (*operands, numbers.constant([0]), numbers.constant([1]))[:3]
    return route(numbers, op, site.value.size // 2, scores, bias, scales)


def route(
    numbers: Numbers, op: Route, choices: int, scores: np.ndarray, bias: np.ndarray, scales: np.ndarray
) -> np.ndarray:
    """Along the last axis: the numbers of the chosen experts, and then their weights."""
    scores = numbers.apply("sigmoid", scores) if op.sigmoid else scores
    ranks = numbers.apply("add", scores, bias)
    rivals = _in_best_groups(numbers, op, ranks)
    places, best = numbers.top_k(np.take_along_axis(ranks, rivals, -1), choices)
    experts = np.take_along_axis(rivals, places, -1)
    chosen, bias, scales = (
        np.take_along_axis(np.broadcast_to(x, ranks.shape), experts, -1) for x in (scores, bias, scales)
    )
    # For floats this adds 0. In a finite field, it makes the weights depend on every rank.
    chosen = numbers.apply("add", chosen, numbers.apply("sub", best, numbers.apply("add", chosen, bias)))
    if not op.sigmoid:
        summed = chosen if op.renormalize else scores
        largest = numbers.reduce("max", summed)
        total = numbers.reduce("sum", exponentials(numbers, summed, largest))
        chosen = numbers.apply("div", exponentials(numbers, chosen, largest), total)
    elif op.renormalize:
        total = numbers.apply("add", numbers.reduce("sum", chosen), numbers.constant([_LEAST_TOTAL]))
        chosen = numbers.apply("div", chosen, total)
    return np.concatenate([numbers.constant(experts), numbers.apply("mul", chosen, scales)], axis=-1)


def _in_best_groups(numbers: Numbers, op: Route, ranks: np.ndarray) -> Integers:
    """The experts that compete, in rising order."""
    *rows, experts = ranks.shape
    best_two = numbers.top_k(ranks.reshape(*rows, op.groups, -1), 2)[1]
    groups = np.sort(numbers.top_k(numbers.reduce("sum", best_two)[..., 0], op.chosen_groups)[0])
    return np.arange(experts).reshape(op.groups, -1)[groups].reshape(*rows, -1)


@reference.register
def _top_k_routing(stage: TopKRouting, first: int, count: int) -> Runner:
    formulas = [Evaluator(formula, 0, formula.vectors) for formula in (stage.scores, stage.bias, stage.scales)]

    def run(memory: Memory, rows: slice) -> None:
        operands = (formula(memory, rows)[..., 0] for formula in formulas)
        memory.write(stage.routes, rows.start, 0, route(memory.numbers, stage.op, stage.choices, *operands))

    return run


@reference.register
def _sort_by_expert(stage: SortByExpert, first: int, count: int) -> Runner:
    size = block_pairs(stage.rows)

    def run(memory: Memory, rows: slice) -> None:
        experts = memory.numbers.integers(memory.read(stage.routes, rows)[:, : stage.choices]).ravel()
        for expert in np.unique(experts).tolist():
            pairs = (rows.start * stage.choices + np.flatnonzero(experts == expert)).tolist()
            _blocks(memory, stage.blocks).extend((expert, pairs[n : n + size]) for n in range(0, len(pairs), size))
        memory.mark(stage.blocks, rows)

    return run


@reference.register
def _routed_matmul(stage: RoutedMatmul, first: int, count: int) -> Runner:
    (choice, unit), (start, stop) = stage.locate(first), stage.outputs(first, count)
    operand = Evaluator(stage.operand, choice % stage.operand.vectors, 1)
    epilogue = Evaluator(stage.epilogue, start, stop - start)
    outputs = slice(unit * TILE_ROWS, unit * TILE_ROWS + stop - start)

    def run(memory: Memory, rows: slice) -> None:
        memory.expert = expert = memory.numbers.integers(memory.read(stage.routes, rows)[:, choice]).item()
        vector = memory.once((id(stage), choice), lambda: memory.numbers.to_bf16(operand(memory, rows)[:, 0]))
        accumulators = memory.multiply(stage.matrix, vector, outputs, expert)
        memory.write(stage.output, rows.start, start, epilogue(memory, rows, accumulators))

    return run


@reference.register
def _grouped_matmul(stage: GroupedMatmulBase, task: int, count: int) -> Runner:
    epilogue = cache(lambda start: Evaluator(stage.epilogue, start, TILE_ROWS))

    def run_pair(memory: Memory, expert: int, pair: int, units: range) -> None:
        memory.expert, (row, choice) = expert, divmod(pair, stage.choices)
        rows = slice(row, row + 1)
        parts = memory.read(stage.source, rows).reshape(stage.operand.vectors, 1, -1)
        vector = memory.numbers.to_bf16(parts[choice % len(parts)])
        for unit in units:
            outputs, start = slice(unit * TILE_ROWS, (unit + 1) * TILE_ROWS), stage.output_of(choice, unit)
            accumulators = memory.multiply(stage.matrix, vector, outputs, expert)
            memory.write(stage.output, row, start, epilogue(start)(memory, rows, accumulators))

    def run(memory: Memory, rows: slice) -> None:
        blocks = _blocks(memory, stage.blocks)
        for block, units in stage.items(task, len(blocks)):
            expert, pairs = blocks[block]
            for pair in pairs:
                run_pair(memory, expert, pair, units)

    return run


def _blocks(memory: Memory, ref: BufferRef) -> list[tuple[int, list[int]]]:
    """The expert and the pairs of each block. The list stands for the buffer's contents."""
    return memory.once(ref, list)
