"""Replaces weights in a running engine."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from runtime_loader.artifact.folder import Artifact
from runtime_loader.scheduling.backend import Backend

NamedArrays = Iterable[tuple[str, Any]] | Mapping[str, Any]


def update_weights(
    artifact: Artifact, backend: Backend, named_arrays: NamedArrays, lend: Callable[[], AbstractContextManager[None]]
) -> None:
    """`lend` gives this thread the backend, and drops cached prefixes."""
    raise NotImplementedError
