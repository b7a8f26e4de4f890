"""Recorded settings accept another spelling of a model and refuse another model."""

import pytest
from pydantic import TypeAdapter

from mpkc.frontend import lower_model
from runtime_loader.artifact.settings import Setting, check_settings
from runtime_loader.errors import MpkcError
from tests.support.toys import ABSENT, toy_config

YARN = {"rope_type": "yarn", "factor": 4.0}
YARN_FROM_128 = YARN | {"original_max_position_embeddings": 128}
SLIDING = {"use_sliding_window": True, "sliding_window": 64, "max_window_layers": 1}
LONGER = {"max_position_embeddings": 1024}


def bind(family, built, other):
    """Checks `other` against settings that have been through JSON, as those in a manifest have."""
    adapter = TypeAdapter(tuple[Setting, ...])
    settings = lower_model(toy_config(family, **built)).settings
    stored = adapter.validate_json(adapter.dump_json(settings))
    assert stored == settings
    check_settings(stored, toy_config(family, **other))


SAME = [
    ("llama", {}, {"dtype": "float16", "eos_token_id": [7], "_name_or_path": "x", "transformers_version": "4.40"}),
    ("llama", {}, {"rope_theta": 10000, "rms_norm_eps": 1e-6, "head_dim": 24, "mlp_bias": False}),
    ("llama", {}, {"rope_parameters": {"rope_type": "default", "rope_theta": 10000.0}, "rope_scaling": None}),
    ("llama", {}, {"head_dim": None, "quantization_config": None, "partial_rotary_factor": 1.0}),
    ("llama", {}, LONGER),
    ("llama", {}, {"hidden_act": "swish"}),
    ("llama", {"hidden_act": "gelu_new"}, {"hidden_act": "gelu_pytorch_tanh"}),
    ("llama", {"num_key_value_heads": 4}, {"num_key_value_heads": ABSENT}),
    ("qwen2", {"num_key_value_heads": 4}, {"num_key_value_heads": None}),
    (
        "llama",
        {"rope_scaling": {"type": "linear", "factor": 2}},
        {"rope_scaling": {"type": "linear", "factor": 2.0}} | LONGER,
    ),
    (
        "qwen3",
        {"rope_scaling": YARN, "rope_theta": 500},
        {"rope_parameters": {"full_attention": YARN | {"rope_theta": 500}}},
    ),
    (
        "qwen3",
        {"rope_scaling": YARN},
        {"rope_scaling": YARN | {"original_max_position_embeddings": 512, "beta_fast": 32}},
    ),
    ("qwen3", {"rope_scaling": YARN_FROM_128}, {"rope_scaling": YARN_FROM_128} | LONGER),
    ("qwen2", {}, {"sliding_window": 64, "use_sliding_window": False, "max_window_layers": 0}),
    ("qwen2", {}, SLIDING | {"max_window_layers": 2}),
    ("qwen2", {}, SLIDING | {"layer_types": ["full_attention"] * 2}),
    ("qwen2", SLIDING, SLIDING | {"layer_types": ["full_attention", "sliding_attention"]}),
    ("mistral", {}, {"sliding_window": 512}),
    ("gemma3_text", {"sliding_window_pattern": 2}, {"layer_types": ["sliding_attention", "full_attention"]}),
    ("gemma3_text", {"rope_local_base_freq": 500}, {"rope_parameters": {"sliding_attention": {"rope_theta": 500}}}),
]
DIFFERENT = [
    ("llama", {}, {"model_type": "qwen2"}, "model_type"),
    ("llama", {}, {"num_hidden_layers": 3}, "num_hidden_layers"),
    ("llama", {}, {"rms_norm_eps": 1e-5}, "rms_norm_eps"),
    ("llama", {}, {"rope_theta": 500}, "rope_theta"),
    ("llama", {}, {"hidden_act": "gelu"}, "hidden_act"),
    ("llama", {}, {"tie_word_embeddings": True}, "tie_word_embeddings"),
    ("llama", {}, {"attention_bias": True}, "attention_bias"),
    ("llama", {}, {"rope_scaling": YARN}, "rope_type"),
    ("llama", {"rope_scaling": YARN}, {"rope_scaling": YARN} | LONGER, "original_max_position_embeddings"),
    ("llama", {"rope_scaling": YARN}, {"rope_scaling": YARN | {"attention_factor": 1.0}}, "attention_factor"),
    ("qwen2", {}, SLIDING, "sliding_window"),
    ("mistral", {}, {"sliding_window": 64}, "sliding_window"),
    ("qwen2", SLIDING, SLIDING | {"max_window_layers": 0}, "layer_types.0"),
    ("gemma3_text", {}, {"sliding_window_pattern": 2}, "layer_types.1"),
    ("gemma3_text", {}, {"rope_local_base_freq": 500}, "sliding_attention.rope_theta"),
    ("gemma2", {}, {"attn_logit_softcapping": None}, "attn_logit_softcapping"),
    ("gpt2", {}, {"scale_attn_weights": False}, "scale_attn_weights"),
]


@pytest.mark.parametrize(("family", "first", "second"), SAME, ids=str)
def test_another_spelling_is_accepted(family, first, second):
    bind(family, first, second)
    bind(family, second, first)


@pytest.mark.parametrize(("family", "first", "second", "name"), DIFFERENT, ids=str)
def test_another_model_is_refused(family, first, second, name):
    for built, other in [(first, second), (second, first)]:
        with pytest.raises(MpkcError, match=name):
            bind(family, built, other)


@pytest.mark.parametrize(
    "feature",
    [
        {"quantization_config": {"quant_method": "awq"}},
        {"partial_rotary_factor": 0.5},
        {"layer_types": ["full_attention", "linear_attention"]},
        {"is_causal": False},
        {"rope_scaling": "yarn"},
    ],
    ids=str,
)
def test_a_feature_that_no_build_has_is_refused(feature):
    with pytest.raises(MpkcError, match=next(iter(feature))):
        bind("qwen3", {}, feature)


def test_a_length_that_implies_the_yarn_factor_counts():
    implied = {"rope_scaling": YARN_FROM_128 | {"factor": None}}
    bind("llama", implied, {"rope_scaling": YARN_FROM_128})
    with pytest.raises(MpkcError, match="max_position_embeddings"):
        bind("llama", implied, implied | LONGER)


def test_a_refusal_gives_both_values():
    with pytest.raises(MpkcError, match=r"rms_norm_eps is 1e-05 .* built with 1e-06. Run `mpkc build`"):
        bind("llama", {}, {"rms_norm_eps": 1e-5})
