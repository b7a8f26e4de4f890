"""MiniMax-M2: Mixtral's experts behind a sigmoid router, partial RoPE, and norms over all heads' queries and keys."""

from mpkc.frontend.config import ConfigReader, key
from mpkc.frontend.decoder import LAYER, read_decoder
from mpkc.frontend.dimensions import Defaults
from mpkc.frontend.experts import SigmoidRouting, read_expert_sizes, router
from mpkc.frontend.families.mixtral import BLOCK, EXPERT_COUNT, FUSED_BLOCK, experts_of
from mpkc.frontend.layers import attend, linear, linears, rotary
from mpkc.frontend.model import Model
from mpkc.frontend.rope import RopeKeys
from mpkc.ir.builder import Value
from mpkc.ir.cache_entry import MAX_HEAD_SIZE

DEFAULTS = Defaults(
    vocab_size=200064,
    hidden_size=3072,
    intermediate_size=1536,
    num_hidden_layers=62,
    num_attention_heads=48,
    num_key_value_heads=8,
    head_dim=128,
    max_position_embeddings=196608,
)
ATTENTION = f"{LAYER}.self_attn"


def lower(config: ConfigReader) -> Model:
    # transformers ignores these keys, but the code that is published with the weights does not.
    config.expect_default(key("use_qk_norm", True), "norms of queries and keys")
    config.expect_default(key("qk_norm_type", "per_layer"), "norms over all heads")
    config.expect_default(key("scoring_func", "sigmoid"), "a sigmoid router")
    config.expect_default(key("use_routing_bias", True), "a correction bias")
    config.expect_default(key("shared_intermediate_size", 0), "no shared expert")
    config.expect_default(key("sliding_window"), "attention over the whole context")

    head_size = config.size(key("head_dim", DEFAULTS.head_dim), MAX_HEAD_SIZE)
    share = config.size(key("rotary_dim", head_size, if_null=head_size), head_size) / head_size
    decoder = read_decoder(
        config, DEFAULTS, RopeKeys(default_theta=5e6, may_be_partial=True, default_share=share), None
    )
    heads, rotate = decoder.sizes.heads, rotary([decoder.rope])
    count, width = (
        EXPERT_COUNT.model_copy(update={"default": 256}),
        key("intermediate_size", DEFAULTS.intermediate_size),
    )
    sizes = read_expert_sizes(config, decoder.sizes.hidden, count, key("num_experts_per_tok", 8), width)

    def attention(x: Value) -> Value:
        queries, keys, values = linears(x, ATTENTION, heads.projections)
        projected = decoder.norm(queries, f"{ATTENTION}.q_norm"), decoder.norm(keys, f"{ATTENTION}.k_norm"), values
        return linear(attend(projected, heads, rotate), f"{ATTENTION}.o_proj", x.size)

    def mixture(x: Value) -> Value:
        scores = router(x, f"{BLOCK}.gate", sizes.experts, alias=f"{FUSED_BLOCK}.gate")
        bias_names = (f"{block}.e_score_correction_bias" for block in (BLOCK, FUSED_BLOCK))
        return experts_of(decoder, sizes)(x, SigmoidRouting()(scores, sizes.choices, *bias_names))

    return decoder.model(
        "minimax_m2", decoder.logits([decoder.pre_norm_layer(attention, mixture)] * decoder.sizes.layers)
    )
