from tests.frontend.families.contract import Family
from tests.support.lively import LivelyToy
from tests.support.toys import toy_config

TEXT = toy_config(
    "gemma3_text",
    head_dim=32,
    query_pre_attn_scalar=24,
    sliding_window=9,
    sliding_window_pattern=2,
    rope_scaling={"rope_type": "linear", "factor": 8.0},
)
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "patch_size": 14}


class TestGemma3(Family):
    toy = LivelyToy(
        {"model_type": "gemma3", "text_config": TEXT, "vision_config": VISION},
        {"norm.weight": (0, 0.25)},
        "AutoModelForImageTextToText",
    )
    real_widths = toy.changed(
        vocab_size=8001,
        hidden_size=2560,
        intermediate_size=10240,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=256,
        query_pre_attn_scalar=256,
        sliding_window=1024,
        max_position_embeddings=4096,
    )
