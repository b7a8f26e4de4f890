import json
import os
from dataclasses import asdict
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest

import mpkc
from benchmarks import chart, load_chart
from mpkc.measure.bench import run_benchmark
from mpkc.measure.workload import Workload
from runtime_loader.cuda.backend import CudaBackend
from runtime_loader.scheduling.backend import Outcome
from tests.support.user import POSITIONS, assert_refused, cli, succeeds, toy_artifact

# The toy has 2 layers, a width of 96, 2 KV heads of 24, an MLP of 160 and 301 tokens, at 2 bytes an element.
WEIGHT_BYTES = 2 * (2 * (2 * 96 * 96 + 2 * 48 * 96 + 3 * 160 * 96) + 301 * 96)
CACHE_BYTES_PER_TOKEN = 2 * (2 * 2 * 48)


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return toy_artifact(tmp_path_factory.mktemp("bench"))


class SteadyGpu(CudaBackend):
    """Takes 2 ms and 0.5 J for a step of up to 3 rows of a prompt, on a clock of its own."""

    name, gpus, max_spans = "a steady GPU", (None,), 1

    def __init__(self):
        self.steps = 0

    def max_rows(self, position):
        return 3

    def run(self, spans, steps, logits):
        for _ in range(steps):
            self.steps += 1
            yield [Outcome(span.rows) for span in spans]


def benchmark_on_a_steady_gpu(out, monkeypatch, workload):
    gpu = SteadyGpu()
    with mpkc.load(out, "cpu") as engine, monkeypatch.context() as patch:
        patch.setattr("mpkc.measure.bench.time", SimpleNamespace(perf_counter=lambda: 2e-3 * gpu.steps))
        patch.setattr("mpkc.measure.bench.read_bandwidth", lambda device: 2e8)
        patch.setattr("mpkc.measure.bench.energy_meter", lambda device: lambda: 0.5 * gpu.steps)
        patch.setattr("mpkc.measure.workload.CudaBackend", type(None))
        patch.setattr(engine, "backend", gpu)
        return run_benchmark(engine, [workload], repeats=3)


def test_the_floor_is_a_mean_steps_bytes_over_the_bandwidth(out, monkeypatch):
    (result,) = benchmark_on_a_steady_gpu(out, monkeypatch, Workload(context=10, new_tokens=4)).results
    # The three timed steps attend to 11, 12 and 13 tokens.
    assert WEIGHT_BYTES + 12 * CACHE_BYTES_PER_TOKEN == 357_312
    assert asdict(result) == pytest.approx(
        {
            "context": 10,
            "new_tokens": 4,
            "batch": 1,
            "first_token_ms": 8,
            "ms_per_token": 2,
            "bytes_per_token": 357_312,
            "floor_ms": 1.78656,
            "efficiency": 0.89328,
            "joules_per_token": 0.5,
        }
    )


def test_a_batch_reads_the_weights_once_and_shares_the_energy(out, monkeypatch):
    (result,) = benchmark_on_a_steady_gpu(out, monkeypatch, Workload(context=10, new_tokens=4, batch=5)).results
    assert result.bytes_per_token == WEIGHT_BYTES + 5 * 12 * CACHE_BYTES_PER_TOKEN
    assert (result.ms_per_token, result.joules_per_token) == pytest.approx((2, 0.1))


def bench_on_the_cpu(out, contexts, *flags):
    options = "--device", "cpu", "--context", contexts, "--new-tokens", 2, "--repeats", 1, "--json"
    return json.loads(succeeds("bench", out, *options, *flags).out)


def test_the_json_has_a_result_for_each_context_in_the_order_given(out):
    report = bench_on_the_cpu(out, "5,1,3")
    assert list(report) == ["model", "device", "nvrtc", "bytes_per_second", "results"]
    assert report["bytes_per_second"] is None
    for context, result in zip((5, 1, 3), report["results"], strict=True):
        assert result.pop("first_token_ms") > 0 and result.pop("ms_per_token") > 0
        assert result == {
            "context": context,
            "new_tokens": 2,
            "batch": 1,
            "bytes_per_token": WEIGHT_BYTES + (context + 1) * CACHE_BYTES_PER_TOKEN,
            "floor_ms": None,
            "efficiency": None,
            "joules_per_token": None,
        }


def test_each_context_is_timed_at_each_batch_size(out):
    results = bench_on_the_cpu(out, "4,2", "--batch", "1,8", "--temperature", 1, "--top-p", 0.9)["results"]
    assert [(result["context"], result["batch"]) for result in results] == [(4, 1), (4, 8), (2, 1), (2, 8)]
    assert [result["first_token_ms"] is None for result in results] == [False, True] * 2


def test_a_long_context_skips_the_prompt(out, monkeypatch):
    monkeypatch.setattr("mpkc.measure.workload.LONGEST_REAL_PROMPT", 2)
    short, longest = bench_on_the_cpu(out, f"2,{POSITIONS - 2}")["results"]
    assert short["first_token_ms"] > 0 and longest["first_token_ms"] is None
    assert longest["bytes_per_token"] == WEIGHT_BYTES + (POSITIONS - 1) * CACHE_BYTES_PER_TOKEN


@pytest.mark.parametrize(
    ("options", "phrases"),
    [
        ("--context 0", ["--context 0", "at least 1"]),
        (f"--context 4,{POSITIONS - 1}", [f"--context {POSITIONS - 1}", "--max-seq-len"]),
        ("--context 4,", ["--context", "whole numbers"]),
        ("--context 1k", ["--context", "whole numbers"]),
        ("--new-tokens 1", ["--new-tokens"]),
        ("--batch 65", ["--batch 65", "--max-batch", "1 to 64"]),
        ("--batch 0", ["--batch 0"]),
        ("--top-p 0.5", ["--top-p", "--temperature"]),
        ("--repeats 0", ["--repeats"]),
    ],
)
def test_a_wrong_call_exits_with_2(out, options, phrases):
    assert_refused(cli("bench", out, "--device", "cpu", "--new-tokens", 2, *options.split()), 2, *phrases)


def test_the_load_chart_puts_a_faster_server_higher_and_further_right(tmp_path):
    for name, speed in (("ours", 200), ("<theirs>", 100)):
        loads = (
            {"clients": n, "tokens_per_second": speed * n**0.5, "tokens_per_second_each": speed / n**0.5}
            for n in (1, 16)
        )
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, loads)))
    paths = [str(tmp_path / name) for name in ("ours.jsonl", "<theirs>.jsonl")]
    load_chart.main([*paths, "--title", "A & B", "-o", str(tmp_path / "chart.svg")], standalone_mode=False)
    drawn = ElementTree.parse(tmp_path / "chart.svg")
    assert {"A & B", "ours", "<theirs>", "16"} <= {text.text for text in drawn.findall("{*}text")}
    ours, theirs = np.reshape([(int(x.get("cx")), -int(x.get("cy"))) for x in drawn.findall("{*}circle")], (2, 2, 2))
    assert (ours > theirs).all()


def test_the_chart_sets_the_floor_against_the_faster_baseline(tmp_path):
    row = {"model": "a<b", "device": "H100", "context": 32, "new_tokens": 128, "floor_ms": 0.9, "ms_per_token": 1.0}
    rows = [row | {"baseline_ms": {"plain": 3.0, "sdpa": 2.0}}, row | {"ms_per_token": 1.5, "baseline_ms": None}]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    chart.main([str(tmp_path / "rows.json"), "-o", str(tmp_path / "chart.svg")], standalone_mode=False)
    labels = [text.text for text in ElementTree.parse(tmp_path / "chart.svg").findall("{*}text")]
    assert labels[-7:] == ["a<b", "32+128", "90%, 1.00 ms", "45%, 2.00 ms", "a<b", "32+128", "60%, 1.50 ms"]


@pytest.mark.gpu
@pytest.mark.skipif(
    int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)) > 1, reason="needs the GPU to itself: run it without -n"
)
def test_a_real_shape_stays_above_the_floor_and_uses_energy(tmp_path):
    out = mpkc.build("qwen3-0.6b", tmp_path / "out", config_only=True)
    (result,) = json.loads(succeeds("bench", out, "--weights", "random", "--json").out)["results"]
    assert 0 < result["efficiency"] < 1.02
    assert result["efficiency"] == pytest.approx(result["floor_ms"] / result["ms_per_token"])
    assert result["joules_per_token"] > 0
