"""Rewrites the op graph by algebraic identities: first by the plan's steps, then by those that pay at once.

The second part does not ask the cost model, so a plan fixes the whole rewrite, and with it the stages that it names.
"""

from dataclasses import replace
from itertools import islice

from mpkc.cost.yardstick import Yardstick
from mpkc.ir import ops
from mpkc.ir.graph import Graph
from mpkc.ir.rows import SINGLE
from mpkc.passes.fusion import fuse
from mpkc.passes.rewriting import algebra, scales
from mpkc.passes.rewriting.rule import Rule, all_at_once
from mpkc.passes.rewriting.selection import select_ops
from mpkc.passes.tiling import split_stages
from mpkc.targets.plan import Step
from mpkc.targets.target import Target
from runtime_loader.errors import MpkcError

RULES: dict[str, Rule] = {
    rule.__name__: rule
    for rule in (
        algebra.share_equal_values,
        algebra.merge_products,
        scales.defer_scale,
        scales.move_scale_out,
        scales.move_scale_in,
        scales.fold_scale,
        algebra.multiply_weights,
        algebra.join_products,
        algebra.split_reduction,
        algebra.factor_out,
        algebra.distribute,
    )
}
"""Tuning files name these and count their sites, so a rule keeps its name, its sites and their order."""

_DESCENT = (algebra.merge_products, scales.defer_scale)
_SINGLE_TRIALS = 32
"""A trial fuses the whole graph. After this many, a rule's other sites get one trial together, so time stays linear."""


def rewrite(graph: Graph, target: Target) -> Graph:
    for step in target.plan.steps:
        if (rewritten := apply_step(graph, step)) is None:
            raise MpkcError(f"The tuning applies {step.rule!r} where this graph has no place for it. Tune again.")
        graph = rewritten
    return descend(graph, target)


def apply_step(graph: Graph, step: Step) -> Graph | None:
    sites = RULES[step.rule](graph) if step.rule in RULES else ()
    return next(map(graph.substitute, islice(sites, step.site, None)), None)


def descend(graph: Graph, target: Target) -> Graph:
    """The search's shortest form, which every build runs: it keeps each rewrite that the yardstick finds faster."""
    graph = select_ops(graph)
    if any(isinstance(value.op, ops.CacheFill) for value in graph.values):
        # The fills after one matmul run side by side, and the yardstick would take them for a chain.
        graph = graph.substitute(all_at_once(algebra.merge_products(graph)))
    for rule in _DESCENT:
        # Merging repacks the weights, which a model's entry points share. So one of them decides for all.
        rows = SINGLE if rule is algebra.merge_products and graph.has_token_loop else graph.rows
        site, seconds = 0, None
        for count in [*[1] * _SINGLE_TRIALS, None]:
            if not (replacements := all_at_once(islice(islice(rule(graph), site, None), count))):
                break
            rewritten = select_ops(graph.substitute(replacements))
            seconds = seconds or _seconds(replace(graph, rows=rows), target)
            if (new_seconds := _seconds(replace(rewritten, rows=rows), target)) < seconds:
                graph, seconds = rewritten, new_seconds
            else:
                site += 1
    return graph


def _seconds(graph: Graph, target: Target) -> float:
    return Yardstick(target).step_seconds(split_stages(fuse(graph, target), target))
