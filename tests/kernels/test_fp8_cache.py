"""`--kv-cache-dtype fp8` from the command line to the logits. test_attention.py has its device code."""

import numpy as np
import pytest
import torch

import mpkc
from mpkc.evaluation.numbers import round_to_fp8
from mpkc.oracle import kv_cache, run_reference
from runtime_loader.artifact.folder import open_artifact
from runtime_loader.errors import UsageError
from tests.support.devices import EMULATOR, GPU
from tests.support.lively import LivelyToy
from tests.support.tour_of_entries import LONG, assert_tour_matches
from tests.support.toys import toy_config, toy_tokens
from tests.support.user import succeeds

TOY = LivelyToy(toy_config("gemma2", head_dim=24, sliding_window=20))


def test_the_emulator_rounds_as_torch_does():
    rng = np.random.default_rng(0)
    vectors = (rng.normal(size=(64, 96)) * np.exp2(rng.integers(-80, 20, (64, 1)) - rng.integers(20, size=96))).astype(
        "f"
    )
    vectors[0] = 0
    assert np.array_equal(round_to_fp8(vectors), kv_cache.round_to_fp8(torch.tensor(vectors)).numpy())


@pytest.mark.slow
def test_a_build_with_the_flag_halves_its_pages_and_verifies(tmp_path, quick_builds):
    folder, out = TOY.write(tmp_path / "toy"), tmp_path / "out"
    succeeds("build", folder, "-o", out, "--kv-cache-dtype", "fp8", "--sms", 2, "--no-cache")
    kernel = open_artifact(out).manifest.kernel
    assert [state.unit_bytes for state in kernel.states] == [64 * 2 * 2 * (32 + 2)] * 2
    assert kernel.cache_bytes(100) == (100 + 20) * 2 * 2 * (24 + 2)
    assert succeeds("inspect", out).out.count("KV cache    fp8, ") == 2
    assert ", matches" in succeeds("verify", out, "--device", "cpu", "--tokens", 24).out

    with EMULATOR.load(out) as engine:
        tokens = toy_tokens(24, TOY.vocabulary)
        assert not run_reference(folder, tokens).compare(engine.logits(tokens)).matches, "nothing was rounded"


def test_another_type_is_refused(tmp_path):
    with pytest.raises(UsageError, match=r"kv_cache_dtype.* must be bf16 or fp8, not 'int8'"):
        mpkc.build("qwen3-0.6b", tmp_path / "out", config_only=True, kv_cache_dtype="int8")


@pytest.mark.gpu
def test_real_heads_match_on_the_gpu(tmp_path):
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 4096}
    folder = LivelyToy(toy_config("qwen3", hidden_size=1024, **heads)).write(tmp_path / "toy", "cuda")
    with GPU.load(mpkc.build(folder, tmp_path / "out", max_batch=16, kv_cache_dtype="fp8")) as engine:
        assert_tour_matches(engine, folder, LONG, "cuda")
