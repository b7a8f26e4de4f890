"""Paths and JSON files that come from outside: from a user, a checkpoint or an artifact."""

import json
import os
from collections.abc import Callable
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from runtime_loader.errors import MpkcError

LFS_POINTER_PREFIX = b"version https://git-lfs"
MAX_DEPTH = 64
"""How deeply lists and objects may nest. Code that prints or validates a value recurses through it."""


def real_path(path: str | os.PathLike[str]) -> Path:
    """The absolute path, with `~` and links expanded. pathlib would raise for an unknown user or a loop of links."""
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


def parse_json(
    data: bytes, name: str, max_depth: int = MAX_DEPTH, parse_int: Callable[[str], int] = int
) -> dict[str, Any]:
    """Parse a JSON object in UTF-8, UTF-16 or UTF-32, with or without a byte-order mark. `name` is for messages."""
    refuse_lfs_pointer(data, name)
    try:
        value = json.loads(data, parse_int=parse_int)
    except RecursionError:
        raise _too_deep(name, max_depth) from None
    except ValueError as error:
        raise MpkcError(f"{name} is not valid JSON ({error}). Correct the file or fetch it again.") from error
    if not isinstance(value, dict):
        raise MpkcError(f"{name} must hold a JSON object, {{...}}, and does not. Correct the file or fetch it again.")
    if _depth(value) > max_depth:
        raise _too_deep(name, max_depth)
    return value


def int64(digits: str) -> int:
    """A `parse_int` for files whose integers reach numpy or a kernel."""
    if abs(value := int(digits)) >= 2**63:
        raise ValueError(f"an integer of {len(digits)} digits does not fit in 64 bits")
    return value


def repeated_keys(data: bytes) -> list[str]:
    """The keys that one object of valid JSON has with different values, of which a parser keeps the last."""
    repeated: list[str] = []

    def note(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        kept = dict(pairs)
        repeated.extend(key for key, value in pairs if value is not kept[key] and value != kept[key])
        return kept

    json.loads(data, object_pairs_hook=note)
    return list(dict.fromkeys(repeated))


def refuse_lfs_pointer(data: bytes, name: str) -> None:
    """A clone made without Git LFS has a short text in place of each large file."""
    if data.startswith(LFS_POINTER_PREFIX):
        raise MpkcError(f"{name} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.")


def _depth(value: object) -> int:
    depth, level = 0, [value]
    while containers := [item for item in level if type(item) is dict or type(item) is list]:
        level = [item for each in containers for item in (each.values() if type(each) is dict else each)]
        depth += 1
    return depth


def _too_deep(name: str, limit: int) -> MpkcError:
    return MpkcError(f"{name} nests deeper than the limit of {limit} levels. Correct the file or fetch it again.")
