"""What mpkc has put in a cache folder. The folder may be shared, so a file counts only if its contents say so too."""

import json
import re
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from mpkc.pipeline.cache import ARTIFACTS_FOLDER, DESCRIPTION
from mpkc.pipeline.output import listed_files
from mpkc.pipeline.staging import remove_abandoned
from runtime_loader.artifact.manifest import MANIFEST_FILE

_KEY = re.compile(r"[0-9a-f]{64}")
_UNREADABLE = (OSError, EOFError, KeyError, TypeError, ValueError, RuntimeError, zipfile.BadZipFile)


@dataclass(frozen=True)
class Entry:
    kind: Literal["kernel", "artifact"]
    path: Path
    files: list[Path]
    """In the order of removal: a manifest is last, so that an entry that was half removed is still found."""
    model: str | None
    target: str | None
    bytes: int
    written_at: float

    def remove(self) -> None:
        """Whatever someone else has put into an artifact's folder stays, and the folder with it."""
        for file in self.files:
            file.unlink(missing_ok=True)
        folders = {folder for file in self.files for folder in file.parents if folder.is_relative_to(self.path)}
        for folder in sorted(folders, reverse=True):
            with suppress(OSError):
                folder.rmdir()


def list_entries(cache: Path) -> list[Entry]:
    """The oldest is first."""
    return sorted((*_kernels(cache), *_artifacts(cache / ARTIFACTS_FOLDER)), key=lambda entry: entry.written_at)


def clear(cache: Path) -> list[Entry]:
    """Gives what it removed."""
    for entry in (entries := list_entries(cache)):
        entry.remove()
    for folder in (cache, cache / ARTIFACTS_FOLDER):
        remove_abandoned(folder)
    return entries


def _kernels(cache: Path) -> Iterator[Entry]:
    for path in cache.glob("*.zip"):
        if _KEY.fullmatch(path.stem) and not path.is_symlink():
            with suppress(*_UNREADABLE), zipfile.ZipFile(path) as archive:
                target = json.loads(archive.read(DESCRIPTION))["requires"]["target"]
                yield Entry("kernel", path, [path], None, target, path.stat().st_size, path.stat().st_mtime)


def _artifacts(folder: Path) -> Iterator[Entry]:
    for path in folder.glob("*"):
        if _KEY.fullmatch(path.name) and not path.is_symlink() and (names := listed_files(path)):
            with suppress(*_UNREADABLE):
                manifest = json.loads((path / MANIFEST_FILE).read_bytes())
                # Walking the folder finds only what is inside it, whatever names the manifest gives.
                files = [x for x in path.rglob("*") if x.is_file() and x.relative_to(path).as_posix() in names]
                files.sort(key=lambda file: file == path / MANIFEST_FILE)
                model, target = manifest["model"]["name"], manifest["kernel"]["requires"]["target"]
                size = sum(file.lstat().st_size for file in files)
                yield Entry("artifact", path, files, model, target, size, files[-1].stat().st_mtime)
