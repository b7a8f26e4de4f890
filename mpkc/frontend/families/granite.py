"""Granite: Llama with multipliers for the embeddings, the attention scores, each branch and the logits."""

from dataclasses import replace

from mpkc.frontend.config import ConfigReader, key
from mpkc.frontend.decoder import read_decoder, with_llama_biases
from mpkc.frontend.families.llama import DEFAULTS
from mpkc.frontend.model import Model

SMALLEST_MULTIPLIER = 1e-9


def lower(config: ConfigReader) -> Model:
    embedding, scores, branch, divisor = (
        config.number(key(name, 1), minimum=SMALLEST_MULTIPLIER)
        for name in ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")
    )
    family = replace(with_llama_biases(config), scale=scores)
    decoder = read_decoder(config, DEFAULTS, family.rope_keys, None)
    layer = decoder.pre_norm_layer(
        lambda x: family.attention(decoder, x) * branch, lambda x: family.mlp(decoder, x) * branch
    )
    logits = decoder.logits([layer] * decoder.sizes.layers, embedded=decoder.embedded() * embedding)
    return decoder.model("granite", logits * (1 / divisor))
