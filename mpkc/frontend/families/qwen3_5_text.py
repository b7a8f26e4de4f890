"""The text model of Qwen3.5 and later: Gated DeltaNet in most layers, and gated attention in the others."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from mpkc.frontend.config import ConfigReader, key
from mpkc.frontend.decoder import LAYER, Decoder, read_decoder, read_layer_types
from mpkc.frontend.dimensions import Defaults
from mpkc.frontend.layers import attend, linear, linears, rotary
from mpkc.frontend.model import Model, PredictionLayer
from mpkc.frontend.names import BODY, Prefixes
from mpkc.frontend.recurrent import LINEAR, GatedDeltaNet, read_state_sizes, read_taps
from mpkc.frontend.rope import RopeKeys
from mpkc.frontend.towers import NESTED
from mpkc.frontend.window import FULL
from mpkc.ir import builder
from mpkc.ir.builder import Value

DEFAULTS = Defaults(
    vocab_size=248320,
    intermediate_size=12288,
    num_attention_heads=16,
    num_key_value_heads=4,
    head_dim=256,
    max_position_embeddings=32768,
)
ATTENTION = f"{LAYER}.self_attn"


def lower(config: ConfigReader) -> Model:
    return hybrid_decoder(config, "qwen3_5_text", DEFAULTS, Decoder.gated_mlp)


def hybrid_decoder(
    config: ConfigReader, model_type: str, defaults: Defaults, mlp: Callable[[Decoder, Value], Value]
) -> Model:
    # transformers ignores this key, but other engines do not.
    config.expect_default(key("attn_output_gate", True), "a gate on attention's output")
    interval = config.unrecorded.size(key("full_attention_interval", 4))
    kinds = read_layer_types(config, defaults, (LINEAR, FULL), lambda layer: LINEAR if (layer + 1) % interval else FULL)
    decoder = read_decoder(config, defaults, RopeKeys(may_be_partial=True, default_share=0.25), None)
    decoder = replace(decoder, norms_add_one=True)
    mixers = {LINEAR: _delta_net, FULL: _gated_attention}
    layers = {kind: decoder.pre_norm_layer(partial(mixers[kind], decoder), partial(mlp, decoder)) for kind in mixers}
    model = decoder.model(model_type, decoder.logits([layers[kind] for kind in kinds]))
    head = PredictionLayer(config.unrecorded, decoder.norm, layers[FULL])
    return replace(model, prefixes=Prefixes(body=(BODY, *NESTED.body)), prediction_layer=head)


def _delta_net(decoder: Decoder, x: Value) -> Value:
    sizes = read_state_sizes(
        decoder.config,
        key_heads=key("linear_num_key_heads", 16),
        key_size=key("linear_key_head_dim", 128),
        heads=key("linear_num_value_heads", 32),
        value_size=key("linear_value_head_dim", 128),
    )
    taps = read_taps(decoder.config, key("linear_conv_kernel_dim", 4))
    return GatedDeltaNet(f"{LAYER}.linear_attn", sizes, taps, decoder.activation, decoder.epsilon)(x)


def _gated_attention(decoder: Decoder, x: Value) -> Value:
    def head_norm(heads: Value, name: str) -> Value:
        return decoder.norm(heads, f"{ATTENTION}.{name}")

    heads, bias = decoder.sizes.heads, decoder.config.flag(key("attention_bias", False))
    both, *others = linears(x, ATTENTION, heads.projections | {"q_proj": 2 * heads.queries * heads.size}, bias=bias)
    both = builder.reshape(both, heads.queries, 2 * heads.size)
    queries, gate = (builder.flatten(builder.slice_last(both, n, n + heads.size)) for n in (0, heads.size))
    attended = attend([queries, *others], heads, rotary([decoder.rope]), head_norm=head_norm)
    return linear(attended * builder.elementwise("sigmoid", gate), f"{ATTENTION}.o_proj", x.size, bias=bias)
