"""Qwen2.5-VL without its vision tower: Qwen2. Its RoPE has three axes, which on text all have the same position."""

from mpkc.frontend.config import ConfigReader, key
from mpkc.frontend.decoder import Variation, pre_norm_decoder
from mpkc.frontend.dimensions import Defaults
from mpkc.frontend.model import Model
from mpkc.frontend.names import BODY, Prefixes
from mpkc.frontend.rope import RopeKeys
from mpkc.frontend.towers import NESTED, SECTION, TIE, text_tower
from mpkc.frontend.window import in_upper_layers_if_enabled
from runtime_loader.artifact.settings import Condition, Lookup

DEFAULTS = Defaults(
    vocab_size=152064,
    hidden_size=8192,
    intermediate_size=29568,
    num_hidden_layers=80,
    num_attention_heads=64,
    num_key_value_heads=8,
    max_position_embeddings=32768,
    rms_norm_eps=1e-5,
)
ROPE = RopeKeys(default_theta=1_000_000, type_synonyms={"mrope": "default"})
_TIES = (Condition(lookup=key(path), relation="equals", operand=True) for path in (TIE, f"{SECTION}.{TIE}"))
EITHER_TIE = Lookup(paths=(), name=TIE, default=True, only_if=tuple((tie,) for tie in _TIES))
"""Some versions of transformers saved the key only in the text model's config."""


def lower(config: ConfigReader) -> Model:
    prefixes, is_tied = Prefixes(body=(BODY, *NESTED.body)), config.is_set(EITHER_TIE)
    return text_tower(config, "qwen2_5_vl", _lower_text, is_tied=is_tied, prefixes=prefixes, may_be_flat=True)


def _lower_text(config: ConfigReader) -> Model:
    family = Variation(qkv_bias=True, rope_keys=ROPE, window_rule=in_upper_layers_if_enabled(config, 80))
    return pre_norm_decoder(config, "qwen2_5_vl", DEFAULTS, family)
