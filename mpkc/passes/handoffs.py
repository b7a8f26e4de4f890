"""Picks how each buffer passes from its writers to its readers."""

from dataclasses import replace

from mpkc.ir.tasks import Handoff, TaskGraph
from mpkc.kernels.attention.tasks import Merge
from mpkc.kernels.sampling.tasks import FinalSampling
from mpkc.targets.target import Target


def choose_handoffs(tasks: TaskGraph, target: Target) -> TaskGraph:
    # A tag orders only its own word. The events that end a step must order everything: they let the next step
    # overwrite the buffers, those of other ranks too, and read the KV cache.
    deciding = [stage for stage in tasks.graph.stages if isinstance(stage, FinalSampling)]
    ends_step = {ref.buffer for stage in deciding for ref in (stage.candidates, stage.decisions)}
    # Tags double the bytes of a BF16 operand, and every reader polls all of them: too much for many rows.
    # Records have few readers, so they still pay where the kernel clears its own tags, as a function's does.
    records = {stage.records.buffer for stage in tasks.graph.stages if isinstance(stage, Merge) and stage.cache.given}

    def handoff(number: int) -> Handoff:
        buffer = tasks.graph.buffers[number]
        suits_tags = (tasks.graph.rows.kind == "single" or number in records) and buffer.role != "output"
        if not suits_tags or number in ends_step or buffer.size > target.max_tagged_elements:
            spans_ranks = buffer.routing or (number in ends_step and tasks.graph.ranks > 1)
            return "collective" if spans_ranks else "counted"
        return "tagged"

    return replace(tasks, handoffs=tuple(map(handoff, range(len(tasks.graph.buffers)))))
