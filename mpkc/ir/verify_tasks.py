"""Checks that a task graph covers its stages and has no cycle."""

from mpkc.ir.tasks import TaskGraph
from runtime_loader.errors import MpkcError


def verify_tasks(tasks: TaskGraph) -> None:
    def require(condition: bool, problem: str) -> None:
        if not condition:
            raise MpkcError(f"invalid task graph: {problem}")

    covered = [0] * len(tasks.graph.stages)
    for number, task in enumerate(tasks.tasks):
        require(task.first == covered[task.stage] and task.count > 0, f"t{number} leaves a gap in its stage")
        covered[task.stage] += task.count
        for access in task.accesses:
            size = tasks.graph.buffers[access.ref.buffer].size
            is_inside = not access.region or (access.region[0][0] >= 0 and access.region[-1][1] <= size)
            require(is_inside, f"t{number} overruns {access.ref}")
        for dependency in task.dependencies:
            in_order = dependency.instance == "previous" or tasks.tasks[max(dependency.producers)].stage < task.stage
            require(in_order, f"t{number} depends on a later task")
    require(covered == [stage.units for stage in tasks.graph.stages], "some units have no task")
