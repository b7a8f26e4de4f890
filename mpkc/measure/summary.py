"""Where a traced step's time goes."""

from dataclasses import dataclass
from itertools import groupby
from statistics import fmean

from mpkc.measure.trace import TimedTask, Trace


@dataclass(frozen=True)
class OpTime:
    """An op's times in microseconds. `time` and `floor` are for the whole step, the others means for one task."""

    stage: int
    name: str
    calls: int
    time: float
    """The time from the end of the previous op on all SMs to the end of this one. These times add up to the step."""
    floor: float
    handoff: float
    """The time from the end of the previous op until this op's last task has its inputs."""
    stream_wait: float
    input_wait: float
    run: float


def time_by_op(trace: Trace) -> list[OpTime]:
    def place(span: TimedTask) -> tuple[int, int, int]:
        return trace.stage_segments[span.stage], span.iteration, span.stage

    times: dict[int, list[int]] = {}
    handoffs: dict[int, list[int]] = {}
    finished = 0
    for (_, _, stage), group in groupby(sorted(trace.tasks, key=place), key=place):
        spans = list(group)
        handoffs.setdefault(stage, []).append(max(0, max(span.inputs_ready for span in spans) - finished))
        times.setdefault(stage, []).append(max(0, max(span.end for span in spans) - finished))
        finished += times[stage][-1]

    def summarize(stage: int) -> OpTime:
        spans = [span for span in trace.tasks if span.stage == stage]
        return OpTime(
            stage=stage,
            name=trace.stage_names[stage],
            calls=len(times[stage]),
            time=sum(times[stage]) / 1e3,
            floor=sum(span.streamed_bytes for span in spans) / trace.bytes_per_second * 1e6,
            handoff=fmean(handoffs[stage]) / 1e3,
            stream_wait=fmean(span.stream_ready - span.start for span in spans) / 1e3,
            input_wait=fmean(span.inputs_ready - span.stream_ready for span in spans) / 1e3,
            run=fmean(span.end - span.inputs_ready for span in spans) / 1e3,
        )

    return [summarize(stage) for stage in sorted(times)]


def longest_stalls(trace: Trace, count: int) -> list[TimedTask]:
    """The tasks that waited longest before they could run: the worst one of each op and iteration."""
    by_wait = sorted(trace.tasks, key=lambda span: span.inputs_ready - span.start)
    worst = {(span.stage, span.iteration): span for span in by_wait}
    return sorted(worst.values(), key=lambda span: span.start - span.inputs_ready)[:count]
