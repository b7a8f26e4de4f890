"""Mixtral: Mistral with a mixture of experts in the place of each MLP."""

from mpkc.frontend.config import ConfigReader, key
from mpkc.frontend.decoder import LAYER, Decoder, Variation, pre_norm_decoder
from mpkc.frontend.dimensions import Defaults
from mpkc.frontend.experts import Experts, ExpertSizes, gated, read_expert_sizes, router
from mpkc.frontend.model import Model
from mpkc.frontend.rope import RopeKeys
from mpkc.frontend.window import WindowRule
from mpkc.ir import builder
from mpkc.ir.builder import Value
from runtime_loader.artifact.settings import Lookup

DEFAULTS = Defaults(
    vocab_size=32000, intermediate_size=14336, max_position_embeddings=131072, num_key_value_heads=8, rms_norm_eps=1e-5
)
EXPERT_COUNT = Lookup(paths=("num_experts", "num_local_experts"), name="num_local_experts", default=8)
BLOCK, FUSED_BLOCK = f"{LAYER}.block_sparse_moe", f"{LAYER}.mlp"


def experts_of(decoder: Decoder, sizes: ExpertSizes) -> Experts:
    activation, fused = gated(decoder.activation), f"{FUSED_BLOCK}.experts"
    return Experts(f"{BLOCK}.experts", sizes, activation, modules=("w1", "w3", "w2"), fused_name=fused)


def mixture(decoder: Decoder, x: Value) -> Value:
    choices, width = key("num_experts_per_tok", 2), key("intermediate_size", DEFAULTS.intermediate_size)
    sizes = read_expert_sizes(decoder.config, x.size, EXPERT_COUNT, choices, width)
    scores = router(x, f"{BLOCK}.gate", sizes.experts, alias=f"{FUSED_BLOCK}.gate")
    return experts_of(decoder, sizes)(x, builder.route(scores, sizes.choices, renormalize=True))


def lower(config: ConfigReader) -> Model:
    window = WindowRule(default_size=None, heeds_list=False)
    family = Variation(mlp=mixture, rope_keys=RopeKeys(default_theta=1_000_000), window_rule=window)
    return pre_norm_decoder(config, "mixtral", DEFAULTS, family)
