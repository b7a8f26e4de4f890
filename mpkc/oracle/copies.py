"""Temporary forms of a checkpoint that transformers can load."""

import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from mpkc.frontend.rope import UNSCALED_KEYS
from runtime_loader.checkpoint import Checkpoint, open_checkpoint
from runtime_loader.errors import MpkcError
from runtime_loader.support.files import parse_json
from runtime_loader.weights.binding import narrowed_to
from runtime_loader.weights.formats import to_bf16
from runtime_loader.weights.origins import Origin

_NOT_IN_A_PLAIN_COPY = ("quantization_config", "transformers_weights")


@contextmanager
def in_plain_utf8(folder: Path) -> Iterator[Path]:
    """Links to the checkpoint's files, with its JSON written again: transformers reads no other encoding."""
    with tempfile.TemporaryDirectory(prefix="mpkc-reference-") as name:
        for path in folder.iterdir():
            if path.name == "config.json":
                _write_config(parse_json(path.read_bytes(), repr(str(path))), Path(name))
            elif path.name.endswith(".safetensors.index.json"):
                with suppress(MpkcError):  # The engine has read the index that counts, so this one is a stray.
                    _write_index(path, Path(name))
            elif path.suffix != ".json":
                Path(name, path.name).symlink_to(path)
        yield Path(name)


@contextmanager
def dequantized(folder: Path, origins: Sequence[Origin]) -> Iterator[Path]:
    """A copy of the checkpoint, with the values that the kernel decodes."""
    checkpoint = narrowed_to(open_checkpoint(folder), origins)
    with checkpoint, tempfile.TemporaryDirectory(prefix="mpkc-reference-") as name:
        tensors = _plain_tensors(checkpoint, origins)
        save_file(tensors, Path(name, "model.safetensors"), {"format": "pt"})
        config = {key: value for key, value in checkpoint.config().items() if key not in _NOT_IN_A_PLAIN_COPY}
        _write_config(config, Path(name))
        tensors.clear()
        yield Path(name)


def _write_index(path: Path, folder: Path) -> None:
    """Leaves out the shards that were not downloaded, such as a vision tower's. transformers makes up their tensors."""
    index = parse_json(path.read_bytes(), repr(str(path)))
    if isinstance(shards := index.get("weight_map"), dict):
        index["weight_map"] = {name: file for name, file in shards.items() if (path.parent / str(file)).exists()}
    (folder / path.name).write_text(json.dumps(index))


def _plain_tensors(checkpoint: Checkpoint, origins: Sequence[Origin]) -> dict[str, np.ndarray]:
    """Each has the name and the layout that it would have in an unquantized checkpoint."""
    tensors: dict[str, np.ndarray] = {}
    for origin in origins:
        view = origin.view_in(checkpoint.tensor_infos())
        if view.tensor not in tensors:
            is_coded = origin.stored_scheme is not None
            tensors[view.tensor] = (
                to_bf16(np.zeros(view.stored_shape, "u1")) if is_coded else checkpoint.tensor(view.tensor)
            )
        if origin.scheme:
            if not tensors[view.tensor].flags.writeable:
                tensors[view.tensor] = to_bf16(tensors[view.tensor])
            origin.part_of(tensors[view.tensor], view)[...] = origin.values(checkpoint)
    return tensors


def _write_config(config: dict[str, Any], folder: Path) -> None:
    text = {"text_config": _with_theta_kept(config["text_config"])} if config.get("text_config") else {}
    (folder / "config.json").write_text(json.dumps(_with_theta_kept(config) | text))


def _with_theta_kept(config: dict[str, Any]) -> dict[str, Any]:
    """Repeats the model's theta in an added `rope_scaling`, beside which transformers would drop it."""
    if (added := config.get("rope_scaling")) and (own := config.get("rope_parameters")):
        own = own.get("full_attention") or own
        config = config | {"rope_scaling": {key: own[key] for key in UNSCALED_KEYS if key in own} | added}
    return config
