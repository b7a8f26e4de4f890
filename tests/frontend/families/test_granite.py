import pytest

from mpkc.frontend import lower_model
from runtime_loader.errors import MpkcError
from tests.frontend.families.contract import Family
from tests.support.lively import LivelyToy
from tests.support.toys import toy_config

MULTIPLIERS = {"embedding_multiplier": 3, "attention_multiplier": 0.15, "residual_multiplier": 0.6, "logits_scaling": 2}


class TestGranite(Family):
    toy = LivelyToy(toy_config("granite", tie_word_embeddings=True, **MULTIPLIERS))
    real_widths = toy.changed(
        vocab_size=8001,
        hidden_size=4096,
        intermediate_size=12800,
        num_attention_heads=32,
        num_key_value_heads=8,
        attention_multiplier=0.08,
        max_position_embeddings=4096,
    )

    @pytest.mark.parametrize("name", MULTIPLIERS)
    def test_a_multiplier_of_zero_is_refused(self, name):
        with pytest.raises(MpkcError, match=f"{name} is 0"):
            lower_model(self.toy.changed(**{name: 0}).config)
