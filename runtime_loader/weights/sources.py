"""Finds the weights for an artifact, and checks that they belong to it."""

import logging
import os
from dataclasses import dataclass

from runtime_loader.artifact.folder import Artifact
from runtime_loader.artifact.manifest import BUNDLE_FOLDER, DRAFTER_BUNDLE_FOLDER
from runtime_loader.artifact.settings import check_settings
from runtime_loader.checkpoint import Checkpoint, Source, open_bundle, open_checkpoint, open_source
from runtime_loader.checkpoint.drafter import WithDrafter
from runtime_loader.errors import MpkcError, UsageError, about_the_drafter, option
from runtime_loader.weights.binding import (
    check_origins,
    check_ties,
    drafters_part,
    narrowed_to,
    refuse_foreign_quantization,
)
from runtime_loader.weights.lora import open_adapter, warn_of_another_template, with_adapter

logger = logging.getLogger("mpkc")

RANDOM = "random"
WeightsArgument = str | os.PathLike[str] | None


@dataclass(frozen=True)
class Weights:
    tensors: Checkpoint | None
    """None if the weights are random, or if the artifact needs none."""
    text: Checkpoint
    """Where the tokenizer, the chat template and the generation defaults are."""


def find_weights(artifact: Artifact, given: WeightsArgument, lora: WeightsArgument = None) -> Weights:
    """Looks at `given`, then in the artifact, then where the artifact was built from. `lora` is a PEFT adapter."""
    if lora is None:
        return _find_base(artifact, given)
    if given == RANDOM:
        raise UsageError(f"{option('lora')} needs the weights that it was trained on, not {option('weights', RANDOM)}.")
    adapter = open_adapter(lora)  # Refuses before the model downloads.
    base = _find_base(artifact, given)
    assert base.tensors, "only a function can be without weights"
    warn_of_another_template(base.text, adapter)
    return Weights(with_adapter(artifact.manifest, base.tensors, adapter), base.text)


def _find_base(artifact: Artifact, given: WeightsArgument) -> Weights:
    own_text = open_checkpoint(artifact.folder)
    if not artifact.manifest.kernel.pack_steps:
        return Weights(None, own_text)
    if given == RANDOM:
        logger.info("Weights: random")
        return Weights(None, own_text)
    if given is not None:
        checkpoint = _bind(artifact, open_checkpoint(given))
        return Weights(_with_drafter(artifact, checkpoint), checkpoint)
    if artifact.manifest.bundles_weights:
        checkpoint = _bind(artifact, open_bundle(artifact.folder / BUNDLE_FOLDER))
        return Weights(_with_drafter(artifact, checkpoint), own_text)
    source = _recorded_source(artifact)
    try:
        checkpoint = _bind(artifact, open_source(source))
    except MpkcError as error:
        raise _no_weights(artifact, f"{source}: {error.message}") from None
    return Weights(_with_drafter(artifact, checkpoint), own_text)


def find_text(artifact: Artifact, given: WeightsArgument) -> Checkpoint:
    """The `text` of what `find_weights` will find, without reading or downloading any weights."""
    if given is None and not artifact.manifest.bundles_weights:
        _recorded_source(artifact)
    return open_checkpoint(artifact.folder if given is None or given == RANDOM else given)


def _recorded_source(artifact: Artifact) -> Source:
    if artifact.manifest.source is None:
        raise _no_weights(artifact, "the manifest: names no checkpoint")
    return artifact.manifest.source


def _no_weights(artifact: Artifact, last_try: str) -> MpkcError:
    return MpkcError(
        f"No usable weights. Tried:\n  {option('weights')}: not given\n  {str(artifact.folder)!r}: none bundled\n"
        f"  {last_try}\nGive {option('weights', 'MODEL')} or {option('weights', RANDOM)}, "
        f"or build with {option('bundle_weights', True)}."
    )


def _with_drafter(artifact: Artifact, model: Checkpoint) -> Checkpoint:
    """A drafter without a checkpoint of its own is in the model's."""
    info, origins = artifact.manifest.drafter, artifact.manifest.kernel.origins(of_drafter=True)
    if not origins:
        return model
    if info is None:
        return WithDrafter(model, drafters_part(model, origins, {}))
    with about_the_drafter():
        if artifact.manifest.bundles_weights:
            checkpoint = open_bundle(artifact.folder / DRAFTER_BUNDLE_FOLDER)
        elif info.source:
            checkpoint = open_source(info.source)
        else:
            raise MpkcError(f"{info.name!r} is a preset, which has no weights. Give {option('weights', RANDOM)}.")
        check_settings(info.settings, checkpoint.config())
    return WithDrafter(model, drafters_part(checkpoint, origins, info.tied))


def _bind(artifact: Artifact, checkpoint: Checkpoint) -> Checkpoint:
    model = artifact.manifest.model
    origins, tied = artifact.manifest.kernel.origins(), model.tied if model else {}
    if model:
        wants_codes = any(origin.scheme and origin.scheme.container != "floats" for origin in origins)
        check_settings(model.settings, checkpoint.config() if wants_codes else checkpoint.config_file())
    checkpoint = narrowed_to(checkpoint, origins, tied)
    infos = checkpoint.tensor_infos()
    if artifact.manifest.kernel.part:  # Other hosts' tensors share its shards, and the model does not ignore those.
        modules = {view.module for origin in origins for source in origin.sources for view in source.views}
        infos = {name: info for name, info in infos.items() if name.startswith((*modules,))}
    try:
        check_origins(origins, infos, tied)
    except MpkcError:
        if model:  # These errors name the cause of a tensor's wrong type.
            check_settings(model.settings, checkpoint.config())
            refuse_foreign_quantization(checkpoint)
        raise
    logger.info("Weights: %s", checkpoint.source)
    checkpoint.weight_files()
    check_ties(tied, checkpoint, origins)
    return checkpoint
