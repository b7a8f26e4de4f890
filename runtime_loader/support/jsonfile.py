"""The one reader for JSON files that come from outside."""

import json
from collections.abc import Callable
from typing import Any

from runtime_loader.errors import MpkcError

LFS_POINTER_PREFIX = b"version https://git-lfs"
MAX_DEPTH = 64
"""How deeply lists and objects may nest. Code that prints or validates a value recurses through it."""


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
