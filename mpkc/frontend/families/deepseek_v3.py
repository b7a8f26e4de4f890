"""DeepSeek-V3 and R1: latent attention, some dense layers, and then a shared expert beside sigmoid-routed ones."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from mpkc.frontend.config import ConfigReader, key
from mpkc.frontend.decoder import LAYER, read_decoder
from mpkc.frontend.dimensions import MAX_LAYERS, MAX_WIDTH, Defaults
from mpkc.frontend.experts import Experts, ExpertSizes, SigmoidRouting, gated, read_expert_sizes, router
from mpkc.frontend.latent_attention import LatentAttention, LatentSizes
from mpkc.frontend.layers import linear, linears
from mpkc.frontend.model import Model
from mpkc.frontend.rope import RopeKeys
from mpkc.ir.builder import Value
from runtime_loader.artifact.settings import Lookup

MLP = f"{LAYER}.mlp"


@dataclass(frozen=True)
class Architecture:
    """A family with these layers, as its defaults."""

    defaults: Defaults
    latent: LatentSizes
    experts: ExpertSizes
    routing: SigmoidRouting

    def layer_count(self, config: ConfigReader) -> int:
        return config.size(self.defaults.lookup("num_hidden_layers"), MAX_LAYERS)

    def lower(self, config: ConfigReader, model_type: str, is_dense: Sequence[bool]) -> Model:
        # transformers ignores these keys, but the code that is published with the weights does not.
        config.expect_default(key("scoring_func", "sigmoid"), "a sigmoid router")
        config.expect_default(key("topk_method", "noaux_tc"), "noaux_tc")
        config.expect_default(key("moe_layer_freq", 1), "experts in every layer after the dense ones")

        latent = self.latent.read(config)
        decoder = read_decoder(config, replace(self.defaults, head_dim=latent.qk_rope_head_dim), RopeKeys(), None)
        names = ("num_local_experts", "n_routed_experts")
        count = Lookup(paths=names, name=names[1], default=self.experts.experts)
        choices, width = (
            key("num_experts_per_tok", self.experts.choices),
            key("moe_intermediate_size", self.experts.width),
        )
        sizes = read_expert_sizes(config, decoder.sizes.hidden, count, choices, width)
        shared_width = sizes.width * config.size(key("n_shared_experts", 1), MAX_WIDTH // sizes.width)
        routing, experts = self.routing.read(config, sizes), Experts(f"{MLP}.experts", sizes, gated(decoder.activation))

        def mixture(x: Value) -> Value:
            gate, up = linears(x, f"{MLP}.shared_experts", dict.fromkeys(["gate_proj", "up_proj"], shared_width))
            shared = linear(decoder.activation(gate) * up, f"{MLP}.shared_experts.down_proj", x.size)
            scores = router(x, f"{MLP}.gate", sizes.experts)
            return shared + experts(x, routing(scores, sizes.choices, f"{MLP}.gate.e_score_correction_bias"))

        attention = LatentAttention(decoder, latent)
        dense, sparse = (decoder.pre_norm_layer(attention, mlp) for mlp in (decoder.gated_mlp, mixture))
        return decoder.model(model_type, decoder.logits([dense if each else sparse for each in is_dense]))


DEEPSEEK_V3 = Architecture(
    Defaults(
        vocab_size=129280,
        hidden_size=7168,
        intermediate_size=18432,
        num_hidden_layers=61,
        num_attention_heads=128,
        num_key_value_heads=128,
        max_position_embeddings=4096,
    ),
    LatentSizes(q_lora_rank=1536, qk_nope_head_dim=128, v_head_dim=128),
    ExpertSizes(experts=256, choices=8, width=2048),
    SigmoidRouting(routed_scaling_factor=2.5, n_group=8, topk_group=4),
)


def lower(config: ConfigReader) -> Model:
    dense = config.integer(key("first_k_dense_replace", 3), minimum=0)
    return DEEPSEEK_V3.lower(config, "deepseek_v3", [n < dense for n in range(DEEPSEEK_V3.layer_count(config))])
