"""Each kind of task in numpy, rounding to BF16 where the device code does."""

from typing import assert_never

import numpy as np

from mpkc.emulator import attention, experts
from mpkc.emulator.attention import Runner
from mpkc.emulator.formulas import Evaluator
from mpkc.emulator.sampling import choose
from mpkc.emulator.state import State
from mpkc.ir.stages import (
    Advance,
    Append,
    Attend,
    Choose,
    Decide,
    Group,
    Map,
    Merge,
    PrefillAttend,
    Propose,
    RoutedProduct,
    Stage,
)
from mpkc.ir.stages.experts import GroupedProductBase
from mpkc.ir.stages.product import ProductBase
from mpkc.ir.stages.sampling import CANDIDATE_WORDS, DECISION_WORDS


def prepare_task(stage: Stage, number: int, first: int, count: int) -> Runner:
    match stage:
        case Choose():
            return experts.choose(stage)
        case Group():
            return experts.group(stage)
        case RoutedProduct():
            return experts.routed_product(stage, first, count)
        case GroupedProductBase():
            return experts.grouped_product(stage, first)
        case ProductBase():
            return _product(stage, number, first, count)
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
        case Propose():
            return _propose(stage, first)
        case Decide():
            return _decide(stage)
        case Advance():
            return lambda state, iteration, rows: None
        case _:
            assert_never(stage)


def _product(stage: ProductBase, number: int, first: int, count: int) -> Runner:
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
            lanes = np.stack([matrix @ column.copy() for column in columns.T], axis=-1)
        else:
            lanes = matrix @ columns
        state.write(stage.output, iteration, rows.start, start, epilogue(state, iteration, rows, lanes, values)[0])

    return run


def _map(stage: Map, first: int, count: int) -> Runner:
    formula, start = Evaluator(stage.formula, *stage.vectors_of(first, count)), stage.outputs(first, count)[0]

    def run(state: State, iteration: int, rows: slice) -> None:
        vectors = formula(state, iteration, rows)[0]
        state.write(stage.output, iteration, rows.start, start, vectors[..., :1] if stage.reduces else vectors)

    return run


def _propose(stage: Propose, share: int) -> Runner:
    """The candidates only save the kernel from reading all logits, so here they are left empty."""

    def run(state: State, iteration: int, rows: slice) -> None:
        empty = np.zeros((rows.stop, CANDIDATE_WORDS), np.float32)
        state.write(stage.candidates, iteration, 0, share * CANDIDATE_WORDS, empty)

    return run


def _decide(stage: Decide) -> Runner:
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
