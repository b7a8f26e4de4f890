"""The op graph of each family and spelling computes what transformers does."""

import json
from pathlib import Path

import numpy as np
import pytest
import transformers
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from mpkc.frontend import lower_model
from mpkc.frontend.model import model_types
from mpkc.ir import ops
from mpkc.oracle import run_reference
from runtime_loader.checkpoint import open_checkpoint
from tests.support.graph_interpreter import read_tensors, run_decoder
from tests.support.other_toys import MIXTURES, OTHER_FAMILIES
from tests.support.toys import ABSENT, FAMILIES, toy_config, toy_tokens, write_toy
from tests.support.user import ROOT

ORIGINAL = {"original_max_position_embeddings": 16}
LINEAR = {"rope_type": "linear", "factor": 3.0}
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}
YARN = {"rope_type": "yarn", "factor": 4.0, **ORIGINAL}
PRESETS = {
    "qwen3-0.6b": "Qwen3-0.6B",
    "qwen3-1.7b": "Qwen3-1.7B",
    "qwen3-8b": "Qwen3-8B",
    "qwen3-32b": "Qwen3-32B",
    "qwen2.5-0.5b": "Qwen2.5-0.5B",
    "llama-3.2-1b": "Llama-3.2-1B",
    "llama-3.1-8b": "Llama-3.1-8B",
    "llama-3.1-70b": "Llama-3.1-70B",
    "mistral-7b-v0.3": "Mistral-7B-Instruct-v0.3",
    "qwen3-30b-a3b": "Qwen3-30B-A3B",
    "qwen3.5-9b": "Qwen3.5-9B",
    "qwen3.5-27b": "Qwen3.5-27B",
    "qwen3.5-35b-a3b": "Qwen3.5-35B-A3B",
    "nemotron-3-nano": "Nemotron-3-Nano-30B-A3B",
    "glm-4.7-flash": "GLM-4.7-Flash",
    "deepseek-v3": "DeepSeek-V3",
    "minimax-m2": "MiniMax-M2",
    "gpt-oss-20b": "gpt-oss-20b",
    "gpt-oss-120b": "gpt-oss-120b",
    "gemma-3-1b": "gemma-3-1b-it",
    "gemma-4-31b": "gemma-4-31B-it",
    "gemma-4-26b-a4b": "gemma-4-26B-A4B-it",
    "gemma-4-e4b": "gemma-4-E4B-it",
    "smollm2-135m": "SmolLM2-135M-Instruct",
}


def assert_matches(folder, family, **options):
    write_toy(folder, family, **options)
    model = lower_model(read_json(folder / "config.json"))
    token_ids = toy_tokens(min(40, model.max_positions), model.vocab_size)
    tensors = read_tensors(folder)
    assert model.graph.tensors == {name: tensor.shape for name, tensor in tensors.items()}
    logits = run_decoder(model.graph, tensors, token_ids)
    assert run_reference(folder, token_ids).compare(logits).mean_error <= 2e-5


def read_json(path):
    return json.loads(path.read_text())


def fingerprint(model):
    """Everything that a model computes, in a form that compares by value."""
    index = {value: position for position, value in enumerate(model.graph.values)}
    graph = [(value.op, value.shape, [index[operand] for operand in value.inputs]) for value in index]
    return graph, model.graph.tensors, model.max_positions, model.tied


def test_every_family_has_a_toy():
    tests = "".join(path.read_text() for path in Path(__file__).with_name("families").glob("test_*.py"))
    untested = {name for name in model_types() if f'"{name}"' not in tests}
    assert untested <= {*FAMILIES, *OTHER_FAMILIES, *MIXTURES}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"embedding_std": 0.003},
        {"embedding_std": 0.003, "rms_norm_eps": 1e-5},
        {"tie_word_embeddings": True},
        {"attention_bias": True, "mlp_bias": True},
        {"head_dim": ABSENT},
        {"head_dim": 10, "num_key_value_heads": 1},
        {"num_key_value_heads": ABSENT, "num_attention_heads": 32, "head_dim": 4},
    ],
    ids=str,
)
def test_family_matches(tmp_path, family, options):
    assert_matches(tmp_path, family, **options)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"head_dim": None, "num_key_value_heads": None}),
        ("qwen2", {"num_key_value_heads": None}),
        ("qwen2", {"sliding_window": 4, "use_sliding_window": False, "max_window_layers": 0}),
        ("qwen2", {"sliding_window": 4, "use_sliding_window": True, "max_window_layers": 2}),
        ("qwen3", {"sliding_window": 9, "use_sliding_window": True, "max_window_layers": 1}),
        (
            "qwen2",
            {"sliding_window": 9, "use_sliding_window": True, "layer_types": ["sliding_attention", "full_attention"]},
        ),
        ("mistral", {"sliding_window": 9}),
        ("mistral", {"sliding_window": 1}),
        ("mistral", {"sliding_window": 9, "head_dim": 24, "layer_types": ["full_attention", "sliding_attention"]}),
        ("qwen2", {"dtype": "float32", "shards": 3}),
        ("qwen2", {"dtype": "float16"}),
        ("llama", {"torch_dtype": "float16"}),
        *(
            ("llama", {"hidden_act": name})
            for name in ["swish", "gelu", "gelu_new", "gelu_pytorch_tanh", "relu", "relu2"]
        ),
    ],
    ids=str,
)
def test_setting_matches(tmp_path, family, options):
    assert_matches(tmp_path, family, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"rope_theta": 500},
        {"rope_parameters": LINEAR},
        {"rope_parameters": LLAMA3},
        {"rope_parameters": YARN},
        {"rope_parameters": {"rope_type": "longrope", "short_factor": [1.5] * 12, "long_factor": [4] * 12, **ORIGINAL}},
        {"rope_scaling": {"type": "linear", "factor": 2.0}, "rope_theta": 500.0},
        {"rope_scaling": LINEAR, "rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}, "rope_theta": 90.0},
        {"rope_parameters": LLAMA3, "original_max_position_embeddings": 24},
        {"rope_scaling": {"type": "yarn", "factor": 4.0}, "max_position_embeddings": 16},
        {"rope_parameters": YARN | {"factor": None}},
        {"rope_parameters": YARN | {"attention_factor": 0.8}},
        {"rope_parameters": YARN | {"mscale": 2.0}},
        {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}},
        {"rope_parameters": YARN | {"beta_fast": 2.0, "beta_slow": 0.1, "truncate": False}},
        {"rope_parameters": YARN | {"beta_fast": 1.5, "beta_slow": 1.5, "truncate": False}},
    ],
    ids=str,
)
def test_rope_matches_beyond_the_original_length(tmp_path, options):
    assert_matches(tmp_path, "llama", **options)


@pytest.mark.parametrize("rope", [{"rope_type": "default"}, LINEAR, LLAMA3, YARN], ids=lambda rope: rope["rope_type"])
def test_frequencies_agree_to_the_bit_but_for_rounding_in_pow(rope):
    rope = {key: 8192 if key in ORIGINAL else value for key, value in rope.items()} | {"rope_theta": 500000.0}
    config = toy_config("llama", head_dim=128, max_position_embeddings=32768, rope_parameters=rope)
    constants = [value.op for value in lower_model(config).graph.values if isinstance(value.op, ops.Constant)]
    (actual,) = (np.float32(constant.values[:64]) for constant in constants if len(constant.values) == 128)
    expected = LlamaRotaryEmbedding(transformers.AutoConfig.for_model(**config)).inv_freq.numpy()
    np.testing.assert_array_max_ulp(actual, expected, maxulp=4)
    assert np.count_nonzero(actual != expected) <= 3


@pytest.mark.parametrize("family", [*FAMILIES, *OTHER_FAMILIES, *MIXTURES])
def test_defaults_are_those_of_transformers(family):
    written_out = transformers.AutoConfig.for_model(family).to_dict()
    assert fingerprint(lower_model({"model_type": family})) == fingerprint(lower_model(written_out))


@pytest.mark.parametrize(
    "spelling",
    [
        {"rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 3}},
        {"rope_theta": 500.0, "rope_scaling": LINEAR, "rope_parameters": None},
        {"rope_theta": 500.0, "rope_scaling": None, "rope_parameters": LINEAR},
        {"rope_parameters": {"full_attention": LINEAR | {"rope_theta": 500.0}}, "layer_types": ["full_attention"] * 2},
        {"rope_theta": 500.0, "rope_parameters": {"full_attention": LINEAR, "sliding_attention": YARN}},
        {"rope_theta": 500.0, "rope_scaling": LINEAR, "partial_rotary_factor": 1.0, "harmless": {"key": [1]}},
        {"rope_theta": 500.0, "rope_scaling": LINEAR, "auto_map": {"AutoModelForCausalLM": "remote.Model"}},
    ],
    ids=str,
)
def test_spellings_give_the_same_graph(spelling):
    expected = lower_model(toy_config("qwen3", rope_parameters=LINEAR | {"rope_theta": 500.0}))
    assert fingerprint(lower_model(toy_config("qwen3", **spelling))) == fingerprint(expected)


def test_a_byte_order_mark_and_crlf_change_nothing(tmp_path):
    config = toy_config("llama")
    (tmp_path / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8-sig", newline="\r\n")
    with open_checkpoint(tmp_path) as checkpoint:
        assert fingerprint(lower_model(checkpoint.config())) == fingerprint(lower_model(config))


def test_a_tied_head_is_the_embedding_table():
    model = lower_model(toy_config("llama", tie_word_embeddings=True))
    (table,) = (value.op.table for value in model.graph.values if isinstance(value.op, ops.Gather))
    assert model.graph.outputs["next_token"].inputs[0].op == ops.MatMul((table,))
    assert model.tied == {"lm_head.weight": "model.embed_tokens.weight"}


@pytest.mark.parametrize(
    ("family", "options", "positions", "reason"),
    [
        ("llama", {"sliding_window": 64}, 512, None),
        ("llama", {"rope_scaling": LLAMA3}, 512, None),
        ("llama", {"rope_scaling": LINEAR}, 1536, None),
        ("llama", {"rope_scaling": YARN}, 512, None),
        ("llama", {"rope_scaling": YARN | {"original_max_position_embeddings": 400}}, 1600, None),
        ("llama", {"max_position_embeddings": 2**30}, 2**24, "16777216"),
        ("mistral", {"sliding_window": 64}, 512, None),
    ],
    ids=str,
)
def test_max_positions(family, options, positions, reason):
    model = lower_model(toy_config(family, **options))
    assert model.max_positions == positions
    assert reason in model.position_limit_reason if reason else model.position_limit_reason is None


@pytest.mark.parametrize("preset", sorted((ROOT / "configs/models").glob("*.json")), ids=lambda path: path.stem)
def test_preset_equals_its_published_config(preset):
    model = lower_model(read_json(preset))
    published = ROOT.parent / f"shared/models/{PRESETS[preset.stem]}/config.json"
    if not published.exists():
        pytest.skip("the published config is not beside the repository")
    assert fingerprint(model) == fingerprint(lower_model(read_json(published)))
