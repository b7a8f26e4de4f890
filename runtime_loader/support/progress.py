"""Progress bars on stderr, shown only on a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.progress import (
    BarColumn,
    DownloadColumn,
    Progress,
    ProgressColumn,
    SpinnerColumn,
    Task,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)
from rich.progress_bar import ProgressBar

_is_showing = ContextVar("is_showing", default=False)


@contextmanager
def byte_progress(description: str, total: int) -> Iterator[Callable[[int], None]]:
    with _bar(TextColumn(description), BarColumn(), DownloadColumn(), TimeRemainingColumn()) as bar:
        task = bar.add_task(description, total=total)
        yield lambda done: bar.advance(task, done)


@contextmanager
def time_progress(seconds: float) -> Iterator[Callable[[str], None]]:
    """A bar that fills as a budget of time is spent. Yields a function that sets its text."""
    with _bar(_Clock(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)) as bar:
        task = bar.add_task("", total=seconds)
        yield lambda text: bar.update(task, description=text)


@contextmanager
def stage_progress(title: str) -> Iterator[Callable[[str], None]]:
    """For work whose length is unknown. Yields a function that names the stage that begins."""
    with _bar(SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()) as bar:
        task = bar.add_task(title, total=None)
        yield lambda stage: bar.update(task, description=f"{title}: {stage}", refresh=True)


class _Clock(ProgressColumn):
    def render(self, task: Task) -> ProgressBar:
        return ProgressBar(task.total, task.elapsed or 0, width=40)


@contextmanager
def _bar(*columns: ProgressColumn) -> Iterator[Progress]:
    """A bar that opens within another stays hidden."""
    is_hidden, outer = _is_showing.get() or not sys.stderr.isatty(), _is_showing.set(True)
    try:
        with Progress(*columns, console=Console(stderr=True), transient=True, disable=is_hidden) as bar:
            yield bar
    finally:
        _is_showing.reset(outer)


def format_bytes(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.3g} {unit}" if count / size < 999.5 else f"{count / size:.0f} {unit}"
    return f"{count:.0f} bytes"
