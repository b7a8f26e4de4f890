"""Whole models in MXFP4 and NVFP4, ModelOpt's declarations, and layers that are quantized differently."""

import json
import re
import shutil

import numpy as np
import pytest

import mpkc
from mpkc.frontend import lower_model
from mpkc.oracle import run_reference
from mpkc.oracle.copies import dequantized
from runtime_loader.artifact.folder import open_artifact
from runtime_loader.checkpoint import open_checkpoint
from runtime_loader.errors import MpkcError
from runtime_loader.weights.containers import Scheme
from runtime_loader.weights.formats import quantized_formats
from runtime_loader.weights.origins import Origin
from tests.frontend.families import test_gemma3, test_nemotron_h
from tests.kernels.test_experts import PUBLISHED, write_mixture
from tests.support.devices import ALL_ENTRY_POINTS, EMULATOR, GPU, on
from tests.support.other_toys import MIXTURES
from tests.support.quantized.toys import config_of, quantize_experts_to_mxfp4, quantize_toy
from tests.support.tour_of_entries import ONE_ROW, assert_tour_matches
from tests.support.toys import toy_config
from tests.support.user import SMALL, edit_json, succeeds

SIZES = {"hidden_size": 96, "head_dim": 32, "moe_intermediate_size": 160}
SHORT_TOUR = [{0: (20, 1, 0), 1: (3, 0, 0)}, {0: (1, 1, 0), 1: (2, 2, 0)}, *ONE_ROW[:2]]


def assert_twin_matches(engine, twin, tour=SHORT_TOUR, reference_device="cpu"):
    """The twin has the values in BF16, so mpkc's own unpacking has no part in the reference."""

    def reference(folder, tokens, device, origins, *rest):
        return run_reference(folder, tokens, device, (), *rest)

    assert_tour_matches(engine, twin, tour, reference_device, reference)


def assert_verifies(out):
    assert ", matches" in succeeds("verify", out, "--device", "cpu", "--tokens", 8).out


def declare_in_modelopts_file(folder, **settings):
    edit_json(folder / "config.json", quantization_config=None)
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    return folder


def codes_of(model):
    return {origin.name: origin.scheme.code for origin in model.graph.origins if origin.scheme}


@on("emulator", "gpu")
def test_mxfp4_experts_match_on_two_ranks_and_verify(tmp_path, device):
    twin = write_mixture(tmp_path / "twin", "qwen3_moe", True, **SIZES)
    toy = quantize_experts_to_mxfp4(twin, tmp_path / "toy", inputs_first=False)
    with device.load(out := device.build_model(toy, sms=2, gpus=2, **ALL_ENTRY_POINTS)) as engine:
        assert_twin_matches(engine, twin)
    assert_verifies(out)


@on("host", "gpu")
def test_the_device_code_of_nvfp4_matches_in_every_matmul(tmp_path, device):
    twin = write_mixture(tmp_path / "twin", "qwen3_moe", **SIZES, num_hidden_layers=1)
    toy = quantize_toy(twin, tmp_path / "toy", "ct-nvfp4", lambda name: "_proj" in name)
    with device.load(out := device.build_model(toy, sms=2, **ALL_ENTRY_POINTS)) as engine:
        assert_twin_matches(engine, twin)
    with device.load(out, "random") as engine, EMULATOR.load(out, "random") as emulator:
        expected = emulator.logits([5, 6])
        assert np.linalg.norm(engine.logits([5, 6]) - expected) < 0.005 * np.linalg.norm(expected)


@on("emulator", "gpu")
def test_mixed_precision_matches_on_two_ranks_and_verifies(tmp_path, device):
    """As in NVIDIA's Nemotron 3: NVFP4 experts, an FP8 Mamba-2 layer, and one in BF16 before attention."""
    sizes = {"hidden_size": 64, "moe_intermediate_size": 80, "moe_shared_expert_intermediate_size": 48}
    twin = test_nemotron_h.TestNemotronH.toy.changed(hybrid_override_pattern="MEM*", **sizes).write(tmp_path / "twin")
    fp8, nvfp4 = {"quant_algo": "FP8"}, {"quant_algo": "NVFP4", "group_size": 16}
    listed = {
        "backbone.layers.0.mixer.in_proj": fp8,
        "backbone.layers.0.mixer.out_proj": fp8,
        "backbone.layers.1.mixer.experts": nvfp4,
        "backbone.layers.1.mixer.shared_experts.up_proj": fp8,
        "backbone.layers.1.mixer.shared_experts.down_proj": nvfp4,
        "backbone.layers.3.mixer.k_proj": nvfp4,
        "lm_head": nvfp4,
    }

    def variant_of(name):
        return next((f"modelopt-{x['quant_algo'].lower()}" for key, x in listed.items() if name.startswith(key)), None)

    toy = quantize_toy(twin, tmp_path / "toy", "modelopt-fp8", variant_of)
    declare_in_modelopts_file(toy, quant_algo="MIXED_PRECISION", quantized_layers=listed)
    with device.load(out := device.build_model(toy, sms=2, gpus=2, **ALL_ENTRY_POINTS)) as engine:
        assert_twin_matches(engine, twin)
    assert_verifies(out)


def test_a_text_tower_with_wildcards_is_bundled_with_modelopts_file(tmp_path, quick_builds):
    """Its exclusions have the prefix that transformers has in memory, and its tensors another."""
    sizes = {"hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": 3}
    twin = test_gemma3.TestGemma3.toy.changed(**sizes).write(tmp_path / "twin")
    is_chosen = re.compile(r"language_model.*layers\.(\d\.mlp|[02]\.self_attn)").match
    toy = quantize_toy(twin, tmp_path / "toy", "modelopt-nvfp4", is_chosen)
    excluded = ["lm_head", "model.language_model.layers.1.self_attn*", "model.vision_tower*"]
    declare_in_modelopts_file(toy, quant_algo="NVFP4", kv_cache_quant_algo="FP8", exclude_modules=excluded)
    succeeds("build", toy, "-o", tmp_path / "out", *SMALL, "--max-batch", 1, "--bundle-weights")
    shutil.rmtree(toy)
    with EMULATOR.load(tmp_path / "out") as engine:
        assert_twin_matches(engine, twin, ONE_ROW * 2)
    attention, mlp = 64 * 32 * (4 + 2 + 2 + 4), 3 * 64 * 80
    floor = (2 * attention + 3 * mlp) * (1 / 2 + 1 / 16) + 2 * (attention + 301 * 64)
    assert open_artifact(tmp_path / "out").manifest.kernel.weight_bytes_per_step == floor


def test_compressed_tensors_gives_each_module_the_group_that_names_it_best():
    (fp8,), (nvfp4,) = (config_of(variant)["config_groups"].values() for variant in ("ct-fp8-channel", "ct-nvfp4"))
    groups = {"a": nvfp4, "b": fp8 | {"targets": ["re:.*self_attn", "model.layers.1.mlp.up_proj"]}}
    section = config_of("ct-nvfp4") | {"format": "mixed-precision", "config_groups": groups}
    codes = codes_of(lower_model(toy_config("llama", quantization_config=section)))
    modules = "0.self_attn.q_proj", "0.mlp.up_proj", "1.mlp.up_proj", "1.mlp.down_proj"
    assert [codes[f"model.layers.{module}.weight"] for module in modules] == ["fp8", "nvfp4", "fp8", "nvfp4"]


def test_layers_and_experts_that_differ_too_much_are_refused():
    def excluding(*names):
        return {"quantization_config": config_of("modelopt-fp8") | {"ignore": list(names)}}

    with pytest.raises(MpkcError, match=r"experts\.0\..* and .*experts\.34\..* differently"):
        lower_model(MIXTURES["qwen3_moe"] | excluding("*.experts.0"))
    names = [f"*.{layer}.*.{name}_proj" for layer in range(13) for bit, name in enumerate("qkvo") if layer >> bit & 1]
    with pytest.raises(MpkcError, match="13 kinds of layer, and the limit is 12"):
        lower_model(toy_config("llama", num_hidden_layers=13) | excluding(*names))


def test_config_json_decides_where_both_places_declare(tmp_path):
    declared = {"quant_algo": "FP8", "exclude_modules": ["*.mlp"]}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": declared}))
    config = toy_config("llama", quantization_config=config_of("modelopt-nvfp4"))
    (tmp_path / "config.json").write_text(json.dumps(config))
    codes = codes_of(lower_model(open_checkpoint(tmp_path).config()))
    assert set(codes.values()) == {"nvfp4"} and all("self_attn" in name for name in codes)


@pytest.mark.parametrize("code", ["mxfp4", "nvfp4"])
def test_random_weights_keep_their_size(code):
    scheme = Scheme(code, "floats", quantized_formats()[code].default_group)
    plain, coded = (Origin("w", (8, 2880), (), 0, each).values(None).astype(np.float32) for each in (None, scheme))
    assert 0.05 < np.linalg.norm(coded - plain) / np.linalg.norm(plain) < 0.13


def test_quantize_leaves_narrow_gates_as_they_are():
    config = toy_config("qwen3_5_text", hidden_size=2880, intermediate_size=704, num_hidden_layers=1)
    quantized = {name.split(".")[-2] for name in codes_of(lower_model(config, "int4"))}
    assert quantized == {"in_proj_qkv", "in_proj_z", "out_proj", "gate_proj", "up_proj", "down_proj"}


@pytest.mark.skipif(not PUBLISHED.exists(), reason="the published configs are not beside the repository")
@pytest.mark.parametrize(
    ("model", "count"), [("Gemma-4-31B-IT-NVFP4", 60 * 3), ("Qwen3-235B-A22B-NVFP4", 94 * (4 + 3 * 128))]
)
def test_a_published_config_quantizes_what_its_checkpoint_does(model, count):
    assert list(codes_of(lower_model(open_checkpoint(PUBLISHED / model).config())).values()) == ["nvfp4"] * count


@pytest.mark.gpu
@pytest.mark.parametrize(("code", "width"), [("mxfp4", 2880), ("nvfp4", 1856), ("int4", 704), ("fp8", 1856)])
def test_real_widths_match_on_the_gpu(tmp_path, code, width):
    sizes = {"hidden_size": 2880, "head_dim": 64, "moe_intermediate_size": width, "num_experts": 4}
    toy = write_mixture(tmp_path / "toy", "qwen3_moe", True, **sizes, num_hidden_layers=1)
    out = mpkc.build(toy, tmp_path / "out", quantize=code)
    with GPU.load(out) as engine, dequantized(toy, open_artifact(out).manifest.kernel.origins()) as twin:
        assert_twin_matches(engine, twin, reference_device="cuda")
