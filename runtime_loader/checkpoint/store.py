"""The place that holds a checkpoint's files: how a manifest records it, what it must offer, and a folder as one."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from pydantic import BaseModel, ConfigDict

from runtime_loader.errors import MpkcError

CONFIG_FILE = "config.json"
MAX_SMALL_FILE_BYTES = 256 * 2**20


class Source(BaseModel):
    """A folder's absolute path, or a Hub id with the commit that it is pinned to."""

    model_config = ConfigDict(frozen=True)

    kind: Literal["folder", "hub"]
    location: str
    revision: str | None = None

    def __str__(self) -> str:
        if self.kind == "folder":
            return f"folder {self.location!r}"
        pin = f" at {self.revision[:12]}" if self.revision else ""
        return f"Hub model {self.location!r}{pin}"

    def describe_file(self, name: str) -> str:
        return f"{name!r} in {self}"


class FileStart(NamedTuple):
    data: bytes
    file_size: int


class Store(Protocol):
    source: Source

    def names(self) -> frozenset[str]:
        """The files at the top level, and possibly deeper ones. Fails if they can't be known for certain."""

    def list_folder(self, folder: str) -> list[str]:
        """The files directly in a subfolder, by their paths in the store."""

    def has(self, name: str) -> bool:
        """Whether the file exists, as far as can be known."""

    def is_local(self, name: str) -> bool:
        """Whether the file is on this machine already."""

    def fetch(self, name: str) -> Path:
        """The local path of a file that exists, after downloading it if need be."""

    def read_start(self, name: str, length: int) -> FileStart:
        """At most `length` bytes from the start of a file that exists, without downloading the rest."""


class FolderStore:
    def __init__(self, folder: Path) -> None:
        self.source = Source(kind="folder", location=str(folder))
        self._folder = folder

    def names(self) -> frozenset[str]:
        with explained_os_errors(self._folder):
            return frozenset(path.name for path in self._folder.iterdir())

    def list_folder(self, folder: str) -> list[str]:
        path = self._folder / folder
        with explained_os_errors(path):
            names = [f"{folder}/{entry.name}" for entry in path.iterdir()] if path.is_dir() else []
        return list(filter(self.has, names))

    def has(self, name: str) -> bool:
        path = self._folder / name
        with explained_os_errors(path):
            if path.is_symlink() and not path.exists():
                raise MpkcError(
                    f"{self.source.describe_file(name)} is a broken symbolic link. "
                    "Copy the model again, following links (`cp -rL`)."
                )
            return path.is_file()

    def is_local(self, name: str) -> bool:
        return self.has(name)

    def fetch(self, name: str) -> Path:
        return self._folder / name

    def read_start(self, name: str, length: int) -> FileStart:
        return read_local_start(self._folder / name, length)


def read_whole(store: Store, name: str, max_bytes: int = MAX_SMALL_FILE_BYTES) -> bytes:
    data, file_size = read_local_start(store.fetch(name), max_bytes)
    if file_size > max_bytes:
        raise MpkcError(
            f"{store.source.describe_file(name)} has {file_size:,} bytes, and the limit is {max_bytes:,}. "
            "Check that it is the right file."
        )
    return data


def read_local_start(path: Path, length: int) -> FileStart:
    with explained_os_errors(path), path.open("rb") as file:
        file_size = path.stat().st_size
        return FileStart(file.read(min(length, file_size)), file_size)


@contextmanager
def explained_os_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MpkcError(f"Can't read {str(path)!r}: {error.strerror}. Check the path and its permissions.") from error
