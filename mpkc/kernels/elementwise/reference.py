"""The elementwise tasks in numpy."""

from mpkc.evaluation.formulas import Evaluator
from mpkc.evaluation.tasks import Memory, Runner, reference
from mpkc.kernels.elementwise.tasks import Map, SplitMap


@reference.register
def _map(stage: Map, first: int, count: int) -> Runner:
    formula, start = Evaluator(stage.formula, *stage.vectors_of(first, count)), stage.outputs(first, count)[0]

    def run(memory: Memory, rows: slice) -> None:
        vectors = formula(memory, rows)
        memory.write(stage.output, rows.start, start, vectors[..., :1] if stage.reduces else vectors)

    return run


@reference.register
def _split_map(stage: SplitMap, first: int, count: int) -> Runner:
    operand, epilogue = Evaluator(stage.operand, 0, 1), Evaluator(stage.epilogue, first, count)

    def run(memory: Memory, rows: slice) -> None:
        memory.write(stage.output, rows.start, first, epilogue(memory, rows, None, operand.values(memory, rows)))

    return run
