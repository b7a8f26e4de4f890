"""Paths that come from a user, an index or a manifest."""

import os
from pathlib import Path, PurePosixPath, PureWindowsPath

from runtime_loader.errors import MpkcError


def real_path(path: str | os.PathLike[str]) -> Path:
    """Absolute, with `~` and links expanded. pathlib would raise for an unknown user or a loop of links."""
    try:
        return Path(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111
    except ValueError:
        raise MpkcError(f"{os.fspath(path)!r} has a character that no path can have. Check it.") from None


def checked_relative_path(name: str, where: str) -> str:
    """Return `name` if it stays inside the folder that it is relative to. `where` says what gave the name.

    Only the spelling is checked, because the Hub cache's symbolic links rightly lead out of their folder.
    """
    path = PurePosixPath(name)
    escapes = path.is_absolute() or ".." in path.parts or "\\" in name or bool(PureWindowsPath(name).drive)
    if escapes or not path.parts or not _is_storable(name):
        raise MpkcError(
            f"{where} names the file {name!r}, which is not a path inside its folder. "
            "Use a relative path with forward slashes and no '..'."
        )
    return name


def _is_storable(name: str) -> bool:
    return not any(character == "\0" or "\ud800" <= character <= "\udfff" for character in name)
