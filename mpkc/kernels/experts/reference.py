"""The tasks of a mixture of experts in numpy."""

from functools import cache

import numpy as np

from mpkc.evaluation.formulas import Evaluator
from mpkc.evaluation.numbers import route
from mpkc.evaluation.tasks import Memory, Runner, reference
from mpkc.ir.storage import BufferRef
from mpkc.kernels.experts.tasks import GroupedMatmulBase, RoutedMatmul, SortByExpert, TopKRouting, block_pairs
from runtime_loader.weights.layout import TILE_ROWS


@reference.register
def _top_k_routing(stage: TopKRouting, first: int, count: int) -> Runner:
    def run(memory: Memory, rows: slice) -> None:
        routes = route(memory.numbers, memory.read(stage.scores, rows), stage.choices, stage.renormalize)
        memory.write(stage.routes, rows.start, 0, routes)
        memory.report_routes(stage.routes, rows.start, memory.numbers.integers(routes[:, : stage.choices]))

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
        expert = memory.numbers.integers(memory.read(stage.routes, rows)[:, choice]).item()
        vector = memory.once((id(stage), choice), lambda: memory.numbers.to_bf16(operand(memory, rows)[:, 0]))
        accumulators = memory.multiply(stage.matrix, vector, outputs, expert)
        memory.write(stage.output, rows.start, start, epilogue(memory, rows, accumulators))

    return run


@reference.register
def _grouped_matmul(stage: GroupedMatmulBase, task: int, count: int) -> Runner:
    first_units = range(0, stage.matrix_units, stage.item_units)
    epilogue = cache(lambda start: Evaluator(stage.epilogue, start, TILE_ROWS))

    def run_pair(memory: Memory, expert: int, pair: int, first_unit: int) -> None:
        row, choice = divmod(pair, stage.choices)
        rows = slice(row, row + 1)
        parts = memory.read(stage.source, rows).reshape(stage.operand.vectors, 1, -1)
        vector = memory.numbers.to_bf16(parts[choice % len(parts)])
        for unit in range(first_unit, min(first_unit + stage.item_units, stage.matrix_units)):
            outputs, start = slice(unit * TILE_ROWS, (unit + 1) * TILE_ROWS), stage.output_of(choice, unit)
            accumulators = memory.multiply(stage.matrix, vector, outputs, expert)
            memory.write(stage.output, row, start, epilogue(start)(memory, rows, accumulators))

    def run(memory: Memory, rows: slice) -> None:
        blocks = _blocks(memory, stage.blocks)
        for item in range(task, len(blocks) * len(first_units), stage.tasks):
            expert, pairs = blocks[item // len(first_units)]
            for pair in pairs:
                run_pair(memory, expert, pair, first_units[item % len(first_units)])

    return run


def _blocks(memory: Memory, ref: BufferRef) -> list[tuple[int, list[int]]]:
    """The expert and the pairs of each block. The list stands for the buffer's contents."""
    return memory.once(ref, list)
