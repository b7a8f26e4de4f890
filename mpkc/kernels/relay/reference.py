"""The relay's tasks in numpy."""

from mpkc.evaluation.formulas import Evaluator
from mpkc.evaluation.tasks import Memory, Runner, reference
from mpkc.kernels.relay.tasks import ReceiveRows, SendRows


@reference.register
def _receive(stage: ReceiveRows, first: int, count: int) -> Runner:
    return lambda memory, rows: memory.write(stage.output, rows.start, 0, memory.residual[rows])


@reference.register
def _send(stage: SendRows, first: int, count: int) -> Runner:
    evaluate = Evaluator(stage.input, 0, 1)

    def run(memory: Memory, rows: slice) -> None:
        memory.residual[rows] = evaluate(memory, rows)[:, 0]

    return run
