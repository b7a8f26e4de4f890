"""Llama, and the many models saved under its name, such as SmolLM2."""

from mpkc.frontend.config import ConfigReader
from mpkc.frontend.decoder import pre_norm_decoder, with_llama_biases
from mpkc.frontend.dimensions import Defaults
from mpkc.frontend.model import Model

DEFAULTS = Defaults(vocab_size=32000, intermediate_size=11008, max_position_embeddings=2048)


def lower(config: ConfigReader) -> Model:
    return pre_norm_decoder(config, "llama", DEFAULTS, with_llama_biases(config))
