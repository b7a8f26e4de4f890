"""The compiler's result. It stands apart so that reading one from the cache does not import the compiler."""

from dataclasses import dataclass

from runtime_loader.artifact.manifest import Kernel


@dataclass(frozen=True)
class Compiled:
    kernel: Kernel
    files: dict[str, bytes]

    def within(self, folder: str) -> "Compiled":
        """With `folder` before the name of each file."""

        def moved(kernel: Kernel) -> Kernel:
            others = tuple(map(moved, kernel.other_hosts))
            return kernel.model_copy(update={"folder": folder + kernel.folder, "other_hosts": others})

        return Compiled(moved(self.kernel), {folder + name: contents for name, contents in self.files.items()})
