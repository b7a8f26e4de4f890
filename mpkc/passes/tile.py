"""Stages to tasks: each stage is cut into a task for each SM, as evenly as its units allow, and at its extra cuts."""

from itertools import pairwise

from mpkc.ir.stages import StageGraph
from mpkc.ir.tasks import Task, TaskGraph
from mpkc.targets.target import Target
from runtime_loader.weights.layout import ceil_div


def tile(graph: StageGraph, target: Target) -> TaskGraph:
    tasks = []
    for number, stage in enumerate(graph.stages):
        units, parts = stage.section_units, stage.section_tasks(target.sms)
        grains = ceil_div(units, stage.min_units)
        starts = [min(grains * part // parts * stage.min_units, units) for part in range(parts)]
        bounds = [*(section + start for section in range(0, stage.units, units) for start in starts), stage.units]
        bounds = sorted({*bounds, *stage.extra_cuts})
        variants = sorted({stage.variant(position) for position in stage.telling_positions()})
        for first, stop in pairwise(bounds):
            accesses = [
                access for variant in variants for access in graph.accesses(number, first, stop - first, variant)
            ]
            tasks.append(Task(number, first, stop - first, tuple(dict.fromkeys(accesses))))
    return TaskGraph(graph, tuple(tasks))
