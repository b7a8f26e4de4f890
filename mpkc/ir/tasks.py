"""The second IR level: tasks with the regions they touch, and the dependencies and events derived from those."""

from dataclasses import dataclass
from typing import Literal

from mpkc.ir.stages import StageGraph
from mpkc.ir.storage import Access

Handoff = Literal["tagged", "counted", "collective"]
"""How a buffer's readers learn that it is written: from a tag in each word, from an event of their own rank, or from an
event of all ranks."""

Instance = Literal["current", "previous", "last"] | int
"""Which iteration of a producer is meant: the consumer's own, the one before it, the last of an earlier segment, or an
earlier one of the same segment by its number."""


@dataclass(frozen=True)
class Dependency:
    buffer: int
    producers: tuple[int, ...]
    instance: Instance


@dataclass(frozen=True)
class Wait:
    event: int
    instance: Instance


@dataclass(frozen=True)
class Task:
    """A range of a stage's units. It stands for every rank, and in a loop for every iteration."""

    stage: int
    first: int
    count: int
    accesses: tuple[Access, ...]
    """Everything that it may touch, at any position."""
    dependencies: tuple[Dependency, ...] = ()
    waits: tuple[Wait, ...] = ()


@dataclass(frozen=True)
class Trigger:
    """The tasks that fire an event together."""

    tasks: tuple[int, ...]
    collective: bool
    """Whether they must have ended on every rank."""


@dataclass(frozen=True)
class TaskGraph:
    graph: StageGraph
    tasks: tuple[Task, ...]
    handoffs: tuple[Handoff, ...] = ()
    """One for each buffer."""
    events: tuple[Trigger, ...] = ()

    def segment_of(self, task: int) -> int:
        return self.graph.stages[self.tasks[task].stage].segment
