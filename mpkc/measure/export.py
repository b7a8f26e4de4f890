"""A trace as files to look at: Trace Event JSON for Perfetto, and a page for a browser."""

import json
from collections.abc import Iterator
from pathlib import Path

import jinja2

from mpkc.measure.summary import time_by_op
from mpkc.measure.trace import TimedTask, Trace

_COLOURS = (
    "#8c564b",
    "#1f6fc4",
    "#d62728",
    "#d4529f",
    "#2a9d4a",
    "#6f4bb8",
    "#ee7d11",
    "#12939f",
    "#8a8f13",
    "#333c48",
)
_PROCESS = 1


def write_perfetto(trace: Trace, path: Path) -> None:
    events = [
        {"ph": "M", "name": "process_name", "pid": _PROCESS, "args": {"name": _title(trace)}},
        *(event for sm in range(trace.sms) for event in _track_labels(trace, sm)),
        *(event for span in trace.tasks for event in _slices(span, trace.stage_names[span.stage])),
    ]
    path.write_text(json.dumps({"displayTimeUnit": "ns", "traceEvents": events}), encoding="utf-8")


def write_html(trace: Trace, path: Path) -> None:
    colours = [_COLOURS[stage % len(_COLOURS)] for stage in range(len(trace.stage_names))]
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    page = environment.get_template("timeline.html.j2").render(
        title=_title(trace),
        ops=time_by_op(trace),
        colours=colours,
        data={
            "sms": trace.sms,
            "ranks": trace.ranks,
            "nanoseconds": trace.nanoseconds,
            "names": trace.stage_names,
            "colours": colours,
            "spans": [
                (s.sm, s.stage, s.iteration, s.start, s.stream_ready, s.inputs_ready, s.end, s.streamed_bytes)
                for s in trace.tasks
            ],
        },
    )
    # A model may be named after a folder whose name is not UTF-8.
    path.write_text(page, encoding="utf-8", errors="replace")


def _title(trace: Trace) -> str:
    return f"{trace.model} on {trace.device} at position {trace.position}"


def _track(sm: int) -> dict[str, int]:
    """Thread numbers stay clear of 0 and of the process's own, which have special meanings."""
    return {"pid": _PROCESS, "tid": 1000 + sm}


def _track_labels(trace: Trace, sm: int) -> Iterator[dict[str, object]]:
    # Older versions of Perfetto ignore the sort index, so the names sort too.
    yield {"ph": "M", "name": "thread_name", **_track(sm), "args": {"name": trace.sm_name(sm, digits=3)}}
    yield {"ph": "M", "name": "thread_sort_index", **_track(sm), "args": {"sort_index": sm}}


def _slices(span: TimedTask, op: str) -> Iterator[dict[str, object]]:
    details = {"op": op, "iteration": span.iteration, "streamed_bytes": span.streamed_bytes}
    for category, name, start, end in (
        ("wait", "ring wait", span.start, span.stream_ready),
        ("wait", "input wait", span.stream_ready, span.inputs_ready),
        ("run", op, span.inputs_ready, span.end),
    ):
        if end > start or category == "run":
            times = {"ts": start / 1e3, "dur": (end - start) / 1e3}
            yield {"ph": "X", "cat": category, "name": name, **_track(span.sm), **times, "args": details}
