"""A drafter's own tasks in numpy."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mpkc.evaluation.formulas import Evaluator
from mpkc.evaluation.tasks import Memory, Runner, reference
from mpkc.kernels.drafting.ends import LONGEST_MATCH, Arrive, Depart, LookUp
from mpkc.kernels.drafting.hidden import KeepVector, RecallVectors


@reference.register
def _keep(stage: KeepVector, first: int, count: int) -> Runner:
    evaluate = Evaluator(stage.input, 0, 1)

    def run(memory: Memory, rows: slice) -> None:
        if memory.iteration in stage.kept_in.layers:
            vectors = memory.numbers.to_bf16(evaluate(memory, rows)[:, 0])
            memory.store_entries(stage.state, rows.start, (), vectors, stage.ahead)

    return run


@reference.register
def _recall(stage: RecallVectors, first: int, count: int) -> Runner:
    parts = [replace(stage.state, shared_layer=layer) for layer in stage.state.declared.layers]

    def run(memory: Memory, rows: slice) -> None:
        for row, position in enumerate(memory.scalar("position", rows)[:, None], rows.start):
            memory.write(stage.output, row, 0, np.hstack([memory.load_entries(x, row, position, ()) for x in parts]))

    return run


@reference.register
def _arrive(stage: Arrive, first: int, count: int) -> Runner:
    return lambda memory, rows: memory.mark(stage.output, rows, first)


@reference.register
def _end(stage: Depart | LookUp, first: int, count: int) -> Runner:
    """The emulator moves on between steps, and calls `look_up` there."""
    return lambda memory, rows: None


def look_up(tokens: Sequence[int], count: int) -> list[int]:
    """The drafts after `tokens`."""
    known, anchor = np.array(tokens), len(tokens) - 1
    first, ends = anchor, np.arange(anchor)
    for back in range(min(LONGEST_MATCH, anchor)):
        ends = ends[ends >= back]
        if not len(ends := ends[known[ends - back] == known[anchor - back]]):
            break
        first = int(ends[-1]) + 1
    return [tokens[first + n % (anchor + 1 - first)] for n in range(count)]
