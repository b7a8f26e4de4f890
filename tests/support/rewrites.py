"""Plans, and what a build makes of each. A tuning names stages, so a plan has to keep giving the same ones."""

import json
from dataclasses import replace

from benchmarks import search
from mpkc.frontend import lower_model
from mpkc.ir.rows import SINGLE, Rows
from mpkc.passes import lower_to_stages, run_passes
from mpkc.passes.fusion import fuse
from mpkc.passes.rewriting import RULES
from mpkc.passes.sharding import shard
from mpkc.pipeline.tuning import read_tuning, with_plans
from mpkc.targets.plan import Plan, Step
from mpkc.targets.target import load_target, presets

H100 = load_target("h100")
BATCH = Rows("batch", 8)


def with_shipped_tuning(name):
    graph = lower_model(json.loads(presets()[name.removesuffix("-h100")].read_bytes())).graph
    return graph, with_plans([H100], graph, [read_tuning(name)])[0]


def cases(tunings):
    """Each of the shipped `tunings` in each entry point, and each plan of one step for the benchmark's functions."""
    for name in tunings:
        graph, target = with_shipped_tuning(name)
        yield name, graph, target
        for rows in (BATCH, Rows("prefill", 2048)):
            yield f"{name}, {rows.kind}", replace(graph, rows=rows), H100.planned(Plan(steps=target.plan.steps))
    for program in search.PROGRAMS:
        for rows in (SINGLE, BATCH):
            graph = replace(search.graph_of(program)._function(H100), rows=rows)
            steps = [Step(rule=name, site=site) for name, rule in RULES.items() for site, _ in enumerate(rule(graph))]
            for plan in (Plan(), *(Plan(steps=(step,)) for step in steps)):
                yield f"{program.__name__}, {rows.kind}, {plan}", graph, H100.planned(plan)


def outcome(graph, target):
    """The stages that a plan can name, with their settings, and how many of the build's own rewrites it passed over."""
    rewritten, stages = run_passes(graph, target.planned(target.plan), shard, fuse), lower_to_stages(graph, target)
    parts = [
        " ".join([key, *(f"{name}={getattr(stage, name)}" for name in sorted(options) if getattr(stage, name))])
        for key, stage in zip(stages.keys, stages.stages, strict=True)
        if (options := stage.options(target.sms)) and stage.rows == stages.rows
    ]
    left = [f"{len(list(RULES[name](rewritten)))} left to {name}" for name in ("merge_products", "defer_scale")]
    return "; ".join(parts + left)
