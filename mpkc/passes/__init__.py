"""The passes, in order. Each is a pure function of its input and the target."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from mpkc.ir.graph import Graph
from mpkc.ir.rows import Rows
from mpkc.ir.schedule import Schedule
from mpkc.ir.stages import StageGraph
from mpkc.ir.tasks import TaskGraph
from mpkc.ir.verify_graph import verify_graph
from mpkc.ir.verify_tasks import verify_tasks
from mpkc.passes.assign import assign_to_sms
from mpkc.passes.compression import compress
from mpkc.passes.dependencies import derive_dependencies
from mpkc.passes.fusion import fuse
from mpkc.passes.handoffs import choose_handoffs, merge_events
from mpkc.passes.memory import lay_out_memory, place_states
from mpkc.passes.rewriting import rewrite
from mpkc.passes.sharding import shard
from mpkc.passes.split_maps import split_maps
from mpkc.passes.tiling import follow_plan, split_stages, tile
from mpkc.passes.waits import drop_known_waits
from mpkc.targets.plan import Plan
from mpkc.targets.target import Target

PASSES: tuple[Callable[[Any, Target], Any], ...] = (
    shard,
    place_states,
    rewrite,
    fuse,
    follow_plan,
    split_stages,
    split_maps,
    compress,
    tile,
    derive_dependencies,
    choose_handoffs,
    merge_events,
    assign_to_sms,
    drop_known_waits,
    lay_out_memory,
)


@dataclass(frozen=True)
class Lowered:
    """The graph before any pass, and the final form of each IR level."""

    original: Graph
    graph: Graph
    tasks: TaskGraph
    schedule: Schedule


def lower(graph: Graph, target: Target, rows: Rows | None = None) -> Lowered:
    """Every level is verified; the last pass proves the schedule."""
    verify_graph(graph)
    latest: dict[type, Any] = {}
    ir: Any = replace(graph, rows=rows or graph.rows)
    target = planned_for(ir.rows, graph, target)
    for run in PASSES:
        ir = run(ir, target)
        latest[type(ir)] = ir
    lowered = Lowered(graph, latest[Graph], latest[TaskGraph], latest[Schedule])
    verify_graph(lowered.graph)
    verify_tasks(lowered.tasks)
    return lowered


def planned_for(rows: Rows, graph: Graph, target: Target) -> Target:
    """A plan is made for the model's own rows. Its other entry points share its weights, and so its steps."""
    if rows.is_drafters:
        return target.planned(Plan())
    return target.planned(target.plan if rows == graph.rows else Plan(steps=target.plan.steps))


def lower_to_stages(graph: Graph, target: Target) -> StageGraph:
    """Quick, and enough to know the weights and to predict the time."""
    verify_graph(graph)
    stages: StageGraph = run_passes(graph, target.planned(target.plan), shard, tile)
    return stages


def run_passes(ir: Any, target: Target, first: Callable[..., Any], stop: Callable[..., Any]) -> Any:
    for run in PASSES[PASSES.index(first) : PASSES.index(stop)]:
        ir = run(ir, target)
    return ir
