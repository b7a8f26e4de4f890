"""GLM-4.7-Flash: DeepSeek-V3's layers, with a list of those that are dense."""

from pydantic import JsonValue

from mpkc.frontend.config import ConfigReader, key
from mpkc.frontend.dimensions import Defaults
from mpkc.frontend.experts import ExpertSizes, SigmoidRouting
from mpkc.frontend.families.deepseek_v3 import Architecture
from mpkc.frontend.latent_attention import LatentSizes
from mpkc.frontend.model import Model

GLM = Architecture(
    Defaults(
        vocab_size=154880,
        hidden_size=2048,
        intermediate_size=10240,
        num_hidden_layers=47,
        num_attention_heads=20,
        num_key_value_heads=20,
        max_position_embeddings=202752,
        rms_norm_eps=1e-5,
    ),
    LatentSizes(q_lora_rank=768, qk_nope_head_dim=192, v_head_dim=256),
    ExpertSizes(experts=64, choices=4, width=1536),
    SigmoidRouting(routed_scaling_factor=1.8),
)


def lower(config: ConfigReader) -> Model:
    if config.is_null(key("mlp_layer_types")):  # transformers then makes one layer dense, whatever this key says.
        config.unrecorded.expect_default(key("first_k_dense_replace", 1), "one dense layer, or with mlp_layer_types")
    count = GLM.layer_count(config)
    unlisted: JsonValue = ["sparse" if layer else "dense" for layer in range(count)]
    kinds = config.choices(key("mlp_layer_types", unlisted, if_null=unlisted), ["dense", "sparse"], count)
    return GLM.lower(config, "glm4_moe_lite", [kind == "dense" for kind in kinds])
