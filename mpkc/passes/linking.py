"""Makes one cubin of a model's programs and its drafter's, each of which was lowered and proved by itself.

The programs of a round share a kernel, and take turns in whole steps. They have their own buffers and counters, and
reach each other only through state. Each proof shows that a step's end comes after all its tasks on all SMs, so what
one program writes is ordered before the next one's step.
"""

from collections.abc import Sequence
from dataclasses import replace

from mpkc.ir.schedule import Linkage, Schedule
from mpkc.passes.memory import size_ring
from mpkc.targets.plan import Plan
from mpkc.targets.target import Target
from runtime_loader.artifact.manifest import Drafting


def link(schedules: Sequence[Schedule], drafting: Drafting, target: Target) -> list[Schedule]:
    """Each schedule has the weights and the state of those before it, and then its own. The model's batch is first
    among those of a round."""
    last, kernels = schedules[-1].graph, dict[str, list[Schedule]]()
    for schedule in schedules:
        graph = replace(schedule.graph, weights=last.weights, state_parts=last.state_parts)
        kernels.setdefault(schedule.kernel, []).append(replace(schedule, graph=graph))
    linked = {
        schedule.name: schedule
        for name, programs in kernels.items()
        for schedule in size_ring(
            _one_after_another(programs, drafting), target.planned(target.plan if name == "single" else Plan())
        )
    }
    return [linked[schedule.name] for schedule in schedules]


def _one_after_another(programs: Sequence[Schedule], drafting: Drafting) -> list[Schedule]:
    def linkage(earlier: Sequence[Schedule], own: Schedule) -> Linkage:
        return Linkage(
            drafting=drafting,
            arena_start=sum(each.memory.arena_words for each in earlier),
            counters_start=sum(each.counter_bytes // 4 for each in earlier),
            first_stage=sum(len(each.graph.stages) for each in earlier),
            first_command=sum(each.list_length for each in earlier),
            other_commands=sum(each.list_length for each in programs) - own.list_length,
        )

    return [replace(own, linkage=linkage(programs[:n], own)) for n, own in enumerate(programs)]
