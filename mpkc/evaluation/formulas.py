"""Evaluates formulas. Indices are worked out once for each task, and reused in every iteration and step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, assert_never

import numpy as np

from mpkc.evaluation.tasks import Memory
from mpkc.ir import formula as f
from mpkc.ir.index import Integers

_UNIFORM = f.Number | f.Scalar | f.OperandTotal | f.Apply
"""The instructions that are the same for every element of a row, if their operands are."""


@dataclass(slots=True)
class _Frame:
    memory: Memory
    rows: slice
    values: list[Any]
    accumulators: Any
    operand_values: Sequence[np.ndarray]


_Step = Callable[[_Frame], np.ndarray]


class Evaluator:
    """A range of a formula's vectors."""

    def __init__(self, formula: f.Formula, first: int, count: int) -> None:
        self._formula, self._shape, variables = formula, (count, formula.size), formula.variables(first, count)
        self._uniform: dict[int, _Step] = {}
        self._varying: dict[int, _Step] = {}
        for n, instruction in enumerate(formula.instructions):
            is_uniform = isinstance(instruction, _UNIFORM) and self._uniform.keys() >= {*instruction.operands}
            (self._uniform if is_uniform else self._varying)[n] = self._prepare(instruction, variables)

    def __call__(
        self, memory: Memory, rows: slice, accumulators: Any = None, operand_values: Sequence[np.ndarray] = ()
    ) -> np.ndarray:
        """The result as [row, vector, element]. An epilogue takes `Memory.multiply`'s and its operand's `values`."""
        return self._whole(self.values(memory, rows, accumulators, operand_values)[self._formula.result], rows)

    def values(
        self, memory: Memory, rows: slice, accumulators: Any = None, operand_values: Sequence[np.ndarray] = ()
    ) -> list[np.ndarray]:
        """The value of every instruction."""
        frame = _Frame(memory, rows, [None] * len(self._formula.instructions), accumulators, operand_values)
        if self._uniform:
            key = id(self._formula), rows.start, rows.stop
            frame.values = memory.once(key, lambda: _run(self._uniform, frame)).copy()
        return _run(self._varying, frame)

    def _whole(self, value: np.ndarray, rows: slice) -> np.ndarray:
        shape = (rows.stop - rows.start, *self._shape)
        return value if value.shape == shape else np.broadcast_to(value, shape)

    def _prepare(self, instruction: f.Instruction, variables: dict[str, Integers]) -> _Step:
        operands = instruction.operands
        at = np.atleast_2d(instruction.index.evaluate(variables) if isinstance(instruction, f.Read | f.Select) else 0)
        match instruction:
            case f.Number(value):
                return lambda x: x.memory.numbers.constant([value])
            case f.Scalar(name):
                return lambda x: x.memory.numbers.constant(x.memory.scalar(name, x.rows)[:, None, None])
            case f.ReadBuffer(ref, _, stride) if stride:
                return lambda x: x.memory.read(ref, x.rows).take(at + x.memory.iteration * stride, axis=1)
            case f.ReadBuffer(ref):
                return lambda x: x.memory.read(ref, x.rows).take(at, axis=1)
            case f.ReadArray(array):
                return lambda x: x.memory.array(array, x.rows).reshape(x.rows.stop - x.rows.start, -1)[:, at]
            case f.ReadVector(weight):
                return lambda x: x.memory.vector(weight)[at]
            case f.ReadRow(weight, row):
                return lambda x: x.memory.table_rows(weight, x.memory.scalar(row, x.rows))[:, at]
            case f.ReadTable(values, _, stride):
                tables = np.array(values, np.float32).reshape(-1, stride or len(values))
                return lambda x: x.memory.numbers.constant(tables[x.memory.iteration if stride else 0])[at]
            case f.Accumulator(way):
                return lambda x: x.accumulators[way].T[..., None]
            case f.OperandTotal(total):
                return lambda x: x.operand_values[total]
            case f.Apply(function) if len(operands) == 1:
                return lambda x: x.memory.numbers.apply(function, x.values[operands[0]])
            case f.Apply(function):
                return lambda x: x.memory.numbers.apply(function, x.values[operands[0]], x.values[operands[1]])
            case f.Select(_, bound):
                return lambda x: np.where(at < bound, x.values[operands[0]], x.values[operands[1]])
            case f.Total(reduction):
                return lambda x: x.memory.numbers.reduce(reduction, self._whole(x.values[operands[0]], x.rows))
            case _:
                assert_never(instruction)


def _run(steps: dict[int, _Step], frame: _Frame) -> list[np.ndarray]:
    for n, step in steps.items():
        frame.values[n] = step(frame)
    return frame.values
