"""The `mpkc` command. Results go to stdout and all else to stderr. Each subcommand imports its work when it runs."""

import io
import logging
import os
import sys
from collections.abc import Sequence

import click

from mpkc.cli.bench import bench
from mpkc.cli.build import build
from mpkc.cli.chat import chat
from mpkc.cli.doctor import doctor
from mpkc.cli.inspect import inspect
from mpkc.cli.output import guard_standard_output
from mpkc.cli.profile import profile
from mpkc.cli.run import run
from mpkc.cli.serve import serve
from mpkc.cli.targets import targets
from mpkc.cli.tune import tune
from mpkc.cli.verify import verify
from mpkc.version import VERSION
from runtime_loader.errors import MpkcError, UsageError, as_flag

_INTERRUPTED = 130


@click.group(
    commands=[build, run, chat, serve, inspect, verify, bench, profile, tune, targets, doctor],
    context_settings={"max_content_width": 110},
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
