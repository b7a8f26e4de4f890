"""The first and the last stage of a host that has only some of a model's layers."""

from dataclasses import dataclass

from mpkc.ir import builder, ops
from mpkc.ir.formula import Formula
from mpkc.ir.graph import Value
from mpkc.ir.lowering import Fusion, lowers
from mpkc.ir.stages import RowStage
from mpkc.ir.storage import Access, BufferRef
from mpkc.kernels.drafting.ends import add_barrier

_WIDTH = 4


@dataclass(frozen=True)
class Receive(ops.TaskOp):
    """The row's residual, which the launch brings."""

    def problem(self, value: Value) -> str | None:
        return f"needs a size that is a multiple of {_WIDTH}" if value.size % _WIDTH else None


@dataclass(frozen=True)
class Send(ops.EndStep):
    """Leaves its input in the place of the launch's residual."""


@dataclass(frozen=True, kw_only=True)
class ReceiveRows(RowStage):
    size: int
    output: BufferRef

    header = "relay/relay.cuh"

    def touches(self, first: int, count: int, variant: int) -> list[Access]:
        return [Access(self.output, ((0, self.size),), writes=True)]


@dataclass(frozen=True, kw_only=True)
class SendRows(RowStage):
    input: Formula

    header = "relay/relay.cuh"

    def touches(self, first: int, count: int, variant: int) -> list[Access]:
        return list(self.input.all_reads)


@lowers(Receive)
def add_receive(fusion: Fusion, received: Value, op: Receive) -> None:
    fusion.add(ReceiveRows, "receive", received, size=received.size, output=fusion.write(received, "receive"))


@lowers(Send)
def add_send(fusion: Fusion, end: Value, op: Send) -> None:
    (residual,) = end.inputs
    fusion.add(SendRows, "send", end, input=fusion.formula(builder.reshape(residual, 1, residual.size)))
    add_barrier(fusion, end, op)
