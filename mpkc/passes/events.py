"""Merges the dependencies on buffers without tags into few events.

A task drops the producers that its other producers have already waited for, waits once for the rest of each stage, and
shares that event with every task that needs the same producers.
"""

from dataclasses import replace
from functools import cache

from mpkc.ir.tasks import Instance, TaskGraph, Trigger, Wait
from mpkc.targets.target import Target

Producer = tuple[int, Instance, bool]
"""A task, its iteration, and whether it must have ended on every rank."""


def merge_events(tasks: TaskGraph, target: Target) -> TaskGraph:
    events: dict[Trigger, int] = {}
    finished_before: list[frozenset[Producer]] = []

    @cache
    def reduce(needed: frozenset[Producer]) -> tuple[tuple[Wait, ...], frozenset[Producer]]:
        # Only a producer in the same iteration means the same by "previous" and "current" as its consumer.
        inherited = {finished_before[task] for task, instance, _ in needed if instance == "current"}
        implied = frozenset[Producer]().union(*inherited)
        groups: dict[tuple[int, Instance, bool], list[int]] = {}
        for task, instance, collective in sorted(needed - implied):
            groups.setdefault((tasks.tasks[task].stage, instance, collective), []).append(task)
        waits = tuple(
            Wait(events.setdefault(Trigger(tuple(group), collective), len(events)), instance)
            for (_, instance, collective), group in groups.items()
        )
        return waits, needed | implied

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
