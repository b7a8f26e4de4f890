"""Decides whether a model's name means a folder or the Hub."""

import os
import re
from pathlib import Path

from runtime_loader.checkpoint.hub import HubStore
from runtime_loader.checkpoint.reader import Checkpoint
from runtime_loader.checkpoint.source import Source
from runtime_loader.checkpoint.store import FolderStore, explained_os_errors
from runtime_loader.errors import MpkcError, UsageError, option
from runtime_loader.support.paths import real_path

_NAME = r"\w(?:[\w.-]{0,94}\w)?"
_HUB_ID = re.compile(rf"(?!.*(?:--|\.\.|\.git$))(?:{_NAME}/)?{_NAME}", re.ASCII)
_NOT_A_GIT_REVISION = re.compile(r"^$|^/|\.\.|[\s\\\0]")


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
    if not isinstance(model, str) or not _HUB_ID.fullmatch(name):
        raise MpkcError(f"There is no folder {name!r}. Check the path, or give a Hub id such as 'Qwen/Qwen3-0.6B'.")
    return _open_on_hub(name, revision)


def open_source(source: Source) -> Checkpoint:
    """Open what a manifest records. Its kind decides, whatever the current folder holds."""
    if source.kind == "folder":
        return open_checkpoint(Path(source.location))
    if not _HUB_ID.fullmatch(source.location):
        raise MpkcError(f"{source.location!r} is not a Hub id. Rebuild the artifact.")
    return _open_on_hub(source.location, source.revision)


def open_bundle(folder: Path) -> Checkpoint:
    """Open the copy of a checkpoint that an artifact holds."""
    return Checkpoint(FolderStore(folder), is_bundle=True)


def _open_on_hub(name: str, revision: str | None) -> Checkpoint:
    if revision is not None and _NOT_A_GIT_REVISION.search(revision):
        raise UsageError(f"{option('revision', revision)} can't be a revision. Give a branch, a tag or a commit.")
    return Checkpoint(HubStore(name, revision or "main"))
