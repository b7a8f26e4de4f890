import json
from dataclasses import replace

import pytest

from mpkc.frontend import lower_model
from mpkc.passes import lower_to_stages
from mpkc.targets.target import load_target, presets
from runtime_loader.artifact.settings import check_settings
from runtime_loader.errors import MpkcError
from tests.frontend.families.contract import Family, assert_folder_matches, assert_graph_matches
from tests.support.lively import LivelyToy
from tests.support.toys import toy_config
from tests.support.user import edit_json

SLIDING, FULL = "sliding_attention", "full_attention"
DENSE = toy_config(
    "gemma4_text",
    num_hidden_layers=2,
    head_dim=16,
    global_head_dim=32,
    num_global_key_value_heads=1,
    attention_k_eq_v=True,
    sliding_window=9,
    hidden_size_per_layer_input=0,
    final_logit_softcapping=3.0,
    use_bidirectional_attention="vision",
)
EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 24}
SHARING = {
    "num_hidden_layers": 5,
    "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 12,
    "vocab_size_per_layer_input": DENSE["vocab_size"],
}
# Scores have no scale but that of these norms, and a scalar near 1 would hide its absence.
DISTRIBUTIONS = {"q_norm.weight": (0.4, 0.1), "layer_scalar": (0.6, 0.1)}


def wrapped(text, model_type="gemma4"):
    return LivelyToy({"model_type": model_type, "text_config": text}, DISTRIBUTIONS, "AutoModelForImageTextToText")


def cut(preset, **changes):
    """A published size with a sliding layer and a full one."""
    text = json.loads(presets()[preset].read_text())["text_config"]
    small = {"vocab_size": 8001, "vocab_size_per_layer_input": 8001, "max_position_embeddings": 4096}
    toy = wrapped(text | small | {"num_hidden_layers": 2} | changes)
    return replace(toy, distributions=DISTRIBUTIONS | {"q_norm.weight": (0.1, 0.025)})


class TestGemma4(Family):
    toy = wrapped(DENSE | EXPERTS | SHARING)
    """No published size has all of these at once."""
    real_widths = cut("gemma-4-31b")


class TestGemma4WithExperts:
    real_widths = cut("gemma-4-26b-a4b", num_experts=32)
    test_real_widths_match_on_the_gpu = Family.test_real_widths_match_on_the_gpu


class TestGemma4WithSharedCaches:
    real_widths = cut("gemma-4-e4b", num_hidden_layers=4, layer_types=[SLIDING, FULL] * 2, num_kv_shared_layers=2)
    test_real_widths_match_on_the_gpu = Family.test_real_widths_match_on_the_gpu


@pytest.mark.parametrize(
    "toy",
    [
        LivelyToy(DENSE | {"tie_word_embeddings": False, "attention_bias": True}, DISTRIBUTIONS),
        wrapped(DENSE | SHARING | {"attention_k_eq_v": False, "use_double_wide_mlp": False}),
        wrapped(DENSE | EXPERTS | SHARING | {"model_type": "gemma4_unified_text"}, "gemma4_unified"),
    ],
    ids=["text", "values of their own", "unified"],
)
def test_the_graph_matches(toy, tmp_path):
    assert_graph_matches(toy, tmp_path)


@pytest.mark.parametrize("keys_are_values", [True, False])
def test_older_files_give_the_sizes_of_full_layers_in_keys_of_their_own(tmp_path, keys_are_values):
    toy = wrapped(DENSE | {"num_hidden_layers": 12, "attention_k_eq_v": keys_are_values})
    saved = json.loads((toy.write(tmp_path) / "config.json").read_text())
    assert set(saved["text_config"]["per_layer_config"]) == {"05", "11"}
    older = saved | {"text_config": saved["text_config"] | toy.config["text_config"]}
    del older["text_config"]["per_layer_config"]
    edit_json(tmp_path / "config.json", **older)
    assert_folder_matches(tmp_path, 12)
    check_settings(lower_model(saved).settings, older)
    check_settings(lower_model(older).settings, saved)


@pytest.mark.parametrize(
    "change",
    [
        {"use_bidirectional_attention": "all"},
        {"num_kv_shared_layers": 3},
        {"vocab_size_per_layer_input": 7},
        {"global_head_dim": 1024},
        {"global_head_dim": 31},
        {"num_global_key_value_heads": 3},
        {"rope_scaling": {"rope_type": "linear", "factor": 2}},
        {"per_layer_config": {"2": {"sliding_window": 4}}},
        {"per_layer_config": {"2": {"head_dim": 64}}},
        {"per_layer_config": {"5": {"head_dim": 64}}},
        {"per_layer_config": [2]},
        {"num_experts": None},
    ],
    ids=str,
)
def test_what_is_not_built_is_refused_by_name(change):
    with pytest.raises(MpkcError, match=f"text_config.{next(iter(change))}"):
        lower_model(TestGemma4.toy.changed(**change).config)


def test_each_body_stacks_its_matmuls_and_runs_its_dense_mlp_while_experts_are_chosen():
    graph = lower_model(json.loads(presets()["gemma-4-26b-a4b"].read_text())).graph
    stages = lower_to_stages(graph, load_target("h100")).stages
    mlp = ["gate_proj+up_proj", "down_proj"]
    for layer, projections in ((0, "q_proj+k_proj+v_proj"), (5, "q_proj+k_proj")):
        names = [stage.name for stage in stages if layer in stage.layers]
        assert names == [projections, "attention", "merge", "o_proj", "router", "route", *mlp, *mlp, "sum", "map"]
