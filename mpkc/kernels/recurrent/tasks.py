"""A short causal convolution over positions: its op, its stage, and the way from one to the other."""

from dataclasses import dataclass, replace
from math import gcd

from mpkc.ir import builder, ops
from mpkc.ir.formula import Formula
from mpkc.ir.graph import Graph, Value, make_value
from mpkc.ir.lowering import Fusion, lowers
from mpkc.ir.stages import THREADS, RowStage
from mpkc.ir.state import Declaration, StateAccess, StatePart
from mpkc.ir.storage import Access, BufferRef, WeightRef
from runtime_loader.weights.layout import ceil_div

MAX_TAPS = 8
_WIDEST_LOAD = 4


@dataclass(frozen=True)
class CausalConv(ops.TaskOp):
    """For each channel: its inputs at the last `taps` positions, the oldest first, times its row of a `Parameter`.

    Inputs before position 0 are zero. The state is the last `taps - 1` inputs.
    """

    splits_first_axis = True

    def problem(self, value: Value) -> str | None:
        x, weights = value.inputs
        taps = weights.shape[-1]
        if not isinstance(weights.op, ops.Parameter) or x.shape != weights.shape[:1] or weights.size != x.size * taps:
            return "needs a vector, and a parameter with a row of taps for each of its elements"
        return None if 2 <= taps <= MAX_TAPS else f"needs 2 to {MAX_TAPS} taps"

    def declare_state(self, value: Value, graph: Graph) -> list[Declaration]:
        shape = value.inputs[1].shape[-1] - 1, value.size
        return [Declaration("recurrent", shape, "float32", 4 * shape[0] * shape[1], value.layers)]


def causal_conv(x: Value, weights: Value) -> Value:
    return make_value(CausalConv(), (x, weights), x.shape)


@dataclass(frozen=True, kw_only=True)
class Convolve(RowStage):
    """Outside a prefill, a unit is one block of a row, which has `width` channels for each thread."""

    input: Formula
    """Its vectors are runs of channels, which no block cuts."""
    weights: WeightRef
    taps: int
    state: StatePart
    output: BufferRef

    header = "recurrent/convolve.cuh"

    @property
    def channels(self) -> int:
        return self.input.vectors * self.input.size

    @property
    def _by_row(self) -> bool:
        return self.rows.kind == "prefill"

    @property
    def _width(self) -> int:
        return gcd(self.channels, _WIDEST_LOAD)

    @property
    def _row_units(self) -> int:
        return 1 if self._by_row else ceil_div(self.channels, THREADS * self._width)

    @property
    def units(self) -> int:
        return super().units * self._row_units

    @property
    def section_units(self) -> int:
        return self.units if self._by_row else self._row_units

    def rows_of(self, first: int, count: int) -> tuple[int, int]:
        return first // self._row_units, ceil_div(first + count, self._row_units)

    def channels_of(self, first: int, count: int) -> tuple[int, int]:
        block, size = first % self._row_units, THREADS * self._width
        return (0, self.channels) if self._by_row else (block * size, min((block + count) * size, self.channels))

    def constants(self, movable_registers: bool = True) -> dict[str, object]:
        return super().constants(movable_registers) | {"width": self._width, "channels": self.channels}

    def touches(self, first: int, count: int, variant: int) -> list[Access]:
        (start, stop), run = self.channels_of(first, count), self.input.size
        reads = self.input.all_reads if self._by_row else self.input.reads(start // run, (stop - start) // run)
        return [*reads, Access(self.output, ((start, stop),), writes=True)]

    def accesses(self, first: int, count: int, variant: int) -> list[Access]:
        """The rows before a share's may be in any other."""
        *reads, write = super().accesses(first, count, variant)
        rows = self.rows.all if self._by_row else (max(0, write.rows[0] - self.taps + 1), write.rows[1])
        return [*(replace(read, rows=rows) for read in reads), write]

    def state_accesses(self, first: int, count: int, variant: int) -> list[StateAccess]:
        """A step writes other slots than those that it reads, or else a thread rewrites only what it has read."""
        blocks = range(1) if self._by_row else range(first % self._row_units, first % self._row_units + count)
        return [StateAccess((self.state,), blocks, "read_past"), StateAccess((self.state,), blocks, "write")]


@lowers(CausalConv)
def add_convolution(fusion: Fusion, value: Value, op: CausalConv) -> None:
    x, weights = value.inputs
    run = gcd(x.size, THREADS * gcd(x.size, _WIDEST_LOAD))
    if (formula := fusion.formula(runs := builder.reshape(x, x.size // run, run))).totals:
        fusion.store(x)  # A thread has only a few channels, so it cannot reduce over them all.
        formula = fusion.formula(runs)
    fields = {"input": formula, "weights": fusion.pack(weights), "taps": weights.shape[-1], "state": op.parts[0]}
    fusion.add(Convolve, "conv", value, output=fusion.write(value, "conv"), **fields)
