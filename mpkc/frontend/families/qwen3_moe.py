"""Qwen3 with a mixture of experts in the place of each MLP, or of some."""

from collections.abc import Sequence
from dataclasses import replace

from mpkc.frontend.config import ConfigReader, key
from mpkc.frontend.decoder import LAYER, Decoder, Variation, pre_norm_decoder
from mpkc.frontend.dimensions import Defaults
from mpkc.frontend.experts import Experts, gated, read_expert_sizes, router
from mpkc.frontend.model import Model
from mpkc.frontend.window import WindowRule
from mpkc.ir import builder
from mpkc.ir.builder import Value
from runtime_loader.artifact.settings import Condition, Lookup, show
from runtime_loader.errors import MpkcError

DEFAULTS = Defaults(
    vocab_size=151936,
    hidden_size=2048,
    intermediate_size=6144,
    num_hidden_layers=24,
    max_position_embeddings=32768,
    num_key_value_heads=4,
)


def read_mixture(
    config: ConfigReader,
    experts: int,
    choices: int,
    width: int,
    *,
    renormalize: bool,
    transposed: Sequence[bool] = (False,),
) -> Variation:
    """Qwen3's layers, with experts where the config has them. The sizes are the family's defaults."""
    step, listed = config.size(key("decoder_sparse_step", 1)), key("mlp_only_layers")
    dense = listed.resolve(config.fields) if config.is_set(listed) else []
    if not isinstance(dense, list) or not all(type(layer) is int for layer in dense):
        raise MpkcError(f"config.json: mlp_only_layers is {show(dense)}. It must be a list of layers' numbers.")

    def mixture(decoder: Decoder, x: Value) -> Value:
        count = Lookup(paths=("num_experts", "num_local_experts"), default=experts)
        keys = count, key("num_experts_per_tok", choices), key("moe_intermediate_size", width)
        sizes = read_expert_sizes(config, x.size, *keys)
        routes = builder.route(router(x, f"{LAYER}.mlp.gate", sizes.experts), sizes.choices, renormalize=renormalize)
        return Experts(f"{LAYER}.mlp.experts", sizes, gated(decoder.activation), transposed=transposed)(x, routes)

    bias = config.flag(key("attention_bias", False))
    return Variation(
        qkv_bias=bias,
        output_bias=bias,
        head_norms=True,
        mlp=mixture,
        is_dense=lambda layer: layer in dense or (layer + 1) % step > 0,
    )


def lower(config: ConfigReader) -> Model:
    config.unrecorded.flag(switch := key("use_sliding_window", False))
    window = WindowRule(enabled=(Condition(lookup=switch, relation="equals", operand=True),), heeds_list=False)
    family = read_mixture(config, 128, 8, 768, renormalize=config.flag(key("norm_topk_prob", False)))
    return pre_norm_decoder(config, "qwen3_moe", DEFAULTS, replace(family, window_rule=window))
