"""Parses a client's JSON, once a cheap look at its bytes has shown that the cost is bounded.

Parsing holds the GIL, and nested empty arrays take 40 times their size in memory.
"""

from typing import Any

import numpy as np
from pydantic_core import from_json

from runtime_loader.server.errors import ApiError

MAX_VALUES = 250_000
MAX_DEPTH = 64

_ALL_BUT_SYNTAX = bytes(set(range(256)) - set(b'"[]{},:'))
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


class BoundedJson:
    """The parser of one request. JSON that the request carries in its strings counts toward the same limit."""

    def __init__(self, *, counts_array_items: bool) -> None:
        self._counts_array_items = counts_array_items
        self._values_left = MAX_VALUES

    def parse(self, text: bytes | bytearray) -> Any:
        """Raises ValueError for what is no JSON."""
        marks = _punctuation(text)
        if self._counts_array_items:  # An item follows a comma or an opening bracket.
            self._values_left -= marks.count(b",") + marks.count(b"[") + marks.count(b"{:")
        else:
            self._values_left -= marks.count(b":") + marks.count(b"[") + marks.count(b"{")
        if self._values_left < 0:
            raise _too_complex(f"has more than {MAX_VALUES} values")
        steps = np.frombuffer(marks.translate(_DEPTH_STEPS, delete=b",:"), np.int8)
        if steps.cumsum(dtype=np.int32).max(initial=0) > MAX_DEPTH:
            raise _too_complex(f"is nested more than {MAX_DEPTH} deep")
        return from_json(text, allow_inf_nan=False)


def _punctuation(text: bytes | bytearray) -> bytes:
    """The brackets, commas and colons that are outside strings."""
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, delete=_ALL_BUT_SYNTAX), np.uint8)
    quotes = marks == ord('"')
    return bytes(marks[~(quotes | np.logical_xor.accumulate(quotes))])


def _too_complex(fault: str) -> ApiError:
    return ApiError(400, f"The request's JSON {fault}, which is the server's limit.", code="json_too_complex")
