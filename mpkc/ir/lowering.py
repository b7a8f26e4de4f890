"""The contract between fusion and the folders of `mpkc.kernels`, which turn ops with an inner loop into stages."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from mpkc.ir import ops
from mpkc.ir.formula import Formula
from mpkc.ir.graph import Graph, Value
from mpkc.ir.rows import Rows
from mpkc.ir.stages import Stage
from mpkc.ir.storage import BufferRef, Role, WeightRef


class Fusion(Protocol):
    graph: Graph
    sms: int
    has_wgmma: bool
    movable_registers: bool

    def rows_of(self, value: Value) -> Rows:
        """The rows for which a value is computed: all of the step, or only its outputs."""

    def formula(self, value: Value) -> Formula:
        """Inlines the ops behind a value of the shape [vectors, size]."""

    def matmul_formulas(self, matmul: Value) -> tuple[Formula, Formula, Value]:
        """Its operand, its epilogue, and the value that the epilogue gives."""

    def store(self, value: Value) -> BufferRef:
        """Where a value is, after adding a stage that stores it if need be."""

    def pass_on(self, value: Value) -> None:
        """Says that a value is the same as its input, which is stored."""

    def store_for_prompts(self, value: Value) -> BufferRef:
        """The same for a reader that passes over a prefill's decoding rows."""

    def write(self, value: Value, name: str) -> BufferRef:
        """Where the stage that is being added stores a value."""

    def buffer(
        self, value: Value, name: str, size: int, role: Role = "scratch", *, broadcast: bool = False
    ) -> BufferRef:
        """A buffer that the stages of a value have for themselves. Asking again gives the same one."""

    def pack(self, value: Value) -> WeightRef: ...

    def array(self, op: ops.Input) -> int: ...

    def add(self, kind: type[Stage], name: str, value: Value, /, **fields: Any) -> None:
        """Adds a stage that runs where `value` is computed, and for the same rows unless `fields` has others."""


_Lowering = TypeVar("_Lowering", bound=Callable[[Fusion, Value, Any], None])

LOWERINGS: dict[type, Callable[[Fusion, Value, Any], None]] = {}
"""For each op with stages of its own: the function that adds them, given the value and its op."""


def lowers(op: type) -> Callable[[_Lowering], _Lowering]:
    def register(lowering: _Lowering) -> _Lowering:
        LOWERINGS[op] = lowering
        return lowering

    return register
