"""Picks how each buffer passes from its writers to its readers."""

from dataclasses import replace

from mpkc.ir.tasks import Handoff, TaskGraph
from mpkc.targets.target import Target


def choose_handoffs(tasks: TaskGraph, target: Target) -> TaskGraph:
    graph = tasks.graph
    wanted = {number: kind for stage in graph.stages for number, kind in stage.handoffs.items()}

    def handoff(number: int) -> Handoff:
        buffer = graph.buffers[number]
        if wanted.get(number) == "events":
            return "collective" if graph.ranks > 1 else "counted"
        # Tags double the bytes of a BF16 operand, and every reader polls all of them: too much for many rows.
        suits_tags = (graph.rows.kind == "single" or number in wanted) and buffer.role != "output"
        if suits_tags and buffer.size <= target.max_tagged_elements:
            return "tagged"
        return "collective" if buffer.routing else "counted"

    return replace(tasks, handoffs=tuple(map(handoff, range(len(tasks.graph.buffers)))))
