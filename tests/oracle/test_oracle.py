"""The oracle tells a right engine from a wrong one."""

import numpy as np
import pytest

from mpkc.frontend import lower_model
from mpkc.oracle import Comparison, position_errors, run_reference
from runtime_loader.errors import MpkcError
from tests.support.graph_interpreter import read_tensors, run_decoder
from tests.support.toys import toy_config, toy_tokens, write_toy

TOKENS = toy_tokens(24, 301)


def test_errors_are_relative_and_ignore_a_shift():
    reference = np.array([[1.0, 3.0], [-2.0, 2.0]])
    assert position_errors([[11.0, 13.0], [-3.0, 3.0]], reference).tolist() == [0.0, 0.5]


@pytest.mark.parametrize(("mean", "worst", "matches"), [(1.25, 4, True), (1.26, 4, False), (1.25, 4.01, False)])
def test_the_gate(mean, worst, matches):
    assert Comparison(mean, worst, bf16_mean_error=1, bf16_worst_error=2).matches is matches


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_logits_that_are_not_finite_never_match(tmp_path, poison):
    reference = run_reference(write_toy(tmp_path, "llama"), TOKENS)
    logits = reference.logits.copy()
    assert str(reference.compare(logits)).startswith("matches")
    logits[3, 7] = poison
    assert str(reference.compare(logits)).startswith("does not match")


@pytest.mark.parametrize("mistake", [{"rope_theta": 20000}, {"rms_norm_eps": 1e-5}], ids=str)
def test_a_toy_is_lively_enough_to_show_a_mistake(tmp_path, mistake):
    reference = run_reference(write_toy(tmp_path, "qwen3", embedding_std=0.003), TOKENS)
    logits = run_decoder(lower_model(toy_config("qwen3", **mistake)).graph, read_tensors(tmp_path), TOKENS)
    assert not reference.compare(logits).matches


def test_remote_code_is_never_run(tmp_path):
    write_toy(tmp_path, "llama", auto_map={"AutoConfig": "remote.Config", "AutoModelForCausalLM": "remote.Model"})
    (tmp_path / "remote.py").write_text("raise SystemExit")
    assert run_reference(tmp_path, TOKENS).logits.shape == (24, 301)


def test_a_checkpoint_without_safetensors_is_an_error(tmp_path):
    (write_toy(tmp_path, "llama") / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(MpkcError, match="transformers cannot load"):
        run_reference(tmp_path, TOKENS)
