"""A `Route`, and the matmuls with its experts, as stages."""

from typing import Any

from mpkc.ir import builder, ops
from mpkc.ir.graph import Value
from mpkc.ir.lowering import Fusion, lowers
from mpkc.ir.storage import BufferRef
from mpkc.kernels.experts.tasks import (
    GroupedMatmul,
    GroupedPrefillMatmul,
    MmaGroupedPrefillMatmul,
    RoutedMatmul,
    SortByExpert,
    TopKRouting,
    block_words,
)
from runtime_loader.weights.layout import ceil_div


@lowers(ops.Route)
def add_routing(fusion: Fusion, routes: Value, op: ops.Route) -> None:
    inputs = (*routes.inputs, builder.constant([0]), builder.constant([1]))[:3]
    scores, bias, scales = (fusion.formula(builder.reshape(value, value.size, 1)) for value in inputs)
    fields = {"experts": scores.vectors, "choices": routes.size // 2, "routes": fusion.write(routes, "routes")}
    fusion.add(TopKRouting, "route", routes, op=op, scores=scores, bias=bias, scales=scales, **fields)
    if fusion.rows_of(routes).kind != "single":
        fusion.add(SortByExpert, "sort_by_expert", routes, blocks=_blocks(fusion, routes), **fields)


def add_expert_matmul(fusion: Fusion, matmul: Value, op: ops.MatMul, name: str, fields: dict[str, Any]) -> None:
    """`fields` are those of any matmul."""
    routes, kind = matmul.inputs[1], fusion.rows_of(matmul).kind
    fields = fields | {
        "experts": op.weights[0].experts,
        "choices": op.choices,
        "section_outputs": op.weights[0].shape[0],
    }
    if kind == "single":
        has_vectors = any(isinstance(user.op, ops.Parameter) for user in fusion.graph.users[routes])
        fusion.add(RoutedMatmul, name, matmul, routes=fusion.store(routes), reads_expert_vectors=has_vectors, **fields)
    else:
        fields |= {"blocks": _blocks(fusion, routes), "tasks": min(fusion.sms, fields["epilogue"].vectors)}
        for_prefill = GroupedPrefillMatmul if fusion.has_wgmma else MmaGroupedPrefillMatmul
        fusion.add(GroupedMatmul if kind == "batch" else for_prefill, name, matmul, **fields)


def _blocks(fusion: Fusion, routes: Value) -> BufferRef:
    """The buffer is kept, because a producer warp whose turn comes late may still read it in a later iteration."""
    rows = fusion.rows_of(routes)
    words = block_words(rows, routes.size // 2, routes.inputs[0].size)
    return fusion.buffer(routes, "blocks", ceil_div(words, rows.count), "kept")
