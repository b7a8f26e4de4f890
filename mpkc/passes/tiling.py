"""Stages to tasks: the tuning's settings, the splits of long sums, and the cuts."""

from dataclasses import replace
from itertools import pairwise

from mpkc.ir.stages import StageGraph
from mpkc.ir.storage import Buffer
from mpkc.ir.tasks import Task, TaskGraph
from mpkc.targets.target import Target
from runtime_loader.errors import MpkcError
from runtime_loader.weights.layout import ceil_div


def follow_plan(graph: StageGraph, target: Target) -> StageGraph:
    """Gives each stage the settings that the plan has for it."""
    stages = dict(zip(graph.keys, graph.stages, strict=True))
    for key, settings in target.plan.stages.items():
        for name, value in settings.model_dump(exclude_none=True).items():
            if key not in stages or value not in stages[key].options(target.sms).get(name, ()):
                raise MpkcError(f"The tuning sets {name} of {key!r} to {value}, which this kernel lacks. Tune again.")
            stages[key] = replace(stages[key], **{name: value})
    return replace(graph, stages=tuple(stages.values()))


def split_stages(graph: StageGraph, target: Target) -> StageGraph:
    """Lets long sums spread over all SMs. A stage that splits brings the stage that merges its parts."""
    buffers = list(graph.buffers)

    def add_buffer(buffer: Buffer) -> int:
        buffers.append(buffer)
        return len(buffers) - 1

    stages = [x for stage in graph.stages for x in stage.split(target.sms, target.max_unsplit_cache_bytes, add_buffer)]
    return replace(graph, stages=tuple(stages), buffers=tuple(buffers))


def tile(graph: StageGraph, target: Target) -> TaskGraph:
    """Cuts each stage into a task for each SM, as evenly as its units allow."""
    tasks = []
    for number, stage in enumerate(graph.stages):
        units, parts = stage.section_units, stage.section_tasks(target.sms)
        grains = ceil_div(units, stage.min_units)
        starts = [min(grains * part // parts * stage.min_units, units) for part in range(parts)]
        bounds = [*(section + start for section in range(0, stage.units, units) for start in starts), stage.units]
        bounds = sorted(set(bounds))
        variants = sorted({stage.variant(position) for position in stage.telling_positions()})
        for first, stop in pairwise(bounds):
            accesses = [
                access for variant in variants for access in graph.accesses(number, first, stop - first, variant)
            ]
            tasks.append(Task(number, first, stop - first, tuple(dict.fromkeys(accesses))))
    return TaskGraph(graph, tuple(tasks))
