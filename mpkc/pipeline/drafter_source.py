"""Finds the drafter that a build names, and checks it against the model."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mpkc.frontend import Model
from mpkc.frontend.drafters import Lowered, lower_drafter, lower_mtp, lower_ngram
from mpkc.ir.graph import Drafter
from mpkc.ir.rows import MAX_DRAFTS
from mpkc.pipeline.model_source import name_of
from mpkc.targets.target import CONFIGS, presets
from runtime_loader.artifact.manifest import DrafterInfo
from runtime_loader.checkpoint import Checkpoint, open_checkpoint
from runtime_loader.errors import MpkcError, UsageError, about_the_drafter, option
from runtime_loader.support.files import parse_json
from runtime_loader.text import Tokenizer
from runtime_loader.text.files import MODEL_CONFIG, TOKENIZER
from runtime_loader.weights.binding import drafters_part
from runtime_loader.weights.origins import Origin

_MOST_PADDING = 1024


@dataclass(frozen=True)
class FoundDrafter:
    drafter: Drafter
    info: DrafterInfo | None = None
    checkpoint: Checkpoint | None = None
    """The shards with its weights, once they are checked. They may be the model's."""


@dataclass(frozen=True)
class Drafted:
    """The model that a drafter is for."""

    model: Model
    config: dict[str, Any]
    checkpoint: Checkpoint | None


def find_drafter(
    draft: str | os.PathLike[str], tokens: int | None, drafted: Drafted, config_only: bool
) -> FoundDrafter:
    """A name wins over a folder that holds no model, as it does for the model itself."""
    word = draft.lower() if isinstance(draft, str) and not Path(draft, MODEL_CONFIG).exists() else ""
    known = presets() | {path.stem: path for path in (CONFIGS / "drafters").glob("*.json")}
    checkpoint, name = None, None
    if word == "ngram":
        lowered = lower_ngram()
    elif word == "mtp":
        lowered, checkpoint = lower_mtp(drafted.config, drafted.model), drafted.checkpoint
    elif word in known and not config_only:
        raise UsageError(
            f"{option('draft', word)} is a preset, which has no weights. Add {option('config_only', True)}."
        )
    else:
        with about_the_drafter():
            checkpoint = None if word in known else open_checkpoint(draft)
            config = checkpoint.config() if checkpoint else parse_json(known[word].read_bytes(), f"preset {word}")
            lowered = lower_drafter(config, checkpoint if checkpoint and not config_only else (), drafted.model)
            name = name_of(checkpoint.source) if checkpoint else word
            if lowered.vocab_size:
                _check_tokens(checkpoint, lowered, drafted)
    source = checkpoint.source if checkpoint else None
    info = None if name is None else DrafterInfo(name=name, settings=lowered.settings, tied=lowered.tied, source=source)
    checked = (
        drafters_part(checkpoint, _origins(lowered.drafter), lowered.tied) if checkpoint and not config_only else None
    )
    return FoundDrafter(_with_tokens(lowered, tokens), info, checked)


def _origins(drafter: Drafter) -> list[Origin]:
    return [origin for graph in drafter.graphs for origin in graph.origins]


def _with_tokens(lowered: Lowered, tokens: int | None) -> Drafter:
    if tokens and tokens > (lowered.most_tokens or tokens):
        raise UsageError(
            f"{option('draft_tokens', tokens)} is past the drafter's block_size, which leaves {lowered.most_tokens} "
            "drafts after the anchor. Give that or less."
        )
    rules = lowered.drafter.rules
    return replace(lowered.drafter, rules=rules.model_copy(update={"tokens": tokens or min(rules.tokens, MAX_DRAFTS)}))


def _check_tokens(checkpoint: Checkpoint | None, lowered: Lowered, drafted: Drafted) -> None:
    """The tokenizers decide. Without them, the sizes of the vocabularies may differ only as padding does."""
    own, models = _token_ids(checkpoint), _token_ids(drafted.checkpoint)
    if differing := [token for token in own.keys() & models.keys() if own[token] != models[token]]:
        first = min(differing, key=models.__getitem__)
        raise MpkcError(
            f"{TOKENIZER}: the token {first!r} has the id {own[first]}, and {models[first]} in the model's "
            "vocabulary. Use a drafter with the model's tokenizer."
        )
    size, models_size = lowered.vocab_size, drafted.model.vocab_size
    if own and models and 2 * len(own.keys() & models.keys()) > max(len(own), len(models)):
        return
    if (own and models) or abs(size - models_size) > min(_MOST_PADDING, models_size // 8):
        raise MpkcError(
            f"Its vocabulary is not the model's: vocab_size is {size}, and the model has {models_size}. "
            "Use a drafter with the model's tokenizer."
        )


def _token_ids(checkpoint: Checkpoint | None) -> dict[str, int]:
    if checkpoint is None or checkpoint.read_bytes(TOKENIZER) is None:
        return {}
    return Tokenizer.from_checkpoint(checkpoint).vocabulary()
