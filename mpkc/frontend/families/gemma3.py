"""Gemma 3 from 4B up, without its vision tower."""

from mpkc.frontend.config import ConfigReader, key
from mpkc.frontend.families import gemma3_text
from mpkc.frontend.model import Model
from mpkc.frontend.towers import LLAVA, outer_tie, text_tower


def lower(config: ConfigReader) -> Model:
    return text_tower(config, "gemma3", _lower_text, is_tied=outer_tie(config, True), prefixes=LLAVA)


def _lower_text(config: ConfigReader) -> Model:
    # transformers applies this cap in the text model alone, and ignores it in the wrapper.
    config.expect_default(key("final_logit_softcapping"), "no cap on the logits")
    return gemma3_text.lower(config)
