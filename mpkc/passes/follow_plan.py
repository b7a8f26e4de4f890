"""Gives each stage the settings that the plan has for it."""

from dataclasses import replace

from mpkc.ir.stages import StageGraph
from mpkc.targets.target import Target
from runtime_loader.errors import MpkcError


def follow_plan(graph: StageGraph, target: Target) -> StageGraph:
    stages = dict(zip(graph.keys, graph.stages, strict=True))
    for key, settings in target.plan.stages.items():
        for name, value in settings.model_dump(exclude_none=True).items():
            if key not in stages or value not in stages[key].options(target.sms).get(name, ()):
                raise MpkcError(f"The tuning sets {name} of {key!r} to {value}, which this kernel lacks. Tune again.")
            stages[key] = replace(stages[key], **{name: value})
    return replace(graph, stages=tuple(stages.values()))
