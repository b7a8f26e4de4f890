"""Proves that a stale word never carries the current step's tag.

The arena is zero at launch. The first step has a tag of its own, as it may have other rows than the rest, which take
turns between two tags. A word that was last written two steps ago would therefore pass for new. That cannot happen if
a tagged word, once written, is written in every later step. A row's position rises in each step, so it is enough that
the words written for it never shrink from one position to the next. Where rows rewind, they must not grow either.
"""

from collections.abc import Iterator
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from mpkc.ir.schedule import Run, Schedule
from mpkc.ir.storage import BufferRef
from mpkc.ir.verify_order import ScheduleError

_Words = dict[BufferRef, NDArray[np.bool_]]


def verify_tags(schedule: Schedule) -> None:
    """Only stages with several variants matter here: the others touch the same words in every step."""
    graph = schedule.graph
    if not graph.has_token_loop or all(place.handoff != "tagged" for place in schedule.memory.placements):
        return
    varying = [number for number, stage in enumerate(graph.stages) if len(stage.telling_positions()) > 1]
    for group in _sharing_buffers(schedule, varying):
        runs = [run for commands in schedule.lists for run in commands if isinstance(run, Run) and run.stage in group]
        for history in _histories(schedule, group):
            written_before: _Words = {}
            for position, variants in history:
                read, written = _tagged_words(schedule, runs, variants)
                for ref, words in written_before.items():
                    if (words ^ written[ref] if graph.rows.rewinds else words & ~written[ref]).any():
                        raise ScheduleError(f"words of {ref} keep an old tag from position {position} on")
                if graph.rows.rewinds and position and written.keys() - written_before.keys():
                    raise ScheduleError(f"words that are written from position {position} on may keep an old tag")
                for ref in written.keys() & read.keys():
                    if (read[ref] & ~written[ref]).any():
                        raise ScheduleError(f"at position {position}, words of {ref} are read and never written")
                written_before = written


def _sharing_buffers(schedule: Schedule, stages: list[int]) -> list[set[int]]:
    """Groups the stages that write the same buffer in any of their variants, such as attention and its merge."""
    groups: list[tuple[set[int], set[int]]] = []
    for number in stages:
        stage = schedule.graph.stages[number]
        accesses = (x for at in stage.telling_positions() for x in stage.accesses(0, 1, stage.variant(at)))
        members, buffers = {number}, {access.ref.buffer for access in accesses if access.writes}
        for joined in [group for group in groups if group[1] & buffers]:
            groups.remove(joined)
            members, buffers = members | joined[0], buffers | joined[1]
        groups.append((members, buffers))
    return [members for members, _ in groups]


def _histories(schedule: Schedule, group: set[int]) -> Iterator[list[tuple[int, dict[int, int]]]]:
    """For each iteration that differs from the others: the positions at which the stages' variants change."""
    stages = {number: schedule.graph.stages[number] for number in group}
    positions = sorted({position for stage in stages.values() for position in stage.changing_positions()})
    iterations = max(schedule.graph.iterations[stage.segment] for stage in stages.values())
    for iteration in sorted({n for stage in stages.values() for n in stage.telling_iterations(iterations)}):
        variants = ({n: stage.variant_at(at, iteration) for n, stage in stages.items()} for at in positions)
        yield [next(same) for _, same in groupby(zip(positions, variants, strict=True), key=lambda pair: pair[1])]


def _tagged_words(schedule: Schedule, runs: list[Run], variants: dict[int, int]) -> tuple[_Words, _Words]:
    """Those that the tasks read, and those that they write."""
    graph = schedule.graph
    words: dict[bool, _Words] = {False: _NoWords(schedule), True: _NoWords(schedule)}
    # Many tasks of a batch touch the same words, as any of them may get any row.
    accesses = {x for run in runs for x in graph.accesses(run.stage, run.first, run.count, variants[run.stage])}
    for access in accesses:
        if schedule.memory.placements[access.ref.buffer].handoff == "tagged" and access.region:
            rows = words[access.writes][access.ref][slice(*access.rows)]
            for start, stop in access.region:
                rows[:, start:stop] = True
    return words[False], words[True]


class _NoWords(_Words):
    def __init__(self, schedule: Schedule) -> None:
        self._graph = schedule.graph

    def __missing__(self, ref: BufferRef) -> NDArray[np.bool_]:
        buffer = self._graph.buffers[ref.buffer]
        return self.setdefault(ref, np.zeros((buffer.rows.count, buffer.size), bool))
