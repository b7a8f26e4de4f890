"""GPT-2, Gemma and Phi against transformers, and the sliding windows and soft caps that they bring."""

import os

import numpy as np
import pytest

import mpkc
from mpkc.frontend import lower_model
from mpkc.oracle import run_reference
from runtime_loader.artifact.folder import open_artifact
from runtime_loader.checkpoint import open_checkpoint
from runtime_loader.errors import MpkcError
from tests.support.devices import ALL_ENTRY_POINTS, EARLY_SPLIT, EMULATOR, on
from tests.support.graph_interpreter import read_tensors, run_decoder
from tests.support.launches import has_prefill_kernel
from tests.support.matching import EXACT_ERROR, Text, assert_batch_matches, assert_matches, assert_prefill_matches
from tests.support.other_toys import OTHER_FAMILIES, write_other_toy
from tests.support.toys import toy_tokens, write_toy

SLIDING, FULL = "sliding_attention", "full_attention"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 900.0}


def assert_all_entry_points_match(engine, toy, length, lengths):
    text = Text(toy, toy_tokens(length, 301))
    assert_prefill_matches(engine, text, lengths, chunk=150)
    assert_batch_matches(engine, [(text, 0), *((text, cached) for cached in lengths)])


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, changes) for family in OTHER_FAMILIES for changes in ({}, {"embedding_std": 0.003})),
        ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None, "attention_bias": True}),
        ("gemma2", {"layer_types": [FULL, SLIDING, SLIDING], "tie_word_embeddings": False}),
        ("gemma3_text", {"sliding_window": 512, "rope_local_base_freq": 300, "final_logit_softcapping": 2.0}),
        (
            "gemma3_text",
            {
                "rope_scaling": None,
                "layer_types": [FULL, FULL, SLIDING],
                "rope_parameters": {FULL: YARN, SLIDING: {"rope_type": "default"}},
            },
        ),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 50, "tie_word_embeddings": False}),
        ("gpt2", {"scale_attn_weights": False, "activation_function": "relu", "n_head": 24}),
        ("phi3", {"original_max_position_embeddings": 40}),
        ("phi3", {"original_max_position_embeddings": 39, "tie_word_embeddings": True}),
        ("phi3", {"rope_scaling": None, "partial_rotary_factor": 1.0, "sliding_window": 9}),
    ],
    ids=str,
)
def test_the_graph_computes_what_transformers_does(tmp_path, family, changes):
    toy, tokens = write_other_toy(tmp_path / "toy", family, **changes), toy_tokens(40, 301)
    graph, tensors = lower_model(open_checkpoint(toy).config()).graph, read_tensors(toy)
    assert graph.tensors == {name: tensor.shape for name, tensor in tensors.items()}
    assert run_reference(toy, tokens).compare(run_decoder(graph, tensors, tokens)).mean_error <= EXACT_ERROR


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention.*causal"),
        ("gemma2", {"final_logit_softcapping": 0}, "final_logit_softcapping"),
        ("gemma2", {"hidden_activation": "mish"}, "hidden_activation"),
        ("gemma3_text", {"attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ("gemma3_text", {"sliding_window_pattern": 0}, "sliding_window_pattern"),
        ("gemma3_text", {"layer_types": [SLIDING]}, "layer_types is too short"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"n_head": 5}, "n_head is 5"),
        ("gpt2", {"n_layer": 10**6}, "n_layer.*limit of 1024"),
        ("phi3", {"partial_rotary_factor": 0.3}, "rotates 7 of a head's 24"),
        ("phi3", {"partial_rotary_factor": 0.75}, "short_factor.*list of 9 numbers"),
        ("phi3", {"sliding_window": 9, "layer_types": [SLIDING, FULL]}, "layer_types"),
    ],
    ids=str,
)
def test_what_is_not_built_is_refused_by_name(family, changes, message):
    with pytest.raises(MpkcError, match=message):
        lower_model(OTHER_FAMILIES[family] | changes)


@on("emulator", "gpu")
@pytest.mark.parametrize("gpus", [1, 3])
@pytest.mark.parametrize("family", OTHER_FAMILIES)
def test_a_family_matches_in_every_entry_point(tmp_path, device, family, gpus):
    toy = write_other_toy(tmp_path / "toy", family)
    with device.load(device.build_model(toy, gpus=gpus, **ALL_ENTRY_POINTS)) as engine:
        assert_matches(engine, toy, toy_tokens(14, 301))
        assert_all_entry_points_match(engine, toy, 40, [5, 30])


@on("host")
@pytest.mark.parametrize("family", ["gpt2", "gemma3_text", "phi3"])
def test_the_device_code_of_a_family_matches(tmp_path, device, family):
    """Gemma 2 has a test of its own."""
    toy = write_other_toy(tmp_path / "toy", family)
    with device.load(device.build_model(toy, sms=2, prefill_rows=256 * (family == "phi3"))) as engine:
        assert_matches(engine, toy, toy_tokens(10, 301))
        tokens = toy_tokens(18, 301)
        assert run_reference(toy, tokens).compare(engine.logits(tokens)).matches
        if has_prefill_kernel(engine):
            assert_prefill_matches(engine, Text(toy, tokens), [14], chunk=8)


@on("emulator", "gpu")
@pytest.mark.parametrize("window", [1, 16, 33, 64])
def test_a_capped_window_of_any_size_matches(tmp_path, device, window):
    assert_capped_window_matches(tmp_path, device, window)


def test_a_capped_window_matches_wherever_it_begins_in_a_split_cache(tmp_path, device):
    assert_capped_window_matches(tmp_path, device, 101)


def assert_capped_window_matches(tmp_path, device, window):
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 128, "query_pre_attn_scalar": 100}
    toy = write_other_toy(tmp_path / "toy", "gemma2", sliding_window=window, num_hidden_layers=2, **heads)
    with device.load(device.build_model(toy, **ALL_ENTRY_POINTS, **EARLY_SPLIT)) as engine:
        assert_all_entry_points_match(engine, toy, 300, [98, 130, 147, 290])


def test_a_window_lowers_the_floor(tmp_path):
    out = EMULATOR.build_model(write_other_toy(tmp_path / "toy", "gemma2"))
    one_layer = 2 * 2 * 32 * 2
    assert open_artifact(out).manifest.kernel.cache_bytes(100) == one_layer * (7 + 100 + 7)


@on("emulator", "gpu")
def test_mistral_matches_far_past_its_window(tmp_path, device):
    toy = write_toy(tmp_path / "toy", "mistral", sliding_window=20)
    with device.load(device.build_model(toy)) as engine:
        assert_matches(engine, toy, toy_tokens(90, 301))


@pytest.mark.parametrize("options", [{}, {"prefill_rows": 0}], ids=str)
def test_a_sequence_that_outgrows_the_short_rope_is_computed_again(tmp_path, quick_builds, monkeypatch, options):
    """The short prompt fills a page that the long one must not reuse, and both cross or start past the limit."""
    toy = write_other_toy(tmp_path / "toy", "phi3", original_max_position_embeddings=70)
    monkeypatch.setattr(
        "mpkc.pipeline.job.choose_targets", lambda *_: [EMULATOR.target(**{"prefill_rows": 256} | options)]
    )
    tokens = toy_tokens(75, 301)
    with mpkc.load(mpkc.build(toy, tmp_path / "out"), "cpu") as engine:
        engine.backend.exact = True
        for prompt, count in [(tokens[:66], 2), (tokens, 2), (tokens[:68], 5), (tokens[:70], 2)]:
            sequence = list(prompt)
            for choice in engine.submit(
                prompt, max_new_tokens=count, sampling=mpkc.Sampling(logprobs=0), ignore_eos=True
            ):
                logits = run_reference(toy, sequence).logits[-1].astype(float)
                expected = logits - logits.max()
                assert choice.logprob == pytest.approx(
                    expected[choice.token] - np.log(np.exp(expected).sum()), abs=1e-4
                )
                sequence.append(choice.token)
            assert len(sequence) == len(prompt) + count


def test_gpt2_binds_with_and_without_its_prefix(tmp_path):
    named = write_other_toy(tmp_path / "named", "gpt2")
    bare = write_other_toy(tmp_path / "bare", "gpt2", rename=lambda name: name.removeprefix("transformer."))
    with EMULATOR.load(EMULATOR.build_model(named), bare) as engine:
        assert_matches(engine, named, toy_tokens(8, 301))


@pytest.mark.hub
@on("emulator", "gpu")
def test_gpt2_matches_with_its_real_weights(tmp_path, device, request):
    if device.name == "emulator":
        request.getfixturevalue("quick_builds")
    model = os.environ.get("MPKC_TEST_GPT2", "openai-community/gpt2")
    out = mpkc.build(model, tmp_path / "out", sms=device.target().sms, max_batch=1)
    with device.load(out) as engine:
        tokens = engine.tokenizer.encode_raw("The Eiffel Tower is located in the city of")
        logits = assert_matches(engine, open_checkpoint(model).weight_files()["model.safetensors"].parent, tokens)
        assert engine.tokenizer.decode([int(logits[-1].argmax())]) == " Paris"
