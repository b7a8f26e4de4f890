"""The tasks of a mixture of experts in numpy."""

from functools import cache

import numpy as np

from mpkc.emulator.attention import Runner
from mpkc.emulator.formulas import Evaluator
from mpkc.emulator.state import State
from mpkc.kernels.experts.tasks import GroupedMatmulBase, RoutedMatmul, SortByExpert, TopKRouting, block_pairs
from runtime_loader.weights.layout import TILE_ROWS


def choose(stage: TopKRouting) -> Runner:
    def run(state: State, iteration: int, rows: slice) -> None:
        scores = state.read(stage.scores, iteration)[rows]
        experts = np.argsort(-scores, axis=1, kind="stable")[:, : stage.choices]
        every = np.exp(scores - scores.max(axis=1, keepdims=True))
        chosen = np.take_along_axis(every, experts, axis=1)
        weights = chosen / (chosen if stage.renormalize else every).sum(axis=1, keepdims=True)
        state.write(stage.routes, iteration, rows.start, 0, np.hstack([experts, weights], dtype=np.float32))

    return run


def group(stage: SortByExpert) -> Runner:
    size = block_pairs(stage.rows)

    def run(state: State, iteration: int, rows: slice) -> None:
        experts = state.read(stage.routes, iteration)[:, : stage.choices].ravel()
        by_expert = ((expert, np.flatnonzero(experts == expert).tolist()) for expert in range(stage.experts))
        state.plans[stage.blocks, iteration] = [
            (expert, pairs[start : start + size]) for expert, pairs in by_expert for start in range(0, len(pairs), size)
        ]
        state.write(stage.blocks, iteration, 0, 0, np.zeros(rows.stop, np.float32))

    return run


def routed_matmul(stage: RoutedMatmul, first: int, count: int) -> Runner:
    (choice, unit), (start, stop) = stage.locate(first), stage.outputs(first, count)
    operand, epilogue = (
        Evaluator(stage.operand, choice % stage.operand.vectors, 1),
        Evaluator(stage.epilogue, start, stop - start),
    )

    def run(state: State, iteration: int, rows: slice) -> None:
        expert = int(state.read(stage.routes, iteration)[0, choice])
        matrix = state.weight(stage.matrix.weight, iteration, expert)[:, unit * TILE_ROWS :][:, : stop - start]
        accumulators = matrix @ state.to_bf16(operand(state, iteration, rows)[0][:, 0]).T
        state.write(stage.output, iteration, 0, start, epilogue(state, iteration, rows, accumulators)[0])

    return run


def grouped_matmul(stage: GroupedMatmulBase, task: int) -> Runner:
    firsts = range(0, stage.matrix_units, stage.item_units)
    epilogue = cache(lambda start: Evaluator(stage.epilogue, start, TILE_ROWS))

    def run_pair(state: State, iteration: int, expert: int, pair: int, first: int) -> None:
        row, choice = divmod(pair, stage.choices)
        parts = state.read(stage.source, iteration)[row].reshape(stage.operand.vectors, -1)
        matrix, operand = (
            state.weight(stage.matrix.weight, iteration, expert),
            state.to_bf16(parts[choice % len(parts)]),
        )
        for unit in range(first, min(first + stage.item_units, stage.matrix_units)):
            accumulators, start = (
                matrix[:, unit * TILE_ROWS :][:, :TILE_ROWS] @ operand[:, None],
                stage.output_of(choice, unit),
            )
            state.write(
                stage.output,
                iteration,
                row,
                start,
                epilogue(start)(state, iteration, slice(row, row + 1), accumulators)[0],
            )

    def run(state: State, iteration: int, rows: slice) -> None:
        blocks = state.plans[stage.blocks, iteration]
        for item in range(task, len(blocks) * len(firsts), stage.tasks):
            expert, pairs = blocks[item // len(firsts)]
            for pair in pairs:
                run_pair(state, iteration, expert, pair, firsts[item % len(firsts)])

    return run
