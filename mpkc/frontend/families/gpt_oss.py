"""gpt-oss: attention with sinks, a window in every other layer, and experts with biases and a clamped activation."""

from mpkc.frontend.config import ConfigReader, key
from mpkc.frontend.decoder import LAYER, read_decoder
from mpkc.frontend.dimensions import Defaults
from mpkc.frontend.experts import Experts, read_expert_sizes, router
from mpkc.frontend.layers import attend, linear, linears, rotary
from mpkc.frontend.model import Model
from mpkc.frontend.rope import ORIGINAL_LENGTH, RopeKeys
from mpkc.frontend.window import WindowRule
from mpkc.ir import builder
from mpkc.ir.builder import Value, Weight, elementwise
from runtime_loader.artifact.settings import Lookup

DEFAULTS = Defaults(
    vocab_size=201088,
    hidden_size=2880,
    intermediate_size=2880,
    num_hidden_layers=36,
    num_attention_heads=64,
    num_key_value_heads=8,
    head_dim=64,
    max_position_embeddings=131072,
    rms_norm_eps=1e-5,
)
ROPE = RopeKeys(
    default_theta=150_000, if_absent={"rope_type": "yarn", "factor": 32, "truncate": False, ORIGINAL_LENGTH: 4096}
)
WINDOW = WindowRule(lambda layer: None if layer % 2 else (), default_size=128)
EXPERT_COUNT = Lookup(paths=("num_experts", "num_local_experts"), name="num_local_experts", default=128)
ATTENTION, MLP = f"{LAYER}.self_attn", f"{LAYER}.mlp"


def lower(config: ConfigReader) -> Model:
    decoder = read_decoder(config, DEFAULTS, ROPE, WINDOW)
    config.expect_default(key("rope_parameters.sliding_attention"), "the same RoPE in every layer")
    heads, rotate, bias = decoder.sizes.heads, rotary([decoder.rope]), config.flag(key("attention_bias", True))
    width = key("intermediate_size", DEFAULTS.intermediate_size)
    sizes = read_expert_sizes(config, decoder.sizes.hidden, EXPERT_COUNT, key("num_experts_per_tok", 4), width)
    alpha = config.number(key("swiglu_alpha", 1.702), minimum=0)
    limit = config.number(key("swiglu_limit", 7.0), minimum=0)

    def attention(x: Value) -> Value:
        projected = linears(x, ATTENTION, heads.projections, bias=bias)
        sinks = builder.parameter(Weight(f"{ATTENTION}.sinks", (heads.queries,)))
        attended = attend(projected, heads, rotate, window=decoder.window, sinks=sinks)
        return linear(attended, f"{ATTENTION}.o_proj", x.size, bias=bias)

    def clamped_swiglu(gate: Value, up: Value) -> Value:
        gate, up = (-elementwise("max", -x, -limit) for x in (gate, elementwise("max", up, -limit)))
        return gate * elementwise("sigmoid", gate * alpha) * (up + 1)

    def mixture(x: Value) -> Value:
        routes = builder.route(router(x, f"{MLP}.router", sizes.experts, bias=True), sizes.choices, renormalize=True)
        experts = Experts(
            f"{MLP}.experts", sizes, clamped_swiglu, modules=(), transposed=(True,), interleaved=True, bias=True
        )
        return experts(x, routes)

    return decoder.model("gpt_oss", decoder.logits([decoder.pre_norm_layer(attention, mixture)] * decoder.sizes.layers))
