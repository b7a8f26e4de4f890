"""The contract of a task's numpy reference, which the emulator and the search's test of equivalence both run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import singledispatch
from typing import Any, TypeVar

import numpy as np

from mpkc.evaluation.numbers import Numbers
from mpkc.ir.index import Integers
from mpkc.ir.ops import StepScalar
from mpkc.ir.rows import Rows
from mpkc.ir.stages import Stage
from mpkc.ir.state import StatePart
from mpkc.ir.storage import BufferRef, WeightRef

_Result = TypeVar("_Result")
Within = tuple[slice | int, ...]
"""A numpy index into the shape that a state declares."""


@dataclass(frozen=True)
class SpanRows:
    """The rows of one span in its step, and their positions in its sequence."""

    rows: range
    positions: range

    def rows_at(self, start: int, stop: int) -> slice:
        """The rows that have a position in this range."""
        shift = self.rows.start - self.positions.start
        return slice(max(start + shift, self.rows.start), stop + shift)


class Memory(ABC):
    """What a task sees of one rank in one step. Arrays have the rows first, numbered as the task's stage has them."""

    def __init__(self, numbers: Numbers, spans: Sequence[SpanRows], rank: int = 0) -> None:
        self.numbers, self.spans, self.rank = numbers, spans, rank
        self.decoding = 0
        """How many of a prefill's first spans are its decoding rows."""
        self.iteration = 0
        """The iteration of the task that is running."""
        self.expert = 0
        """The expert whose vectors its epilogue reads."""
        self.residual = np.empty((0, 0), np.float32)
        """[row, element]. A host that has only some layers finds its input here, and leaves its result."""
        self._shared: dict[Hashable, Any] = {}

    @property
    def prompts(self) -> Sequence[SpanRows]:
        return self.spans[self.decoding :]

    def spans_within(self, rows: slice) -> list[SpanRows]:
        return [span for span in self.spans if span.rows.start < rows.stop]

    def once(self, key: Hashable, compute: Callable[[], _Result]) -> _Result:
        """Computes what is the same for many tasks only for the first of them in this iteration."""
        if (key := (key, self.iteration)) not in self._shared:
            self._shared[key] = compute()
        return self._shared[key]  # type: ignore[no-any-return]

    def mark(self, ref: BufferRef, rows: slice, start: int = 0, count: int = 1) -> None:
        """Writes zeros where only the device needs values, so that those who wait for the write go on."""
        self.write(ref, rows.start, start, self.numbers.constant(np.zeros((rows.stop - rows.start, count))))

    @abstractmethod
    def count_rows(self, rows: Rows) -> int:
        """How many of these the step has."""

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
    def load_entries(self, part: StatePart, row: int, positions: Integers, within: Within) -> np.ndarray:
        """What a paged or windowed state holds for some positions of the row's sequence."""

    @abstractmethod
    def store_entries(
        self, part: StatePart, first_row: int, within: Within, entries: np.ndarray, ahead: int = 0
    ) -> None:
        """Stores each row's entry at its position, or that far `ahead` of it."""

    @abstractmethod
    def load_state(self, part: StatePart, row: int) -> np.ndarray:
        """A recurrent state as it was before the row's span. It is zero at position 0."""

    @abstractmethod
    def store_state(self, part: StatePart, row: int, within: Within, values: np.ndarray) -> None:
        """Takes a recurrent state as it is after a row, and keeps it if a later step may start from there."""

    @abstractmethod
    def report_logits(self, rows: slice, logits: np.ndarray, offsets: np.ndarray | None = None) -> None:
        """Hands over the logits from which the rows' tokens are chosen, and the offsets of `ops.Sample`."""


Runner = Callable[[Memory, slice], None]
"""Runs a task for those of its rows that are in use."""


@singledispatch
def reference(stage: Stage, first: int, count: int) -> Runner:
    """Prepares a task once for all iterations and steps. Each kind of stage adds itself with `@reference.register`."""
    raise AssertionError(f"{stage.kind} has no numpy reference")
