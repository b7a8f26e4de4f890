"""A content-addressed cache of kernels. An entry is one zip file, published by rename and checked on reading."""

import hashlib
import logging
import os
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path

import runtime_loader
from mpkc.codegen import nvrtc
from mpkc.ir.graph import Graph
from mpkc.pipeline.compiled import Compiled
from mpkc.pipeline.staging import check_creatable, replacing_file
from mpkc.targets.target import Target
from runtime_loader.artifact.manifest import Kernel
from runtime_loader.errors import MpkcError
from runtime_loader.support.progress import stage_progress

logger = logging.getLogger("mpkc")

DESCRIPTION = "kernel.json"
ARTIFACTS_FOLDER = "artifacts"
"""Holds the whole artifacts that were built for a checkpoint given to `load`, each named by its key."""


def default_cache_dir() -> Path:
    shared_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("MPKC_CACHE_DIR") or shared_cache / "mpkc")


def digest(*parts: str | bytes) -> str:
    hashes = (hashlib.sha256(part if isinstance(part, bytes) else ascii(part).encode()).digest() for part in parts)
    return hashlib.sha256(b"".join(hashes)).hexdigest()


def compiler_digest() -> str:
    """Covers the source itself, so an edited checkout misses although its version number is the same."""
    packages = Path(__file__).parents[1], Path(runtime_loader.__file__).parent
    sources = [path for root in packages for path in sorted(root.rglob("*")) if path.suffix in (".py", ".cuh", ".j2")]
    return digest(*(path.read_bytes() for path in sources))


def kernel_key(graph: Graph, target: Target) -> str:
    tools = nvrtc.identity() + (" and ptxas" if nvrtc.assembler() else "")
    return digest(compiler_digest(), tools, target.model_dump_json(), repr(graph.structure))


def compile_cached(graph: Graph, target: Target, folder: Path | None) -> Compiled:
    """With no folder, there is no cache."""
    if folder is None:
        return _compile(graph, target)
    entry = folder / f"{kernel_key(graph, target)}.zip"
    if compiled := _read(entry):
        logger.info("Kernel: from the cache in %s", entry.parent)
        return compiled
    is_writable = _attempt(lambda: check_creatable(entry))
    compiled = _compile(graph, target)
    if is_writable:
        _attempt(lambda: _write(entry, compiled))
    return compiled


def _attempt(writing: Callable[[], None]) -> bool:
    """A build does not need the cache, so it goes on without."""
    try:
        writing()
    except MpkcError as error:
        logger.warning("The kernel is not cached. %s The cache is in --cache-dir, or else in MPKC_CACHE_DIR.", error)
        return False
    return True


def _compile(graph: Graph, target: Target) -> Compiled:
    from mpkc.pipeline.compiler import compile_graph  # A hit is faster without the passes.

    with stage_progress(f"Compiling for {target.name}") as begin:
        return compile_graph(graph, target, begin)


def _read(entry: Path) -> Compiled | None:
    """A damaged entry is a miss; zip files carry a checksum for each member."""
    try:
        with zipfile.ZipFile(entry) as archive:
            files = {name: archive.read(name) for name in archive.namelist()}
        return Compiled(Kernel.model_validate_json(files.pop(DESCRIPTION)), files)
    except (OSError, EOFError, KeyError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error):
        return None


def _write(entry: Path, compiled: Compiled) -> None:
    with replacing_file(entry) as new, zipfile.ZipFile(new, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in (compiled.files | {DESCRIPTION: compiled.kernel.model_dump_json().encode()}).items():
            archive.writestr(name, data)
