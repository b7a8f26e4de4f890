import pytest

from mpkc.frontend import lower_model
from mpkc.frontend.kv_cache import with_cache_dtype
from runtime_loader.errors import MpkcError
from tests.frontend.families.contract import Family, assert_graph_matches
from tests.support.devices import EMULATOR, read_model, write_model_artifact
from tests.support.lively import LivelyToy
from tests.support.tour_of_entries import ONE_ROW, assert_tour_matches
from tests.support.toys import toy_config


class TestGlm4MoeLite(Family):
    toy = LivelyToy(
        toy_config(
            "glm4_moe_lite",
            num_attention_heads=2,
            num_key_value_heads=2,
            q_lora_rank=32,
            kv_lora_rank=32,
            qk_nope_head_dim=24,
            qk_rope_head_dim=8,
            v_head_dim=32,
            mlp_layer_types=["sparse", "sparse"],
            moe_intermediate_size=32,
            n_routed_experts=4,
            num_experts_per_tok=2,
            bos_token_id=None,
            eos_token_id=None,
        )
    )
    real_widths = LivelyToy(
        {
            "model_type": "glm4_moe_lite",
            "vocab_size": 8001,
            "num_hidden_layers": 3,
            "n_routed_experts": 16,
            "max_position_embeddings": 4096,
            "eos_token_id": None,
        }
    )

    def test_the_first_layer_is_dense_unless_they_are_listed(self, tmp_path):
        assert_graph_matches(self.toy.changed(mlp_layer_types=None), tmp_path, 20)
        with pytest.raises(MpkcError, match="first_k_dense_replace"):
            lower_model(self.toy.config | {"mlp_layer_types": None, "first_k_dense_replace": 2})

    def test_a_latent_in_fp8_matches(self, copy):
        model = read_model(copy)
        compiled = EMULATOR.compile(with_cache_dtype(model.graph, "fp8"), EMULATOR.target(sms=1))
        with EMULATOR.load(write_model_artifact(copy, model, compiled)) as engine:
            assert_tour_matches(engine, copy, ONE_ROW * 3)
