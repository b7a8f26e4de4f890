"""Machines that are made up: no GPU, the wrong GPU, a GPU without CuPy or memory."""

import ast
import inspect
import re
import shlex
import sys
from dataclasses import replace

import pytest

import mpkc
import runtime_loader
from runtime_loader.cuda import cupy_device
from tests.support.host_gpu import HostMachine, compile_for_host
from tests.support.machines import A100, H100, V100, plug_in
from tests.support.user import answer, assert_refused, cli, contents, read_json, run, succeeds, toy_artifact


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return toy_artifact(tmp_path_factory.mktemp("machines"))


def run_anywhere(out, *flags):
    return cli("run", out, "--prompt", "hello", "--max-new-tokens", 6, *flags)


def test_without_a_gpu_only_run_and_verify_fall_back(out, gpus):
    fallback, asked = run_anywhere(out), run(out, "--max-new-tokens", 6)
    assert fallback.out == asked.out == answer(out)["text"] + "\n"
    assert "no GPU" in fallback.err and "no GPU" not in asked.err
    assert "no GPU" in succeeds("verify", out, "--tokens", 16).err
    bench = cli("bench", out, "--new-tokens", 2)
    for outcome in (run_anywhere(out, "--device", "cuda"), run_anywhere(out, "--devices", 0), bench):
        assert_refused(outcome, 1, "no NVIDIA GPU", "--device cpu")
    with pytest.raises(mpkc.MpkcError, match="no NVIDIA GPU"):
        runtime_loader.load(out)


@pytest.mark.parametrize(
    ("gpu", "figures"),
    [
        (A100, ["capability 9.0", "has 8.0"]),
        (replace(H100, compute_capability=(10, 0)), ["capability 9.0", "has 10.0"]),
        (replace(H100, sms=2), ["3 SMs", "has 2"]),
        (replace(H100, shared_bytes=100_000), ["bytes of shared memory", "has 100000"]),
        (replace(H100, driver_cuda=(11, 8)), ["CUDA 12.", "for 11.8"]),
    ],
    ids=["older", "newer", "SMs", "shared memory", "driver"],
)
def test_a_gpu_that_does_not_fit_is_refused_before_the_weights_load(out, gpus, gpu, figures):
    gpus.append(gpu)
    outcome = run_anywhere(out)
    assert_refused(outcome, 1, *figures, "Upgrade the driver" if gpu.driver_cuda < (12, 0) else "mpkc build")
    assert "Weights:" not in outcome.err


@pytest.mark.parametrize("shared_bytes", [H100.shared_bytes, 150_000])
def test_the_suggested_command_builds_an_artifact_that_fits(tmp_path, gpus, monkeypatch, quick_builds, shared_bytes):
    out = toy_artifact(tmp_path / "it's here", max_seq_len=48)
    gpus.append(replace(H100, sms=2, shared_bytes=shared_bytes))
    monkeypatch.chdir(tmp_path)
    succeeds(*shlex.split(re.search(r"`mpkc (build .*)`", run_anywhere(out).err)[1]))
    assert read_json(tmp_path / "OUT/manifest.json")["model"]["max_seq_len"] == 48
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert_refused(run_anywhere("OUT"), 1, "needs CuPy")


@pytest.mark.parametrize(
    ("present", "said"),
    [
        ([], "h100 with 132 SMs (the default, as there is no GPU"),
        ([replace(H100, name="NVIDIA H200", memory_bytes=150_100_000_000)], "h200 with 132 SMs (for the NVIDIA H200"),
        ([replace(H100, name="NVIDIA H100 PCIe", sms=114)], "h100-pcie with 114 SMs (for the NVIDIA H100 PCIe"),
        ([replace(H100, name="NVIDIA H100 MIG 3g.40gb", sms=60)], "h100_mig_3g_40gb with 60 SMs"),
        ([A100], "a100 with 108 SMs (for the NVIDIA A100"),
        ([replace(A100, name="NVIDIA L40", compute_capability=(8, 9), sms=142)], "l40 with 142 SMs"),
    ],
)
def test_the_default_target_is_said(gpus, present, said):
    gpus += present
    assert f"Target: {said}" in succeeds("build", "qwen3-8b", "--config-only", "--print-key").err


def test_an_absent_gpu_cannot_be_chosen(out, gpus):
    gpus.append(H100)
    for index in (1, -1):
        assert_refused(run_anywhere(out, "--devices", index), 2, f"GPU {index}", "has 1")


@pytest.mark.parametrize(("driver", "extra"), [((12, 4), "[cu12]"), ((13, 0), "[cu13]")])
def test_a_gpu_without_cupy_is_an_error_and_no_fallback(out, gpus, monkeypatch, driver, extra):
    gpus.append(replace(H100, driver_cuda=driver))
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert_refused(run_anywhere(out), 1, extra)
    assert re.search(rf"Run on a GPU +no .*{re.escape(extra)}", succeeds("doctor").out)


def test_cupy_for_a_newer_cuda_than_the_driver_is_named(out, gpus, tmp_path, monkeypatch):
    (installed := tmp_path / "cupy_cuda13x-14.2.0.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: cupy-cuda13x\nVersion: 14.2.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    gpus.append(replace(H100, driver_cuda=(12, 4)))
    assert_refused(run_anywhere(out), 1, "cupy-cuda13x", "12.4", "[cu12]")


def test_too_little_free_memory_is_refused_before_the_weights_load(out, gpus, monkeypatch):
    (device,) = plug_in(monkeypatch, gpus, HostMachine(library=None, memory=500_000))
    outcome = run_anywhere(out)
    assert_refused(outcome, 1, "MB of GPU memory", "500 kB free")
    assert "Weights:" not in outcome.err and not device.allocations


def test_a_gpu_runs_a_moved_artifact_and_gets_its_memory_back(tmp_path, gpus, monkeypatch):
    out = toy_artifact(tmp_path, bundle_weights=True).rename(tmp_path / "moved")
    before, library = contents(out), compile_for_host((out / "ir/kernel.cu").read_text())
    results = []
    for prompts in ([[5, 6], [9, 8, 7], [5, 6]], [[5, 6]]):
        (device,) = plug_in(monkeypatch, gpus, HostMachine(library))
        with runtime_loader.load(out) as engine:
            results += [list(engine.generate(prompt, 3)) for prompt in prompts]
            assert device.allocations
        assert not device.allocations
    assert results[0] == results[2] == results[3] != results[1]
    assert contents(out) == before


def test_doctor_says_what_is_there_and_what_is_not(gpus):
    report = succeeds("doctor").out
    for line in (r"Build +yes +NVRTC 1\d\.", "GPU +no +There is no NVIDIA GPU", "CPU +yes", "logits +yes +torch"):
        assert re.search(line, report)
    gpus.append(V100)
    assert re.search(r"GPU +no .*V100, capability 7\.0.*8\.0 or later", succeeds("doctor").out)


def test_cupy_has_all_that_the_loader_uses():
    cuda = pytest.importorskip("cupy").cuda
    owners = {"self._cuda": cuda, "self._runtime": cuda.runtime, "self._driver": cuda.driver}
    nodes = [node for node in ast.walk(ast.parse(inspect.getsource(cupy_device))) if isinstance(node, ast.Attribute)]
    used = {(ast.unparse(node.value), node.attr) for node in nodes if ast.unparse(node.value) in owners}
    assert ("self._driver", "launchCooperativeKernel") in used
    assert not [f"{owner}.{name}" for owner, name in used if not hasattr(owners[owner], name)]
