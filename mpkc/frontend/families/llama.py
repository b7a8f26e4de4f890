"""Llama, and the many models saved under its name, such as SmolLM2."""

from functools import partial

from mpkc.frontend.config import ConfigReader, key
from mpkc.frontend.decoder import Decoder, Variation, pre_norm_decoder
from mpkc.frontend.dimensions import Defaults
from mpkc.frontend.model import Model

DEFAULTS = Defaults(vocab_size=32000, intermediate_size=11008, max_position_embeddings=2048)


def lower(config: ConfigReader) -> Model:
    bias = config.flag(key("attention_bias", False))
    mlp = partial(Decoder.gated_mlp, bias=config.flag(key("mlp_bias", False)))
    return pre_norm_decoder(config, "llama", DEFAULTS, Variation(qkv_bias=bias, output_bias=bias, mlp=mlp))
