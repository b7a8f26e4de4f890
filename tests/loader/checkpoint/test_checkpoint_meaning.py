"""Whatever in a checkpoint changes the model is built or named: side files, stored tensors and pairs of spellings."""

import json
import logging
import shutil

import numpy as np
import pytest
import transformers
from safetensors.torch import load_file, save_file
from torch import zeros

from mpkc.frontend import lower_model
from mpkc.frontend.model import REGISTERED, model_types
from mpkc.oracle import run_reference
from runtime_loader.artifact.settings import check_settings
from runtime_loader.checkpoint import open_bundle, open_checkpoint
from runtime_loader.errors import MpkcError
from tests.support.graph_interpreter import read_tensors, run_decoder
from tests.support.matching import EXACT_ERROR
from tests.support.other_toys import write_other_toy
from tests.support.quantized.toys import quantize_toy
from tests.support.toys import toy_config, toy_tokens, write_toy
from tests.support.user import SMALL, answer, assert_refused, build, cli, edit_json, run, succeeds, toy

pytestmark = pytest.mark.usefixtures("quick_builds")

TOKENS = toy_tokens(40, 301)
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 16}
PLAIN = {"rope_type": "default", "rope_theta": 5_000_000}
MODELOPT = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": None}}
UP = "model.layers.0.mlp.up_proj"


def logits_of(folder):
    return run_decoder(lower_model(open_checkpoint(folder).config()).graph, read_tensors(folder), TOKENS)


def assert_matches(logits, folder):
    assert run_reference(folder, TOKENS).compare(logits).mean_error <= EXACT_ERROR


def print_key(model, *flags):
    return cli("build", model, "--print-key", *SMALL, *flags)


class TestRenamedTypes:
    def test_mistral_with_layer_types_matches_after_transformers_saves_it(self, tmp_path):
        layers = ["sliding_attention", "full_attention", "sliding_attention"]
        write_toy(tmp_path, "mistral", num_hidden_layers=3, head_dim=24, sliding_window=7, layer_types=layers)
        original = lower_model(open_checkpoint(tmp_path).config())
        transformers.AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)
        saved = open_checkpoint(tmp_path).config()
        assert saved["model_type"] == "ministral"
        assert_matches(logits_of(tmp_path), tmp_path)
        check_settings(original.settings, saved)

    @pytest.mark.parametrize("family", model_types())
    def test_every_family_builds_under_the_name_that_transformers_saves(self, tmp_path, family):
        config = {"model_type": family, "num_hidden_layers": 2, "layer_types": ["full_attention"] * 2}
        (tmp_path / "config.json").write_text(json.dumps(config))
        transformers.AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)
        assert lower_model(open_checkpoint(tmp_path).config()).model_type == family

    def test_a_users_own_decoder_keeps_its_name(self, monkeypatch):
        monkeypatch.setitem(REGISTERED, "ministral", lambda config: lower_model(toy_config("qwen2")))
        assert lower_model(toy_config("ministral")).model_type == "qwen2"


class TestTwoSpellings:
    @pytest.mark.parametrize("own", [PLAIN, YARN | {"rope_theta": 5_000_000}], ids=["plain", "repeated"])
    def test_an_added_rope_scaling_keeps_the_models_theta(self, tmp_path, own, caplog):
        both = write_toy(tmp_path / "both", "llama", rope_parameters=own, rope_scaling=YARN)
        meant = write_toy(tmp_path / "meant", "llama", rope_parameters=PLAIN | YARN)
        for reference in (meant, both):
            assert_matches(logits_of(both), reference)
        assert "has no effect" not in caplog.text

    def test_and_its_partial_rotation(self, tmp_path):
        own, added = PLAIN | {"partial_rotary_factor": 0.5}, {"rope_type": "default"}
        both = write_other_toy(tmp_path / "both", "phi3", rope_scaling=None)
        expected = logits_of(write_other_toy(tmp_path / "meant", "phi3", rope_scaling=None, rope_theta=5_000_000))
        edit_json(both / "config.json", partial_rotary_factor=None, rope_parameters=own, rope_scaling=added)
        np.testing.assert_array_equal(logits_of(both), expected)

    @pytest.mark.parametrize("added", [{"factor": 8.0}, YARN | {"factor": 8.0}, {"type": "linear", "factor": 2.0}])
    @pytest.mark.parametrize(("family", "own"), [("llama", YARN), ("gemma3_text", {"full_attention": YARN})])
    def test_two_scalings_are_refused(self, family, own, added):
        with pytest.raises(MpkcError, match=r"rope_scaling and rope_parameters\S* describe different scalings"):
            lower_model(toy_config(family, rope_parameters=own, rope_scaling=added))

    @pytest.mark.parametrize(
        ("family", "changes", "warning"),
        [
            (
                "llama",
                {"rope_parameters": PLAIN, "rope_theta": 90},
                "rope_theta is 5000000, so rope_theta, which is 90",
            ),
            ("llama", {"rope_parameters": PLAIN | {"type": "yarn"}}, 'so rope_parameters.type, which is "yarn"'),
            ("llama", {"rope_parameters": PLAIN, "rope_scaling": YARN | {"rope_theta": 90}}, "so rope_parameters."),
            ("llama", {"rope_scaling": YARN, "original_max_position_embeddings": 24}, "so rope_scaling.original_max"),
            ("gpt2", {"n_layer": 3}, "num_hidden_layers is 2, so n_layer, which is 3"),
            ("mixtral", {"intermediate_size": 128, "num_experts": 4, "num_local_experts": 8}, "so num_local_experts"),
            ("llama", {"rope_parameters": PLAIN, "rope_theta": 5e6}, None),
            ("llama", {"rope_scaling": YARN | {"type": "yarn"}, "rope_parameters": None}, None),
        ],
        ids=str,
    )
    def test_the_one_that_has_no_effect_is_named_once(self, family, changes, warning, caplog):
        with caplog.at_level(logging.WARNING, "mpkc"):
            lower_model(toy_config(family, **changes))
        assert [warning in message for message in caplog.messages] == ([True] if warning else [])


class TestQuantization:
    @pytest.mark.parametrize("flags", [(), ("--config-only",)])
    @pytest.mark.parametrize(
        ("name", "fields"),
        [
            ("hf_quant_config.json", {"quantization": {"quant_algo": "W4A16_AWQ"}}),
            ("hf_quant_config.json", {"quant_algo": "MXFP8"}),
            ("quantize_config.json", {"bits": 4, "group_size": 128}),
            ("quant_config.json", {"w_bit": 4, "q_group_size": 128}),
            ("quantization_config.json", {"quant_method": "auto-round"}),
        ],
    )
    def test_a_side_file_is_refused_by_name(self, tmp_path, name, fields, flags):
        (toy(tmp_path) / name).write_text(json.dumps(fields))
        assert_refused(print_key(tmp_path, *flags), 1, name, "not supported")

    @pytest.mark.parametrize("key", ["compression_config", "quantization"])
    def test_another_key_is_refused_by_name(self, tmp_path, key):
        assert_refused(print_key(toy(tmp_path, **{key: {"bits": 4}}), "--config-only"), 1, f"{key} in config.json")

    def test_side_files_that_change_nothing(self, tmp_path):
        plain = toy(tmp_path / "plain")
        (plain / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": null}}')
        gptq = quantize_toy(toy(tmp_path / "twin"), tmp_path / "gptq", "gptq-symmetric-channel")
        (gptq / "quantize_config.json").write_text('{"bits": 4}')
        assert print_key(plain).status == print_key(gptq).status == 0

    def test_weights_of_modelopt_are_named_when_they_are_given_to_an_artifact(self, tmp_path):
        out = build(toy(tmp_path / "twin"), tmp_path / "out")
        model = quantize_toy(tmp_path / "twin", tmp_path / "model", "ct-fp8-tensor")
        edit_json(model / "config.json", quantization_config=None)
        shutil.copy(out / "tokenizer.json", model)
        (model / "hf_quant_config.json").write_text(json.dumps(MODELOPT))
        assert_refused(run(out, "--weights", model), 1, "hf_quant_config.json", "mpkc build")

    @pytest.mark.parametrize("variant", ["ct-fp8-channel", "ct-int4-channel", "gptq-symmetric-channel"])
    def test_a_tensor_that_would_change_a_matrix_is_refused(self, tmp_path, variant):
        file = quantize_toy(toy(tmp_path / "twin"), tmp_path / "model", variant) / "model.safetensors"
        tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
        for part in ("weight_g_idx", "weight_global_scale", "weight_scale_2", "pre_quant_scale", "lora_A.weight"):
            save_file(tensors | {f"{UP}.{part}": zeros(1)}, file)
            assert_refused(print_key(file.parent), 1, f"{UP}.{part}")
        harmless = ("bias", "input_scale", "input_zero_point", "weight_zero_point", "k_scale", "activation_scale")
        save_file(tensors | {f"{UP}.{part}": zeros(1) for part in harmless}, file)
        assert print_key(file.parent).status == 0


def test_an_adapter_beside_the_weights_is_named(tmp_path):
    (toy(tmp_path) / "adapter_config.json").write_text("{}")
    assert "adapter_config.json describes is not applied" in print_key(tmp_path).err


def test_a_key_that_is_written_twice_is_named(tmp_path):
    config = toy(tmp_path, rope_scaling=None) / "config.json"
    config.write_text(config.read_text().replace("{", f'{{"rope_scaling": {json.dumps(YARN)}, "vocab_size": 301, ', 1))
    said = print_key(tmp_path).err
    assert "'rope_scaling' more than once" in said and "vocab_size" not in said


class TestNamedWeights:
    @pytest.mark.parametrize(
        ("shards", "usual", "named"),
        [
            (1, "model.safetensors", "tuned/weights.safetensors"),
            (2, "model.safetensors.index.json", "tuned.safetensors.index.json"),
        ],
    )
    def test_the_named_file_is_built_bundled_and_verified(self, tmp_path, shards, usual, named):
        model, tuned = toy(tmp_path / "model"), toy(tmp_path / "tuned", seed=1, shards=shards)
        (model / named).parent.mkdir(exist_ok=True)
        shutil.copy(tuned / usual, model / named)
        for shard in tuned.glob("model-*"):
            shutil.copy(shard, model)
        edit_json(model / "config.json", transformers_weights=named)
        out = build(model, tmp_path / "out", bundle_weights=True)
        assert answer(out) == answer(out, "--weights", model) == answer(out, "--weights", tuned)
        assert "matches" in succeeds("verify", out, "--device", "cpu", "--tokens", 8).out

    @pytest.mark.parametrize(
        ("named", "message"),
        [("gone.safetensors", "is missing"), ("../x.safetensors", "not a path"), ("m.bin", "must name"), (7, "is 7")],
    )
    def test_a_name_that_cannot_be_followed_is_refused(self, tmp_path, named, message):
        assert_refused(print_key(toy(tmp_path, transformers_weights=named)), 1, "transformers_weights", message)

    def test_a_bundle_without_the_named_file_opens(self, tmp_path):
        toy(tmp_path, transformers_weights="other.safetensors")
        assert list(open_bundle(tmp_path).weight_files()) == ["model.safetensors"]
