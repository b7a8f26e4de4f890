import json
import re
import subprocess
import sys
from collections import Counter
from dataclasses import astuple, replace
from html.parser import HTMLParser
from io import BytesIO
from itertools import pairwise

import pytest
from elftools.elf.elffile import ELFFile

from mpkc.cli.profile import print_summary
from mpkc.codegen import nvrtc
from mpkc.codegen.source import generate_source
from mpkc.kernels.program import read_schedule
from mpkc.measure.export import write_html, write_perfetto
from mpkc.measure.summary import longest_stalls, time_by_op
from mpkc.measure.trace import TimedTask, Trace, compile_instrumented, record_trace, traced_tasks
from runtime_loader.artifact.folder import open_artifact
from runtime_loader.artifact.manifest import CUBIN_FILE
from tests.support.devices import HOST, needs_host
from tests.support.host_gpu import load_on_host
from tests.support.ranks import UNEVEN
from tests.support.user import POSITIONS, ROOT, assert_refused, cli, read_json, succeeds, toy, toy_artifact

TRACE = Trace(
    model="toy",
    device="a GPU",
    position=7,
    bytes_per_second=1e9,
    sms=2,
    stage_names=["up", "idle", "down", "head"],
    stage_segments=[0, 0, 0, 1],
    tasks=[
        TimedTask(0, 0, 0, start=0, stream_ready=1000, inputs_ready=1000, end=2000, streamed_bytes=500),
        TimedTask(0, 2, 0, start=2000, stream_ready=2000, inputs_ready=3500, end=5000, streamed_bytes=1000),
        TimedTask(0, 0, 1, start=5000, stream_ready=5000, inputs_ready=5000, end=7000, streamed_bytes=500),
        TimedTask(0, 2, 1, start=7000, stream_ready=7500, inputs_ready=8000, end=9000, streamed_bytes=1000),
        TimedTask(1, 0, 0, start=0, stream_ready=2000, inputs_ready=2000, end=3000, streamed_bytes=500),
        TimedTask(1, 0, 1, start=3000, stream_ready=3000, inputs_ready=6000, end=7000, streamed_bytes=500),
        TimedTask(1, 3, 0, start=7000, stream_ready=7000, inputs_ready=9500, end=12000, streamed_bytes=250),
    ],
)
HOSTILE = "</script><!--<script>\"'\n\u2028\\ &amp; [/bold] {{ 7 * 7 }} <img src=x onerror=alert(1)>"
HOSTILE_TRACE = replace(TRACE, model=f"</title>{HOSTILE}", device=HOSTILE, stage_names=[HOSTILE] * 4)

TICKS = "[&] { static u32 ticks = -999; return ticks += 2 * (c.step + 1 == c.launch.steps); }()"
SHARED_CLOCK = ("trace.cuh", "ptx::nanoseconds()", TICKS)
"""The harness gives each thread a clock of its own. This one ticks at each reading in the last step, and wraps."""


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return toy_artifact(tmp_path_factory.mktemp("profile"))


class Page(HTMLParser):
    """`texts` holds each piece of text under the last tag that opened before it."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], {}
        self.feed(path.read_text("utf-8"))
        self.data = json.loads(self.texts["script"][0])
        self.spans = [TimedTask(*fields) for fields in self.data["spans"]]
        self.rows = [self.texts["td"][start : start + 7] for start in range(0, len(self.texts["td"]), 7)]

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, text):
        if text.strip():
            self.texts.setdefault(self.tags[-1], []).append(text.strip())


def page_of(trace, path):
    write_html(trace, path)
    return Page(path)


def machine_code(cubin):
    return ELFFile(BytesIO(cubin)).get_section_by_name(".text.mpkc_single").data()


def events_of(path, phase):
    return [event for event in read_json(path)["traceEvents"] if event["ph"] == phase]


def assert_ordered_on_all_sms(spans, sms):
    assert {span.sm for span in spans} == set(range(sms))
    assert_ordered(spans)


def assert_ordered(spans):
    assert all(0 <= span.start <= span.stream_ready <= span.inputs_ready <= span.end for span in spans)
    assert all(before.end == after.start for before, after in pairwise(spans) if before.sm == after.sm)


def test_time_by_op():
    assert [astuple(op) for op in time_by_op(TRACE)] == [
        # Stage, name, calls, time, floor, hand-off, ring wait, input wait, run.
        pytest.approx((0, "up", 2, 5, 2, 1.5, 0.75, 0.75, 1.25)),
        pytest.approx((2, "down", 2, 4, 2, 0.75, 0.25, 1, 1.25)),
        pytest.approx((3, "head", 1, 3, 0.25, 0.5, 0, 2.5, 2.5)),
    ]
    assert TRACE.nanoseconds == 12000


def test_an_op_that_ends_before_an_earlier_one_takes_no_time():
    spans = [
        TimedTask(0, 0, 0, 0, 0, 0, 5000, 0),
        TimedTask(1, 2, 0, 0, 0, 0, 1000, 0),
        TimedTask(1, 3, 0, 1000, 1000, 5000, 6000, 0),
    ]
    assert [(op.time, op.handoff) for op in time_by_op(replace(TRACE, tasks=spans))] == [(5, 0), (0, 0), (1, 0)]


def test_the_longest_stalls_name_each_op_and_iteration_once():
    stalls = [(span.stage, span.iteration, span.sm) for span in longest_stalls(TRACE, 10)]
    assert stalls == [(0, 1, 1), (3, 0, 1), (0, 0, 1), (2, 0, 0), (2, 1, 0)]
    assert longest_stalls(TRACE, 2) == longest_stalls(TRACE, 10)[:2]


def test_the_printed_summary(capsys):
    print_summary(replace(TRACE, stage_names=["[/up]", "idle", "down", "head"]))
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[0] == "'toy' on a GPU at position 7: 12.0 us, floor 4.2 us"
    assert "down 2 4.0 2.0 0.75 0.25 1.00 1.25" in lines
    assert "3.00 us [/up], iteration 1, SM 1, waiting for its inputs" in lines
    assert "2.00 us [/up], iteration 0, SM 1, waiting for the ring" in lines


def test_perfetto_gets_a_track_for_each_sm_and_slices_in_microseconds(tmp_path):
    write_perfetto(replace(TRACE, sms=132), path := tmp_path / "trace.json")
    tracks = {event["tid"]: event["args"]["name"] for event in events_of(path, "M") if event["name"] == "thread_name"}
    assert [tracks[tid] for tid in sorted(tracks)] == [f"SM {sm:03}" for sm in range(132)]
    order = {e["args"]["sort_index"]: e["tid"] for e in events_of(path, "M") if e["name"] == "thread_sort_index"}
    assert order == dict(enumerate(sorted(tracks)))
    assert [(e["name"], e["ts"], e["dur"]) for e in events_of(path, "X") if tracks[e["tid"]] == "SM 001"] == [
        ("ring wait", 0, 2),
        ("up", 2, 1),
        ("input wait", 3, 3),
        ("up", 6, 1),
        ("input wait", 7, 2.5),
        ("head", 9.5, 2.5),
    ]


def test_the_page_holds_the_spans_and_the_table_and_fetches_nothing(tmp_path):
    page = page_of(TRACE, path := tmp_path / "timeline.html")
    assert page.spans == TRACE.tasks
    assert page.rows[1] == ["2", "4.0", "2.0", "0.75", "0.25", "1.00", "1.25"]
    assert not re.search(r"https?:|src=|href=|url\(|import|fetch", path.read_text("utf-8"))


def test_names_stay_text_in_both_files(tmp_path):
    plain, hostile = page_of(TRACE, tmp_path / "plain.html"), page_of(HOSTILE_TRACE, tmp_path / "hostile.html")
    title = f"</title>{HOSTILE} on {HOSTILE} at position 7"
    assert hostile.tags == plain.tags
    assert hostile.texts["title"] == hostile.texts["h1"] == [title]
    assert hostile.texts["span"].count(HOSTILE) == 6
    assert hostile.data["names"] == [HOSTILE] * 4 and "<" not in hostile.texts["script"][0]

    write_perfetto(HOSTILE_TRACE, path := tmp_path / "trace.json")
    assert events_of(path, "M")[0]["args"]["name"] == title
    assert {event["name"] for event in events_of(path, "X")} == {HOSTILE, "ring wait", "input wait"}


def test_a_name_that_is_not_utf8_still_gives_a_page(tmp_path):
    page = page_of(replace(TRACE, model="caf\udce9"), tmp_path / "timeline.html")
    assert page.texts["h1"] == ["caf? on a GPU at position 7"]


def record_on_host(out, monkeypatch, kind, context, batch=1):
    monkeypatch.setattr("mpkc.measure.trace.read_bandwidth", lambda device: 1e9)
    artifact = open_artifact(out)
    schedules = {entry.kind: read_schedule(artifact, entry.kind) for entry in artifact.manifest.kernel.entry_points}
    # One build serves all entry points, so each records into room for the longest list.
    tasks = max(map(traced_tasks, schedules.values()))
    monkeypatch.setattr("mpkc.measure.trace.traced_tasks", lambda schedule: tasks)
    with load_on_host(out, flags=[f"-DMPKC_TRACED_TASKS={tasks}"], edit=SHARED_CLOCK) as engine:
        return record_trace(engine, schedules[kind], artifact.read(CUBIN_FILE), context, batch, kind == "prefill")


@needs_host
@pytest.mark.parametrize(("kind", "batch", "context"), [("batch", 3, 3), ("prefill", 1, 20)])
def test_a_batch_and_a_prefill_are_recorded(out, monkeypatch, kind, batch, context):
    trace = record_on_host(out, monkeypatch, kind, context, batch)
    assert_ordered(trace.tasks)
    calls = Counter({op.name: op.calls for op in time_by_op(trace)})
    assert (
        calls["attention" if kind == "batch" else "prefill_attention"],
        calls["q_proj+k_proj+v_proj"],
        calls["lm_head"],
    ) == (2, 2, 1)


@needs_host
def test_the_instrumented_source_records_every_task(out, monkeypatch):
    artifact, trace = open_artifact(out), record_on_host(out, monkeypatch, "single", context=3)
    assert_ordered_on_all_sms(trace.tasks, sms=3)
    assert trace.position == 2 and trace.nanoseconds < 1_000_000

    ops = time_by_op(trace)
    assert {op.name: op.calls for op in ops}.items() >= {"attention": 2, "down_proj": 2, "lm_head": 1}.items()
    assert sum(op.time for op in ops) == pytest.approx(trace.nanoseconds / 1e3)
    streamed = Counter()
    for span in trace.tasks:
        streamed[trace.stage_names[span.stage]] += span.streamed_bytes
    # Layers, KV heads and cached tokens, then a key and a value that are padded from 24 to 32 elements.
    assert streamed["attention"] == 2 * 2 * 2 * (2 * 32 * 2)
    assert streamed.total() >= artifact.manifest.kernel.weight_bytes_per_step


@needs_host
def test_every_rank_is_recorded_under_its_own_name(tmp_path, monkeypatch):
    trace = record_on_host(UNEVEN.build(HOST, UNEVEN.write(tmp_path / "toy")), monkeypatch, "single", context=3)
    assert_ordered_on_all_sms(trace.tasks, sms=6)
    assert trace.bytes_per_second == 3e9
    for name, ranks in {"all_reduce": {0, 1, 2}, "embed_tokens": {0, 1, 2}, "final_sampling": {0}}.items():
        assert {span.sm // 2 for span in trace.tasks if trace.stage_names[span.stage] == name} == ranks
    write_perfetto(trace, path := tmp_path / "trace.json")
    assert events_of(path, "M")[-2]["args"]["name"] == "rank 2, SM 001"


@pytest.mark.slow
def test_the_release_cubin_holds_no_instrumentation(out, tmp_path, monkeypatch):
    artifact = open_artifact(out)
    schedule, architecture = read_schedule(artifact), artifact.manifest.kernel.requires.architecture
    release = machine_code(artifact.read(CUBIN_FILE))
    assert len(machine_code(compile_instrumented(schedule, architecture))) > len(release)

    headers = {
        name: re.sub(rb"\bmark\([\w.]+, Moment::\w+\);", b";", text) for name, text in nvrtc.read_headers().items()
    }
    monkeypatch.setattr(nvrtc, "read_headers", lambda: headers | {"trace.cuh": b'#include "context.cuh"\n'})
    schedules = [read_schedule(artifact, entry.kind) for entry in artifact.manifest.kernel.entry_points]
    unmarked = nvrtc.compile_cubin(generate_source(schedules), architecture, ["MPKC_PART=0"])
    assert machine_code(unmarked.data) == release


@pytest.mark.parametrize(
    ("options", "phrases"),
    [
        ("--device cpu", ["--device cpu"]),
        ("--context 0", ["--context 0", "at least 1"]),
        (f"--context {POSITIONS}", [f"--context {POSITIONS}", "--max-seq-len"]),
        ("--context 8 --batch 65", ["--batch 65", "--max-batch"]),
        ("--context 8 --batch 2 --prefill", ["--prefill", "--batch"]),
        ("--context 8 -o OUT", ["--output", "inside OUT"]),
    ],
)
def test_a_wrong_call_writes_nothing(out, tmp_path, monkeypatch, options, phrases):
    monkeypatch.chdir(tmp_path)
    words = (out / "profile" if word == "OUT" else word for word in options.split())
    assert_refused(cli("profile", out, *words), 2, *phrases)
    assert not any(tmp_path.iterdir()) and not (out / "profile").exists()


@pytest.mark.gpu
@pytest.mark.parametrize("flags", [(), ("--batch", "8"), ("--prefill",)], ids=str)
def test_a_profile_covers_the_whole_step(tmp_path, flags):
    # The head has rows enough to give every SM a task.
    succeeds("build", toy(tmp_path / "toy", vocab_size=32768), "-o", tmp_path / "out")
    command = [sys.executable, "-m", "mpkc", "profile", tmp_path / "out", "--context", "40", "-o", tmp_path, *flags]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert "at position 39" in result.stdout and "Longest stalls" in result.stdout
    assert "lm_head" in result.stdout

    page = Page(tmp_path / "timeline.html")
    assert_ordered(page.spans)
    if "--prefill" not in flags:
        assert len({span.sm for span in page.spans}) == open_artifact(tmp_path / "out").manifest.kernel.requires.sms
    times = [float(row[1]) for row in page.rows]
    assert sum(times) == pytest.approx(page.data["nanoseconds"] / 1e3, abs=0.051 * len(times))
    assert sum(event["cat"] == "run" for event in events_of(tmp_path / "trace.json", "X")) == len(page.spans)
