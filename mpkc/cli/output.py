"""Standard output, which says so when it cannot be written."""

import io
import os
import sys
from typing import Any

from runtime_loader.errors import MpkcError


def guard_standard_output() -> None:
    """Every way to print then fails alike. A stream that a caller has put in place is left alone."""
    if sys.stdout is not sys.__stdout__:
        return
    if (old := sys.stdout) is None:
        # Python drops what is printed to a closed descriptor. Writing to one that is open for reading fails instead.
        sys.stdout = io.TextIOWrapper(io.BufferedWriter(_Descriptor(os.open(os.devnull, os.O_RDONLY), "w")))
        return
    buffer = io.BufferedWriter(_Descriptor(old.fileno(), "w", closefd=False))
    sys.stdout = io.TextIOWrapper(buffer, old.encoding, line_buffering=old.isatty())


class _Descriptor(io.FileIO):
    _has_failed = False

    def write(self, data: Any, /) -> int:
        """After one failure it drops the rest, or Python would report that again when it flushes at exit."""
        if self._has_failed:
            return len(data)
        try:
            return super().write(data)
        except OSError as error:
            self._has_failed = True
            if isinstance(error, BrokenPipeError):  # A reader such as `head` has all that it wants.
                raise
            raise MpkcError(f"Cannot write to standard output: {error.strerror}. Send it elsewhere.") from None
