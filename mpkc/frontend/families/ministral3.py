"""Ministral 3: Mistral with YaRN, and with queries that grow with each multiple of the trained length."""

from mpkc.frontend.config import ConfigReader
from mpkc.frontend.decoder import Variation, pre_norm_decoder
from mpkc.frontend.dimensions import Defaults
from mpkc.frontend.model import Model
from mpkc.frontend.rope import ORIGINAL_LENGTH, RopeKeys
from mpkc.frontend.window import WindowRule
from mpkc.ir import builder
from mpkc.ir.builder import Value, elementwise

DEFAULTS = Defaults(
    vocab_size=131072,
    intermediate_size=14336,
    num_hidden_layers=34,
    max_position_embeddings=262144,
    num_key_value_heads=8,
    head_dim=128,
    rms_norm_eps=1e-5,
)
ROPE = RopeKeys(
    if_absent={
        "rope_type": "yarn",
        "rope_theta": 1_000_000,
        "factor": 16,
        ORIGINAL_LENGTH: 16384,
        "mscale": 1,
        "mscale_all_dim": 1,
        "llama_4_scaling_beta": 0.1,
    }
)


def lower(config: ConfigReader) -> Model:
    window = WindowRule(default_size=None, heeds_list=False)
    family = Variation(rope_keys=ROPE, window_rule=window, query_factor=_query_factor(config))
    return pre_norm_decoder(config, "ministral3", DEFAULTS, family)


def _query_factor(config: ConfigReader) -> Value | None:
    if not (beta := config.optional_number(ROPE.lookup(config, ".llama_4_scaling_beta"), minimum=0)):
        return None
    length = config.size(ROPE.lookup(config, f".{ORIGINAL_LENGTH}"))
    # The half keeps the quotient clear of whole numbers, where its rounding would decide the floor.
    multiples = elementwise("floor", (builder.position() + 0.5) * (1 / length))
    return elementwise("log", multiples + 1) * beta + 1
