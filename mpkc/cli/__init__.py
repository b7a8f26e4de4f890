"""The `mpkc` command. Results go to stdout and all else to stderr. Each subcommand imports its work when it runs."""

import io
import logging
import os
import sys
from collections.abc import Sequence
from typing import Any

import click

from mpkc.cli.bench import bench
from mpkc.cli.build import build
from mpkc.cli.cache import cache
from mpkc.cli.chat import chat
from mpkc.cli.doctor import doctor
from mpkc.cli.inspect import inspect
from mpkc.cli.profile import profile
from mpkc.cli.push import push
from mpkc.cli.run import run
from mpkc.cli.serve import serve
from mpkc.cli.targets import targets
from mpkc.cli.tune import tune
from mpkc.cli.verify import verify
from mpkc.version import VERSION
from runtime_loader.errors import MpkcError, UsageError, as_flag

_INTERRUPTED = 130


@click.group(
    commands=[build, run, chat, serve, inspect, verify, bench, profile, tune, push, cache, targets, doctor],
    context_settings={"max_content_width": 110, "help_option_names": ["-h", "--help"]},
)
@click.version_option(VERSION, prog_name="mpkc")
def cli() -> None:
    """Compile a Hugging Face language model into one persistent CUDA kernel, and run it."""


def main(arguments: Sequence[str] | None = None) -> None:
    logger = logging.getLogger("mpkc")
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.setLevel(logging.INFO)
    guard_standard_output()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    sys.exit(_run(arguments))


def _run(arguments: Sequence[str] | None) -> int:
    try:
        try:
            return cli.main(arguments, prog_name="mpkc", standalone_mode=False) or 0
        finally:
            sys.stdout.flush()
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except (click.Abort, KeyboardInterrupt):
        click.echo("Interrupted.", err=True)
        return _INTERRUPTED
    except BrokenPipeError:
        return 1
    except Exception as error:
        if os.environ.get("MPKC_DEBUG"):
            raise
        click.echo(f"Error: {_describe(error)}", err=True)
        return 2 if isinstance(error, UsageError) else 1


def _describe(error: Exception) -> str:
    if isinstance(error, MpkcError):
        return error.spelled(as_flag)
    if isinstance(error, OSError):
        return str(error)
    if isinstance(error, MemoryError):
        return "This machine ran out of memory. Free some, or use a smaller model or context."
    return f"{type(error).__name__}: {error}\nThis is a bug in mpkc. Set MPKC_DEBUG=1 for a traceback to report."


def guard_standard_output() -> None:
    """Makes every way to print report a failed write alike. A stream that a caller has put in place is left alone."""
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
        """Output after a failure is dropped, or Python would report the failure again when it flushes at exit."""
        if self._has_failed:
            return len(data)
        try:
            return super().write(data)
        except OSError as error:
            self._has_failed = True
            if isinstance(error, BrokenPipeError):  # A reader such as `head` has all that it wants.
                raise
            raise MpkcError(f"Cannot write to standard output: {error.strerror}. Send it elsewhere.") from None
