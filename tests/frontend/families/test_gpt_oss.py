import json
import shutil

import pytest

from mpkc.frontend import lower_model
from mpkc.oracle import run_reference
from runtime_loader.errors import MpkcError
from tests.frontend.families.contract import Family, assert_graph_matches
from tests.support.devices import ALL_ENTRY_POINTS, EMULATOR, GPU
from tests.support.lively import LivelyToy
from tests.support.quantized.toys import quantize_experts_to_mxfp4
from tests.support.tour_of_entries import assert_tour_matches
from tests.support.toys import toy_config
from tests.support.user import succeeds

YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 16, "truncate": False}
TOUR = [{0: (20, 2, 0)}, {0: (3, 3, 0)}, {0: (1, 1, 0)}, {0: (1, 1, 0)}]


def assert_mxfp4_matches(device, twin, reference_device="cpu", **target):
    """transformers reads the same codes and scales, and dequantizes them itself. Gives the artifact."""
    folder = quantize_experts_to_mxfp4(twin, twin.with_name("mxfp4"))
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"]["dequantize"] = True
    (twin / "config.json").write_text(json.dumps(config))
    (twin / "model.safetensors").unlink()
    (twin / "model.safetensors").hardlink_to(folder / "model.safetensors")

    def reference(folder, tokens, device, origins, *others):
        return run_reference(twin, tokens, device, (), *others)

    with device.load(out := device.build_model(folder, **ALL_ENTRY_POINTS | target)) as engine:
        assert_tour_matches(engine, folder, TOUR, reference_device, reference)
    return out


class TestGptOss(Family):
    toy = LivelyToy(
        toy_config(
            "gpt_oss",
            head_dim=32,
            num_local_experts=6,
            num_experts_per_tok=2,
            sliding_window=9,
            swiglu_limit=1.0,  # So that it clamps a third of the values.
            rope_parameters=YARN,
        ),
        {"sinks": (2, 2)},
    )
    real_widths = toy.changed(
        vocab_size=8001,
        hidden_size=2880,
        intermediate_size=2880,
        num_attention_heads=64,
        num_key_value_heads=8,
        head_dim=64,
        num_local_experts=8,
        num_experts_per_tok=4,
        sliding_window=128,
        max_position_embeddings=131072,
        rope_parameters=None,
    )
    has_own_kernels = True  # No other family's experts have biases.

    def test_mxfp4_weights_match_as_stored_on_two_ranks_and_verify(self, copy):
        out = assert_mxfp4_matches(EMULATOR, copy, sms=2, gpus=2)
        assert ", matches" in succeeds("verify", out, "--device", "cpu", "--tokens", 8).out

    @pytest.mark.gpu
    def test_mxfp4_weights_match_at_real_widths(self, tmp_path):
        try:
            twin = self.real_widths.changed(num_hidden_layers=1).write(tmp_path / "twin", "cuda")
            assert_mxfp4_matches(GPU, twin, "cuda")
        finally:
            shutil.rmtree(tmp_path)

    def test_square_experts_without_biases_in_attention_match(self, tmp_path):
        changes = {"intermediate_size": 96, "attention_bias": False, "swiglu_alpha": 0.5, "rope_parameters": None}
        assert_graph_matches(self.toy.changed(**changes, layer_types=["full_attention", "sliding_attention"]), tmp_path)

    def test_what_is_not_built_is_refused_by_name(self):
        with pytest.raises(MpkcError, match="layer_types"):
            lower_model(self.toy.config | {"layer_types": ["chunked_attention"] * 2})
