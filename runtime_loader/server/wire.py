"""JSON and server-sent events as bytes."""

import json
import secrets
from collections.abc import Iterable, Sequence

from runtime_loader.server.errors import Json

_ENCODER = json.JSONEncoder(separators=(",", ":"))
_PLACE = secrets.token_hex(16)
"""Holds the place of an `Encoded` value. It never leaves the process, so no text can spell it."""


class Encoded:
    """A value that was encoded ahead of its answer. As objects it would take many times the memory."""

    def __init__(self, value: object) -> None:
        self.text = bytearray(encode(value))

    def extend(self, entries: Sequence[object]) -> None:
        """Adds to an array. With log-probabilities, encoding it all at the end would take seconds of the event loop."""
        if entries:
            self.text[-1:] = (b"," if len(self.text) > len("[]") else b"") + encode(entries)[1:]


def encode(value: object) -> bytes:
    """ASCII only: some clients split lines at U+2028 and its kin."""
    return _ENCODER.encode(value).encode()


def encode_in_parts(value: object) -> list[bytes | bytearray]:
    """The same for a value that may hold `Encoded` ones, which are not copied."""
    held: list[Encoded] = []

    def hold(encoded: Encoded) -> str:
        held.append(encoded)
        return _PLACE

    first, *rest = json.dumps(value, separators=(",", ":"), default=hold).split(f'"{_PLACE}"')
    parts: list[bytes | bytearray] = [first.encode()]
    for encoded, after in zip(held, rest, strict=True):
        parts += [encoded.text, after.encode()]
    return parts


def data_events(objects: Iterable[Json]) -> bytes:
    return b"".join(b"data: %s\n\n" % encode(item) for item in objects)


def named_event(event: Json) -> bytes:
    """An event whose name repeats its `type`."""
    return b"event: %s\ndata: %s\n\n" % (event["type"].encode(), b"".join(encode_in_parts(event)))
