"""The text models of Qwen2.5-VL and Qwen3-VL."""

import json

import pytest
from safetensors.torch import load_file, save_file

from mpkc.frontend import lower_model
from runtime_loader.artifact.settings import check_settings
from tests.frontend.families.contract import Family, assert_folder_matches
from tests.support.lively import LivelyToy
from tests.support.toys import toy_config

VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 8, "patch_size": 2}
WIDE = {"vocab_size": 8001, "head_dim": 128, "max_position_embeddings": 4096}


def wrapped(model_type, **text):
    config = {"model_type": model_type, "text_config": toy_config(f"{model_type}_text", **text)}
    return LivelyToy(config | {"vision_config": VISION}, model_class="AutoModelForImageTextToText")


def mrope(*sections):
    return {"rope_type": "default", "mrope_section": list(sections)}


class TestQwen25Vl(Family):
    toy = wrapped("qwen2_5_vl", rope_scaling=mrope(4, 4, 4))
    real_widths = toy.changed(
        **WIDE,
        hidden_size=3584,
        intermediate_size=18944,
        num_attention_heads=28,
        num_key_value_heads=4,
        rope_scaling=mrope(16, 24, 24),
    )

    def test_the_published_flat_config_means_the_same(self, copy):
        nested = json.loads((copy / "config.json").read_text())
        flat = toy_config("qwen2_5_vl", rope_scaling={"type": "mrope", "mrope_section": [4] * 3}, vision_config=VISION)
        (copy / "config.json").write_text(json.dumps(flat))
        assert_folder_matches(copy)
        check_settings(lower_model(flat).settings, nested)
        check_settings(lower_model(nested).settings, flat)

    @pytest.mark.parametrize(("outer", "inner"), [(True, False), (False, True), (False, False)])
    def test_either_key_ties_the_head(self, outer, inner):
        config = self.toy.changed(tie_word_embeddings=inner).config | {"tie_word_embeddings": outer}
        assert bool(lower_model(config).tied) == (outer or inner)


class TestQwen3Vl(Family):
    toy = wrapped("qwen3_vl", head_dim=32, rope_scaling=mrope(6, 5, 5))
    real_widths = toy.changed(
        **WIDE,
        hidden_size=4096,
        intermediate_size=12288,
        num_attention_heads=32,
        num_key_value_heads=8,
        rope_scaling=mrope(24, 20, 20),
    )


class TestQwen3VlMoe(Family):
    toy = wrapped(
        "qwen3_vl_moe", rope_scaling=mrope(4, 4, 4), moe_intermediate_size=32, num_experts=6, num_experts_per_tok=2
    )
    real_widths = toy.changed(
        **WIDE,
        hidden_size=2048,
        num_attention_heads=32,
        num_key_value_heads=4,
        moe_intermediate_size=768,
        num_experts=128,
        num_experts_per_tok=8,
        rope_scaling=mrope(24, 20, 20),
    )

    def test_experts_may_lie_either_way(self, copy):
        tensors = load_file(copy / "model.safetensors")
        turned = {name: tensor.mT.contiguous() for name, tensor in tensors.items() if ".experts." in name}
        assert len(turned) == 4
        save_file(tensors | turned, copy / "model.safetensors", {"format": "pt"})
        assert_folder_matches(copy)
