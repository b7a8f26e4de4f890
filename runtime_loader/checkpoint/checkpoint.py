"""A checkpoint, opened by a folder's name or a Hub id, and read in the same way wherever its files are."""

import mmap
import os
import re
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from runtime_loader.checkpoint.header import TensorInfo, require_size
from runtime_loader.checkpoint.hub import HubStore
from runtime_loader.checkpoint.layout import PARALLEL_FILES, WEIGHTS_KEY, WeightLayout, missing_config, read_layout
from runtime_loader.checkpoint.modelopt import with_modelopt_section
from runtime_loader.checkpoint.store import CONFIG_FILE, FolderStore, Source, Store, explained_os_errors, read_whole
from runtime_loader.errors import MpkcError, UsageError, option
from runtime_loader.support.files import checked_relative_path, parse_json, real_path

_MAX_CONFIG_BYTES = 16 * 2**20

_NAME = r"\w(?:[\w.-]{0,94}\w)?"
HUB_ID = re.compile(rf"(?!.*(?:--|\.\.|\.git$))(?:{_NAME}/)?{_NAME}", re.ASCII)
_LAYER = re.compile(r".*?\.\d+\.")
_NOT_A_GIT_REVISION = re.compile(r"^$|^/|\.\.|[\s\\\0]")


class Checkpoint:
    """What `open_checkpoint` returns. Nothing is read or downloaded until it is asked for."""

    def __init__(self, store: Store, is_bundle: bool = False, prefixes: tuple[str, ...] = ("",)) -> None:
        self.source = store.source
        self._store, self._is_bundle, self._prefixes = store, is_bundle, prefixes
        self._mapped_files: dict[str, np.ndarray] = {}

    def read_bytes(self, name: str) -> bytes | None:
        """A small file's contents, or None if the checkpoint has no such file."""
        return read_whole(self._store, name) if self._store.has(self._checked(name)) else None

    def list_folder(self, name: str) -> list[str]:
        """The files directly in a subfolder, if there is one. They are sorted, and named as `read_bytes` takes them."""
        return sorted(self._store.list_folder(self._checked(name)))

    def read_json(self, name: str) -> dict[str, Any] | None:
        data = self.read_bytes(name)
        return None if data is None else parse_json(data, self.source.describe_file(name))

    def config(self) -> dict[str, Any]:
        return with_modelopt_section(self.config_file(), self.read_json)

    def config_file(self) -> dict[str, Any]:
        """Without what ModelOpt keeps beside it. To learn that no such file exists may take a request to the Hub."""
        if not self._store.has(CONFIG_FILE):
            raise missing_config(self._store)
        data = read_whole(self._store, CONFIG_FILE, _MAX_CONFIG_BYTES)
        return parse_json(data, self.source.describe_file(CONFIG_FILE))

    def tensor_infos(self) -> Mapping[str, TensorInfo]:
        """Reads only the files' headers, and checks that each file is as long as its header says."""
        return self._infos

    def __contains__(self, tensor: object) -> bool:
        return isinstance(tensor, str) and tensor in self.narrowed([tensor]).tensor_infos()

    def narrowed(self, tensors: Iterable[str]) -> "Checkpoint":
        """Without the shards that hold nothing of these tensors' layers or modules, such as a vision tower's.

        Not even their headers are read, so a cache that lacks them needs no network.
        """
        prefixes = {layer[0] if (layer := _LAYER.match(name)) else name.removesuffix(".weight") for name in tensors}
        return Checkpoint(self._store, self._is_bundle, tuple(prefixes))

    def weight_files(self) -> dict[str, Path]:
        """The local paths of the index, if any, and of the files with weights, downloaded if need be."""
        files = self._layout.files
        with ThreadPoolExecutor(PARALLEL_FILES) as pool:
            return dict(zip(files, pool.map(self._store.fetch, files), strict=True))

    def tensor(self, name: str) -> np.ndarray:
        """A read-only view of the mapped file. Its data may not be aligned, even to the size of an element."""
        stored = self._layout.tensors.get(name)
        if stored is None:
            raise MpkcError(f"There is no tensor {name!r} in {self.source}. Check that it is the right model.")
        info, types = stored.info, _numpy_types()
        if info.dtype not in types:
            raise MpkcError(
                f"Tensor {name!r} in {self.source} has the type {info.dtype!r}. "
                f"Give a checkpoint whose weights are in one of {', '.join(types)}."
            )
        contents = self._map(info.file)
        require_size(self.source.describe_file(info.file), contents.size, stored.stop)
        return contents[stored.start : stored.stop].view(types[info.dtype]).reshape(info.shape)

    def close(self) -> None:
        """Tensors that are still held stay valid: a file is unmapped when its last tensor goes."""
        self._mapped_files.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @cached_property
    def _layout(self) -> WeightLayout:
        named = self.config_file().get(WEIGHTS_KEY) if self._store.has(CONFIG_FILE) else None
        if self._is_bundle and not (isinstance(named, str) and self._store.has(named)):
            named = None  # Format 1 lets a bundle hold the usual files, whatever its config names.
        return read_layout(self._store, named, self._prefixes)

    @cached_property
    def _infos(self) -> dict[str, TensorInfo]:
        return {name: tensor.info for name, tensor in self._layout.tensors.items()}

    def _checked(self, name: str) -> str:
        return checked_relative_path(name, f"A request to {self.source}")

    def _map(self, name: str) -> np.ndarray:
        if name not in self._mapped_files:
            path = self._store.fetch(name)
            with explained_os_errors(path), path.open("rb") as file:
                mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b""
            self._mapped_files[name] = np.frombuffer(mapping, np.uint8)
        return self._mapped_files[name]


def _numpy_types() -> dict[str, type[np.generic]]:
    import ml_dtypes  # Slow to import, and a build reads no tensor.

    return {
        "BF16": ml_dtypes.bfloat16,
        "F16": np.float16,
        "F32": np.float32,
        "F8_E4M3": ml_dtypes.float8_e4m3fn,
        "I32": np.int32,
        "I64": np.int64,
        "U8": np.uint8,
    }


def open_checkpoint(model: str | os.PathLike[str], revision: str | None = None) -> Checkpoint:
    """Open the folder `model` if there is one, and otherwise that Hub model, pinned to the commit of `revision`."""
    name = os.fspath(model)
    if not name:
        raise UsageError("The model's name is empty. Give a folder or a Hub id such as 'Qwen/Qwen3-0.6B'.")
    path = real_path(name)
    with explained_os_errors(path):
        is_folder, exists = path.is_dir(), path.exists()

    if is_folder:
        if revision is not None:
            raise UsageError(
                f"{option('revision', revision)} is for Hub models, and {name!r} is a folder. Leave it out."
            )
        return Checkpoint(FolderStore(path))
    if exists:
        raise MpkcError(f"{name!r} is a file. Give the folder that holds config.json and the safetensors weights.")
    if not isinstance(model, str) or not HUB_ID.fullmatch(name):
        raise MpkcError(f"There is no folder {name!r}. Check the path, or give a Hub id such as 'Qwen/Qwen3-0.6B'.")
    return _open_on_hub(name, revision)


def open_source(source: Source) -> Checkpoint:
    """Open what a manifest records. Its kind decides, whatever the current folder holds."""
    if source.kind == "folder":
        return open_checkpoint(Path(source.location))
    if not HUB_ID.fullmatch(source.location):
        raise MpkcError(f"{source.location!r} is not a Hub id. Rebuild the artifact.")
    return _open_on_hub(source.location, source.revision)


def open_bundle(folder: Path) -> Checkpoint:
    """Open the copy of a checkpoint that an artifact holds."""
    return Checkpoint(FolderStore(folder), is_bundle=True)


def _open_on_hub(name: str, revision: str | None) -> Checkpoint:
    if revision is not None and _NOT_A_GIT_REVISION.search(revision):
        raise UsageError(f"{option('revision', revision)} can't be a revision. Give a branch, a tag or a commit.")
    return Checkpoint(HubStore(name, revision or "main"))
