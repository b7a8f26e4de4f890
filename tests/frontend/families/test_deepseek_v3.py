import json

import pytest

from mpkc.frontend import lower_model
from mpkc.ir import ops
from mpkc.oracle import run_reference
from mpkc.passes.sharding import shard
from mpkc.targets.target import load_target, presets
from runtime_loader.errors import MpkcError
from tests.frontend.families.contract import Family, assert_graph_matches
from tests.support.devices import EMULATOR
from tests.support.lively import LivelyToy
from tests.support.quantized.toys import quantize_toy
from tests.support.tour_of_entries import ONE_ROW, assert_tour_matches
from tests.support.toys import toy_config
from tests.support.user import succeeds

YARN = {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64, "mscale": 0.7, "mscale_all_dim": 1.3}
TOY = LivelyToy(
    toy_config(
        "deepseek_v3",
        num_attention_heads=3,
        num_key_value_heads=3,
        q_lora_rank=40,
        kv_lora_rank=136,
        qk_nope_head_dim=24,
        qk_rope_head_dim=16,
        v_head_dim=32,
        first_k_dense_replace=1,
        moe_intermediate_size=32,
        n_routed_experts=8,
        num_experts_per_tok=2,
        n_group=4,
        topk_group=2,
        n_shared_experts=2,
        rope_scaling=YARN,
        bos_token_id=None,
        eos_token_id=None,
    )
)


class TestDeepseekV3(Family):
    toy = TOY
    real_widths = toy.changed(
        vocab_size=8001,
        hidden_size=7168,
        intermediate_size=2304,
        num_attention_heads=16,  # those of one of 8 ranks, as is the dense MLP's width
        num_key_value_heads=16,
        q_lora_rank=1536,
        kv_lora_rank=512,
        qk_nope_head_dim=128,
        qk_rope_head_dim=64,
        v_head_dim=128,
        moe_intermediate_size=256,
        n_routed_experts=64,
        num_experts_per_tok=8,
        n_group=8,
        topk_group=4,
        n_shared_experts=1,
        max_position_embeddings=4096,
    )

    @pytest.mark.parametrize(
        "change",
        [
            {"q_lora_rank": None, "rope_interleave": False, "first_k_dense_replace": 0},
            {"attention_bias": True, "rope_scaling": None, "norm_topk_prob": False, "rms_norm_eps": 0.1},
        ],
        ids=["no query latent", "biases"],
    )
    def test_other_settings_match(self, tmp_path, change):
        assert_graph_matches(self.toy.changed(**change), tmp_path, 20)

    def test_an_fp8_checkpoint_matches_its_values_with_a_head_on_each_rank(self, copy, tmp_path):
        """A block of scales spans several heads of `kv_b_proj` here, as it does in GLM-4.7-Flash."""
        is_chosen = lambda name: ".layers." in name and not name.endswith("gate.weight")  # noqa: E731
        out = EMULATOR.build_model(quantize_toy(copy, tmp_path / "fp8", "fp8-block", is_chosen), gpus=3, sms=2)
        with EMULATOR.load(out) as engine:
            assert_tour_matches(engine, copy, ONE_ROW, reference=_of_plain_weights)
        assert ", matches" in succeeds("verify", out, "--device", "cpu", "--tokens", 8).out

    @pytest.mark.parametrize(
        "change",
        [
            {"index_topk": 2048},
            {"scoring_func": "softmax"},
            {"topk_method": "greedy"},
            {"moe_layer_freq": 2},
            {"sliding_window": 128},
            {"num_key_value_heads": 1},
            {"head_dim": 40},
            {"kv_lora_rank": 1024},
            {"v_head_dim": 20},
            {"qk_rope_head_dim": 15},
            {"partial_rotary_factor": 0.5},
        ],
        ids=str,
    )
    def test_what_is_not_built_is_refused_by_name(self, change):
        with pytest.raises(MpkcError, match=next(iter(change))):
            lower_model(self.toy.config | change)


def _of_plain_weights(folder, tokens, device, origins, *others):
    return run_reference(folder, tokens, device, (), *others)


def test_each_of_eight_ranks_has_an_eighth_of_the_heads_and_the_whole_latent():
    graph = lower_model(json.loads(presets()["deepseek-v3"].read_text())).graph
    graph = shard(graph, load_target("h200").model_copy(update={"gpus": 8}))
    assert [value.shape for value in graph.values if isinstance(value.op, ops.CacheWrite)] == [(1, 576)] * 2
    by_head = [x.op for x in graph.values if isinstance(x.op, ops.MatMul) and x.op.heads > 1]
    assert [(op.heads, op.weights[0].shape) for op in by_head] == [(16, (16 * 512, 128)), (16, (16 * 128, 512))] * 2
