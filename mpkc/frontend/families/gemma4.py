"""Gemma 4 without its vision and audio towers."""

from mpkc.frontend.config import ConfigReader
from mpkc.frontend.families import gemma4_text
from mpkc.frontend.model import Model
from mpkc.frontend.towers import outer_tie, text_tower


def lower(config: ConfigReader) -> Model:
    return text_tower(config, "gemma4", gemma4_text.lower, is_tied=outer_tie(config, True))
