"""Folders in which files are prepared before a rename makes them visible, and errors that name the file."""

import errno
import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from runtime_loader.errors import MpkcError

_PREFIX = ".mpkc-staging-"
_GRACE_SECONDS = 10
"""Covers the moment between making a folder and locking it."""
_CURES: dict[int | None, str] = {
    errno.EBUSY: "Give a subfolder of it",
    errno.ENOSPC: "Free some space, or choose another place",
}


@contextmanager
def naming_errors(path: Path) -> Iterator[None]:
    """The system's own error for a failed write has no file name."""
    try:
        yield
    except OSError as error:
        cure = _CURES.get(error.errno, "Choose another place")
        raise MpkcError(f"Cannot write {str(path)!r}: {error.strerror}. {cure}.") from None


def check_creatable(path: Path) -> None:
    """Comes before slow work, so that the work does not end in a failed write."""
    path = path.absolute()
    with naming_errors(path):
        parent = next((folder for folder in path.parents if os.path.lexists(folder)), path)
        if not parent.is_dir():
            raise MpkcError(f"Cannot write {str(path)!r}: {str(parent)!r} is not a folder. Choose another place.")
        Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent)).rmdir()
        for name in path.relative_to(parent).parts:
            with suppress(FileNotFoundError):
                (parent / name).lstat()  # Fails in another way for a name that the file system cannot have.


@contextmanager
def replacing_file(path: Path) -> Iterator[Path]:
    """Gives a file to write, which then takes the place of `path` as a whole."""
    with naming_errors(path), staging_folder(path.parent) as staging:
        yield staging / path.name
        (staging / path.name).replace(path)


@contextmanager
def staging_folder(parent: Path) -> Iterator[Path]:
    """It is locked while in use. The lock ends with the process, so the next build clears up after a killed one."""
    parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned(parent)
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    with _locked(folder, required=False):
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def remove_abandoned(parent: Path) -> None:
    """Removes the staging folders of builds that were killed."""
    for folder in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if time.time() - folder.stat().st_mtime > _GRACE_SECONDS:
                with _locked(folder):
                    shutil.rmtree(folder)


@contextmanager
def _locked(folder: Path, required: bool = True) -> Iterator[None]:
    """Some network file systems have no locks. There, nothing is cleared up."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(*([] if required else [OSError])):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
