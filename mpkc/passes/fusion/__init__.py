"""Op graph to stages. `mpkc.kernels` lowers the ops with an inner loop, and the others fuse into those."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from mpkc.ir import builder, ops
from mpkc.ir.formula import Formula
from mpkc.ir.graph import Graph, Value, elementwise
from mpkc.ir.lowering import LOWERINGS
from mpkc.ir.rows import Rows
from mpkc.ir.stages import Stage, StageGraph
from mpkc.ir.storage import Buffer, BufferRef, Role, WeightRef
from mpkc.kernels.elementwise.tasks import Map
from mpkc.passes.fusion.dots import spell_out_dots
from mpkc.passes.fusion.epilogue import find_epilogues
from mpkc.passes.fusion.inliner import EpilogueInliner, Inliner, NeedsStage
from mpkc.passes.fusion.order import routes_first
from mpkc.passes.fusion.places import Places, needs_own_operand
from mpkc.targets.target import Target
from runtime_loader.errors import MpkcError
from runtime_loader.weights.layout import STRIP_COLUMNS

MAX_STAGES = 512
"""A kernel has code for each stage, and NVRTC's time grows faster than their number."""

_Built = TypeVar("_Built")


def fuse(graph: Graph, target: Target) -> StageGraph:
    return _Fusion(replace(spell_out_dots(graph), rows=graph.rows.shared_by(target.sms)), target).run()


class _Fusion:
    """It implements `mpkc.ir.lowering.Fusion`, which explains its public methods."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self.graph, self.sms, self.has_wgmma = graph, target.sms, target.wgmma
        self.movable_registers = target.movable_registers
        self._stages: list[Stage] = []
        self._own_buffers: dict[tuple[Value, str], BufferRef] = {}
        self._epilogues = find_epilogues(graph)
        self._places = Places(graph, {value: epilogue.root for value, epilogue in self._epilogues.items()})

    def run(self) -> StageGraph:
        graph, places = self.graph, self._places
        for value in routes_first(graph):
            match value.op:
                case op if type(op) in LOWERINGS:
                    LOWERINGS[type(op)](self, value, op)
                case ops.Exchange():
                    places.written[value] = self.store(value.inputs[0], "send")
                case ops.AddParts():
                    is_exchanged = isinstance(value.inputs[0].op, ops.Exchange)
                    self.store(self._epilogues[value].root, "all_reduce" if is_exchanged else "sum")
                case ops.Final():
                    places.straight_segment += 2
                case op if value in places.reserved or op == ops.Elementwise("store"):
                    self.store(value)
        own_parts = (part for x in graph.values if isinstance(x.op, ops.StatefulOp) for part in x.op.parts)
        return StageGraph(
            graph.rows,
            tuple(places.iterations),
            tuple(sorted(self._stages, key=lambda stage: stage.segment)),
            tuple(places.buffers),
            tuple(places.weights),
            graph.ranks,
            graph.arrays,
            tuple(dict.fromkeys([*graph.resident.state_parts, *own_parts])),
        )

    def rows_of(self, value: Value) -> Rows:
        return self._places.rows_of(value)

    def write(self, value: Value, name: str) -> BufferRef:
        return self._places.write(value, name)

    def buffer(
        self, value: Value, name: str, size: int, role: Role = "scratch", *, broadcast: bool = False
    ) -> BufferRef:
        if (value, name) not in self._own_buffers:
            buffer = Buffer(name, size, self._places.segment(value), self.rows_of(value), role)
            self._own_buffers[value, name] = self._places.add(
                replace(buffer, routing="broadcast" if broadcast else None)
            )
        return self._own_buffers[value, name]

    def formula(self, value: Value) -> Formula:
        return self._after_its_stages(partial(Inliner(self, *value.shape).formula, value))

    def stored(self, value: Value) -> BufferRef | None:
        return self._places.written.get(value)

    def pack(self, value: Value) -> WeightRef:
        return self._places.pack(value)

    def array(self, op: ops.Input) -> int:
        return self._places.array(op)

    def store(self, value: Value, name: str = "map") -> BufferRef:
        if not self.stored(value):
            self._after_its_stages(self._map_builder(value, name))
        return self._places.written[value]

    def pass_on(self, value: Value) -> None:
        self._places.written[value] = self.store(value.inputs[0])

    def store_for_prompts(self, value: Value) -> BufferRef:
        if self.stored(value) or not self.graph.rows.decoding:
            return self.store(value)
        ref = self.store(self._places.as_rows(replace(elementwise("copy", value), loop=value.loop)))
        self._stages[-1] = replace(self._stages[-1], skips_decoding_rows=True)  # type: ignore[call-arg]
        return ref

    def _after_its_stages(self, build: Callable[[], _Built]) -> _Built:
        """Calls `build` until it succeeds, and in between stores each value that its formulas cannot inline.

        Those values may need stages in turn, in a chain as long as the graph, so they wait on a list.
        """
        waiting: list[Callable[[], None]] = []
        while True:
            try:
                if not waiting:
                    return build()
                waiting[-1]()
                waiting.pop()
            except NeedsStage as needed:
                waiting.append(self._map_builder(needed.value, "map"))

    def _map_builder(self, value: Value, name: str) -> Callable[[], None]:
        """A function that adds the stage for `value`. It keeps its inliners from one call to the next."""
        reduces = isinstance(value.op, ops.Reduce)
        name, size = "reduce" if reduces else name, (value.inputs[0] if reduces else value).shape[-1]
        by_vector, by_element = Inliner(self, value.size // value.shape[-1], size), Inliner(self, value.size, 1)

        def build() -> None:
            formula = by_vector.formula(value)
            if not formula.totals and self.graph.rows.kind == "single":
                # With one row, only single elements give the SMs enough to share.
                formula = by_element.formula(value)
            self.add(Map, name, value, formula=formula, reduces=reduces, output=self._places.write(value, name))

        return build

    def add(self, kind: type[Stage], name: str, value: Value, /, **fields: Any) -> None:
        if len(self._stages) == MAX_STAGES:
            raise MpkcError(
                f"The graph needs more than {MAX_STAGES} stages, which is the limit for one kernel. Put equal layers "
                "into `Graph.repeat`, which compiles them once, or divide the graph into several functions."
            )
        layers = value.layers if value.loop and value.iterations < value.loop.iterations else ()
        fields.setdefault("rows", self.rows_of(value))
        self._stages.append(kind(name=name, segment=self._places.segment(value), layers=layers, **fields))

    def matmul_formulas(self, matmul: Value) -> tuple[Formula, Formula, Value]:
        op = matmul.op
        assert isinstance(op, ops.MatMul)
        vector, columns = matmul.inputs[0], op.weights[0].shape[1]
        single, root = self.graph.rows.kind == "single", self._epilogues[matmul].root
        source = vector if single else self._stored_as_operand(matmul, op)
        operand = Inliner(self, vector.size // columns, columns)
        operand_result = self._after_its_stages(partial(operand.result, source))
        # The epilogue may add reductions to the operand, unless each task sweeps only one expert's or head's part.
        lender = operand if single and op.is_plain else None
        inliner = EpilogueInliner(self, matmul, self._epilogues[matmul], lender)
        epilogue = self._after_its_stages(partial(inliner.formula, root))
        return operand.finish(operand_result), epilogue, root

    def _stored_as_operand(self, matmul: Value, op: ops.MatMul) -> Value:
        value = matmul.inputs[0]
        while isinstance(value.op, ops.Reshape):
            value = value.inputs[0]
        if op.weights[0].encoding.reordered:
            value = replace(elementwise("copy", value), loop=matmul.loop)
            self._places.ordered_for[value] = self.pack(matmul).weight
        elif needs_own_operand(op):
            padding = -(columns := op.weights[0].shape[1]) % STRIP_COLUMNS
            zeros = builder.reshape(builder.constant([0] * op.heads * padding), op.heads, padding)
            self.store(padded := builder.concat(builder.reshape(value, op.heads, columns), zeros))
            return builder.slice_last(padded, 0, columns)
        elif not self._places.is_operand(value):
            value = elementwise("copy", value)
        if matmul in self._places.on_outputs:
            self._places.on_outputs.add(value)
        self.store(value)
        return value
