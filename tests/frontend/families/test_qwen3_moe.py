from tests.frontend.families.contract import Family
from tests.support.lively import LivelyToy
from tests.support.toys import toy_config


class TestQwen3Moe(Family):
    toy = LivelyToy(toy_config("qwen3_moe", moe_intermediate_size=128, num_experts=6, num_experts_per_tok=2))
    real_widths = toy.changed(
        vocab_size=8001,
        hidden_size=2048,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
        moe_intermediate_size=768,
        num_experts=128,
        num_experts_per_tok=8,
        max_position_embeddings=4096,
    )
