"""`--gpus` and `--devices` as a user meets them, on machines that are made up."""

import re
import shlex
import sys
from dataclasses import replace

import pytest

import mpkc
import runtime_loader
from runtime_loader.artifact.folder import open_artifact
from runtime_loader.checkpoint import open_checkpoint
from tests.support.devices import HOST, needs_host
from tests.support.host_gpu import HostMachine, compile_for_host
from tests.support.machines import A100, H100, plug_in
from tests.support.ranks import UNEVEN
from tests.support.user import SMALL, answer, assert_refused, build, cli, succeeds, toy


@pytest.fixture
def out(tmp_path):
    return UNEVEN.build(HOST, UNEVEN.write(tmp_path / "toy", tokenizer=True))


def machine_for(out, **options):
    return HostMachine(compile_for_host((out / "ir/kernel.cu").read_text()), ranks=3, **options)


def bench(out, *flags):
    return cli("bench", out, "--context", 2, "--new-tokens", 2, "--repeats", 1, *flags)


def assert_refused_before_weights(outcome, status, *phrases):
    assert_refused(outcome, status, *phrases)
    assert "Weights:" not in outcome.err


def test_four_gpus_build_verify_and_answer_as_one_does(tmp_path, quick_builds):
    model = toy(tmp_path / "model")
    succeeds("build", model, "-o", tmp_path / "four", "--gpus", 4, *SMALL)
    assert "emulator, matches" in succeeds("verify", tmp_path / "four", "--device", "cpu", "--tokens", 16).out
    assert answer(tmp_path / "four") == answer(build(model, tmp_path / "one"))
    summary = succeeds("inspect", tmp_path / "four").out
    assert "4 GPUs of 3 SMs" in summary and "'all_reduce'" in summary
    assert re.search(r"Per GPU +[\d.]+ MB", summary) and re.search(r"Predicted +[\d.]+ ms .*a prediction", summary)


def test_requests_share_the_ranks_with_too_few_pages(out):
    prompts = [[5 + n] * (20 + 9 * n) for n in range(5)]
    with mpkc.load(out, "cpu", kv_cache_tokens=192, prefill_chunk=16) as engine:
        engine.backend.exact = True
        together = list(map(list, [engine.generate(prompt, 12, ignore_eos=True) for prompt in prompts]))
        for prompt, tokens in zip(prompts, together, strict=True):
            assert tokens == engine.logits(prompt + tokens[:-1], prefill=len(prompt) - 1).argmax(axis=1).tolist()


@pytest.mark.parametrize("gpus", [0, 9, -1])
def test_a_count_of_gpus_out_of_range_is_a_wrong_call(gpus):
    assert_refused(cli("build", "qwen3-8b", "--config-only", "--print-key", "--gpus", gpus), 2, "--gpus", "1 to 8")


@pytest.mark.parametrize(
    ("target", "given", "cure"),
    [("h100", 1, "fits with --gpus 2"), ("l40s", 2, "fits with --gpus 4"), ("l4", 4, "fits with --gpus 8")],
)
def test_a_model_that_is_too_large_names_the_gpus_that_would_do(tmp_path, target, given, cure):
    outcome = cli(
        "build", "llama-3.1-70b", "--config-only", "-o", tmp_path / "out", "--target", target, "--gpus", given
    )
    assert_refused(outcome, 1, f"--gpus {given}", f"target {target}", cure)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_the_70b_model_is_proved_for_eight_gpus(tmp_path, quick_builds):
    out = mpkc.build("llama-3.1-70b", tmp_path / "out", config_only=True, target="h100", gpus=8, compress=False)
    kernel = open_artifact(out).manifest.kernel
    assert kernel.buffers["weights"] == pytest.approx(141.1e9 / 8, rel=0.01) and kernel.device_bytes < 19e9
    # The floor is that of the model, whatever the ranks repeat or pad.
    assert (kernel.weight_bytes_per_step, kernel.cache_bytes_per_token) == (139_003_428_864, {0: 327_680})


def test_too_few_gpus_are_refused_with_both_cures(out, gpus):
    gpus += [H100, replace(H100, index=1)]
    assert_refused_before_weights(bench(out), 1, "needs 3 GPUs", "has 2", "--gpus 2", "--devices 0,0,0")
    assert_refused_before_weights(bench(out, "--devices", "0,1"), 2, "--devices names 2", "--gpus 3")
    assert_refused_before_weights(bench(out, "--devices", "0,1,2"), 2, "GPU 2", "has 2")


def test_gpus_without_peer_access_are_refused(out, gpus, monkeypatch):
    gpus += [replace(H100, index=index) for index in range(4)]
    monkeypatch.setattr(
        "runtime_loader.cuda.device_selection.can_reach", lambda gpu, other: (gpu.index, other.index) != (2, 1)
    )
    assert_refused_before_weights(bench(out), 1, "GPU 2", "no peer access to GPU 1", "--devices")
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert_refused(bench(out, "--devices", "0,1,3"), 1, "needs CuPy")


def test_one_gpu_of_another_kind_is_refused(out, gpus):
    gpus += [H100, replace(A100, index=1), replace(H100, index=2)]
    assert_refused_before_weights(bench(out), 1, "capability 9.0", "NVIDIA A100 has 8.0", "--devices of one capability")


def test_ranks_that_crowd_a_gpu_are_refused_with_a_build_that_fits(out, gpus, tmp_path, monkeypatch, quick_builds):
    gpus.append(replace(H100, sms=5))
    outcome = bench(out, "--devices", "0,0,0")
    assert_refused_before_weights(outcome, 1, "2 SMs for each of the 3 ranks", "has 5", "--sms 1")
    monkeypatch.chdir(tmp_path)
    succeeds(*shlex.split(re.search(r"`mpkc (build .*)`", outcome.err)[1]))
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert_refused(bench("OUT", "--devices", "0,0,0"), 1, "needs CuPy")


@needs_host
def test_each_rank_gets_only_its_shard_and_gives_its_memory_back(out, gpus, monkeypatch):
    devices, uploaded = plug_in(monkeypatch, gpus, machine_for(out)), [0, 0, 0]
    for device in devices:

        def upload(address, source, device=device, upload=device.upload):
            uploaded[device.index] += source.nbytes
            upload(address, source)

        device.upload = upload
    checkpoint = open_checkpoint(out.with_name("toy"))
    whole = sum(checkpoint.tensor(name).nbytes for name in checkpoint.tensor_infos())
    with runtime_loader.load(out) as engine:
        assert engine.backend.name == "3 x a simulated GPU"
        assert 0.25 * whole < min(uploaded) <= max(uploaded) < 0.5 * whole
        assert [device.reached for device in devices] == [{1, 2}, {0, 2}, {0, 1}]
        assert len(list(engine.generate([5, 6], 2, ignore_eos=True))) == 2
    assert not any(device.allocations for device in devices)


@needs_host
def test_ranks_on_one_gpu_share_its_memory_and_its_floor(out, gpus, monkeypatch):
    needed = open_artifact(out).manifest.kernel.device_bytes + (64 << 20)
    devices = plug_in(monkeypatch, gpus, machine_for(out, memory=2 * needed), count=1)
    assert_refused_before_weights(bench(out, "--devices", "0,0,0"), 1, "of GPU memory", "GPU 0")

    monkeypatch.setattr("mpkc.measure.bench.read_bandwidth", lambda device: 1e12)
    devices = plug_in(monkeypatch, gpus, machine_for(out), count=1)
    assert "a simulated GPU as 3 ranks, reading 1.000 TB/s" in bench(out, "--devices", "0,0,0").out
    assert not any(device.reached for device in devices)
    plug_in(monkeypatch, gpus, machine_for(out))
    assert "3 x a simulated GPU, reading 3.000 TB/s" in bench(out).out
