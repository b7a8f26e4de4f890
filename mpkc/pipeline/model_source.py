"""Finds the model that a build names, and reads the small files that go into the artifact."""

import logging
import os
from pathlib import Path

from mpkc.targets.target import presets
from runtime_loader.checkpoint import Checkpoint, Source, open_checkpoint
from runtime_loader.errors import MpkcError, UsageError, option
from runtime_loader.support.files import parse_json, refuse_lfs_pointer, repeated_keys
from runtime_loader.text import collect_text_files, end_token_ids
from runtime_loader.text.files import MODEL_CONFIG, TOKENIZER
from runtime_loader.text.generation_config import GenerationConfig
from runtime_loader.weights.binding import refuse_foreign_quantization

logger = logging.getLogger("mpkc")

_ADAPTER_CONFIG = "adapter_config.json"


def open_model(model: str | os.PathLike[str], revision: str | None, config_only: bool) -> Checkpoint | None:
    """None stands for a preset. A folder of the same name wins only if it holds a model: it may be the output."""
    if isinstance(model, str) and model.lower() in presets() and not Path(model, MODEL_CONFIG).exists():
        if not config_only:
            raise UsageError(
                f"{model!r} is a preset, which has no weights. "
                f"Add {option('config_only', True)}, or give a Hub id or a folder."
            )
        if revision is not None:
            raise UsageError(f"{option('revision')} is for Hub models, and {model!r} is a preset. Leave it out.")
        return None
    try:
        checkpoint = open_checkpoint(model, revision)
    except MpkcError as error:
        if config_only and isinstance(model, str) and "/" not in model:
            raise type(error)(f"{error.message}\nThe presets are {', '.join(presets())}.") from None
        raise
    refuse_foreign_quantization(checkpoint)
    _warn_of_what_is_ignored(checkpoint)
    return checkpoint


def name_of(source: Source) -> str:
    return source.location if source.kind == "hub" else Path(source.location).name


def _warn_of_what_is_ignored(checkpoint: Checkpoint) -> None:
    for key in repeated_keys(checkpoint.read_bytes(MODEL_CONFIG) or b"{}"):
        logger.warning("%s has the key %r more than once, and only the last counts.", MODEL_CONFIG, key)
    if checkpoint.read_bytes(_ADAPTER_CONFIG) is not None:
        logger.warning("The adapter that %s describes is not applied unless --lora names it.", _ADAPTER_CONFIG)


def read_text_files(checkpoint: Checkpoint) -> dict[str, bytes]:
    """A damaged file is refused here, and not on the machine that the artifact is shipped to."""
    files = collect_text_files(checkpoint)
    for name, data in files.items():
        check = parse_json if name.endswith(".json") else refuse_lfs_pointer
        check(data, checkpoint.source.describe_file(name))
    end_token_ids(checkpoint)
    generation = GenerationConfig(checkpoint)
    generation.sampling()
    generation.stop_strings()
    if TOKENIZER not in files:
        logger.info("There is no %s in %s, so the artifact cannot turn text into tokens.", TOKENIZER, checkpoint.source)
    return files
