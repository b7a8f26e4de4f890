"""Predicts the time of a step from its stages. docs/performance.md says how far it can be trusted."""

from mpkc.cost.yardstick import Yardstick
from mpkc.ir.stages import StageGraph
from mpkc.targets.target import Target


class CostModel(Yardstick):
    """What ranks the search's candidates, and what `mpkc inspect` shows.

    No pass reads it, so a constant may be refitted or a term overridden here without changing any kernel.
    """

    # Fitted to the H100 and the H200. The inherited constants are estimates, which only have to rank.
    SHARE_OF_DATA_SHEET = 0.94
    HANDOFF_SECONDS = 1.55e-6
    OVERLAP_POWER = 16
    NEVER_HIDDEN = 0.01


def predict_step_seconds(graph: StageGraph, target: Target, position: int = 0) -> float:
    return CostModel(target, position).step_seconds(graph)
