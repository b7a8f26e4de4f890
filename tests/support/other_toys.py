"""Small checkpoints of the families that are not Llama's. transformers itself names and shapes their tensors."""

import copy
import json

import torch
import transformers
from safetensors.torch import save_file

from tests.support.toys import SHARPNESS, toy_config

_GPT2 = {"model_type": "gpt2", "vocab_size": 301, "n_embd": 72, "n_layer": 2, "n_head": 3, "n_positions": 256}
_GEMMA = {"hidden_size": 64, "num_hidden_layers": 3, "head_dim": 32, "query_pre_attn_scalar": 24, "sliding_window": 7}
_LONGROPE = {"type": "longrope", "short_factor": [1, 1, 1, 1.1, 1.2, 1.3], "long_factor": [1, 2, 3, 4, 6, 8]}

OTHER_FAMILIES = {
    "gemma2": toy_config("gemma2", **_GEMMA, attn_logit_softcapping=3.0, final_logit_softcapping=2.0),
    "gemma3_text": toy_config(
        "gemma3_text", **_GEMMA, sliding_window_pattern=2, rope_scaling={"rope_type": "linear", "factor": 8.0}
    ),
    "gpt2": _GPT2,
    "phi3": toy_config(
        "phi3", pad_token_id=0, partial_rotary_factor=0.5, original_max_position_embeddings=16, rope_scaling=_LONGROPE
    ),
}

MIXTURES = {
    "mixtral": toy_config("mixtral", hidden_size=72, intermediate_size=128, num_local_experts=4, num_experts_per_tok=2),
    "qwen3_moe": toy_config(
        "qwen3_moe", hidden_size=40, moe_intermediate_size=256, num_experts=35, num_experts_per_tok=3
    ),
}


def write_other_toy(folder, family, *, embedding_std=None, rename=lambda name: name, **changes):
    config = (OTHER_FAMILIES | MIXTURES)[family] | changes
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**copy.deepcopy(config)))
    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, parameter in model.named_parameters():
        mean, std = _distribution(family, name, parameter.shape, embedding_std)
        tensors[rename(name)] = torch.normal(mean, std, parameter.shape, generator=generator).bfloat16()
    folder.mkdir(parents=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _distribution(family, name, shape, embedding_std):
    if name.endswith(".bias"):
        return 0.0, 0.3
    if len(shape) == 1:
        return (0.0 if "gemma" in family else 1.0), 0.25
    if any(table in name for table in ("embed_tokens", "wte", "wpe")):
        return 0.0, embedding_std or shape[1] ** -0.5
    gain = SHARPNESS if any(module in name for module in ("q_proj", "k_proj", "qkv_proj", "c_attn")) else 1
    return 0.0, gain * shape[0 if family == "gpt2" and "lm_head" not in name else -1] ** -0.5
