"""Tells the loader what a compiled schedule needs: the `kernel` section of the manifest."""

from collections import Counter
from collections.abc import Iterator, Sequence

from mpkc.codegen import nvrtc
from mpkc.codegen.own_buffers import OwnBuffers
from mpkc.codegen.source import entry_point_name
from mpkc.cost import predict_step_seconds
from mpkc.ir import ops
from mpkc.ir.graph import Graph
from mpkc.ir.schedule import Schedule
from mpkc.ir.stages import PAGE_TOKENS, THREADS, StageGraph
from mpkc.kernels.attention.prefill import PrefillAttend
from mpkc.kernels.attention.tasks import Attend
from mpkc.kernels.experts.tasks import TopKRouting
from mpkc.targets.target import Target
from mpkc.version import VERSION
from runtime_loader.artifact.manifest import EntryPoint, Kernel, PackStep, Requirements, Routes
from runtime_loader.weights.layout import ceil_div

_PEER = ("weights", "arena", "counters", "status")
_ARRAY = ("address", "row_stride", "head_stride")
_PARAMETERS = (
    *(*_PEER, "cache", "request", "results", "logits", "trace"),
    *("cache_pages", "rows", "steps", "result_words", "patience_us"),
)
"""The fields of `Launch` in context.cuh."""


def describe_kernel(given: Graph, schedules: Sequence[Schedule], target: Target, cubin: nvrtc.Cubin) -> Kernel:
    """`given` is the graph before any pass. A model's first schedule is the one for a single row."""
    schedule, graph = schedules[0], schedules[0].graph
    attention = [
        (stage, graph.iterations[stage.segment]) for stage in graph.stages if isinstance(stage, Attend | PrefillAttend)
    ]
    return Kernel(
        compiler=VERSION,
        nvrtc=nvrtc.identity(),
        requires=Requirements(
            target=target.name,
            device_name=target.device_name,
            architecture=target.architecture,
            compute_capability=target.compute_capability,
            sms=target.sms,
            gpus=graph.ranks,
            # A cubin loads on any driver of its major version.
            driver_cuda=(nvrtc.version()[0], 0),
        ),
        capabilities=(*_capabilities(graph), "stale_pages"),
        entry_points=tuple(_entry_point(each, cubin) for each in schedules),
        buffers={"weights": schedule.weight_offsets[-1]},
        pack_steps=tuple(_pack_steps(schedule)),
        page_tokens=PAGE_TOKENS,
        page_bytes=sum(stage.cache.page_bytes * iterations for stage, iterations in attention),
        weight_bytes_per_step=sum(
            _fewest_bytes(weight) * max(1, value.op.choices) * value.iterations
            for value in given.values
            if isinstance(value.op, ops.MatMul)
            for weight in value.op.weights
        ),
        cache_bytes_per_token=_cache_bytes_per_token(given),
        predicted_step_seconds=predict_step_seconds(graph, target),
        arrays=graph.arrays,
    )


def _fewest_bytes(weight: ops.Weight) -> int:
    """Its codes, and each scale once in 16 bits."""
    (rows, columns), scheme = weight.shape, weight.scheme
    scales = ceil_div(rows, scheme.block_rows) * ceil_div(columns, scheme.group or columns) if scheme else 0
    return rows * columns * weight.encoding.bits // 8 + 2 * scales


def _cache_bytes_per_token(graph: Graph) -> dict[int, int]:
    by_window: Counter[int] = Counter()
    for value in graph.values:
        if isinstance(value.op, ops.Attention):
            for iteration in range(value.iterations):
                by_window[value.op.window.size_at(iteration)] += 4 * value.inputs[1].size
    return dict(by_window)


def _entry_point(schedule: Schedule, cubin: nvrtc.Cubin) -> EntryPoint:
    registers, stack_bytes = cubin.resources(entry_point_name(schedule))
    ranks, buffers = schedule.graph.ranks, OwnBuffers.of(schedule)
    of_peers = ("rank", *(f"{name}@{rank}" for rank in range(ranks) for name in _PEER)) if ranks > 1 else ()
    pointers = [f"{name}@{n}" for n in range(len(schedule.graph.arrays)) for name in _ARRAY]
    return EntryPoint(
        name=entry_point_name(schedule),
        kind=schedule.graph.rows.kind,
        rows=schedule.graph.rows.count,
        threads=THREADS + 128,
        shared_bytes=schedule.shared_bytes,
        registers=registers,
        stack_bytes=stack_bytes,
        buffers=buffers.sizes,
        cleared=buffers.cleared_by_host,
        parameters=(*_PARAMETERS, *(["first_position", *pointers] if pointers else []), *of_peers),
        stages=tuple((stage.segment, stage.name) for stage in schedule.graph.stages),
        routes=tuple(_routes(schedule, stage) for stage in schedule.graph.stages if isinstance(stage, TopKRouting)),
    )


def _routes(schedule: Schedule, stage: TopKRouting) -> Routes:
    place, buffer = schedule.memory.placements[stage.routes.buffer], schedule.graph.buffers[stage.routes.buffer]
    return Routes(
        offset=place.offset,
        iterations=place.copies,
        iteration_stride=place.copy_stride,
        row_stride=buffer.row_words,
        choices=stage.choices,
    )


def _pack_steps(schedule: Schedule) -> Iterator[PackStep]:
    for weight, offset in zip(schedule.graph.weights, schedule.weight_offsets, strict=False):
        tile = weight.encoding.tile_bytes(weight.columns) if weight.layout == "tiles" else 0
        for n, part in enumerate(weight.parts):
            yield PackStep(
                origin=part.origin,
                layout=weight.layout,
                encoding=weight.encoding,
                order_offset=offset + weight.order_offset if weight.encoding.reordered else 0,
                offset=offset + n * tile if weight.interleaved else offset,
                first_row=0 if weight.interleaved else sum(earlier.shape[0] for earlier in weight.parts[:n]),
                tile_stride=tile * len(weight.parts) if weight.interleaved else tile,
                copies=weight.copies,
                copy_stride=weight.bytes,
                experts=weight.experts,
                expert_stride=weight.expert_bytes if weight.experts > 1 else 0,
                shards=part.shards,
            )


def _capabilities(graph: StageGraph) -> tuple[str, ...]:
    if graph.has_token_loop:
        return "generate", "logits"
    attention = [stage for stage in graph.stages if isinstance(stage, Attend)]
    needs_tokens = any(stage.keys is None and stage.cache.tokens(position=0) == 0 for stage in attention)
    return ("call",) if needs_tokens else ("call", "empty_cache")
