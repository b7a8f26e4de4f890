"""A task depends on the tasks whose written regions overlap the regions it reads."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import numpy as np

from mpkc.ir.cells import Cells
from mpkc.ir.index import Integers
from mpkc.ir.storage import Access, BufferRef, Version
from mpkc.ir.tasks import Dependency, Instance, TaskGraph
from mpkc.targets.target import Target

# For each version that is read: the versions under which it may have been written, and in which iteration.
_SOURCES: dict[Version, tuple[tuple[Version, Instance], ...]] = {
    "first": (("first", "current"),),
    "current": (("current", "current"), ("next", "previous"), ("first", "last")),
    "next": (("next", "current"),),
    "last": (("next", "last"),),
}


def derive_dependencies(tasks: TaskGraph, target: Target) -> TaskGraph:
    cells = Cells(tasks.graph, (access for task in tasks.tasks for access in task.accesses))
    writers = _writers(tasks, cells)

    @cache
    def producers(read: Access, segment: int) -> tuple[Dependency, ...]:
        return tuple(find_producers(read, segment))

    def find_producers(read: Access, segment: int) -> Iterator[Dependency]:
        for version, instance in _SOURCES[read.ref.version]:
            for owners in writers.get(BufferRef(read.ref.buffer, version), {}).values():
                if found := tuple(n for n in np.unique(owners[cells.of(read)]).tolist() if n >= 0):
                    earlier = tasks.segment_of(found[0]) < segment
                    yield Dependency(read.ref.buffer, found, "last" if earlier else instance)

    linked = []
    for number, task in enumerate(tasks.tasks):
        found = (
            d for access in task.accesses if not access.writes for d in producers(access, tasks.segment_of(number))
        )
        linked.append(replace(task, dependencies=tuple(dict.fromkeys(found))))
    return replace(tasks, tasks=tuple(linked))


def _writers(tasks: TaskGraph, cells: Cells) -> dict[BufferRef, dict[int, Integers]]:
    """For each slot and each stage that writes it: the task that writes each cell, or -1."""
    writers: dict[BufferRef, dict[int, Integers]] = {}
    for number, task in enumerate(tasks.tasks):
        for write in (access for access in task.accesses if access.writes):
            by_stage = writers.setdefault(write.ref, {})
            if task.stage not in by_stage:
                by_stage[task.stage] = cells.grid(write.ref.buffer)
            by_stage[task.stage][cells.of(write)] = number
    return writers
