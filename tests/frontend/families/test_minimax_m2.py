import json

import pytest

from mpkc.frontend import lower_model
from mpkc.ir import ops
from mpkc.passes.sharding import shard
from mpkc.targets.target import load_target, presets
from runtime_loader.errors import MpkcError
from tests.frontend.families.contract import Family
from tests.support.devices import EMULATOR
from tests.support.lively import LivelyToy
from tests.support.tour_of_entries import ONE_ROW, assert_tour_matches
from tests.support.toys import toy_config


class TestMiniMaxM2(Family):
    toy = LivelyToy(
        toy_config(
            "minimax_m2",
            head_dim=32,
            rotary_dim=16,
            intermediate_size=96,
            num_local_experts=6,
            num_experts_per_tok=2,
            bos_token_id=None,
            eos_token_id=None,
        )
    )
    real_widths = toy.changed(
        vocab_size=8001,
        hidden_size=3072,
        num_attention_heads=48,
        num_key_value_heads=8,
        head_dim=128,
        rotary_dim=64,
        intermediate_size=1536,
        num_local_experts=32,
        num_experts_per_tok=8,
        max_position_embeddings=4096,
    )

    @pytest.mark.parametrize("gpus", [3, 4])
    def test_norms_over_all_heads_match_where_ranks_repeat_heads(self, copy, gpus):
        with EMULATOR.load(EMULATOR.build_model(copy, gpus=gpus, sms=2)) as engine:
            assert_tour_matches(engine, copy, ONE_ROW)

    @pytest.mark.parametrize(
        "change", [{"qk_norm_type": "per_head"}, {"shared_intermediate_size": 64}, {"scoring_func": "softmax"}], ids=str
    )
    def test_what_is_not_built_is_refused_by_name(self, change):
        with pytest.raises(MpkcError, match=next(iter(change))):
            lower_model(self.toy.config | change)


def test_each_of_eight_ranks_has_an_eighth_of_the_heads_and_of_each_expert():
    graph = lower_model(json.loads(presets()["minimax-m2"].read_text())).graph
    graph = shard(graph, load_target("h200").model_copy(update={"gpus": 8}))
    assert [value.shape for value in graph.values if isinstance(value.op, ops.CacheWrite)] == [(1, 128)]
    experts = [weight for value in graph.values for weight in ops.weights_of(value.op) if weight.experts > 1]
    assert [(sorted(weight.shape), weight.encoding.code) for weight in experts] == [([192, 3072], "fp8")] * 3
