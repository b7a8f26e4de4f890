"""The matmul tasks in numpy."""

from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from mpkc.evaluation.formulas import Evaluator
from mpkc.evaluation.tasks import Memory, Runner, reference
from mpkc.kernels.matmul.division import Division
from mpkc.kernels.matmul.prefill import FinishMatmul, PrefillMatmulBase
from mpkc.kernels.matmul.tasks import MatmulBase


@reference.register
def _matmul(stage: MatmulBase, first: int, count: int) -> Runner:
    start, stop = stage.outputs(first, count)
    head = stage.head_of(first)
    operand, epilogue = Evaluator(stage.operand, head, 1), Evaluator(stage.epilogue, start, stop - start)

    def prologue(memory: Memory, rows: slice) -> tuple[np.ndarray, list[np.ndarray]]:
        values = operand.values(memory, rows)
        vectors = np.broadcast_to(values[stage.operand.result], (rows.stop - rows.start, 1, stage.operand.size))
        return memory.numbers.to_bf16(vectors[:, 0]), values

    def run(memory: Memory, rows: slice) -> None:
        vectors, values = memory.once((id(stage), head, rows.start), lambda: prologue(memory, rows))
        if stage.rows.kind == "batch":
            # BLAS sums in an order that depends on the number of rows, and a row's bits must not.
            each = [memory.multiply(stage.matrix, vector[None].copy(), slice(start, stop)) for vector in vectors]
            accumulators = np.concatenate(each, axis=-1)
        else:
            accumulators = memory.multiply(stage.matrix, vectors, slice(start, stop))
        memory.write(stage.output, rows.start, start, epilogue(memory, rows, accumulators, values))

    return run


@reference.register
def _prefill_matmul(stage: PrefillMatmulBase, task: int, count: int) -> Runner:
    """The parts of an item are only another order of the same sums. So the first computes all, and the rest count."""
    epilogue = cache(lambda outputs: Evaluator(stage.epilogue, outputs.start, len(outputs)))
    division_of = cache(stage.division)

    def vectors(memory: Memory, rows: slice, head: int) -> np.ndarray:
        return memory.numbers.to_bf16(Evaluator(stage.operand, head, 1)(memory, rows)[:, 0])

    def run(memory: Memory, rows: slice) -> None:
        division = division_of(memory.count_rows(stage.rows))
        for item, strips in division.parts(task):
            group, block = division.locate(item)
            outputs, head = stage.outputs_of(group), group * stage.heads // stage.groups
            if (own := _block_rows(division, block, rows)) is None or not outputs:
                continue
            if strips.start == 0:
                operands = memory.once((id(stage), head, block), partial(vectors, memory, own, head))
                sums = memory.multiply(stage.matrix, operands, slice(outputs.start, outputs.stop))
            if item < division.whole_items:
                memory.write(stage.output, own.start, outputs.start, epilogue(outputs)(memory, own, sums))
                continue
            parts = memory.once((stage.partials, item), _Parts)
            parts.strips += len(strips)
            if strips.start == 0:
                parts.sums, parts.first_row = sums, own.start

    return run


@reference.register
def _finish_matmul(stage: FinishMatmul, first: int, count: int) -> Runner:
    epilogue = cache(lambda start: Evaluator(stage.epilogue, start, stage.epilogue.vectors - start))
    division_of = cache(stage.division)

    @cache
    def cut_items(division: Division, block: int) -> list[int]:
        items = (division.item(group, block) for group in range(stage.groups) if stage.outputs_of(group))
        return [item for item in items if item >= division.whole_items]

    def joined(memory: Memory, division: Division, items: list[int]) -> _Parts:
        each = [memory.once((stage.partials, item), _Parts) for item in items]
        assert all(parts.strips == division.strips for parts in each), "the parts of an item do not cover it"
        return _Parts(0, np.concatenate([parts.sums for parts in each], axis=1), each[0].first_row)

    def run(memory: Memory, rows: slice) -> None:
        division = division_of(memory.count_rows(stage.rows))
        for block in range(division.blocks):
            if (items := cut_items(division, block)) and (own := _block_rows(division, block, rows)):
                whole = memory.once((id(stage), block), partial(joined, memory, division, items))
                sums = whole.sums[..., own.start - whole.first_row : own.stop - whole.first_row]
                start = stage.outputs_of(division.locate(items[0])[0]).start
                memory.write(stage.output, own.start, start, epilogue(start)(memory, own, sums))

    return run


@dataclass
class _Parts:
    strips: int = 0
    sums: Any = None
    first_row: int = 0


def _block_rows(division: Division, block: int, rows: slice) -> slice | None:
    start, stop = max(rows.start, block * division.block_rows), min(rows.stop, (block + 1) * division.block_rows)
    return slice(start, stop) if start < stop else None
