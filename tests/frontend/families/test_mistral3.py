import json

import pytest

from mpkc.frontend import lower_model
from runtime_loader.artifact.settings import check_settings
from runtime_loader.errors import MpkcError
from tests.frontend.families.contract import Family, assert_graph_matches
from tests.support.lively import LivelyToy
from tests.support.toys import toy_config

ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "original_max_position_embeddings": 12,
    "llama_4_scaling_beta": 0.3,
}
MINISTRAL3 = toy_config("ministral3", head_dim=32, rope_parameters=ROPE)
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}


def wrapped(text, **outer):
    config = {"model_type": "mistral3", "text_config": text, "vision_config": VISION, **outer}
    return LivelyToy(config, model_class="AutoModelForImageTextToText")


class TestMistral3(Family):
    toy = wrapped(MINISTRAL3)
    real_widths = toy.changed(
        vocab_size=8001,
        hidden_size=4096,
        intermediate_size=14336,
        num_attention_heads=32,
        num_key_value_heads=8,
        head_dim=128,
        rope_parameters=ROPE | {"original_max_position_embeddings": 256, "llama_4_scaling_beta": 0.1},
        max_position_embeddings=4096,
    )


def test_a_mistral_tower_with_a_head_of_its_own_matches(tmp_path):
    assert_graph_matches(wrapped(toy_config("mistral", head_dim=32), tie_word_embeddings=False), tmp_path)


def test_ministral3_alone_matches_with_the_rope_that_transformers_makes_up(tmp_path):
    toy = LivelyToy(toy_config("ministral3", head_dim=32, sliding_window=9))
    assert_graph_matches(toy, tmp_path)
    model, saved = lower_model(toy.config), json.loads((tmp_path / "config.json").read_text())
    assert model.graph.structure == lower_model(saved).graph.structure
    check_settings(model.settings, saved)


def test_another_tower_is_refused():
    with pytest.raises(MpkcError, match=r'text_config\.model_type is "mistral4".*ministral3, mistral'):
        lower_model(wrapped(toy_config("mistral4")).config)
