"""Mixtral: Mistral with a mixture of experts in the place of each MLP."""

from mpkc.frontend.config import ConfigReader, key
from mpkc.frontend.decoder import Variation, pre_norm_decoder
from mpkc.frontend.dimensions import Defaults
from mpkc.frontend.experts import Mixture
from mpkc.frontend.model import Model
from mpkc.frontend.rope import RopeKeys
from mpkc.frontend.window import WindowRule
from runtime_loader.artifact.settings import Lookup

DEFAULTS = Defaults(
    vocab_size=32000, intermediate_size=14336, max_position_embeddings=131072, num_key_value_heads=8, rms_norm_eps=1e-5
)
FAMILY = Variation(
    mlp=Mixture(
        experts=Lookup(paths=("num_experts", "num_local_experts"), name="num_local_experts", default=8),
        default_choices=2,
        width=key("intermediate_size", DEFAULTS.intermediate_size),
        renormalize=True,
        block="block_sparse_moe",
        modules={"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"},
    ),
    rope_keys=RopeKeys(default_theta=1_000_000),
    window_rule=WindowRule(default_size=None, heeds_list=False),
)


def lower(config: ConfigReader) -> Model:
    return pre_norm_decoder(config, "mixtral", DEFAULTS, FAMILY)
