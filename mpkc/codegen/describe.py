"""Tells the loader what a compiled schedule needs: the `kernel` section of the manifest."""

from collections import Counter
from collections.abc import Iterator, Sequence

from mpkc.codegen import nvrtc
from mpkc.codegen.bindings import OwnBuffers
from mpkc.codegen.source import entry_point_name
from mpkc.cost import predict_step_seconds
from mpkc.ir import ops
from mpkc.ir.cache_entry import CacheEntry
from mpkc.ir.graph import Drafter, Graph
from mpkc.ir.schedule import Schedule
from mpkc.ir.stages import THREADS, Stage, StageGraph
from mpkc.ir.state import PAGE_TOKENS
from mpkc.ir.storage import BufferRef
from mpkc.targets.target import Target
from mpkc.version import VERSION
from runtime_loader.artifact import manifest
from runtime_loader.artifact.manifest import EntryPoint, Kernel, PackStep, Requirements, Routes, State, StatePart
from runtime_loader.cuda.structs import structs_digest
from runtime_loader.weights.layout import BF12, BF16, STRIP_COLUMNS, TILE_ROWS, Encoding


def describe_kernel(original: Graph, schedules: Sequence[Schedule], target: Target, cubin: nvrtc.Cubin) -> Kernel:
    """`original` is the graph before any pass. A model's first schedule is the one for a single row."""
    schedule, graph = schedules[0], schedules[0].graph
    entries = {
        name: _entry_point([each for each in schedules if each.kernel == name], cubin)
        for name in dict.fromkeys(each.kernel for each in schedules)
    }
    catch_up = entries.pop("catch_up", None)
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
        capabilities=_capabilities(graph),
        entry_points=tuple(entries.values()),
        buffers={"weights": schedule.weight_offsets[-1]},
        pack_steps=tuple(_pack_steps(schedule)),
        page_tokens=PAGE_TOKENS,
        states=tuple(_states(graph)),
        weight_bytes_per_step=_all_weight_bytes(original, target),
        expert_bytes_per_step=_weight_bytes(original, target, of_experts=True),
        cache_bytes_per_token=_cache_bytes_per_token(original),
        recurrent_bytes_per_sequence=sum(
            state.layer_bytes * len(state.layers)
            for value in original.values
            if isinstance(value.op, ops.TaskOp)
            for state in value.op.declare_state(value, original)
        ),
        predicted_step_seconds=predict_step_seconds(graph, target),
        arrays=graph.arrays,
        structs=structs_digest(),
        drafter=_drafter(original.drafter, catch_up, target) if original.drafter else None,
    )


def _drafter(drafter: Drafter, catch_up: EntryPoint | None, target: Target) -> manifest.Drafter:
    follow = drafter.follow if drafter.rules.follows else None
    return manifest.Drafter(
        **dict(drafter.rules),
        catch_up=catch_up,
        weight_bytes_per_step=_all_weight_bytes(drafter.draft, target),
        weight_bytes_to_follow=_all_weight_bytes(follow, target) if follow else 0,
    )


def _all_weight_bytes(graph: Graph, target: Target) -> int:
    return sum(_weight_bytes(graph, target, of_experts) for of_experts in (False, True))


def _weight_bytes(graph: Graph, target: Target, of_experts: bool) -> int:
    return sum(
        _fewest_bytes(weight, BF12 if target.compress else BF16) * max(1, value.op.choices) * value.iterations
        for value in graph.values
        if isinstance(value.op, ops.MatMul) and bool(value.op.choices) == of_experts
        for weight in value.op.weights
    )


def _fewest_bytes(weight: ops.Weight, of_floats: Encoding) -> int:
    rows, columns = weight.shape
    if weight.scheme:
        return weight.scheme.fewest_bytes(rows, columns)
    return rows * columns * of_floats.strip_bytes // (TILE_ROWS * STRIP_COLUMNS)


def _cache_bytes_per_token(graph: Graph) -> dict[int, int]:
    by_window: Counter[int] = Counter()
    for value in graph.values:
        if isinstance(value.op, ops.Attention):
            cache = graph.cache_behind(value.inputs[1])
            assert cache is not None
            heads, size = cache.shape
            entry = cache.op.entry(cache) if isinstance(cache.op, ops.CacheWrite) else CacheEntry(size)
            for iteration in value.layers:
                by_window[value.op.window.size_at(iteration)] += heads * entry.unpadded_bytes
    return dict(by_window)


def _entry_point(programs: Sequence[Schedule], cubin: nvrtc.Cubin) -> EntryPoint:
    schedule, buffers = programs[0], [OwnBuffers.of(each) for each in programs]
    registers, stack_bytes = cubin.resources(entry_point_name(schedule))
    return EntryPoint(
        name=entry_point_name(schedule),
        kind=schedule.graph.rows.kind,
        rows=schedule.graph.rows.count,
        spans=schedule.graph.rows.spans,
        threads=THREADS + 128,
        shared_bytes=schedule.shared_bytes,
        registers=registers,
        stack_bytes=stack_bytes,
        buffers={name: sum(each.sizes[name] for each in buffers) for name in buffers[0].sizes},
        cleared=tuple(sorted({name for each in buffers for name in each.cleared_by_host})),
        stages=tuple((stage.segment, stage.name) for each in programs for stage in each.graph.stages),
        routes=tuple(_routes(schedule, x, x.chosen_experts) for x in schedule.graph.stages if x.chosen_experts),
    )


def _routes(schedule: Schedule, stage: Stage, chosen: BufferRef) -> Routes:
    place, buffer = schedule.memory.placements[chosen.buffer], schedule.graph.buffers[chosen.buffer]
    return Routes(
        offset=place.offset,
        iterations=place.copies,
        layers=stage.layers,
        iteration_stride=place.copy_stride,
        row_stride=buffer.row_words,
        choices=buffer.size // 2,
        segment=stage.segment,
    )


def _states(graph: StageGraph) -> Iterator[State]:
    for number in range(graph.states):
        parts = [part for part in graph.state_parts if part.state == number]
        yield State(
            kind=parts[0].declared.kind,
            window=parts[0].declared.window,
            unit_bytes=max(part.end for part in parts),
            parts=tuple(
                StatePart(shape=part.declared.shape, encoding=part.declared.encoding, layers=part.declared.layers)
                for part in parts
            ),
            of_drafter=parts[0].of_drafter,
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
                layers=weight.layers,
                copy_stride=weight.bytes,
                experts=weight.experts,
                expert_stride=weight.expert_bytes if weight.experts > 1 else 0,
                shards=part.shards,
                columns=weight.columns if weight.compressed else 0,
            )


def _capabilities(graph: StageGraph) -> tuple[str, ...]:
    if graph.has_token_loop:
        return "generate", "logits"
    return ("call",) if any(stage.needs_cached_tokens for stage in graph.stages) else ("call", "empty_cache")
