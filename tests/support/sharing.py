"""Lets the xdist workers of a session compile each kernel once between them."""

import fcntl
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

from mpkc.pipeline.cache import compile_cached, kernel_key

VARIABLE = "MPKC_TEST_SHARED_DIR"

_outside_a_session = tempfile.TemporaryDirectory(prefix="mpkc-test-")


@contextmanager
def exclusive_folder(name):
    """A folder that lasts as long as the session. Any other process that asks for it waits."""
    folder = Path(os.environ.get(VARIABLE, _outside_a_session.name), name)
    folder.mkdir(exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield folder


def compile_once(graph, target, cache_dir):
    with exclusive_folder(kernel_key(graph, target)):
        return compile_cached(graph, target, cache_dir)
