"""Qwen3-VL without its vision tower: Qwen3 with no window. On text, `mrope_section` changes nothing."""

from dataclasses import replace

from mpkc.frontend.config import ConfigReader, key
from mpkc.frontend.decoder import Variation, pre_norm_decoder
from mpkc.frontend.families import qwen3
from mpkc.frontend.model import Model
from mpkc.frontend.rope import RopeKeys
from mpkc.frontend.towers import outer_tie, text_tower

DEFAULTS = replace(qwen3.DEFAULTS, max_position_embeddings=128000)
ROPE = RopeKeys(default_theta=500_000)


def lower(config: ConfigReader) -> Model:
    return text_tower(config, "qwen3_vl", _lower_text, is_tied=outer_tie(config, False))


def _lower_text(config: ConfigReader) -> Model:
    bias = config.flag(key("attention_bias", False))
    family = Variation(qkv_bias=bias, output_bias=bias, head_norms=True, rope_keys=ROPE)
    return pre_norm_decoder(config, "qwen3_vl", DEFAULTS, family)
