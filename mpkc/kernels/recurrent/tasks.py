"""A short causal convolution over positions: its op, its stage, and the way from one to the other."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from mpkc.ir import ops
from mpkc.ir.graph import Graph, Value, make_value
from mpkc.ir.lowering import Fusion, lowers
from mpkc.ir.stages import THREADS, Stage
from mpkc.ir.state import Declaration, StateAccess, StatePart
from mpkc.ir.storage import Access, BufferRef, WeightRef
from runtime_loader.weights.layout import ceil_div

MAX_TAPS = 8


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
class Convolve(Stage):
    """In a prefill a unit is a row. Otherwise it is a channel for each thread, in all rows."""

    input: BufferRef
    weights: WeightRef
    channels: int
    taps: int
    state: StatePart
    output: BufferRef

    header = "recurrent/convolve.cuh"

    @property
    def _by_row(self) -> bool:
        return self.rows.kind == "prefill"

    @property
    def units(self) -> int:
        return self.rows.count if self._by_row else ceil_div(self.channels, THREADS)

    @property
    def min_units(self) -> int:
        return self.rows.grain

    @property
    def extra_cuts(self) -> Sequence[int]:
        return self.rows.short_prompt_cuts

    def rows_of(self, first: int, count: int) -> tuple[int, int]:
        return (first, first + count) if self._by_row else self.rows.all

    def channels_of(self, first: int, count: int) -> tuple[int, int]:
        return (0, self.channels) if self._by_row else (first * THREADS, min((first + count) * THREADS, self.channels))

    def touches(self, first: int, count: int, variant: int) -> list[Access]:
        region = (self.channels_of(first, count),)
        return [Access(self.input, region), Access(self.output, region, writes=True)]

    def accesses(self, first: int, count: int, variant: int) -> list[Access]:
        read, write = super().accesses(first, count, variant)
        return [replace(read, rows=(max(0, read.rows[0] - self.taps + 1), read.rows[1])), write]

    def state_accesses(self, first: int, count: int, variant: int) -> list[StateAccess]:
        """A step writes other slots than those that it reads, or else a thread rewrites only what it has read."""
        blocks = range(1) if self._by_row else range(first, first + count)
        return [StateAccess((self.state,), blocks, "read_past"), StateAccess((self.state,), blocks, "write")]


@lowers(CausalConv)
def add_convolution(fusion: Fusion, value: Value, op: CausalConv) -> None:
    x, weights = value.inputs
    fields = {
        "input": fusion.store(x),
        "weights": fusion.pack(weights),
        "taps": weights.shape[-1],
        "state": op.parts[0],
    }
    fusion.add(Convolve, "conv", value, channels=x.size, output=fusion.write(value, "conv"), **fields)
