"""A drafter's config to the op graphs that stand beside a model's. docs/speculation.md describes each kind."""

from collections.abc import Container
from typing import Any

from mpkc.frontend.config import ConfigReader
from mpkc.frontend.drafters import dflash, eagle3
from mpkc.frontend.drafters.mtp import lower_mtp
from mpkc.frontend.drafters.parts import Lowered, Target
from mpkc.frontend.drafters.smaller_model import lower_ngram, lower_smaller_model
from mpkc.frontend.model import Model, is_only_a_drafter
from runtime_loader.artifact.settings import show
from runtime_loader.errors import MpkcError

__all__ = ["Lowered", "lower_drafter", "lower_mtp", "lower_ngram"]


def lower_drafter(config: dict[str, Any], tensors: Container[str], model: Model) -> Lowered:
    """`tensors` are the names in the drafter's checkpoint, if there is one."""
    if not is_only_a_drafter(config):
        return lower_smaller_model(config, tensors, model)
    reader, kind = ConfigReader(config, tensors), config.get("speculators_model_type")
    architectures = str(config.get("architectures")).lower()
    if kind == "eagle3" or (kind is None and "eagle3" in architectures):
        return eagle3.lower(reader, Target(model))
    if kind is None and "dflashdraftmodel" in architectures:
        return dflash.lower(reader, Target(model))
    name = "architectures" if kind is None else "speculators_model_type"
    raise MpkcError(
        f"config.json: {name} is {show(config[name])}, which is not supported. Use a smaller model, a "
        "DFlashDraftModel, or EAGLE-3 in its own format or that of speculators."
    )
