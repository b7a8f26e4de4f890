"""Turns the ops between stored values into one formula, by asking each for its element at a symbolic index.

A formula is bounded. Where one would grow past the bounds, a value in it gets a stage of its own, and the formula reads
that. Whatever recurses on a formula or unrolls it, from this file to NVRTC, then does bounded work for each stage.
"""

from collections.abc import Set
from functools import reduce
from itertools import islice
from typing import Protocol

from mpkc.ir import formula as f
from mpkc.ir import ops
from mpkc.ir.graph import Value
from mpkc.ir.index import Index, flatten, unflatten
from mpkc.ir.storage import BufferRef, WeightRef
from mpkc.passes.fusion.epilogue import Epilogue
from runtime_loader.errors import MpkcError

Indices = tuple[Index, ...]

_MAX_DEPTH = 64
"""The longest chain of ops in a formula. Python's stack holds a few frames for each."""
_MAX_DIVISIONS = 24
"""The most divisions in the indices at which an op is inlined. Each view may nest an index deeper, or double it."""
_MAX_COST = 512
"""The most that inlining one value may add to a formula. An op costs 1 for each index at which it is needed."""
_READ_COST, _TOTAL_COST = 8, 64
"""A read also takes registers for the whole formula, and a total may take another pass over it."""


class NeedsStage(Exception):
    """A formula cannot inline `value`. Fusion stores that value and asks the same inliner again, which resumes."""

    def __init__(self, value: Value) -> None:
        self.value = value


class Storage(Protocol):
    def stored(self, value: Value) -> BufferRef | None:
        """Where `value` is, if a stage stores it."""

    def pack(self, value: Value) -> WeightRef:
        """The packed form of `value`'s weights."""

    def array(self, op: ops.Input) -> int: ...


class Inliner:
    def __init__(self, storage: Storage, vectors: int, size: int, *, unstorable: Set[Value] = frozenset()) -> None:
        """No earlier stage can compute the values in `unstorable`, so they are inlined whatever they cost."""
        self._storage, self._vectors, self.size, self._unstorable = storage, vectors, size, unstorable
        self._depth = self._cost = 0
        self._begun: dict[tuple[Value, Indices], tuple[int, int, int]] = {}
        """For each element under way: the cost, and the numbers of instructions and of elements, when it began."""
        self._g, self._i = Index.variable("g", vectors), Index.variable("i", size)
        self._positions: dict[f.Instruction, int] = {}
        self._elements: dict[tuple[Value, Indices], int] = {}

    def result(self, value: Value) -> int:
        """The instruction that gives `value`, seen as [vectors, size] or as one element for each vector."""
        flat = self._g if value.size == self._vectors else self._g * self.size + self._i
        return self.element(value, unflatten(flat, value.shape))

    def finish(self, result: int) -> f.Formula:
        return f.Formula(self._vectors, self.size, tuple(self._positions), result)

    def formula(self, value: Value) -> f.Formula:
        return self.finish(self.result(value))

    def element(self, value: Value, at: Indices) -> int:
        if (value, at) not in self._elements:
            ref = self._storage.stored(value)
            self._elements[value, at] = self._read(ref, value, at) if ref else self._inline(value, at)
        return self._elements[value, at]

    def _inline(self, value: Value, at: Indices) -> int:
        # Storing a value without inputs saves nothing, and the formula's own value is what its stage computes.
        is_storable = bool(value.inputs) and self._depth > 0 and value not in self._unstorable
        if (key := (value, at)) not in self._begun:
            is_full = self._depth >= _MAX_DEPTH or self._cost > 2 * _MAX_COST
            if is_storable and (is_full or sum(index.divisions for index in at) > _MAX_DIVISIONS):
                raise NeedsStage(value)
            self._begun[key] = self._cost, len(self._positions), len(self._elements)
            self._cost += 1
        self._depth += 1
        try:
            result = self._compute(value, at)
        finally:
            self._depth -= 1
        cost, instructions, elements = self._begun.pop(key)
        if is_storable and self._cost - cost > _MAX_COST:
            self._cost = cost
            self._positions = dict(islice(self._positions.items(), instructions))
            self._elements = dict(islice(self._elements.items(), elements))
            raise NeedsStage(value)
        return result

    def _emit(self, instruction: f.Instruction) -> int:
        if instruction not in self._positions:
            self._cost += _READ_COST * isinstance(instruction, f.Read)
            self._cost += _TOTAL_COST * isinstance(instruction, f.Total | f.OperandTotal)
        return self._positions.setdefault(instruction, len(self._positions))

    def _read(self, ref: BufferRef, value: Value, at: Indices) -> int:
        return self._emit(f.ReadBuffer(ref, flatten(at, value.shape)))

    def _compute(self, value: Value, at: Indices) -> int:
        inputs, (*leading, last) = value.inputs, at
        match value.op:
            case ops.Constant(values):
                return self._emit(f.Number(values[0]) if len(values) == 1 else f.ReadTable(values, last))
            case ops.PerIteration(rows):
                padding = (0.0,) * (-value.size % 4)  # Each row starts aligned for the widest load.
                table = tuple(number for row in rows for number in row + padding)
                return self._emit(f.ReadTable(table, last, value.size + len(padding)))
            case ops.IterationRow():
                if not (ref := self._storage.stored(inputs[0])):
                    raise NeedsStage(inputs[0])
                return self._emit(f.ReadBuffer(ref, last, value.size, inputs[0].shape[0]))
            case ops.Step(name):
                return self._emit(f.Scalar(name))
            case ops.Input() as op:
                return self._emit(f.ReadArray(self._storage.array(op), flatten(at, value.shape)))
            case ops.Parameter() if inputs:
                raise MpkcError("invalid graph: an expert's bias must be added straight after that expert's matmul")
            case ops.Parameter():
                return self._emit(f.ReadVector(self._storage.pack(value), flatten(at, value.shape)))
            case ops.Gather() if isinstance(step := inputs[0].op, ops.Step):
                return self._emit(f.ReadRow(self._storage.pack(value), step.name, last))
            case ops.Elementwise(function):
                operands = tuple(self.element(operand, _broadcast(at, operand.shape)) for operand in inputs)
                return operands[0] if function in ops.IDENTITIES else self._emit(f.Apply(function, operands=operands))
            case ops.Reshape():
                return self.element(inputs[0], unflatten(flatten(at, value.shape), inputs[0].shape))
            case ops.Transpose(axes):
                return self.element(inputs[0], tuple(at[axes.index(axis)] for axis in range(len(axes))))
            case ops.Slice(start):
                return self.element(inputs[0], (*leading, last + start))
            case ops.Concat():
                # Wrapping keeps both reads in range, so they can be issued together and chosen between later.
                low, high = (operand.shape[-1] for operand in inputs)
                first = self.element(inputs[0], (*leading, last % low))
                second = self.element(inputs[1], (*leading, (last + -low % high) % high))
                return self._emit(f.Select(last, low, operands=(first, second)))
            case ops.Reduce(function):
                return self._reduce(function, value, at)
            case ops.AddParts():
                parts = (self.element(inputs[0], (last + start,)) for start in range(0, inputs[0].size, value.size))
                return reduce(lambda total, part: self._emit(f.Apply("add", operands=(total, part))), parts)
        raise AssertionError(f"{value.op} has a stage of its own, which must come before its readers")

    def _reduce(self, function: ops.Reduction, value: Value, at: Indices) -> int:
        (operand,) = value.inputs
        if operand.shape[-1] == 1:
            return self.element(operand, at)
        if operand.shape[-1] == self.size and not any(index.uses("i") for index in at):
            return self._emit(f.Total(function, operands=(self.element(operand, (*at[:-1], self._i)),)))
        raise NeedsStage(value)


class EpilogueInliner(Inliner):
    """Reads `matmul` from the accumulators, and leaves reductions of the operand's length to the operand's sweep."""

    def __init__(self, storage: Storage, matmul: Value, epilogue: Epilogue, operand: Inliner | None) -> None:
        super().__init__(storage, epilogue.root.size, 1, unstorable=epilogue.values)
        self._matmul, self._operand = matmul, operand

    def _compute(self, value: Value, at: Indices) -> int:
        if value is self._matmul:
            return self._emit(f.Accumulator(at[0].offset // self._vectors))
        if isinstance(value.op, ops.Parameter) and value.inputs and value.inputs == self._matmul.inputs[1:]:
            return self._emit(f.ReadVector(self._storage.pack(value), at[0] % value.op.weight.shape[0]))
        if (
            self._operand
            and isinstance(value.op, ops.Reduce)
            and value.inputs[0].shape == (self._operand.size,) != (1,)
        ):
            return self._emit(f.OperandTotal(self._operand.element(value, at)))
        return super()._compute(value, at)


def _broadcast(at: Indices, shape: ops.Shape) -> Indices:
    return tuple(Index() if extent == 1 else index for index, extent in zip(at[-len(shape) :], shape, strict=True))
