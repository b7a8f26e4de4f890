"""The elementwise task in numpy."""

from mpkc.evaluation.formulas import Evaluator
from mpkc.evaluation.tasks import Memory, Runner, reference
from mpkc.kernels.elementwise.tasks import Map


@reference.register
def _map(stage: Map, first: int, count: int) -> Runner:
    formula, start = Evaluator(stage.formula, *stage.vectors_of(first, count)), stage.outputs(first, count)[0]

    def run(memory: Memory, rows: slice) -> None:
        vectors = formula(memory, rows)
        memory.write(stage.output, rows.start, start, vectors[..., :1] if stage.reduces else vectors)

    return run
