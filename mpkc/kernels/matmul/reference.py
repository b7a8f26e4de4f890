"""The matmul tasks in numpy."""

import numpy as np

from mpkc.evaluation.formulas import Evaluator
from mpkc.evaluation.tasks import Memory, Runner, reference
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
