"""Mistral Small 3.1 and later, and Ministral 3, without their vision tower."""

from mpkc.frontend.config import ConfigReader
from mpkc.frontend.families import ministral3, mistral
from mpkc.frontend.model import RENAMED_TYPES, Model
from mpkc.frontend.towers import LLAVA, outer_tie, text_tower
from runtime_loader.artifact.settings import Lookup

TEXT_MODELS = {"mistral": mistral.lower, "ministral3": ministral3.lower}


def lower(config: ConfigReader) -> Model:
    return text_tower(config, "mistral3", _lower_text, is_tied=outer_tie(config, True), prefixes=LLAVA)


def _lower_text(config: ConfigReader) -> Model:
    named = Lookup(paths=("model_type",), default="mistral", synonyms=RENAMED_TYPES)
    return TEXT_MODELS[config.choice(named, TEXT_MODELS)](config)
