"""A task depends on the tasks whose written regions overlap the regions it reads."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import numpy as np

from mpkc.ir.cells import Cells
from mpkc.ir.index import Integers
from mpkc.ir.state import Layers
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

    stages, iterations = tasks.graph.stages, tasks.graph.iterations

    @cache
    def producers(read: Access, segment: int, layers: Layers) -> tuple[Dependency, ...]:
        return tuple(find_producers(read, segment, layers))

    def find_producers(read: Access, segment: int, layers: Layers) -> Iterator[Dependency]:
        wanted = read.ref.version
        for version, instance in (("current", wanted),) if isinstance(wanted, int) else _SOURCES[wanted]:
            for number, owners in writers.get(BufferRef(read.ref.buffer, version), {}).items():
                # Every body of a loop writes the carried buffer, and only the one that runs counts.
                if (writer := stages[number]).segment < segment:
                    meant: Instance | None = "last" if writer.runs_in(iterations[writer.segment] - 1) else None
                elif isinstance(instance, int):
                    meant = instance if writer.runs_in(instance) else None
                else:
                    meant = instance if instance == "previous" or writer.layers == layers else None
                if meant is None:
                    continue
                overlapping = owners if isinstance(owners, list) else np.unique(owners[cells.of(read)]).tolist()
                if found := tuple(n for n in overlapping if n >= 0):
                    yield Dependency(read.ref.buffer, found, meant)

    linked = []
    for task in tasks.tasks:
        reads, stage = (access for access in task.accesses if not access.writes), stages[task.stage]
        found = (dependency for read in reads for dependency in producers(read, stage.segment, stage.layers))
        linked.append(replace(task, dependencies=tuple(dict.fromkeys(found))))
    return replace(tasks, tasks=tuple(linked))


def _writers(tasks: TaskGraph, cells: Cells) -> dict[BufferRef, dict[int, Integers | list[int]]]:
    """For each version and each stage that writes it: the task that writes each cell or -1, or all that scatter."""
    writers: dict[BufferRef, dict[int, Integers | list[int]]] = {}
    for number, task in enumerate(tasks.tasks):
        for write in (access for access in task.accesses if access.writes):
            by_stage = writers.setdefault(write.ref, {})
            if task.stage not in by_stage:
                by_stage[task.stage] = [] if write.scattered else cells.grid(write.ref.buffer)
            if not isinstance(owners := by_stage[task.stage], list):
                owners[cells.of(write)] = number
            elif number not in owners[-1:]:
                owners.append(number)
    return writers
