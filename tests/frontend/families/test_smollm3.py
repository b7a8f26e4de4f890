import pytest

from mpkc.frontend import lower_model
from runtime_loader.errors import MpkcError
from tests.frontend.families.contract import Family, assert_graph_matches
from tests.support.lively import LivelyToy
from tests.support.toys import toy_config


class TestSmolLm3(Family):
    toy = LivelyToy(toy_config("smollm3", no_rope_layer_interval=2, pad_token_id=0))
    real_widths = toy.changed(
        vocab_size=8001,
        hidden_size=2048,
        intermediate_size=11008,
        num_attention_heads=16,
        num_key_value_heads=4,
        max_position_embeddings=4096,
    )

    def test_listed_layers_go_without_rope_and_slide(self, tmp_path):
        yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
        changes = {"use_sliding_window": True, "sliding_window": 7, "attention_bias": True, "mlp_bias": True}
        assert_graph_matches(self.toy.changed(no_rope_layers=[0, 1], rope_scaling=yarn, **changes), tmp_path)

    def test_a_short_list_is_refused(self):
        with pytest.raises(MpkcError, match=r"no_rope_layers\.1 is null or missing"):
            lower_model(self.toy.changed(no_rope_layers=[1]).config)
