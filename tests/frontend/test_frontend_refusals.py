"""A config that cannot be built exactly is refused by name, and never with a traceback."""

import math

import pytest

from mpkc.frontend import lower_model
from runtime_loader.errors import MpkcError
from tests.support.toys import ABSENT, FAMILIES, toy_config

SIZES = [
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "max_position_embeddings",
]
NEVER_A_NUMBER = [True, "12", math.nan, math.inf, -1, [12], {"value": 12}, 10**400]
LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
YARN = {"rope_type": "yarn", "factor": 4}
SLIDING = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 0}


def assert_refused(config, message):
    with pytest.raises(MpkcError, match=message):
        lower_model(config)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model_type": "bert"}, 'model_type is "bert".*gemma2, .*gpt2, .*llama'),
        ({"model_type": "../layers"}, "model_type"),
        ({"model_type": ["llama"]}, "model_type"),
        ({"model_type": ABSENT}, "model_type is null or missing"),
        ({"hidden_act": "mish"}, 'hidden_act is "mish".*gelu_new.*silu'),
        ({"hidden_act": None}, "hidden_act"),
        (
            {"rope_scaling": {"type": "dynamic", "factor": 2}},
            '"dynamic".*default, linear, llama3, longrope, proportional, yarn',
        ),
        ({"rope_parameters": {"full_attention": {"rope_type": "longrope"}}}, "short_factor.*a list of"),
        ({"rope_parameters": {"full_attention": None}}, "RoPE in every layer"),
        ({"rope_scaling": "yarn"}, "rope_scaling.*JSON object"),
        ({"rope_parameters": []}, "rope_parameters.*JSON object"),
        ({"rope_scaling": {"type": "linear"}}, "factor is null or missing"),
        ({"rope_scaling": LLAMA3 | {"high_freq_factor": 1}}, "high_freq_factor"),
        ({"rope_scaling": YARN | {"truncate": "no"}}, "truncate"),
        ({"rope_scaling": YARN, "rope_theta": 1}, "rope_theta"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5.*whole head"),
        ({"rope_parameters": {"partial_rotary_factor": 0.75}}, "partial_rotary_factor is 0.75"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quant_method.*bitsandbytes.*awq.*gptq"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "layer_types.*linear_attention.*full_attention"),
        ({"layer_types": ["sliding_attention"] * 2}, "layer_types.*sliding_attention"),
        ({"layer_types": "full_attention"}, "layer_types"),
        ({"is_causal": False}, "is_causal"),
        ({"attention_chunk_size": 64}, "attention_chunk_size"),
        ({"per_layer_config": {"1": {"hidden_act": "relu"}}}, "per_layer_config"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings.*true or false"),
        ({"num_key_value_heads": 3}, "multiple of num_key_value_heads"),
        ({"head_dim": 25}, "head_dim is 25.*even"),
        ({"head_dim": 514}, "head_dim.*limit of 512"),
        ({"num_hidden_layers": 1_000_000}, "num_hidden_layers.*limit of 1024"),
        ({"hidden_size": 65537}, "hidden_size.*limit of 65536"),
        ({"intermediate_size": 65537}, "intermediate_size.*limit of 65536"),
        ({"num_attention_heads": 512, "head_dim": 256}, "num_attention_heads x head_dim.*limit of 65536"),
        ({"vocab_size": 2**21 + 1}, "vocab_size.*limit of 2097152"),
    ],
    ids=str,
)
def test_refused_in_every_family(family, options, message):
    assert_refused(toy_config(family, **options), message)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("llama", {"attention_bias": 1}, "attention_bias"),
        ("llama", {"mlp_bias": None}, "mlp_bias"),
        ("mistral", {"sliding_window": "8"}, "sliding_window"),
        ("mistral", {"sliding_window": 0}, "sliding_window"),
        ("qwen2", SLIDING | {"use_sliding_window": "true"}, "use_sliding_window"),
        ("qwen2", SLIDING | {"max_window_layers": None}, "max_window_layers"),
        ("qwen3", SLIDING | {"rope_parameters": {"sliding_attention": YARN}}, "same RoPE in every layer"),
    ],
    ids=str,
)
def test_refused_in_one_family(family, options, message):
    assert_refused(toy_config(family, **options), message)


@pytest.mark.parametrize("name", [*SIZES, "num_key_value_heads", "head_dim"])
def test_a_size_is_a_positive_integer(name):
    for value in [*NEVER_A_NUMBER, 0, 1.5]:
        assert_refused(toy_config("llama", **{name: value}), name)


@pytest.mark.parametrize("name", [*SIZES, "rms_norm_eps", "rope_theta"])
def test_null_is_no_number(name):
    assert_refused(toy_config("llama", **{name: None}), f"{name} is null")


@pytest.mark.parametrize("value", NEVER_A_NUMBER, ids=lambda value: str(value)[:12])
def test_a_number_is_finite_and_not_negative(value):
    assert_refused(toy_config("llama", rms_norm_eps=value), "rms_norm_eps")
    for name in ["rope_theta", "factor", "original_max_position_embeddings", "attention_factor", "beta_fast", "mscale"]:
        assert_refused(toy_config("llama", rope_parameters=YARN | {name: value}), name)


@pytest.mark.parametrize("config", [None, [], "llama"])
def test_the_config_is_an_object(config):
    assert_refused(config, "config.json")
