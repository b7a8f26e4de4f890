"""Tasks to SMs. Every list follows the order of the stages, which rules out a cycle of waits.

The cost of a task is the bytes it streams. Within a stage, the largest task goes first, to the SM that has least of
that stage. Among those it takes the SM that has streamed least, which makes the remainders of successive stages fall on
different SMs.
"""

from collections import defaultdict
from itertools import groupby

import numpy as np

from mpkc.ir.index import Integers
from mpkc.ir.schedule import Command, EndSegment, Event, Features, MemoryLayout, Placement, Run, Schedule, Signal
from mpkc.ir.state import Layers
from mpkc.ir.tasks import TaskGraph
from mpkc.targets.target import Target

_TYPICAL_POSITION = 128
"""Longer contexts spread their cache evenly, so it is short ones that the balance has to allow for."""


def assign_to_sms(tasks: TaskGraph, target: Target) -> Schedule:
    graph = tasks.graph
    signals: dict[int, list[Signal]] = {}
    for event, trigger in enumerate(tasks.events):
        for producer in trigger.tasks:
            signals.setdefault(producer, []).append(Signal(event))

    lists: list[list[Command]] = [[] for _ in range(target.sms)]
    for segment in range(len(graph.iterations)):
        streamed: dict[Layers, Integers] = defaultdict(lambda: np.zeros(target.sms, np.int64))
        members = (n for n in range(len(tasks.tasks)) if tasks.segment_of(n) == segment)
        for stage, siblings in groupby(members, key=lambda n: tasks.tasks[n].stage):
            for number, sm in _place_stage(tasks, list(siblings), streamed[graph.stages[stage].layers]):
                task = tasks.tasks[number]
                lists[sm] += [*task.waits, Run(task.stage, task.first, task.count), *signals.get(number, [])]
        for commands in lists:
            commands.append(EndSegment())

    events = tuple(
        Event(tasks.tasks[x.tasks[0]].stage, tasks.segment_of(x.tasks[0]), len(x.tasks), x.collective)
        for x in tasks.events
    )
    unplaced = MemoryLayout(tuple(Placement(handoff) for handoff in tasks.handoffs))
    features = Features(target.bulk_copies, target.movable_registers)
    return Schedule(graph, events, tuple(map(tuple, lists)), unplaced, features)


def _place_stage(tasks: TaskGraph, siblings: list[int], streamed: Integers) -> list[tuple[int, int]]:
    """Pairs the tasks of one stage with SMs, and adds their cost to `streamed`."""
    stage = tasks.graph.stages[tasks.tasks[siblings[0]].stage]
    if pairs := [(n, sm) for n in siblings if (sm := stage.home_sm(tasks.tasks[n].first)) is not None]:
        return pairs
    costs = {n: stage.streamed_bytes(tasks.tasks[n].first, tasks.tasks[n].count, _TYPICAL_POSITION) for n in siblings}
    of_stage = np.zeros_like(streamed)
    for number in sorted(siblings, key=lambda n: -costs[n]):
        sm = int(np.lexsort((streamed, of_stage))[0])
        # A task that streams nothing still takes time for each unit.
        of_stage[sm] += costs[number] + tasks.tasks[number].count
        streamed[sm] += costs[number]
        pairs.append((number, sm))
    return pairs
