"""Evaluates formulas in numpy. Indices are worked out once for each task, and reused in every iteration and step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, assert_never

import numpy as np

from mpkc.emulator.state import State
from mpkc.ir import formula as f
from mpkc.ir.functions import FUNCTIONS, REDUCTIONS
from mpkc.ir.index import Integers
from runtime_loader.scheduling.backend import Floats


@dataclass(slots=True)
class _Frame:
    state: State
    iteration: int
    rows: slice
    values: list[Any]
    accumulators: Floats | None
    operand_values: Sequence[Floats]


class Evaluator:
    def __init__(self, formula: f.Formula, first: int, count: int) -> None:
        self._shape, self._result = (count, formula.size), formula.result
        variables = formula.variables(first, count)
        self._formula = formula
        self._row_steps: list[tuple[int, Callable[[_Frame], Any]]] = []
        """Those that are the same for every element of a row, and so for all the formula's tasks."""
        self._steps: list[tuple[int, Callable[[_Frame], Any]]] = []
        of_row: set[int] = set()
        for n, instruction in enumerate(formula.instructions):
            if isinstance(instruction, f.Number | f.Scalar | f.OperandTotal | f.Apply) and of_row >= {
                *instruction.operands
            }:
                of_row.add(n)
            (self._row_steps if n in of_row else self._steps).append((n, self._prepare(instruction, variables)))

    def __call__(
        self,
        state: State,
        iteration: int,
        rows: slice,
        accumulators: Floats | None = None,
        operand_values: Sequence[Floats] = (),
    ) -> tuple[Floats, list[Floats]]:
        """The result as [row, vector, element], and every instruction's value. `lanes` is [lane, vector, row]."""
        known = state.row_values.get(key := (id(self._formula), iteration, rows.start))
        frame = _Frame(
            state,
            iteration,
            rows,
            known.copy() if known else [None] * len(self._formula.instructions),
            accumulators,
            operand_values,
        )
        if known is None:
            for n, step in self._row_steps:
                frame.values[n] = step(frame)
            state.row_values[key] = frame.values.copy()
        for n, step in self._steps:
            frame.values[n] = step(frame)
        return self._whole(frame.values[self._result], rows), frame.values

    def _whole(self, value: Floats, rows: slice) -> Floats:
        shape = (rows.stop - rows.start, *self._shape)
        return value if value.shape == shape else np.broadcast_to(value, shape)

    def _prepare(self, instruction: f.Instruction, variables: dict[str, Integers]) -> Callable[[_Frame], Any]:
        operands = instruction.operands
        at = instruction.index.evaluate(variables) if isinstance(instruction, f.Read | f.Select) else np.zeros(0, int)
        at = np.atleast_2d(at)
        match instruction:
            case f.Number(value):
                number = np.float32(value)
                return lambda _: number
            case f.Scalar(name):
                return lambda x: getattr(x.state, name)[x.rows, None, None].astype(np.float32)
            case f.ReadBuffer(ref):
                return lambda x: x.state.read(ref, x.iteration)[x.rows, at]
            case f.ReadArray(array):
                return lambda x: x.state.arrays[array].reshape(len(x.state.rows), -1)[x.rows, at]
            case f.ReadVector(weight):
                return lambda x: x.state.weight(weight.weight, x.iteration)[at]
            case f.ReadRow(weight, row):
                return lambda x: x.state.table_rows(weight.weight, x.iteration, getattr(x.state, row)[x.rows])[:, at]
            case f.ReadTable(values, _, stride):
                numbers = np.array(values, np.float32).reshape(-1, stride or len(values))[:, at]
                return lambda x: numbers[x.iteration if stride else 0]
            case f.Accumulator(way):
                return lambda x: np.asarray(x.accumulators)[way].T[..., None]
            case f.OperandTotal(total):
                return lambda x: x.operand_values[total]
            case f.Apply(name):
                function, first, last = FUNCTIONS[name], operands[0], operands[-1]
                if len(operands) == 1:
                    return lambda x: function(x.values[first])
                return lambda x: function(x.values[first], x.values[last])
            case f.Select(_, bound):
                return lambda x: np.where(at < bound, x.values[operands[0]], x.values[operands[1]])
            case f.Total(reduction):
                reduce = REDUCTIONS[reduction].reduce
                return lambda x: reduce(self._whole(x.values[operands[0]], x.rows), axis=2, keepdims=True)
            case _:
                assert_never(instruction)
