"""Writes a function as an artifact."""

from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from mpkc.ir.graph import Graph
from mpkc.pipeline.cache import compile_cached, default_cache_dir, digest, kernel_key
from mpkc.pipeline.output import check_replaceable, write_artifact
from mpkc.targets.target import Target
from runtime_loader.artifact.folder import describe_file
from runtime_loader.artifact.manifest import BUNDLE_FOLDER, Manifest
from runtime_loader.errors import MpkcError, UsageError
from runtime_loader.support.files import real_path

_STORED_AS_THEY_ARE = ("bfloat16", "float16", "float32")


def save_function(out: Path, graph: Graph, target: Target, tensors: Mapping[str, np.ndarray]) -> None:
    """`tensors` has all of the graph's weights, or none."""
    if tensors and (missing := sorted(graph.tensors.keys() - tensors.keys())):
        raise UsageError(f"The weight {missing[0]!r} has no values, and others have. Give them for all or for none.")
    stored = {name: _storable(name, tensor) for name, tensor in tensors.items()}
    check_replaceable(out)
    compiled, key = compile_cached(graph, target, real_path(default_cache_dir())), kernel_key(graph, target)
    files: dict[str, bytes | Path] = {**compiled.files}
    with TemporaryDirectory(prefix="mpkc-") as folder:
        if stored:
            try:
                save_file(stored, weights := Path(folder, "model.safetensors"))
            except SafetensorError as error:
                raise MpkcError(f"Cannot write the weights to {folder!r}: {error}. Set TMPDIR elsewhere.") from None
            files[f"{BUNDLE_FOLDER}/{weights.name}"], key = weights, digest(key, describe_file(weights).sha256)
        write_artifact(out, Manifest(key=key, files={}, kernel=compiled.kernel, model=None, source=None), files)


def _storable(name: str, tensor: np.ndarray) -> np.ndarray:
    if tensor.dtype.name in _STORED_AS_THEY_ARE:
        return np.ascontiguousarray(tensor)
    if tensor.dtype.kind not in "biuf":
        raise UsageError(
            f"The weight {name!r} is {tensor.dtype}. Convert it to one of {', '.join(_STORED_AS_THEY_ARE)}."
        )
    return np.ascontiguousarray(tensor, np.float32)
