"""Writes an artifact. Whatever happens, the output folder holds either all of the old one or all of the new one."""

import ctypes
import errno
import json
import shutil
from collections.abc import Mapping
from pathlib import Path

from mpkc.pipeline.staging import check_creatable, naming_errors, staging_folder
from runtime_loader.artifact.folder import describe_file
from runtime_loader.artifact.manifest import FORMAT, MANIFEST_FILE, Manifest
from runtime_loader.errors import MpkcError

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def check_replaceable(out: Path) -> None:
    """Only an empty folder, or an artifact with nothing else in it, may be replaced."""
    if Path.cwd().is_relative_to(out):
        raise MpkcError(f"{str(out)!r} holds the current folder and cannot be replaced. Give a subfolder.")
    check_creatable(out)
    if out.is_mount():
        raise MpkcError(f"{str(out)!r} is a mount point and cannot be replaced. Give a subfolder of it.")
    if not out.exists():
        return
    if not out.is_dir():
        raise MpkcError(f"{str(out)!r} is a file. Give a new folder, or an artifact to replace.")
    if not any(out.iterdir()):
        return
    if (listed := listed_files(out)) is None:
        raise MpkcError(f"{str(out)!r} is not an artifact, so it is left alone. Give a new or empty folder.")
    for path in out.rglob("*"):
        if (path.is_symlink() or not path.is_dir()) and (name := path.relative_to(out).as_posix()) not in listed:
            raise MpkcError(f"Replacing {str(out)!r} would delete {name!r}, which mpkc did not write. Move it away.")


def listed_files(out: Path) -> set[str] | None:
    """The names of the files that mpkc wrote, or None if the folder holds no artifact."""
    try:
        manifest = json.loads((out / MANIFEST_FILE).read_bytes())
        return {MANIFEST_FILE, *manifest["files"]} if manifest["format"] == FORMAT else None
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return None


def write_artifact(out: Path, manifest: Manifest, files: Mapping[str, bytes | Path]) -> None:
    """Fills in the manifest's list of files."""
    with naming_errors(out), staging_folder(out.parent) as staging:
        new = staging / "new"
        for name, contents in files.items():
            (new / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(contents, Path):
                shutil.copyfile(contents, new / name)
            else:
                (new / name).write_bytes(contents)
        complete = manifest.model_copy(update={"files": {name: describe_file(new / name) for name in sorted(files)}})
        (new / MANIFEST_FILE).write_text(json.dumps(complete.model_dump(mode="json"), indent=2) + "\n")
        check_replaceable(out)
        _swap_in(new, out)


def _swap_in(new: Path, out: Path) -> None:
    try:
        new.rename(out)
        return
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
    exchange = getattr(ctypes.CDLL(None), "renameat2", None)
    if exchange and exchange(_AT_FDCWD, bytes(new), _AT_FDCWD, bytes(out), _RENAME_EXCHANGE) == 0:
        return
    # Not every file system can exchange two folders. On the others, `out` is absent between two renames.
    old = out.rename(new.with_name("old"))
    try:
        new.rename(out)
    except BaseException:
        old.rename(out)
        raise
