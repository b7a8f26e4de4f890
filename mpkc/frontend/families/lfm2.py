"""LFM2 and LFM2.5: gated short convolutions in most layers, and attention in the others."""

from functools import partial

from mpkc.frontend.activations import silu
from mpkc.frontend.config import ConfigReader, key
from mpkc.frontend.decoder import LAYER, Decoder, Layer, read_decoder, read_layer_types
from mpkc.frontend.dimensions import MAX_WIDTH, Defaults
from mpkc.frontend.layers import attend, fused_linears, linear, linears, rotary
from mpkc.frontend.model import Model
from mpkc.frontend.recurrent import read_taps, short_convolution
from mpkc.frontend.rope import RopeKeys
from mpkc.frontend.window import FULL
from mpkc.ir.builder import Value
from runtime_loader.artifact.settings import Condition
from runtime_loader.errors import MpkcError
from runtime_loader.weights.layout import round_up

DEFAULTS = Defaults(
    vocab_size=65536,
    hidden_size=2560,
    intermediate_size=12288,
    num_key_value_heads=8,
    max_position_embeddings=128000,
    epsilon_key="norm_eps",
    rms_norm_eps=1e-5,
    tie_word_embeddings=True,
    overriding_keys={"intermediate_size": "block_ff_dim", "tie_word_embeddings": "tie_embedding"},
)


def lower(config: ConfigReader) -> Model:
    listed = key("full_attn_idxs")
    is_listed = config.is_set(listed)

    def if_unlisted(layer: int) -> str:
        attends = not is_listed or Condition(lookup=listed, relation="contains", operand=layer).holds(config.fields)
        return FULL if attends else "conv"

    kinds = read_layer_types(config, DEFAULTS, (FULL, "conv"), if_unlisted)
    decoder = read_decoder(config, DEFAULTS, RopeKeys(default_theta=1_000_000), None)
    widths = dict.fromkeys(["w1", "w3"], _mlp_width(config, decoder.sizes.intermediate))

    def layer(mix: Layer, x: Value) -> Value:
        x += mix(decoder.norm(x, f"{LAYER}.operator_norm"))
        gate, up = linears(decoder.norm(x, f"{LAYER}.ffn_norm"), f"{LAYER}.feed_forward", widths)
        return x + linear(silu(gate) * up, f"{LAYER}.feed_forward.w2", x.size)

    layers = {FULL: partial(layer, partial(_attend, decoder)), "conv": partial(layer, partial(_convolve, config))}
    return decoder.model("lfm2", decoder.logits([layers[kind] for kind in kinds], norm="model.embedding_norm"))


def _mlp_width(config: ConfigReader, width: int) -> int:
    if config.flag(key("block_auto_adjust_ff_dim", True)):
        width = 2 * width // 3
        if (multiplier := config.optional_number(key("block_ffn_dim_multiplier", 1), minimum=0)) is not None:
            width = round_up(int(multiplier * width), config.size(key("block_multiple_of", 256)))
    if not 1 <= width <= MAX_WIDTH:
        raise MpkcError(
            f"config.json: block_auto_adjust_ff_dim makes the MLP {width} wide. It must be from 1 to {MAX_WIDTH}."
        )
    return width


def _convolve(config: ConfigReader, x: Value) -> Value:
    taps = read_taps(config, key("conv_L_cache", 3))
    bias, block = config.flag(key("conv_bias", False)), f"{LAYER}.conv"
    before, after, inner = fused_linears(x, f"{block}.in_proj", dict.fromkeys("bcx", x.size), bias=bias)
    convolved = short_convolution(before * inner, f"{block}.conv", taps, bias=bias)
    return linear(after * convolved, f"{block}.out_proj", x.size, bias=bias)


def _attend(decoder: Decoder, x: Value) -> Value:
    def head_norm(heads: Value, name: str) -> Value:
        return decoder.norm(heads, f"{LAYER}.self_attn.{name.replace('_norm', '_layernorm')}")

    projected = linears(x, f"{LAYER}.self_attn", decoder.sizes.heads.projections)
    attended = attend(projected, decoder.sizes.heads, rotary([decoder.rope]), head_norm=head_norm)
    return linear(attended, f"{LAYER}.self_attn.out_proj", x.size)
