"""What an adapter does to each weight as it is read. It is done on the host, so every backend and format has it."""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np

from runtime_loader.checkpoint import Checkpoint, TensorInfo
from runtime_loader.weights.origins import Adapted, Origin

_PRODUCT_AT_ONCE = 1 << 24
"""BLAS shares out one large product among its threads, and is slow when several threads call it."""
_SUM_AT_ONCE = 1 << 18
"""numpy adds and rounds on one thread, so the product is shared out in blocks that fit a core's cache."""
_MOST_THREADS = 16


@dataclass(frozen=True)
class LowRank:
    """It adds `scale * left @ right` to a matrix, in FP32, and rounds the sum to the matrix's own type."""

    left: np.ndarray
    right: np.ndarray
    scale: float
    magnitudes: np.ndarray | None = None
    """DoRA's. Each row of the sum is scaled to have this norm."""

    def added_to(self, matrix: np.ndarray) -> np.ndarray:
        left, right = self.left.astype(np.float32) * np.float32(self.scale), self.right.astype(np.float32)
        (rows, columns), merged = matrix.shape, np.empty_like(matrix)
        at_once, block = max(1, _PRODUCT_AT_ONCE // columns), max(1, _SUM_AT_ONCE // columns)
        products = np.empty((min(rows, at_once), columns), np.float32)

        def finish(first: int, product: np.ndarray, start: int) -> None:
            sums = product[start : start + block]
            own = slice(first + start, first + start + len(sums))
            sums += matrix[own].astype(np.float32, copy=False)
            if self.magnitudes is not None:
                sums *= (self.magnitudes[own].astype(np.float32) / np.linalg.norm(sums, axis=1))[:, None]
            merged[own] = sums

        with ThreadPoolExecutor(min(_MOST_THREADS, len(os.sched_getaffinity(0)))) as pool:
            for first in range(0, rows, at_once):
                part = left[first : first + at_once]
                product = np.matmul(part, right, out=products[: len(part)])
                list(pool.map(partial(finish, first, product), range(0, len(part), block)))
        return merged


@dataclass
class Change:
    """What an adapter has for one weight, in the order in which it is applied."""

    replacement: np.ndarray | None = None
    addend: np.ndarray | None = None
    low_rank: LowRank | None = None
    is_transposed: bool = False
    """Whether `low_rank` applies to the weight's transpose."""

    def applied_to(self, stored: np.ndarray) -> np.ndarray:
        values = stored if self.replacement is None else self.replacement.astype(stored.dtype, copy=False)
        if self.addend is not None:
            values = (values.astype(np.float32) + self.addend).astype(stored.dtype)
        if self.low_rank is None:
            return values
        return self.low_rank.added_to(values.T).T if self.is_transposed else self.low_rank.added_to(values)


class WithAdapter(Checkpoint, Adapted):
    """A model's checkpoint, from which origins read their weights with the adapter merged in."""

    def __init__(self, model: Checkpoint, changes: Mapping[str, Change]) -> None:
        """`changes` go by the names of origins."""
        vars(self).update(vars(model))
        self._model, self._changes = model, changes

    def tensor_infos(self) -> Mapping[str, TensorInfo]:
        return self._model.tensor_infos()

    def tensor(self, name: str) -> np.ndarray:
        return self._model.tensor(name)

    def close(self) -> None:
        self._model.close()

    def adapted(self, origin: Origin, stored: np.ndarray) -> np.ndarray:
        return self._changes[origin.name].applied_to(stored) if origin.name in self._changes else stored
