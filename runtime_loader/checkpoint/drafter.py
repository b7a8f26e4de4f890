"""One view of the tensors of a model and of its drafter, whose names may be the same."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from runtime_loader.checkpoint.checkpoint import Checkpoint
from runtime_loader.checkpoint.header import TensorInfo

DRAFTER_PREFIX = "drafter/"


class WithDrafter(Checkpoint):
    """The model's checkpoint, and under `DRAFTER_PREFIX` the drafter's tensors."""

    def __init__(self, model: Checkpoint, drafter: Checkpoint) -> None:
        vars(self).update(vars(model))
        self._drafter = drafter

    def tensor_infos(self) -> Mapping[str, TensorInfo]:
        return self._all_infos

    def tensor(self, name: str) -> np.ndarray:
        own = name.removeprefix(DRAFTER_PREFIX)
        return super().tensor(name) if own == name else self._drafter.tensor(own)

    def close(self) -> None:
        super().close()
        self._drafter.close()

    @cached_property
    def _all_infos(self) -> dict[str, TensorInfo]:
        return self._infos | {DRAFTER_PREFIX + name: info for name, info in self._drafter.tensor_infos().items()}
