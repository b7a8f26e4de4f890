"""The contract of a task's numpy reference, which the emulator and the search's test of equivalence both run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from functools import singledispatch
from typing import Any, TypeVar

import numpy as np

from mpkc.evaluation.numbers import Numbers
from mpkc.ir.index import Integers
from mpkc.ir.ops import Shape, StepScalar
from mpkc.ir.stages import Stage
from mpkc.ir.storage import BufferRef, WeightRef

_Result = TypeVar("_Result")


class Memory(ABC):
    """What a task sees of one rank in one step. Arrays have the rows first."""

    def __init__(self, numbers: Numbers, rank: int = 0) -> None:
        self.numbers, self.rank = numbers, rank
        self.iteration = 0
        """The iteration of the task that is running."""
        self._shared: dict[Hashable, Any] = {}

    def once(self, key: Hashable, compute: Callable[[], _Result]) -> _Result:
        """Computes what is the same for many tasks only for the first of them in this iteration."""
        if (key := (key, self.iteration)) not in self._shared:
            self._shared[key] = compute()
        return self._shared[key]  # type: ignore[no-any-return]

    def mark(self, ref: BufferRef, rows: slice, start: int = 0, count: int = 1) -> None:
        """Writes zeros where only the device needs values, so that those who wait for the write go on."""
        self.write(ref, rows.start, start, self.numbers.constant(np.zeros((rows.stop - rows.start, count))))

    @abstractmethod
    def scalar(self, name: StepScalar, rows: slice) -> Integers: ...

    @abstractmethod
    def read(self, ref: BufferRef, rows: slice) -> np.ndarray: ...

    @abstractmethod
    def write(self, ref: BufferRef, first_row: int, start: int, values: np.ndarray) -> None: ...

    @abstractmethod
    def array(self, number: int, rows: slice) -> np.ndarray:
        """One of the caller's inputs."""

    @abstractmethod
    def vector(self, ref: WeightRef) -> np.ndarray: ...

    @abstractmethod
    def table_rows(self, ref: WeightRef, indices: Integers) -> np.ndarray: ...

    @abstractmethod
    def multiply(self, ref: WeightRef, operands: np.ndarray, outputs: slice, expert: int = 0) -> np.ndarray:
        """Some outputs of a matmul, as [interleaved matrix, output, row]."""

    @abstractmethod
    def load_entries(self, place: int, shape: Shape, row: int, head: int, positions: Integers) -> np.ndarray:
        """One head of a paged state at some positions of the row's sequence. A whole entry has `shape`, heads first."""

    @abstractmethod
    def store_entries(self, place: int, shape: Shape, first_row: int, first_head: int, entries: np.ndarray) -> None:
        """Stores some heads of each row's entry at its position."""

    @abstractmethod
    def report_logits(self, first_row: int, logits: np.ndarray) -> None:
        """Hands over the logits from which the rows' tokens are chosen."""

    @abstractmethod
    def report_routes(self, ref: BufferRef, first_row: int, experts: Integers) -> None:
        """Hands over the experts that the router which writes `ref` has chosen."""


Runner = Callable[[Memory, slice], None]
"""Runs a task for those of its rows that are in use."""


@singledispatch
def reference(stage: Stage, first: int, count: int) -> Runner:
    """Prepares a task once for all iterations and steps. Each kind of stage adds itself with `@reference.register`."""
    raise AssertionError(f"{stage.kind} has no numpy reference")


def each_row(rows: slice) -> list[slice]:
    return [slice(row, row + 1) for row in range(rows.start, rows.stop)]
