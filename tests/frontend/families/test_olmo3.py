import json

import pytest

from mpkc.frontend import lower_model
from runtime_loader.artifact.settings import check_settings
from runtime_loader.errors import MpkcError
from tests.frontend.families.contract import Family
from tests.support.lively import LivelyToy
from tests.support.toys import toy_config

YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64, "attention_factor": 1.2}


class TestOlmo3(Family):
    toy = LivelyToy(
        toy_config(
            "olmo3",
            layer_types=["sliding_attention", "full_attention"],
            sliding_window=9,
            rope_theta=500000,
            rope_scaling=YARN,
        )
    )
    real_widths = toy.changed(
        vocab_size=8001,
        hidden_size=4096,
        intermediate_size=11008,
        num_attention_heads=32,
        num_key_value_heads=32,
        sliding_window=1024,
        rope_scaling=YARN | {"original_max_position_embeddings": 512},
        max_position_embeddings=4096,
    )

    def test_the_published_spelling_of_rope_means_what_transformers_saves(self, folder):
        published, saved = lower_model(self.toy.config), json.loads((folder / "config.json").read_text())
        assert "rope_scaling" not in saved
        assert published.graph.structure == lower_model(saved).graph.structure
        check_settings(published.settings, saved)

    def test_one_rope_for_all_layers_is_refused(self):
        with pytest.raises(MpkcError, match=r"rope_parameters\.rope_type"):
            lower_model(toy_config("olmo3", rope_parameters=YARN))
