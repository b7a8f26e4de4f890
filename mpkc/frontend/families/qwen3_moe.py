"""Qwen3 with a mixture of experts in the place of each MLP."""

from mpkc.frontend.config import ConfigReader, key
from mpkc.frontend.decoder import Variation, pre_norm_decoder
from mpkc.frontend.dimensions import Defaults
from mpkc.frontend.experts import Mixture
from mpkc.frontend.model import Model
from mpkc.frontend.window import WindowRule
from runtime_loader.artifact.settings import Condition, Lookup

DEFAULTS = Defaults(
    vocab_size=151936,
    hidden_size=2048,
    intermediate_size=6144,
    num_hidden_layers=24,
    max_position_embeddings=32768,
    num_key_value_heads=4,
)


def lower(config: ConfigReader) -> Model:
    config.expect_default(key("decoder_sparse_step", 1), "experts in every layer")
    config.expect_default(key("mlp_only_layers"), "experts in every layer")
    bias, switch = config.flag(key("attention_bias", False)), key("use_sliding_window", False)
    config.unrecorded.flag(switch)
    mixture = Mixture(
        experts=Lookup(paths=("num_experts", "num_local_experts"), default=128),
        default_choices=8,
        width=key("moe_intermediate_size", 768),
        renormalize=config.flag(key("norm_topk_prob", False)),
        block="mlp",
        modules={name: name for name in ("gate_proj", "up_proj", "down_proj")},
    )
    window = WindowRule(enabled=(Condition(lookup=switch, relation="equals", operand=True),), heeds_list=False)
    family = Variation(qkv_bias=bias, output_bias=bias, head_norms=True, mlp=mixture, window_rule=window)
    return pre_norm_decoder(config, "qwen3_moe", DEFAULTS, family)
