"""Qwen3-VL with experts, without its vision tower. The published files have the experts' inputs first."""

from dataclasses import replace

from mpkc.frontend.config import ConfigReader
from mpkc.frontend.decoder import pre_norm_decoder
from mpkc.frontend.dimensions import Defaults
from mpkc.frontend.families.qwen3_moe import read_mixture
from mpkc.frontend.families.qwen3_vl import ROPE
from mpkc.frontend.model import Model
from mpkc.frontend.towers import outer_tie, text_tower

DEFAULTS = Defaults(
    vocab_size=151936,
    hidden_size=2048,
    intermediate_size=5632,
    num_hidden_layers=24,
    num_attention_heads=16,
    num_key_value_heads=16,
    max_position_embeddings=128000,
)


def lower(config: ConfigReader) -> Model:
    return text_tower(config, "qwen3_vl_moe", _lower_text, is_tied=outer_tie(config, False))


def _lower_text(config: ConfigReader) -> Model:
    family = read_mixture(config, 60, 4, 1408, renormalize=True, transposed=(False, True))
    return pre_norm_decoder(config, "qwen3_vl_moe", DEFAULTS, replace(family, rope_keys=ROPE))
