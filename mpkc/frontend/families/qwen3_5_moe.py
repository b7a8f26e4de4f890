"""Qwen3.5 and later with experts, without the vision tower. On text, `mrope_section` changes nothing."""

from mpkc.frontend.config import ConfigReader
from mpkc.frontend.families import qwen3_5_moe_text
from mpkc.frontend.model import Model
from mpkc.frontend.towers import outer_tie, text_tower


def lower(config: ConfigReader) -> Model:
    return text_tower(config, "qwen3_5_moe", qwen3_5_moe_text.lower, is_tied=outer_tie(config, False))
