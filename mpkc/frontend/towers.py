"""The text model inside a multimodal checkpoint: its settings are in `text_config`, and its tensors have a prefix."""

from collections.abc import Callable
from dataclasses import replace

from mpkc.frontend.config import ConfigReader, key
from mpkc.frontend.model import Model, lower_family
from mpkc.frontend.names import OUTPUT_HEAD, Prefixes
from runtime_loader.errors import MpkcError

SECTION, TIE = "text_config", "tie_word_embeddings"

NESTED = Prefixes(body=("model.language_model.",))
"""As transformers has the modules in memory, and saves the newer families."""
LLAVA = Prefixes(body=("language_model.model.", *NESTED.body), head=("language_model.", ""))


def outer_tie(config: ConfigReader, default: bool) -> bool:
    return config.flag(key(TIE, default, if_null=False))


def text_tower(
    config: ConfigReader,
    model_type: str,
    lower_text: Callable[[ConfigReader], Model],
    *,
    is_tied: bool,
    prefixes: Prefixes = NESTED,
    may_be_flat: bool = False,
) -> Model:
    """`is_tied` overrides the text model's own key. With `may_be_flat`, the settings may be at the top level.

    A tie often comes only from the wrapper's default, so a head that the checkpoint stores wins, as in transformers.
    """
    if not may_be_flat and config.is_null(key(SECTION)):
        raise MpkcError(f"config.json: {SECTION} is null or missing. A {model_type} has its text model's sizes there.")
    stores_head = any(name in config.tensors for name in prefixes.spellings(OUTPUT_HEAD))
    with config.within(SECTION, settled={TIE: is_tied and not stores_head}) as text_config:
        model = lower_family(lower_text, text_config)
    return replace(model, model_type=model_type, prefixes=replace(prefixes, head_is_optional=is_tied))
