"""The text model of Qwen3.5 and later with experts, beside which a gated shared expert always runs."""

from dataclasses import replace

from mpkc.frontend.config import ConfigReader, key
from mpkc.frontend.decoder import LAYER, Decoder
from mpkc.frontend.dimensions import MAX_WIDTH
from mpkc.frontend.experts import Experts, gated, read_expert_sizes, router_with_gate
from mpkc.frontend.families import qwen3_5_text
from mpkc.frontend.layers import linear, linears
from mpkc.frontend.model import Model
from mpkc.ir import builder
from mpkc.ir.builder import Value

DEFAULTS = replace(qwen3_5_text.DEFAULTS, hidden_size=2048, num_hidden_layers=40, num_key_value_heads=2)
BLOCK = f"{LAYER}.mlp"


def lower(config: ConfigReader) -> Model:
    config.expect_default(key("mlp_only_layers"), "experts in every layer")
    return qwen3_5_text.hybrid_decoder(config, "qwen3_5_moe_text", DEFAULTS, _mixture)


def _mixture(decoder: Decoder, x: Value) -> Value:
    config, activation = decoder.config, gated(decoder.activation)
    keys = key("num_experts", 256), key("num_experts_per_tok", 8), key("moe_intermediate_size", 512)
    sizes = read_expert_sizes(config, x.size, *keys)
    scores, gate = router_with_gate(x, f"{BLOCK}.gate", sizes.experts, f"{BLOCK}.shared_expert_gate")
    widths = dict.fromkeys(
        ["gate_proj", "up_proj"], config.size(key("shared_expert_intermediate_size", 512), MAX_WIDTH)
    )
    inner = activation(*linears(x, f"{BLOCK}.shared_expert", widths))
    shared = linear(inner, f"{BLOCK}.shared_expert.down_proj", x.size) * gate
    routes = builder.route(scores, sizes.choices, renormalize=True)
    return shared + Experts(f"{BLOCK}.experts", sizes, activation)(x, routes)
