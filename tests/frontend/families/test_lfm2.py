import json

import pytest

from mpkc.frontend import lower_model
from runtime_loader.artifact.settings import check_settings
from runtime_loader.errors import MpkcError
from tests.frontend.families.contract import Family, assert_graph_matches
from tests.support.lively import LivelyToy
from tests.support.toys import toy_config


class TestLfm2(Family):
    toy = LivelyToy(toy_config("lfm2", layer_types=["conv", "full_attention"], block_multiple_of=32))
    real_widths = toy.changed(
        vocab_size=8001,
        hidden_size=2048,
        intermediate_size=12288,
        block_multiple_of=256,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=4096,
    )

    def test_the_first_releases_keys_mean_the_same(self, tmp_path):
        old = {"full_attn_idxs": [0], "block_ff_dim": 100, "block_ffn_dim_multiplier": 1.5, "tie_embedding": False}
        toy = self.toy.changed(layer_types=None, block_multiple_of=8, **old)
        assert_graph_matches(toy, tmp_path)
        model, saved = lower_model(toy.config), json.loads((tmp_path / "config.json").read_text())
        assert model.graph.structure == lower_model(saved).graph.structure
        check_settings(model.settings, saved)

    @pytest.mark.parametrize(
        ("changes", "message"),
        [
            ({"layer_types": ["conv", "mamba"]}, 'layer_types has "mamba".*conv, full_attention'),
            ({"layer_types": ["conv"]}, "layer_types.*a list of 2 names"),
            ({"conv_L_cache": 99}, "conv_L_cache is 99"),
            ({"block_ffn_dim_multiplier": 0}, "block_auto_adjust_ff_dim makes the MLP 0 wide"),
        ],
    )
    def test_refusals(self, changes, message):
        with pytest.raises(MpkcError, match=message):
            lower_model(self.toy.changed(**changes).config)
