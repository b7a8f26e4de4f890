"""Output that cannot be written, Ctrl-C, kernels past a compiler's limit, and odd files and arguments."""

import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import mpkc
from mpkc.codegen import nvrtc
from mpkc.pipeline.tuning import read_tuning, shipped_tunings
from mpkc.targets.plan import Plan
from mpkc.targets.target import CONFIGS, load_target
from mpkc.tuner import Trials
from tests.artifacts.make import HERE
from tests.support.fake_backend import wait_until
from tests.support.user import ROOT, SMALL, assert_refused, cli, finish, start_python, succeeds, toy

ARTIFACT = HERE / "v1" / "dense"
KEY = "build", "smollm2-135m", "--config-only", "--print-key"
RUN = "run", ARTIFACT, "--device", "cpu", "--prompt", "Hi", "--max-new-tokens", 2


def with_output(stdout, *arguments, before=None):
    command = [sys.executable, "-m", "mpkc", *map(str, arguments)]
    streams = {"stdout": stdout, "stderr": subprocess.PIPE, "text": True}
    return subprocess.run(command, cwd=ROOT, preexec_fn=before, timeout=120, check=False, **streams)


@pytest.mark.parametrize("arguments", [RUN, ("targets",), ("inspect", ARTIFACT, "--show", "source"), ("--help",)])
@pytest.mark.slow
def test_a_full_disk_is_named_and_a_closed_pipe_is_not(arguments):
    with Path("/dev/full").open("w") as full:
        ended = with_output(full, *arguments)
    assert ended.returncode == 1
    assert ended.stderr.endswith(
        "Error: Cannot write to standard output: No space left on device. Send it elsewhere.\n"
    )

    reading, writing = os.pipe()
    os.close(reading)
    ended = with_output(writing, *arguments)
    os.close(writing)
    assert ended.returncode == 1 and "rror" not in ended.stderr and "pipe" not in ended.stderr


def test_a_result_is_not_lost_in_silence_when_there_is_no_standard_output():
    ended = with_output(None, "targets", before=lambda: os.close(1))
    assert ended.returncode == 1 and "Cannot write to standard output" in ended.stderr


def test_a_file_that_cannot_be_finished_is_named_and_the_old_one_stays(tmp_path, monkeypatch):
    tuning, file = read_tuning("qwen3-8b-h100"), tmp_path / "tuning.json"
    tuning.save(file)
    write_text = Path.write_text
    monkeypatch.setattr(Path, "write_text", lambda path, *_, **__: write_text(Path("/dev/full"), "x"))
    with pytest.raises(mpkc.MpkcError, match=r"Cannot write .*tuning\.json': No space left"):
        tuning.save(file)
    assert read_tuning(file) == tuning and list(tmp_path.iterdir()) == [file]


@pytest.mark.parametrize(
    ("place", "cause"),
    [
        ("file/out", "is not a folder"),
        ("file/deep/out", "is not a folder"),
        ("x" * 300, "too long"),
        (f"new/{'x' * 300}/out", "too long"),
        ("loop/out", "is not a folder"),
        ("/proc/out", ""),
    ],
    ids=lambda text: text[:20],
)
def test_a_place_that_cannot_be_written_is_refused_before_any_work(tmp_path, monkeypatch, place, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_text("mine")
    (tmp_path / "loop").symlink_to("loop")
    for work in ("mpkc.pipeline.job.BuildJob", "mpkc.api.load", "mpkc.tuner.predict_best"):
        monkeypatch.setattr(work, lambda *_, **__: pytest.fail("the work began"))
    for command in (("build", "a/model"), ("tune", ARTIFACT, "--predict"), ("profile", ARTIFACT)):
        assert_refused(cli(*command, "-o", place), 1, "Cannot write", place, cause)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["file", "loop"]


def test_a_folder_with_an_unreadable_manifest_is_left_alone(tmp_path):
    (tmp_path / "manifest.json").write_text("[" * 100_000)
    assert_refused(cli("build", ARTIFACT / "weights", "-o", tmp_path), 1, "left alone")


def test_a_cache_that_cannot_be_written_is_said_before_compiling(tmp_path, monkeypatch):
    def stop(*_):
        raise mpkc.MpkcError("compiling")

    monkeypatch.setattr("mpkc.pipeline.compiler.compile_graph", stop)
    model = toy(tmp_path / "model")
    said = cli("build", model, "-o", tmp_path / "out", "--cache-dir", model / "config.json" / "cache", *SMALL).err
    assert said.index("not cached") < said.index("is not a folder") < said.index("Error: compiling")


def await_compiler(process):
    """The id of the process in which NVRTC runs for this one."""

    def find():
        lists = Path(f"/proc/{process.pid}/task").glob("*/children")
        return next((int(child) for path in lists for child in path.read_text().split() if is_compiler(child)), None)

    wait_until(lambda: find() or process.poll() is not None, seconds=120)
    return find()


def is_compiler(pid):
    """A child that has not yet started its program has its parent's libraries too."""
    with suppress(OSError):
        command, libraries = (Path(f"/proc/{pid}/{name}").read_text() for name in ("cmdline", "maps"))
        return "nvrtc_process" in command and "libnvrtc" in libraries
    return False


@pytest.fixture
def building(tmp_path):
    flags = "-o", tmp_path / "new" / "out", "--cache-dir", tmp_path / "cache", *SMALL
    with start_python("-m", "mpkc", "build", ARTIFACT / "weights", *flags) as process:
        yield process, await_compiler(process)


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, -signal.SIGTERM)])
def test_a_signal_does_not_wait_for_nvrtc_and_leaves_nothing_behind(building, tmp_path, sent, status):
    process, compiler = building
    os.kill(compiler, signal.SIGSTOP)  # It would now take for ever.
    process.send_signal(sent)
    assert finish(process).status == status
    wait_until(lambda: not is_compiler(compiler))
    assert not any(tmp_path.iterdir())


def test_a_compiler_that_is_killed_is_explained(building):
    process, compiler = building
    os.kill(compiler, signal.SIGKILL)
    assert_refused(finish(process), 1, "NVRTC was killed", "memory")


def test_ctrl_c_in_a_round_of_tuning_does_not_wait_for_its_builds(monkeypatch):
    has_ended, errors, outcomes = threading.Event(), [KeyboardInterrupt], []

    def interrupt_once(*_):
        if errors:
            raise errors.pop()

    def build(self, plan):
        # Python overlooks a signal that comes just before it blocks, so this one repeats.
        for _ in range(200):
            if errors:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            has_ended.wait(0.1)
        outcomes.append(has_ended.is_set())

    monkeypatch.setattr(Trials, "build", build)
    handler = signal.signal(signal.SIGINT, interrupt_once)
    try:
        with pytest.raises(KeyboardInterrupt):
            Trials(None, load_target("h100"), None, None, "cpu", None).build_all([Plan()])
        has_ended.set()
        wait_until(lambda: outcomes)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert outcomes == [True]


@pytest.mark.parametrize(
    ("before", "parameter", "body", "limit"),
    [
        ("", "", "__shared__ volatile int a[100000]; a[i] = i; *p = a[1];", "400000 bytes of static shared memory"),
        ("__constant__ int a[20000];", "", "*p = a[i];", "80000 bytes of constant memory, and the limit is 65536"),
        (
            "struct S { int a[10000]; };",
            ", S s",
            "*p = s.a[i];",
            r"400\d\d bytes of parameters, and the limit is 32764",
        ),
        ("template <int N> struct T : T<N + 1> {};", "", "T<0> t;", "complexity"),
    ],
)
def test_a_kernel_past_a_limit_is_no_bug(before, parameter, body, limit):
    source = f'{before}\nextern "C" __global__ void k(int* p, int i{parameter}) {{ {body} }}'
    with pytest.raises(mpkc.MpkcError, match=f"^The kernel .*{limit}.* Divide the graph"):
        nvrtc.compile_cubin(source, "sm_90a")


@pytest.mark.parametrize(
    ("log", "limit"),
    [
        ("'k' uses too much local data (0x90000 bytes, 0x80000 max)", "589824 bytes of local memory"),
        ("Register allocation failed with register count of '168'.", "more than a thread's 168 registers"),
        ("ptxas fatal   : Memory allocation failure", "out of this machine's memory"),
    ],
)
def test_so_are_the_limits_that_no_small_source_reaches(log, limit):
    assert limit in nvrtc._explain(6, log)


def test_wrong_source_is_a_bug():
    with pytest.raises(mpkc.MpkcError, match=r"(?s)bug in mpkc.*unknown_name"):
        nvrtc.compile_cubin("__global__ void k() { unknown_name(); }", "sm_90a")


@pytest.mark.parametrize(
    ("flag", "data", "cause"),
    [
        ("--target", b"a = " + b"[" * 100_000, "not TOML"),
        ("--target", b"sms = " + b"9" * 5000, "not TOML"),
        ("--target", "sms = 1".encode("utf-16"), "saved as UTF-8"),
        ("--target", b"#" * (2 << 20), "larger than 1 MiB"),
        ("--tuning", b"[" * 100_000, "nest"),
        ("--tuning", b'{"format": "mpkc-tuning", "format_version": "1"}', "'1' is not a number"),
        ("--tuning", b"[]", "JSON object"),
        ("--tuning", b" " * (2 << 20), "larger than 1 MiB"),
        ("--tuning", b'{"format": "mpkc-tuning", "format_version": 1, "plan": 3}', "damaged at subject"),
    ],
    ids=lambda part: str(part)[:16],
)
def test_an_odd_file_is_refused_by_its_name(tmp_path, flag, data, cause):
    (file := tmp_path / "odd").write_bytes(data)
    assert_refused(cli(*KEY, flag, file), 1, "odd", cause)


def test_a_file_as_an_editor_saves_it_means_the_same(tmp_path):
    for ending in ("\r\n", "\r"):
        (card := tmp_path / "l4.toml").write_text((CONFIGS / "targets/l4.toml").read_text(), "utf-8-sig", None, ending)
        assert load_target(card) == load_target("l4")
    text = json.dumps(json.loads(shipped_tunings()["gemma-3-1b-h100"].read_bytes()), indent=8)
    (file := tmp_path / "tuning.json").write_text(text, "utf-16", newline="\r\n")
    assert read_tuning(file) == read_tuning("gemma-3-1b-h100")
    succeeds("tune", ARTIFACT, "--predict", "--seconds", 1, "-o", file)


def test_a_tuning_with_an_absurd_site_is_no_bug(tmp_path):
    fields = json.loads((HERE / "v1" / "dense-tuning.json").read_bytes())
    fields["plan"]["steps"][0]["site"] = 10**30
    (file := tmp_path / "tuning.json").write_text(json.dumps(fields))
    flags = "--target", "h100", "--sms", 2, "--tuning", file
    assert_refused(cli("build", ARTIFACT / "weights", "-o", tmp_path / "out", *flags), 1, "tuning.json", "site")


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"max_batch": 300}, "max_batch must"),
        ({"gpus": "2"}, "gpus must be a whole number"),
        ({"sms": 999, "target": "h100"}, "sms=999 does not fit target='h100'"),
        ({"max_seq_len": 10**9}, "max_seq_len=1000000000 is past"),
        ({"bundle_weights": True}, "config_only reads no weights, so bundle_weights"),
        ({"no_cache": True, "cache_dir": "x"}, "no_cache and cache_dir"),
        ({"tuning": "qwen3-8b-h100", "target": "l4"}, "tuning is for the shapes .* target='h100' sms=132 gpus=1"),
    ],
)
def test_python_is_told_the_keyword(tmp_path, options, named):
    with pytest.raises(mpkc.UsageError, match=named) as refusal:
        mpkc.build("qwen3-8b", tmp_path / "out", config_only=True, **options)
    assert "--" not in str(refusal.value)


def test_load_is_told_the_keyword_too():
    with pytest.raises(mpkc.UsageError, match="devices names GPUs, and device='cpu' uses none"):
        mpkc.load(ARTIFACT, "cpu", devices=[0])
    with pytest.raises(mpkc.UsageError, match="gpu names GPUs"):
        mpkc.load_function(ARTIFACT, device="cpu", gpu=0)


def test_numpy_integers_build_what_integers_do(tmp_path, quick_builds):
    options = {"gpus": 1, "sms": 2, "max_batch": 1, "max_seq_len": 32}
    model, as_numpy = ARTIFACT / "weights", {name: np.int64(value) for name, value in options.items()}
    one, other = (mpkc.build(model, tmp_path / str(id(x)), target="h100", **x) for x in (options, as_numpy))
    assert (one / "manifest.json").read_bytes() == (other / "manifest.json").read_bytes()
