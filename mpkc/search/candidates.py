"""The plans for one graph, ranked by the cost model."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from math import inf

from mpkc.cost import predict_step_seconds
from mpkc.ir.graph import Graph
from mpkc.ir.rows import Rows
from mpkc.ir.stages import StageGraph
from mpkc.ir.verify_graph import verify_graph
from mpkc.passes import run_passes
from mpkc.passes.fusion import fuse
from mpkc.passes.rewriting import descend, rewrite
from mpkc.passes.sharding import shard
from mpkc.passes.tiling import follow_plan, split_stages, tile
from mpkc.search.equivalence import Checker
from mpkc.search.forms import Steps, search_forms
from mpkc.search.variations import Variation, across_sms, within_an_sm
from mpkc.targets.plan import Plan
from mpkc.targets.target import Target
from runtime_loader.errors import MpkcError

_FORMS_KEPT = 4
_WORTH_TIMING = 1.1
"""What is predicted to take this much longer is pruned."""
_TRUSTED_GAIN = 0.02
"""The model's view of splits is rough, so without a timing it has to promise this much."""
_LONG_CONTEXT, _LONG_CONTEXT_SLACK = 8192, 0.02


@dataclass(frozen=True)
class Candidate:
    plan: Plan
    predicted_seconds: float


class Space:
    def __init__(self, graph: Graph, target: Target, position: int) -> None:
        """`position` is the length of the caches for which plans are ranked."""
        verify_graph(graph)
        self._given, self._target, self._position = graph, target.planned(Plan()), position
        self._original: Graph = run_passes(graph, self._target, shard, rewrite)
        self._checker, self._fused = Checker(self._original), cache(self._fuse)
        self._objections: dict[StageGraph, str | None] = {}
        self.untuned = self.candidate(Plan())

    def forms(self, deadline: float) -> list[Candidate]:
        """Those that give other stages than the untuned graph, the fastest first."""
        kept = {self._fused(()).stages: self.untuned}
        for seconds, steps in search_forms(self._original, self._form_seconds, deadline):
            if len(kept) > _FORMS_KEPT or seconds > _WORTH_TIMING * self.untuned.predicted_seconds:
                break
            if self._suits_all_entry_points(steps):
                kept.setdefault(self._fused(steps).stages, Candidate(Plan(steps=steps), seconds))
        return list(kept.values())[1:]

    def variations(self, base: Candidate) -> list[Variation]:
        """Each changes one setting. The most promising come first; the model is blind to those within an SM."""
        both = [*within_an_sm(self.stages(base.plan), self._target), *self._across_sms(base.plan)]
        ranked = sorted(((self.candidate(vary(base.plan)).predicted_seconds, n) for n, vary in enumerate(both)))
        return [both[n] for seconds, n in ranked if seconds <= _WORTH_TIMING * base.predicted_seconds]

    def refined(self, best: Candidate) -> Candidate:
        """With the splits across SMs that the model is sure of."""
        while True:
            varied = (self.candidate(vary(best.plan)) for vary in self._across_sms(best.plan))
            better = fastest([best, *varied])
            if better.predicted_seconds > (1 - _TRUSTED_GAIN) * best.predicted_seconds:
                return best
            best = better

    def objection(self, plan: Plan) -> str | None:
        """Why its tasks do not compute the graph. Plans that differ only in their ring share the answer."""
        if (stages := self.stages(plan)) not in self._objections:
            self._objections[stages] = self._checker.objection(tile(stages, self._target))
        return self._objections[stages]

    def candidate(self, plan: Plan) -> Candidate:
        return Candidate(plan, predict_step_seconds(self.stages(plan), self._target, self._position))

    def stages(self, plan: Plan) -> StageGraph:
        stages: StageGraph = run_passes(self._fused(plan.steps), self._target.planned(plan), follow_plan, tile)
        return stages

    def _across_sms(self, base: Plan) -> list[Variation]:
        """A model must not buy its speed at one context with that at a longer one."""
        variations = list(across_sms(self.stages(base), self._target, self._position))
        if not self._given.has_token_loop or self._position >= _LONG_CONTEXT:
            return variations
        allowed = self._cost_of_long_context(Plan()) + _LONG_CONTEXT_SLACK * self.untuned.predicted_seconds
        return [vary for vary in variations if self._cost_of_long_context(vary(base)) <= allowed]

    def _cost_of_long_context(self, plan: Plan) -> float:
        stages = self.stages(plan)
        long, usual = (predict_step_seconds(stages, self._target, n) for n in (_LONG_CONTEXT, self._position))
        return long - usual

    def _fuse(self, steps: Steps) -> StageGraph:
        return fuse(rewrite(self._original, self._target.planned(Plan(steps=steps))), self._target)

    def _form_seconds(self, form: Graph) -> float:
        stages = run_passes(fuse(descend(form, self._target), self._target), self._target, split_stages, tile)
        return predict_step_seconds(stages, self._target, self._position) if _fits(stages, self._target) else inf

    def _suits_all_entry_points(self, steps: Steps) -> bool:
        """A model's other entry points take the same steps, and must end up with the same packed weights."""
        target = self._target.planned(Plan(steps=steps))
        try:
            verify_graph(rewrite(self._original, target))
            others = [Rows("batch", 2), Rows("prefill", 256)] if self._given.has_token_loop else []
            stages = [run_passes(replace(self._given, rows=rows), target, shard, follow_plan) for rows in others]
        except MpkcError:
            return False
        return all(other.weights == self._fused(steps).weights for other in stages)


def fastest(candidates: Iterable[Candidate]) -> Candidate:
    return min(candidates, key=lambda candidate: candidate.predicted_seconds)


def _fits(graph: StageGraph, target: Target) -> bool:
    """Whether a ring worth having fits beside its widest operand."""
    return max(stage.scratch_bytes for stage in graph.stages) < target.shared_bytes * 3 // 4
