"""OLMo 3: norms follow each branch, those of queries and keys span all heads, and only full layers scale their RoPE."""

from mpkc.frontend.config import ConfigReader, key
from mpkc.frontend.decoder import LAYER, read_decoder, read_layer_types
from mpkc.frontend.dimensions import Defaults
from mpkc.frontend.layers import attend, linear, linears, rotary
from mpkc.frontend.model import Model
from mpkc.frontend.rope import RopeKeys
from mpkc.frontend.window import FULL, SLIDING
from mpkc.ir.builder import Value

DEFAULTS = Defaults(vocab_size=50304, intermediate_size=11008, max_position_embeddings=2048, rms_norm_eps=1e-5)
FULL_ROPE = RopeKeys(("rope_scaling", "rope_parameters.full_attention"), default_theta=500_000)
SLIDING_ROPE = RopeKeys(("rope_parameters.sliding_attention",), theta_paths=(), default_theta=500_000)


def lower(config: ConfigReader) -> Model:
    config.expect_default(key("rope_parameters.rope_type"), "rope_parameters for each type of layer")
    kinds = read_layer_types(config, DEFAULTS, (FULL, SLIDING), lambda layer: SLIDING if (layer + 1) % 4 else FULL)
    decoder = read_decoder(config, DEFAULTS, FULL_ROPE, None).with_window(kinds, 4096)
    ropes = {FULL: decoder.rope, SLIDING: decoder.sliding_rope(SLIDING_ROPE, DEFAULTS)}
    heads, bias, block = decoder.sizes.heads, config.flag(key("attention_bias", False)), f"{LAYER}.self_attn"

    def layer(x: Value) -> Value:
        queries, keys, values = linears(x, block, heads.projections, bias=bias)
        projected = decoder.norm(queries, f"{block}.q_norm"), decoder.norm(keys, f"{block}.k_norm"), values
        attended = attend(projected, heads, rotary([ropes[kind] for kind in kinds]), window=decoder.window)
        x += decoder.norm(linear(attended, f"{block}.o_proj", x.size, bias=bias), f"{LAYER}.post_attention_layernorm")
        return x + decoder.norm(decoder.gated_mlp(x), f"{LAYER}.post_feedforward_layernorm")

    return decoder.model("olmo3", decoder.logits([layer] * len(kinds)))
