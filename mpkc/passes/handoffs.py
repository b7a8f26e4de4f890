"""How each buffer passes from its writers to its readers: by tags, or by events that many tasks share."""

from dataclasses import replace
from functools import cache

from mpkc.ir.stages import StageGraph
from mpkc.ir.tasks import Handoff, Instance, TaskGraph, Trigger, Wait
from mpkc.targets.target import Target

Producer = tuple[int, Instance, bool]
"""A task, its iteration, and whether it must have ended on every rank."""

_MAX_TAGGED_BYTES = 640 << 20
"""With tags, every layer has buffers of its own, which each launch clears. A model that large gains little by them."""


def choose_handoffs(tasks: TaskGraph, target: Target) -> TaskGraph:
    graph = tasks.graph
    wanted = {number: kind for stage in graph.stages for number, kind in stage.handoffs.items()}
    tags_pay = _tags_pay(graph)

    def handoff(number: int) -> Handoff:
        buffer = graph.buffers[number]
        if wanted.get(number) == "local events":
            return "counted"
        if wanted.get(number) == "events":
            return "collective" if graph.ranks > 1 else "counted"
        suits_tags = (tags_pay or number in wanted) and buffer.role != "output"
        if suits_tags and buffer.size <= target.max_tagged_elements:
            return "tagged"
        return "collective" if buffer.routing else "counted"

    return replace(tasks, handoffs=tuple(map(handoff, range(len(tasks.graph.buffers)))))


def _tags_pay(graph: StageGraph) -> bool:
    """A prefill's operands are copied unseen. A function clears its tags in each call, which only one row repays."""
    if graph.rows.kind != "batch" or not graph.has_token_loop:
        return graph.rows.kind == "single"
    bodies = graph.layers_of_buffers()
    copies = (len(bodies.get(n, ())) or x.versions(graph.iterations[x.segment]) for n, x in enumerate(graph.buffers))
    return 4 * sum(x.words * count for x, count in zip(graph.buffers, copies, strict=True)) <= _MAX_TAGGED_BYTES


def merge_events(tasks: TaskGraph, target: Target) -> TaskGraph:
    """Merges the dependencies on buffers without tags into few events.

    A task drops the producers that its other producers have already waited for, waits once for the rest of each stage,
    and shares that event with every task that needs the same producers.
    """
    events: dict[Trigger, int] = {}
    bits: dict[Producer, int] = {}
    # For each task: the producers that have ended before it, as bits. In a chain these are all the earlier tasks.
    finished_before: list[int] = []

    @cache
    def reduce(needed: frozenset[Producer]) -> tuple[tuple[Wait, ...], int]:
        implied = 0
        # Only a producer in the same iteration means the same by "previous" and "current" as its consumer.
        for task, instance, _ in needed:
            if instance == "current":
                implied |= finished_before[task]
        missing = sorted(x for x in needed if not implied >> bits.setdefault(x, len(bits)) & 1)
        groups: dict[tuple[int, Instance, bool], list[int]] = {}
        for task, instance, collective in missing:
            groups.setdefault((tasks.tasks[task].stage, instance, collective), []).append(task)
        waits = tuple(
            Wait(events.setdefault(Trigger(tuple(group), collective), len(events)), instance)
            for (_, instance, collective), group in groups.items()
        )
        return waits, implied | sum(1 << bits[x] for x in missing)

    waiting = []
    for task in tasks.tasks:
        producers = (
            (producer, dependency.instance, handoff == "collective")
            for dependency in task.dependencies
            if (handoff := tasks.handoffs[dependency.buffer]) != "tagged"
            for producer in dependency.producers
        )
        waits, finished = reduce(frozenset(producers))
        finished_before.append(finished)
        waiting.append(replace(task, waits=waits))
    return replace(tasks, tasks=tuple(waiting), events=tuple(events))
