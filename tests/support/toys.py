"""Writes small checkpoints with lively random weights. Names and shapes are independent of the frontend."""

import json
from itertools import product
from math import prod
from pathlib import Path
from string import ascii_lowercase

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
ABSENT = ...
"""As an override, leaves the key out of config.json."""

DTYPES = {"bfloat16": ml_dtypes.bfloat16, "float16": np.float16, "float32": np.float32}
COMMON_CONFIG = {
    "vocab_size": 301,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
FAMILY_CONFIG = {"mistral": {"sliding_window": None}, "qwen3": {"head_dim": 32}}

SHARPNESS = 1.5
"""The size of queries and keys. Attention scores spread by its square, which makes position matter."""
PERIOD = 1_048_583
"""Larger tensors repeat their values, for speed. The period is prime, so no two rows are equal."""

TURN, BOS, END = "<|turn|>", "<|bos|>", "<|end|>"
BOS_ID, END_ID = 1, 2
CHAT_TEMPLATE = (
    "{{ bos_token }}"
    "{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


def toy_config(family, **overrides):
    config = {"model_type": family} | COMMON_CONFIG | FAMILY_CONFIG.get(family, {}) | overrides
    return {key: value for key, value in config.items() if value is not ABSENT}


def toy_tokens(count, vocab, seed=0):
    return np.random.default_rng(seed).integers(vocab, size=count).tolist()


def write_toy(
    folder, family, *, seed=0, dtype="bfloat16", shards=1, embedding_std=None, tokenizer=False, **config_overrides
):
    """`embedding_std` defaults to the value that gives tied logits a spread of 1."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = toy_config(family, **{"dtype": dtype} | config_overrides)
    _write_json(folder / "config.json", config)
    rng = np.random.default_rng(seed)
    tensors = {
        name: np.resize(rng.normal(mean, std, min(prod(shape), PERIOD)).astype(DTYPES[dtype]), shape)
        for name, shape, mean, std in _distributions(family, config, embedding_std)
    }
    _write_tensors(folder, tensors, shards)
    if tokenizer:
        _write_tokenizer(folder, config["vocab_size"])
    return folder


def _distributions(family, config, embedding_std):
    """Yields each tensor's name, shape, mean and standard deviation."""
    vocab, hidden, intermediate = config["vocab_size"], config["hidden_size"], config["intermediate_size"]
    heads = config["num_attention_heads"]
    head_size = config.get("head_dim") or (128 if family == "qwen3" else hidden // heads)
    kv_heads = config.get("num_key_value_heads", {"llama": heads, "mistral": 8}.get(family, 32)) or heads
    output_bias = family in ("llama", "qwen3") and config.get("attention_bias")
    qkv_bias = output_bias or family == "qwen2"
    mlp_bias = family == "llama" and config.get("mlp_bias")

    yield "model.embed_tokens.weight", (vocab, hidden), 0, embedding_std or hidden**-0.5
    for layer in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):
        yield _norm(f"{layer}.input_layernorm", hidden)
        yield from _linear(f"{layer}.self_attn.q_proj", heads * head_size, hidden, qkv_bias, SHARPNESS)
        yield from _linear(f"{layer}.self_attn.k_proj", kv_heads * head_size, hidden, qkv_bias, SHARPNESS)
        yield from _linear(f"{layer}.self_attn.v_proj", kv_heads * head_size, hidden, qkv_bias)
        yield from _linear(f"{layer}.self_attn.o_proj", hidden, heads * head_size, output_bias)
        if family == "qwen3":
            yield _norm(f"{layer}.self_attn.q_norm", head_size, SHARPNESS)
            yield _norm(f"{layer}.self_attn.k_norm", head_size, SHARPNESS)
        yield _norm(f"{layer}.post_attention_layernorm", hidden)
        yield from _linear(f"{layer}.mlp.gate_proj", intermediate, hidden, mlp_bias)
        yield from _linear(f"{layer}.mlp.up_proj", intermediate, hidden, mlp_bias)
        yield from _linear(f"{layer}.mlp.down_proj", hidden, intermediate, mlp_bias)
    yield _norm("model.norm", hidden)
    if not config.get("tie_word_embeddings"):
        yield from _linear("lm_head", vocab, hidden, bias=False)


def _norm(name, size, gain=1.0):
    return f"{name}.weight", (size,), gain, 0.25 * gain


def _linear(name, outputs, inputs, bias, gain=1.0):
    yield f"{name}.weight", (outputs, inputs), 0, gain * inputs**-0.5
    if bias:
        yield f"{name}.bias", (outputs,), 0, 0.3


def _write_tensors(folder, tensors, shards):
    files = [f"model-{shard + 1:05}-of-{shards:05}.safetensors" for shard in range(shards)]
    if shards == 1:
        files = ["model.safetensors"]
    weight_map = {name: files[index % shards] for index, name in enumerate(tensors)}
    for file in files:
        shard = {name: tensor for name, tensor in tensors.items() if weight_map[name] == file}
        save_file(shard, folder / file, metadata={"format": "pt"})
    if shards > 1:
        metadata = {"total_size": sum(tensor.nbytes for tensor in tensors.values())}
        _write_json(folder / "model.safetensors.index.json", {"metadata": metadata, "weight_map": weight_map})


def _write_tokenizer(folder, vocab_size):
    """Three special tokens, the 256 bytes, then as many pairs of letters as fit."""
    tokens = [TURN, BOS, END, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    assert vocab_size >= len(tokens)
    merges = list(product(ascii_lowercase, repeat=2))[: vocab_size - len(tokens)]
    tokens += ["".join(pair) for pair in merges]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.add_special_tokens([TURN, BOS, END])
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = processors.TemplateProcessing(single=f"{BOS} $A", special_tokens=[(BOS, BOS_ID)])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    special_tokens = {"bos_token": BOS, "eos_token": END}
    _write_json(
        folder / "tokenizer_config.json",
        {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": CHAT_TEMPLATE, **special_tokens},
    )
    _write_json(folder / "generation_config.json", {"bos_token_id": BOS_ID, "eos_token_id": END_ID})


def _write_json(path, content):
    path.write_text(json.dumps(content, indent=2))
