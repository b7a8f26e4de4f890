"""Adapters and updates name weights as a model in transformers' memory does, and not always as its checkpoint does."""

from collections.abc import Iterable, Sequence

from runtime_loader.checkpoint import Checkpoint
from runtime_loader.checkpoint.drafter import DRAFTER_PREFIX
from runtime_loader.weights.origins import Origin

_BODY, _LANGUAGE_MODEL = "model.", "language_model."


def text_only_name(name: str) -> str:
    """The name in a multimodal model's language model, when a trainer has loaded only that."""
    return name.replace(_LANGUAGE_MODEL, "", 1)


def unknown_among(names: Sequence[str], sources: Iterable[Origin], checkpoint: Checkpoint | None) -> list[str]:
    """Leaves out what the checkpoint has and the model ignores. `names` are none of the model's.

    A part of which the model reads nothing, such as a vision tower, counts as a whole, since transformers renames the
    tensors in it.
    """
    if not names or checkpoint is None:
        return list(names)
    parts = set(map(_part_of, names)) - {_part_of(view.tensor) for source in sources for view in source.views}
    stored = checkpoint.narrowed([*names, *parts, *(_BODY + part for part in parts)]).tensor_infos()
    ignored = parts.intersection(map(_part_of, stored))
    return [name for name in names if name not in stored and _part_of(name) not in ignored]


def _part_of(name: str) -> str:
    return text_only_name(name).removeprefix(DRAFTER_PREFIX).removeprefix(_BODY).partition(".")[0]
