"""The second and third level of the search: how stages are split across SMs, and tiles and the ring within one."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from mpkc.ir.stages import Stage, StageGraph
from mpkc.kernels.attention.tasks import Attend
from mpkc.kernels.matmul.tasks import Matmul
from mpkc.targets.plan import Plan
from mpkc.targets.target import Target
from runtime_loader.weights.layout import ceil_div

Variation = Callable[[Plan], Plan]


def across_sms(graph: StageGraph, target: Target, position: int) -> Iterator[Variation]:
    """Splits that caches of this length do not use stay as they are, as a timing would say nothing about them."""
    for key, stage in zip(graph.keys, graph.stages, strict=True):
        options = stage.options(target.sms)
        if "tasks" in options:
            yield from (partial(Plan.with_stage, key=key, tasks=n) for n in _task_counts(stage, target.sms))
        if isinstance(stage, Attend):
            counts = {1 << bit for bit in range(stage.max_splits.bit_length())} - {stage.splits}
            counts = {n for n in counts if replace(stage, splits=n).variant(position) != stage.variant(position)}
            yield from (partial(Plan.with_stage, key=key, splits=n) for n in sorted(counts, reverse=True))
            sizes = (n for n in reversed(options["group_heads"]) if n != stage.group_heads)
            yield from (partial(Plan.with_stage, key=key, group_heads=n) for n in sizes)
    if any(
        isinstance(stage, Attend) and stage.cache.tokens(position) > stage.cache.piece_tokens for stage in graph.stages
    ):
        usual = target.max_unsplit_cache_bytes
        yield from (_setting("max_unsplit_cache_bytes", size) for size in (usual // 2, usual * 2, 0))
    if graph.rows.kind == "single" and len(graph.stages) > 1:
        yield _setting("max_tagged_elements", 0)


def within_an_sm(graph: StageGraph, target: Target) -> Iterator[Variation]:
    if graph.rows.kind != "prefill":
        usual = target.copies_in_flight
        tables = [tuple(min(9, max(1, n + more)) for n in usual) for more in (1, -1)] + [(2,), (3,), (4,), (6,)]
        yield from (_setting("copies_in_flight", table) for table in dict.fromkeys(tables) if table != usual)
    yield from (_setting("ring_slots", slots) for slots in (8, 4))
    for key, stage in zip(graph.keys, graph.stages, strict=True):
        now = stage.held_strips(target.movable_registers) if isinstance(stage, Matmul) else vars(stage).get("tiles")
        sizes = (n for n in stage.options(target.sms).get("tiles", ()) if n != now)
        yield from (partial(Plan.with_stage, key=key, tiles=n) for n in sizes)


def _task_counts(stage: Stage, sms: int) -> list[int]:
    """The fewest tasks that are no longer than the longest is now, or two or four times that. Fewer poll less."""
    grains, usual = ceil_div(stage.units, stage.min_units), stage.section_tasks(sms)
    counts = {ceil_div(grains, times * ceil_div(grains, usual)) for times in (1, 2, 4)}
    return sorted(counts - {usual}, reverse=True)


def _setting(name: str, value: object) -> Variation:
    return lambda plan: plan.model_copy(update={name: value})
