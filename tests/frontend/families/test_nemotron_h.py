import json

import pytest

from mpkc.frontend import lower_model
from runtime_loader.artifact.settings import check_settings
from runtime_loader.errors import MpkcError
from tests.frontend.families.contract import Family, assert_graph_matches
from tests.support.lively import LivelyToy
from tests.support.toys import ABSENT, toy_config

CONFIG = toy_config(
    "nemotron_h",
    num_hidden_layers=ABSENT,
    hybrid_override_pattern="ME*",
    head_dim=32,
    mamba_num_heads=6,
    mamba_head_dim=16,
    n_groups=2,
    ssm_state_size=48,
    n_routed_experts=6,
    moe_intermediate_size=40,
    moe_shared_expert_intermediate_size=56,
    routed_scaling_factor=2.5,
)
# Some heads remember for hundreds of positions, and others for a few. Squares would make the experts drown the rest.
DISTRIBUTIONS = {"A_log": (-2.5, 1.5), "mixer.experts.down_proj": (0, 0.02)}


class TestNemotronH(Family):
    toy = LivelyToy(CONFIG, DISTRIBUTIONS)
    real_widths = toy.changed(
        vocab_size=8001,
        max_position_embeddings=4096,
        hidden_size=2688,
        num_attention_heads=32,
        head_dim=128,
        mamba_num_heads=64,
        mamba_head_dim=64,
        n_groups=8,
        ssm_state_size=128,
        n_routed_experts=32,
        num_experts_per_tok=6,
        moe_intermediate_size=1856,
        moe_shared_expert_intermediate_size=3712,
    )
    has_own_kernels = True

    @pytest.mark.parametrize(
        "changes",
        [
            {"hybrid_override_pattern": "M-E", "moe_latent_size": 48, "mlp_bias": True, "use_bias": True},
            {"mamba_n_groups": 3, "mamba_d_conv": 3, "mamba_conv_bias": False, "mamba_dt_limit": [0.5, 0.9]},
            {"time_step_limit": [0.0, float("inf")], "n_group": 3, "topk_group": 2, "norm_topk_prob": False},
        ],
        ids=["latent experts and biases", "the first keys", "groups"],
    )
    def test_variants_match_and_mean_what_transformers_saves(self, tmp_path, changes):
        toy = self.toy.changed(**changes)
        assert_graph_matches(toy, tmp_path)
        check_settings(lower_model(toy.config).settings, json.loads((tmp_path / "config.json").read_text()))

    @pytest.mark.parametrize(
        ("changes", "message"),
        [
            ({"hybrid_override_pattern": "MX"}, 'has "X", which is not supported'),
            ({"hybrid_override_pattern": "M" * 2000}, "2000 layers. The limit is 1024"),
            ({"n_groups": 4}, "mamba_num_heads is 6. It must be a multiple of n_groups, 4"),
            ({"sliding_window": 64}, "sliding_window is 64"),
        ],
    )
    def test_refusals(self, changes, message):
        with pytest.raises(MpkcError, match=message):
            lower_model(self.toy.changed(**changes).config)
