import json

import pytest

from mpkc.frontend import lower_model
from runtime_loader.artifact.folder import open_artifact
from runtime_loader.artifact.settings import check_settings
from runtime_loader.errors import MpkcError
from tests.frontend.families.contract import Family, assert_graph_matches
from tests.frontend.families.test_qwen_vl import VISION
from tests.support.lively import LivelyToy
from tests.support.toys import toy_config

HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 32,
    "linear_num_value_heads": 4,
    "linear_value_head_dim": 48,
}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
WIDE = {
    "vocab_size": 8001,
    "max_position_embeddings": 4096,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
# Some heads remember for hundreds of positions, and others for a few.
DISTRIBUTIONS = {"A_log": (-2.5, 1.5), "linear_attn.norm.weight": (1, 0.25), "norm.weight": (0, 0.25)}


def wrapped(model_type, **text):
    config = {"model_type": model_type, "text_config": toy_config(f"{model_type}_text", **HYBRID | text)}
    return LivelyToy(config | {"vision_config": VISION}, DISTRIBUTIONS, "AutoModelForImageTextToText")


class TestQwen35(Family):
    toy = wrapped("qwen3_5")
    real_widths = toy.changed(
        **WIDE,
        hidden_size=5120,
        intermediate_size=17408,
        num_attention_heads=24,
        num_key_value_heads=4,
        linear_num_value_heads=48,
    )
    has_own_kernels = True

    @pytest.mark.parametrize("experts", [{}, EXPERTS], ids=["dense", "experts"])
    def test_the_text_model_alone_with_an_interval_for_its_layers(self, tmp_path, experts):
        settings = {"layer_types": None, "full_attention_interval": 3, "num_hidden_layers": 4, "attention_bias": True}
        config = toy_config("qwen3_5_moe_text" if experts else "qwen3_5_text", **HYBRID | settings | experts)
        assert_graph_matches(LivelyToy(config, DISTRIBUTIONS), tmp_path)
        check_settings(lower_model(config).settings, json.loads((tmp_path / "config.json").read_text()))

    def test_the_floor_counts_the_recurrent_state(self, emulated):
        convolution, matrices = 3 * (2 * 2 * 32 + 4 * 48), 4 * 48 * 32
        assert open_artifact(emulated).manifest.kernel.cache_bytes(10) == 4 * (convolution + matrices) + 10 * 2 * 64 * 2

    @pytest.mark.parametrize(
        ("changes", "message"),
        [
            ({"attn_output_gate": False}, "text_config.attn_output_gate is false"),
            ({"layer_types": ["linear_attention", "indexed_attention"]}, 'layer_types has "indexed_attention"'),
            ({"linear_key_head_dim": 24}, "linear_key_head_dim is 24. It must be a multiple of 16"),
            ({"linear_value_head_dim": 256}, "linear_value_head_dim is 256.*limit of 128"),
            ({"linear_num_value_heads": 3}, "linear_num_value_heads is 3.*multiple of linear_num_key_heads, 2"),
        ],
    )
    def test_refusals(self, changes, message):
        with pytest.raises(MpkcError, match=message):
            lower_model(self.toy.changed(**changes).config)


class TestQwen35Moe(Family):
    toy = wrapped("qwen3_5_moe", **EXPERTS, shared_expert_intermediate_size=48)
    real_widths = toy.changed(
        **WIDE,
        hidden_size=2048,
        num_attention_heads=16,
        linear_num_value_heads=32,
        num_experts=256,
        num_experts_per_tok=8,
        moe_intermediate_size=512,
        shared_expert_intermediate_size=512,
    )
