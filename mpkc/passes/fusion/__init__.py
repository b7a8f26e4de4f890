"""Op graph to stages: matmuls, attention and sampling each get stages, and all other ops fuse into those."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from mpkc.ir import ops
from mpkc.ir.formula import Formula
from mpkc.ir.graph import Graph, Value, elementwise
from mpkc.ir.stages import Stage, StageGraph
from mpkc.ir.storage import Buffer, BufferRef, WeightRef
from mpkc.kernels.attention.prefill import Append, PrefillAttend
from mpkc.kernels.attention.tasks import Attend, Cache, CallerCache
from mpkc.kernels.elementwise.tasks import Map
from mpkc.kernels.experts.tasks import (
    GroupedMatmul,
    GroupedPrefillMatmul,
    RoutedMatmul,
    SortByExpert,
    TopKRouting,
    block_words,
)
from mpkc.kernels.matmul.tasks import BatchMatmul, Matmul, MmaPrefillMatmul, PrefillMatmul
from mpkc.kernels.sampling.tasks import CANDIDATE_WORDS, DECISION_WORDS, Advance, FinalSampling, PartialSampling
from mpkc.passes.fusion.dots import spell_out_dots
from mpkc.passes.fusion.epilogue import find_epilogues
from mpkc.passes.fusion.inliner import EpilogueInliner, Inliner, NeedsStage
from mpkc.passes.fusion.places import Places
from mpkc.targets.target import Target
from runtime_loader.errors import MpkcError
from runtime_loader.weights.layout import ceil_div
from runtime_loader.weights.origins import Origin

MAX_STAGES = 512
"""A kernel has code for each stage, and NVRTC's time grows faster than their number."""

_Built = TypeVar("_Built")


def fuse(graph: Graph, target: Target) -> StageGraph:
    return _Fusion(spell_out_dots(graph), target).run()


def _label(origin: Origin) -> str:
    if origin.recipe:
        return f"{origin.recipe.operation}({','.join(map(_label, origin.recipe.parts))})"
    return origin.name.removesuffix(".weight").rpartition(".")[2]


class _Fusion:
    def __init__(self, graph: Graph, target: Target) -> None:
        self._graph, self._rows, self._sms = graph, graph.rows, target.sms
        for_prefill = PrefillMatmul if target.wgmma else MmaPrefillMatmul
        matmuls: dict[str, type[Stage]] = {"single": Matmul, "batch": BatchMatmul, "prefill": for_prefill}
        self._matmul = matmuls[graph.rows.kind]
        self._stages: list[Stage] = []
        self._plans: dict[Value, BufferRef] = {}
        self._epilogues = find_epilogues(graph)
        self._places = Places(graph, {matmul for matmul, x in self._epilogues.items() if x.root.size < matmul.size})

    def run(self) -> StageGraph:
        places = self._places
        for value in self._graph.values:
            match value.op:
                case ops.MatMul() as matmul:
                    self._add_matmul(value, matmul)
                case ops.Route(renormalize):
                    self._add_routing(value, renormalize)
                case ops.Attention() as op:
                    self._add_attention(value, op)
                case ops.Sample() if self._rows.kind != "prefill":
                    self._add_sampling(value)
                case ops.Exchange():
                    places.written[value] = self.store(value.inputs[0], "send")
                case ops.AddParts():
                    is_exchanged = isinstance(value.inputs[0].op, ops.Exchange)
                    self.store(self._epilogues[value].root, "all_reduce" if is_exchanged else "sum")
                case ops.Final():
                    places.straight_segment += 2
                case _ if value in places.reserved:
                    self.store(value)
        stages = sorted(self._stages, key=lambda stage: stage.segment)
        buffers, weights = tuple(places.buffers), tuple(places.weights)
        return StageGraph(
            self._rows, tuple(places.iterations), tuple(stages), buffers, weights, self._graph.ranks, self._graph.arrays
        )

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
            if not formula.totals and self._rows.kind == "single":
                # With one row, only single elements give the SMs enough to share.
                formula = by_element.formula(value)
            self._add(Map, name, value, formula=formula, reduces=reduces, output=self._places.write(value, name))

        return build

    def _add(self, kind: type[Stage], name: str, value: Value, /, **fields: Any) -> None:
        if len(self._stages) == MAX_STAGES:
            raise MpkcError(
                f"The graph needs more than {MAX_STAGES} stages, which is the limit for one kernel. Put equal layers "
                "into `Graph.repeat`, which compiles them once, or divide the graph into several functions."
            )
        self._stages.append(kind(name=name, segment=self._places.segment(value), rows=self._rows, **fields))

    def _add_matmul(self, matmul: Value, op: ops.MatMul) -> None:
        root, vector, first = self._epilogues[matmul].root, matmul.inputs[0], op.weights[0]
        single = self._rows.kind == "single"
        source = vector if single else self._stored_as_operand(matmul)
        operand = Inliner(self, vector.size // first.shape[1], first.shape[1])
        operand_result = self._after_its_stages(partial(operand.result, source))
        lender = operand if single and not op.choices else None
        inliner = EpilogueInliner(self, matmul, self._epilogues[matmul], lender)
        epilogue = self._after_its_stages(partial(inliner.formula, root))
        name = "+".join(_label(weight.origin) for weight in op.weights)
        fields: dict[str, Any] = {
            "matrix": self.pack(matmul),
            "encoding": first.encoding,
            "ways": matmul.size // root.size,
            "operand": operand.finish(operand_result),
            "epilogue": epilogue,
            "output": self._places.write(root, name),
        }
        if op.choices:
            fields |= {"experts": first.experts, "choices": op.choices, "section_outputs": first.shape[0]}
            self._add_expert_matmul(matmul, name, fields)
        else:
            self._add(self._matmul, name, matmul, **fields)

    def _add_expert_matmul(self, matmul: Value, name: str, fields: dict[str, Any]) -> None:
        routes = matmul.inputs[1]
        if self._rows.kind == "single":
            self._add(RoutedMatmul, name, matmul, routes=self.stored(routes), **fields)
            return
        self._places.scatter(fields["output"])
        kind = GroupedMatmul if self._rows.kind == "batch" else GroupedPrefillMatmul
        tasks = min(self._sms, self._epilogues[matmul].root.size)
        self._add(kind, name, matmul, blocks=self._plans[routes], tasks=tasks, **fields)

    def _add_routing(self, routes: Value, renormalize: bool) -> None:
        (scores,), choices = routes.inputs, routes.size // 2
        stored_scores = self.store(scores)
        fields = {"experts": scores.size, "choices": choices, "routes": self._places.write(routes, "routes")}
        self._add(TopKRouting, "route", routes, scores=stored_scores, renormalize=renormalize, **fields)
        if self._rows.kind != "single":
            # Kept, because a producer warp whose turn comes late may still read it in a later iteration.
            size = ceil_div(block_words(self._rows, choices, scores.size), self._rows.count)
            self._plans[routes] = self._places.add(Buffer("plan", size, self._places.segment(routes), "kept"))
            self._add(SortByExpert, "sort_by_expert", routes, blocks=self._plans[routes], **fields)

    def _stored_as_operand(self, matmul: Value) -> Value:
        value = matmul.inputs[0]
        while isinstance(value.op, ops.Reshape):
            value = value.inputs[0]
        if ops.weights_of(matmul.op)[0].encoding.reordered:
            value = replace(elementwise("copy", value), loop=matmul.loop)
            self._places.ordered_for[value] = self.pack(matmul).weight
        elif not self._places.is_operand(value):
            value = elementwise("copy", value)
        self.store(value)
        return value

    def _add_attention(self, attention: Value, op: ops.Attention) -> None:
        (queries, source), heads = attention.inputs, attention.shape[0]
        cache, own = self._cache_of(source)
        keys, values = [self._by_head(value) for value in own] or (None, None)
        fields: dict[str, Any] = {"cache": cache, "scale": op.scale, "window": op.window, "cap": float(op.cap)}
        if self._rows.kind == "prefill":
            appended = self._places.add(Buffer("appended", 1, self._places.segment(attention), "kept"))
            self._add(Append, "append", attention, keys=keys, values=values, cache=cache, appended=appended)
            fields |= {"queries": self.store(queries), "heads": heads, "appended": appended}
        else:
            fields |= {"queries": self._by_head(queries), "keys": keys, "values": values}
            fields["group_heads"] = max(cache.group_sizes(heads))
        kind = PrefillAttend if self._rows.kind == "prefill" else Attend
        output = self._places.write(self._output_that_is(attention) or attention, "attention")
        self._add(kind, "attention", attention, output=output, **fields)

    def _by_head(self, value: Value) -> Formula:
        return self._after_its_stages(partial(Inliner(self, *value.shape).formula, value))

    def _output_that_is(self, value: Value) -> Value | None:
        """A function's output that has the same elements, if nothing else needs them. It then takes no stage."""
        while value not in self._graph.outputs.values():
            value, *others = self._graph.users[value]
            if others or not (isinstance(value.op, ops.Reshape) or value.op == ops.Elementwise("copy")):
                return None
        return value

    def _cache_of(self, source: Value) -> tuple[Cache, tuple[Value, ...]]:
        """With the row's own key and value."""
        heads, size = source.shape
        if isinstance(source.op, ops.CacheWrite):
            return Cache(source.op.offset, heads, size), source.inputs
        keys, values = (array.op for array in source.inputs[:2])
        assert isinstance(keys, ops.Input) and isinstance(values, ops.Input)
        given = CallerCache(self.array(keys), self.array(values), 0 if keys.grows else source.inputs[0].shape[1])
        return Cache(0, heads, size, given), source.inputs[2:]

    def _add_sampling(self, sample: Value) -> None:
        (logits,), sms, segment = sample.inputs, self._sms, self._places.segment(sample)
        is_padded = logits.op == ops.Slice(0) and isinstance(logits.inputs[0].op, ops.Exchange)
        fields = {
            "sms": sms,
            "vocabulary": logits.size,
            "logits": self.store(logits.inputs[0] if is_padded else logits),
        }
        fields["candidates"] = self._places.add(Buffer("candidates", sms * CANDIDATE_WORDS, segment))
        ranks = self._graph.ranks
        routing: ops.Routing | None = "broadcast" if ranks > 1 else None
        decisions = self._places.add(Buffer("decisions", ranks * DECISION_WORDS, segment, routing=routing))
        self._add(PartialSampling, "partial_sampling", sample, **fields)
        self._add(FinalSampling, "final_sampling", sample, decisions=decisions, **fields)
        self._add(Advance, "advance", sample, sms=sms, decisions=decisions)
