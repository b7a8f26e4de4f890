"""Records one step with an instrumented build of an artifact's own schedule."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mpkc.codegen import nvrtc
from mpkc.codegen.source import generate_source
from mpkc.ir.schedule import Command, EndSegment, Run, Schedule
from mpkc.ir.stages import WARPS
from mpkc.measure.hardware import read_bandwidth
from mpkc.measure.workload import Workload
from runtime_loader.cuda.backend import CudaBackend
from runtime_loader.engine import Engine

_MOMENTS = 4
"""How many time stamps a task has: the values of `Moment` in trace.cuh."""
_STEPS = 16
"""Of this many steps the last is recorded, when clocks and caches have settled."""


@dataclass(frozen=True)
class TimedTask:
    """One task, in nanoseconds from the start of the step. Each time is that of the task's slowest warp."""

    sm: int
    """The SM's number, counted on from rank to rank."""
    stage: int
    iteration: int
    start: int
    stream_ready: int
    """When the task has the first of what it takes from the ring."""
    inputs_ready: int
    """When the task has what it reads from other tasks."""
    end: int
    streamed_bytes: int


@dataclass(frozen=True)
class Trace:
    model: str
    device: str
    position: int
    bytes_per_second: float
    sms: int
    stage_names: list[str]
    stage_segments: list[int]
    tasks: list[TimedTask]
    ranks: int = 1

    def sm_name(self, sm: int, digits: int = 1) -> str:
        rank, own = divmod(sm, self.sms // self.ranks)
        return f"{f'rank {rank}, ' if self.ranks > 1 else ''}SM {own:0{digits}}"

    @property
    def nanoseconds(self) -> int:
        return max(task.end for task in self.tasks)


def traced_tasks(schedule: Schedule) -> int:
    return max(len(list(_tasks_of(schedule, sm))) for sm in range(len(schedule.lists)))


def compile_instrumented(schedule: Schedule, architecture: str) -> bytes:
    return nvrtc.compile_cubin(
        generate_source([schedule]), architecture, [f"MPKC_TRACED_TASKS={traced_tasks(schedule)}"]
    ).data


def record_trace(
    engine: Engine, schedule: Schedule, cubin: bytes, context: int, batch: int = 1, prefill: bool = False
) -> Trace:
    """Records the step that attends to `context` tokens, or that has them all as one prompt.

    The schedule must be that of the entry point that takes such a step. The engine is of no other use afterwards.
    """
    backend, model = engine.backend, engine.artifact.manifest.model
    assert isinstance(backend, CudaBackend) and model is not None
    bandwidth, ranks = sum(map(read_bandwidth, backend.gpus)), len(backend.ranks)
    stamps = np.zeros((ranks, len(schedule.lists), traced_tasks(schedule), _MOMENTS, WARPS), np.uint32)
    backend.load_module(cubin, [engine.artifact.manifest.kernel.entry_point(schedule.graph.rows.kind)])
    for rank, own in zip(backend.ranks, stamps, strict=True):
        rank.bound["trace"] = rank.device.allocate(own.nbytes)
        rank.device.clear(rank.bound["trace"], own.nbytes)
    steps = 1 if prefill else min(_STEPS, context)
    workload = Workload(context - steps + 1, steps, batch)
    prompts = workload.prompts(engine)
    with workload.borrow(engine) as loan:
        spans = [loan.sequence().span(prompts[0], context)] if prefill else workload.spans(loan, prompts)
        for _ in range(2):
            list(loan.run(spans, steps))
    tasks: list[TimedTask] = []
    for rank, own in zip(backend.ranks, stamps, strict=True):
        rank.device.download(own, rank.bound["trace"])
        tasks += _timed_tasks(schedule, own, rank.number, 0 if prefill else context - 1)

    stages = schedule.graph.stages
    names, segments = [stage.name for stage in stages], [stage.segment for stage in stages]
    return Trace(
        model.name, backend.name, context - 1, bandwidth, ranks * len(schedule.lists), names, segments, tasks, ranks
    )


def _tasks_of(schedule: Schedule, sm: int) -> Iterator[tuple[Run, int]]:
    """One SM's tasks in a step, each with its iteration."""
    iterations, segment = iter(schedule.graph.iterations), list[Command]()
    for command in schedule.lists[sm]:
        segment.append(command)
        if isinstance(command, EndSegment):
            for iteration in range(next(iterations)):
                done = schedule.commands_of(tuple(segment), iteration)
                yield from ((run, iteration) for run in done if isinstance(run, Run))
            segment = []


def _timed_tasks(schedule: Schedule, stamps: np.ndarray, rank: int, position: int) -> Iterator[TimedTask]:
    """GPUs share no clock, so each rank counts from its own start of the step."""
    # The clock wraps, so differences are taken in 32 bits. A stamp of zero was never written.
    times = (stamps - stamps[0, 0, 0, 0]).view(np.int32).astype(np.int64)
    times -= times[:, 0, 0].min()
    latest = np.where(stamps != 0, times, -1).max(axis=3).tolist()
    stages = schedule.graph.stages
    for sm, moments in enumerate(latest):
        free_since, sizes = moments[0][0], dict[Run, int]()
        for (run, iteration), (_, stream_ready, inputs_ready, end) in zip(
            _tasks_of(schedule, sm), moments, strict=False
        ):
            if inputs_ready < 0:
                continue
            if run not in sizes:
                sizes[run] = stages[run.stage].streamed_bytes(run.first, run.count, position)
            # Starting where the last task ended counts the wait for an event as this task's.
            ordered = np.maximum.accumulate([free_since, stream_ready, inputs_ready, end]).tolist()
            yield TimedTask(rank * len(latest) + sm, run.stage, iteration, *ordered, streamed_bytes=sizes[run])  # type: ignore[misc]
            free_since = ordered[-1]
