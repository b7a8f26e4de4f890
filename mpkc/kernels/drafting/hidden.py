"""Vectors that are kept for each position, through which one program hands hidden states to another."""

from dataclasses import dataclass, replace

from mpkc.ir import builder, ops
from mpkc.ir.formula import Formula
from mpkc.ir.graph import Graph, Value, make_value
from mpkc.ir.lowering import Fusion, lowers
from mpkc.ir.stages import RowStage
from mpkc.ir.state import PAGE_TOKENS, Declaration, Layers, StatePart, layers_type
from mpkc.ir.storage import Access, BufferRef

TAPS = "taps"
_WIDTH = 4


@dataclass(frozen=True)
class _OnVectors(ops.TaskOp):
    name: str
    layers: Layers
    """The state has a vector for each of these."""
    size: int

    def problem(self, value: Value) -> str | None:
        return f"needs vectors whose size is a multiple of {_WIDTH}" if self.size % _WIDTH else None

    def declare_state(self, value: Value, graph: Graph) -> list[Declaration]:
        page_bytes = PAGE_TOKENS * 2 * self.size
        return [Declaration("paged", (self.size,), "bfloat16", page_bytes, self.layers, name=self.name)]


@dataclass(frozen=True)
class Keep(_OnVectors):
    """Gives its input, and keeps it for the row's position, or for one that lies `ahead`."""

    layer: int | None = None
    """Inside a loop it is the iteration, and nothing is kept in those that are not among the `layers`."""
    ahead: int = 0


@dataclass(frozen=True)
class Recall(_OnVectors):
    """All the vectors that an earlier step has kept for the row's position, one after the other."""


def keep(x: Value, name: str, ahead: int = 0) -> Value:
    return make_value(Keep(name, (0,), x.size, 0, ahead), (x,), x.shape)


def recall(name: str, size: int, layers: Layers = (0,)) -> Value:
    return make_value(Recall(name, layers, size), (), (len(layers) * size,))


def with_taps(model: Graph) -> Graph:
    """Lets a model keep the hidden states that its drafter reads."""
    taps = model.drafter.taps if model.drafter else ()

    def rule(original: Value, value: Value) -> Value:
        match value.op:
            case ops.Carried() if set(taps) & set(value.layers):
                return make_value(Keep(TAPS, taps, value.size), (value,), value.shape)
            case ops.Final():
                # It takes each body's carried value itself, and not what passes that on.
                ends = tuple(x.inputs[0] if isinstance(x.op, Keep) else x for x in value.inputs)
                value, loop = replace(value, inputs=ends), ends[0].loop
                if loop and loop.iterations in taps:
                    return make_value(Keep(TAPS, taps, value.size, loop.iterations), (value,), value.shape)
        return value

    return model.rewrite(rule)


@dataclass(frozen=True)
class KeptLayers:
    layers: Layers

    @property
    def device_type(self) -> str:
        return layers_type(self.layers)


@dataclass(frozen=True, kw_only=True)
class KeepVector(RowStage):
    input: Formula
    state: StatePart
    ahead: int
    kept_in: KeptLayers
    """The iterations in which it does anything."""

    header = "drafting/hidden.cuh"

    def touches(self, first: int, count: int, variant: int) -> list[Access]:
        return list(self.input.all_reads)


@dataclass(frozen=True, kw_only=True)
class RecallVectors(RowStage):
    state: StatePart
    size: int
    vectors: int
    output: BufferRef

    header = "drafting/hidden.cuh"

    def touches(self, first: int, count: int, variant: int) -> list[Access]:
        return [Access(self.output, ((0, self.vectors * self.size),), writes=True)]


@lowers(Keep)
def add_keep(fusion: Fusion, kept: Value, op: Keep) -> None:
    fusion.pass_on(kept)
    fields = {"state": replace(op.parts[0], shared_layer=op.layer), "ahead": op.ahead}
    fields["kept_in"] = KeptLayers(op.layers if op.layer is None else (0,))
    fusion.add(KeepVector, "keep", kept, input=fusion.formula(builder.reshape(kept, 1, op.size)), **fields)


@lowers(Recall)
def add_recall(fusion: Fusion, recalled: Value, op: Recall) -> None:
    state, output = replace(op.parts[0], shared_layer=op.layers[0]), fusion.write(recalled, "recall")
    fusion.add(RecallVectors, "recall", recalled, state=state, size=op.size, vectors=len(op.layers), output=output)
