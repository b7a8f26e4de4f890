"""The compiler's result. It stands apart so that reading one from the cache does not import the compiler."""

from dataclasses import dataclass

from runtime_loader.artifact.manifest import Kernel


@dataclass(frozen=True)
class Compiled:
    kernel: Kernel
    files: dict[str, bytes]
