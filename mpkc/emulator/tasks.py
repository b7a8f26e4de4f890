"""Each kind of task in numpy, rounding to BF16 where the device code does."""

import numpy as np

from mpkc.emulator import attention, experts
from mpkc.emulator.attention import Runner
from mpkc.emulator.formulas import Evaluator
from mpkc.emulator.sampling import choose
from mpkc.emulator.state import State
from mpkc.ir.stages import Stage
from mpkc.kernels.attention.prefill import Append, PrefillAttend
from mpkc.kernels.attention.tasks import Attend, Merge
from mpkc.kernels.elementwise.tasks import Map
from mpkc.kernels.experts.tasks import GroupedMatmulBase, RoutedMatmul, SortByExpert, TopKRouting
from mpkc.kernels.matmul.tasks import MatmulBase
from mpkc.kernels.sampling.tasks import CANDIDATE_WORDS, DECISION_WORDS, Advance, FinalSampling, PartialSampling


def prepare_task(stage: Stage, number: int, first: int, count: int) -> Runner:
    match stage:
        case TopKRouting():
            return experts.choose(stage)
        case SortByExpert():
            return experts.group(stage)
        case RoutedMatmul():
            return experts.routed_matmul(stage, first, count)
        case GroupedMatmulBase():
            return experts.grouped_matmul(stage, first)
        case MatmulBase():
            return _matmul(stage, number, first, count)
        case Map():
            return _map(stage, first, count)
        case Attend():
            return attention.attend(stage, first)
        case Merge():
            return attention.merge(stage, first, count)
        case Append():
            return attention.append(stage)
        case PrefillAttend():
            return attention.prefill_attend(stage, first)
        case PartialSampling():
            return _propose(stage, first)
        case FinalSampling():
            return _decide(stage)
        case Advance():
            return lambda state, iteration, rows: None
    raise AssertionError(f"{stage.kind} has no numpy reference")


def _matmul(stage: MatmulBase, number: int, first: int, count: int) -> Runner:
    start, stop = stage.outputs(first, count)
    operand, epilogue = Evaluator(stage.operand, 0, 1), Evaluator(stage.epilogue, start, stop - start)

    def run(state: State, iteration: int, rows: slice) -> None:
        if (key := (number, iteration, rows.start)) not in state.operands:
            vectors, values = operand(state, iteration, rows)
            state.operands[key] = state.to_bf16(vectors[:, 0]).T, values
        columns, values = state.operands[key]
        matrix = state.weight(stage.matrix.weight, iteration)[:, start:stop]
        if stage.rows.kind == "batch":
            # BLAS sums in an order that depends on the number of columns, and a row's bits must not.
            accumulators = np.stack([matrix @ column.copy() for column in columns.T], axis=-1)
        else:
            accumulators = matrix @ columns
        state.write(
            stage.output, iteration, rows.start, start, epilogue(state, iteration, rows, accumulators, values)[0]
        )

    return run


def _map(stage: Map, first: int, count: int) -> Runner:
    formula, start = Evaluator(stage.formula, *stage.vectors_of(first, count)), stage.outputs(first, count)[0]

    def run(state: State, iteration: int, rows: slice) -> None:
        vectors = formula(state, iteration, rows)[0]
        state.write(stage.output, iteration, rows.start, start, vectors[..., :1] if stage.reduces else vectors)

    return run


def _propose(stage: PartialSampling, share: int) -> Runner:
    """The candidates only save the kernel from reading all logits, so here they are left empty."""

    def run(state: State, iteration: int, rows: slice) -> None:
        empty = np.zeros((rows.stop, CANDIDATE_WORDS), np.float32)
        state.write(stage.candidates, iteration, 0, share * CANDIDATE_WORDS, empty)

    return run


def _decide(stage: FinalSampling) -> Runner:
    def run(state: State, iteration: int, rows: slice) -> None:
        if state.rank > 0:
            return
        for number, logits in enumerate(state.read(stage.logits, iteration)[rows, : stage.vocabulary], rows.start):
            row = state.rows[number]
            if not np.isfinite(logits.max()):
                continue
            if state.position[number] + 1 < len(row.token_ids):
                state.choices[number] = None
            else:
                tokens, prompt_length = [*row.token_ids, *state.outputs[number]], len(row.token_ids) - row.generated
                state.choices[number] = choose(logits, row.sampling, tokens[:prompt_length], tokens[prompt_length:])
        empty = np.zeros((rows.stop - rows.start, DECISION_WORDS), np.float32)
        state.write(stage.decisions, iteration, rows.start, 0, empty)

    return run
