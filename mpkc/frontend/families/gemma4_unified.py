"""Gemma 4 12B without its embedders of images and audio."""

from functools import partial

from mpkc.frontend.config import ConfigReader
from mpkc.frontend.families import gemma4_text
from mpkc.frontend.model import Model
from mpkc.frontend.towers import outer_tie, text_tower


def lower(config: ConfigReader) -> Model:
    lower_text = partial(gemma4_text.lower, unified=True)
    return text_tower(config, "gemma4_unified", lower_text, is_tied=outer_tie(config, True))
