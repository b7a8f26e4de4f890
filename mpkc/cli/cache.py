from datetime import datetime
from pathlib import Path

import click

from runtime_loader.support.files import real_path
from runtime_loader.support.progress import format_bytes

_cache_dir = click.option("--cache-dir", metavar="DIR", help="[default: MPKC_CACHE_DIR, else ~/.cache/mpkc]")


@click.group()
def cache() -> None:
    """List or clear the cache of kernels and artifacts."""


@cache.command("list")
@_cache_dir
def list_(cache_dir: str | None) -> None:
    """Print a line for each entry: its kind, key, size, date, target and model."""
    from mpkc.pipeline.cache_entries import list_entries

    entries = list_entries(folder := _folder(cache_dir))
    for entry in entries:
        date = f"{datetime.fromtimestamp(entry.written_at):%Y-%m-%d %H:%M}"
        line = f"{entry.kind:<8}  {entry.path.name[:12]}  {format_bytes(entry.bytes):>9}  {date}  {entry.target}"
        click.echo(line if entry.model is None else f"{line}  {entry.model!r}")
    click.echo(f"{_total([entry.bytes for entry in entries])} in {click.format_filename(folder)}", err=True)


@cache.command()
@_cache_dir
def clear(cache_dir: str | None) -> None:
    """Remove the entries. Other files in the folder stay, and so do the Hub's downloads."""
    from mpkc.pipeline import cache_entries

    folder = _folder(cache_dir)
    sizes = [entry.bytes for entry in cache_entries.clear(folder)]
    click.echo(f"Removed {_total(sizes)} from {click.format_filename(folder)}", err=True)


def _folder(cache_dir: str | None) -> Path:
    from mpkc.pipeline.cache import default_cache_dir

    return real_path(cache_dir or default_cache_dir())


def _total(sizes: list[int]) -> str:
    return f"{len(sizes)} {'entry' if len(sizes) == 1 else 'entries'} ({format_bytes(sum(sizes))})"
