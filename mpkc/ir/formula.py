"""Formulas: the scalar code fused before and after the hand-written inner loops.

A formula gives element `i` of vector `g` as a list of instructions, each naming earlier ones by position.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal

import numpy as np
from pydantic import Discriminator

from mpkc.ir.index import Index, Integers
from mpkc.ir.ops import Reduction, StepScalar
from mpkc.ir.storage import Access, BufferRef, WeightRef, region_of


@dataclass(frozen=True, kw_only=True)
class _Instruction:
    operands: tuple[int, ...] = ()


@dataclass(frozen=True)
class Number(_Instruction):
    value: float
    kind: Literal["number"] = "number"


@dataclass(frozen=True)
class Scalar(_Instruction):
    name: StepScalar
    kind: Literal["scalar"] = "scalar"


@dataclass(frozen=True)
class ReadBuffer(_Instruction):
    ref: BufferRef
    index: Index
    iteration_stride: int = 0
    """What each iteration of the reader's loop adds to the index."""
    iterations: int = 1
    kind: Literal["buffer"] = "buffer"


@dataclass(frozen=True)
class ReadArray(_Instruction):
    """An input does not change during a launch, so reading it depends on no task."""

    array: int
    index: Index
    kind: Literal["array"] = "array"


@dataclass(frozen=True)
class ReadVector(_Instruction):
    weight: WeightRef
    index: Index
    kind: Literal["vector"] = "vector"


@dataclass(frozen=True)
class ReadRow(_Instruction):
    """An element of the row of a packed matrix that a step scalar selects."""

    weight: WeightRef
    row: StepScalar
    index: Index
    kind: Literal["row"] = "row"


@dataclass(frozen=True)
class ReadTable(_Instruction):
    values: tuple[float, ...]
    index: Index
    iteration_stride: int = 0
    kind: Literal["table"] = "table"


@dataclass(frozen=True)
class Accumulator(_Instruction):
    """In an epilogue: output `g` of one of the interleaved matmuls."""

    way: int
    factor: float = 1.0
    """Only device code sets this, for a weight format whose strips decode to a fraction of the weights."""
    kind: Literal["accumulator"] = "accumulator"


@dataclass(frozen=True)
class OperandTotal(_Instruction):
    """In an epilogue: the result of a `Total` in the formula of the matmul's operand."""

    instruction: int
    kind: Literal["operand_total"] = "operand_total"


@dataclass(frozen=True)
class Apply(_Instruction):
    function: str
    kind: Literal["apply"] = "apply"


@dataclass(frozen=True)
class Select(_Instruction):
    """The first operand where `index < bound`, else the second. Both are always safe to evaluate."""

    index: Index
    bound: int
    kind: Literal["select"] = "select"


@dataclass(frozen=True)
class Total(_Instruction):
    """Its operand reduced over `i`."""

    function: Reduction
    kind: Literal["total"] = "total"


Read = ReadBuffer | ReadArray | ReadVector | ReadRow | ReadTable
Instruction = Annotated[
    Number | Scalar | Read | Accumulator | OperandTotal | Apply | Select | Total, Discriminator("kind")
]


@dataclass(frozen=True)
class Formula:
    vectors: int
    size: int
    instructions: tuple[Instruction, ...]
    result: int

    def variables(self, first: int, count: int) -> dict[str, Integers]:
        """`g` and `i` for a range of vectors, broadcasting to [count, size]."""
        return {"g": np.arange(first, first + count)[:, None], "i": np.arange(self.size)[None, :]}

    def reads(self, first: int, count: int) -> list[Access]:
        """The regions of buffers that a range of vectors reads."""
        if (first, count) not in self._known_reads:
            self._known_reads[first, count] = self._find_reads(first, count)
        return self._known_reads[first, count]

    @cached_property
    def _known_reads(self) -> dict[tuple[int, int], list[Access]]:
        """The proof asks again for each split of attention, and for each number of splits."""
        return {}

    def _find_reads(self, first: int, count: int) -> list[Access]:
        variables = self.variables(first, count)
        elements: dict[BufferRef, list[Integers]] = {}
        for read in self.instructions:
            if isinstance(read, ReadBuffer):
                # A task has the same dependencies in every iteration, so they cover what any of them reads.
                own, starts = read.index.evaluate(variables).ravel(), np.arange(read.iterations) * read.iteration_stride
                elements.setdefault(read.ref, []).append(np.add.outer(starts, own).ravel())
        return [Access(ref, region_of(np.concatenate(parts))) for ref, parts in elements.items()]

    @property
    def all_reads(self) -> list[Access]:
        return self.reads(0, self.vectors)

    @cached_property
    def first_passes(self) -> list[int]:
        """The first pass over the elements in which each value is known. A total is known a pass after its operand."""
        known: list[int] = []
        for instruction in self.instructions:
            known.append(max((known[n] for n in instruction.operands), default=0) + isinstance(instruction, Total))
        return known

    @property
    def passes(self) -> int:
        return max([self.first_passes[self.result] + 1, *(self.first_passes[n] for n in self.totals)])

    def work_of_pass(self, number: int) -> list[Instruction]:
        """What that pass needs and has to evaluate again for each element."""
        ends = [(self.result, self.first_passes[self.result])]
        ends += [(self.instructions[n].operands[0], self.first_passes[n] - 1) for n in self.totals]
        needed, varying = {n for n, its_pass in ends if its_pass == number}, set[int]()
        inner = [(n, x) for n, x in enumerate(self.instructions) if not isinstance(x, Total)]
        for n, instruction in reversed(inner):
            needed.update(instruction.operands if n in needed else ())
        for n, instruction in inner:
            if isinstance(instruction, Read | Accumulator) or not varying.isdisjoint(instruction.operands):
                varying.add(n)
        return [self.instructions[n] for n in sorted(needed & varying)]

    @property
    def totals(self) -> list[int]:
        return [n for n, instruction in enumerate(self.instructions) if isinstance(instruction, Total)]


def count_loads(instructions: Sequence[Instruction]) -> int:
    return sum(isinstance(instruction, Read) for instruction in instructions)
