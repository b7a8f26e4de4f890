"""An update as a backend gets it: new values for some of a loaded model's weights."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from runtime_loader.checkpoint import TensorInfo
from runtime_loader.errors import UsageError
from runtime_loader.weights.binding import are_equal
from runtime_loader.weights.dlpack import Array, Download, GpuArray
from runtime_loader.weights.origins import Origin

logger = logging.getLogger("mpkc")

LARGEST_BF16 = float.fromhex("0x1.fep127")
_CHECKED_AT_ONCE = 1 << 20


def refusal(reason: str) -> UsageError:
    return UsageError(f"{reason} No weight was changed.")


@contextmanager
def phase(name: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    logger.debug("Update: %.3f s %s", time.perf_counter() - start, name)


def _refuse_download(target: np.ndarray, address: int) -> None:
    raise refusal("This engine runs on the CPU, and an array is on a GPU. Move it to the CPU.")


@dataclass(frozen=True)
class Update:
    """Arrays whose names, shapes and types fit the model. An origin reads them as it reads a checkpoint."""

    arrays: Mapping[str, Array]
    infos: Mapping[str, TensorInfo]
    limits: Mapping[str, float]
    """The largest magnitude that each array may hold. Those on the host have been checked."""
    replaced: frozenset[tuple[str, int]]
    """The names and experts of the origins that get new values."""
    copies: tuple[tuple[str, Array], ...]
    """Arrays that came under the name of a tied weight, each with the name of the one that it must equal."""
    download: Download = _refuse_download
    _downloaded: dict[str, np.ndarray] = field(default_factory=dict)

    def replaces(self, origin: Origin) -> bool:
        return (origin.sources[0].name, origin.sources[0].expert) in self.replaced

    @property
    def gpus(self) -> set[int]:
        arrays = (*self.arrays.values(), *(array for _, array in self.copies))
        return {array.gpu for array in arrays if isinstance(array, GpuArray)}

    def tensor_infos(self) -> Mapping[str, TensorInfo]:
        return self.infos

    def tensor(self, name: str) -> np.ndarray:
        """One from a GPU is checked as it arrives, and then kept."""
        if isinstance(array := self.arrays[name], GpuArray):
            if name not in self._downloaded:
                self._downloaded[name] = self.checked(name, array.to_host(self.download))
            return self._downloaded[name]
        return array

    def checked(self, name: str, array: np.ndarray) -> np.ndarray:
        if array.dtype.kind != "i" and not is_within(array, self.limits[name]):
            raise self.out_of_range(name)
        return array

    def out_of_range(self, name: str) -> UsageError:
        return refusal(f"{name!r} holds NaN, infinity, or a number beyond ±{self.limits[name]:.5g}.")

    def check_ties(self) -> None:
        for name, copy in self.copies:
            if not are_equal(self.tensor(name), copy.to_host(self.download) if isinstance(copy, GpuArray) else copy):
                raise refusal(
                    f"The model ties its output head to {name!r}, and the update gives them different values."
                )


def is_within(array: np.ndarray, limit: float) -> bool:
    """Without their signs, floats are ordered as their bits are, and NaN comes after infinity."""
    bits = np.atleast_1d(array).view(f"u{array.itemsize}")
    sign, rows = 1 << 8 * array.itemsize - 1, max(1, _CHECKED_AT_ONCE * len(bits) // bits.size)
    largest = max((bits[start : start + rows] & sign - 1).max() for start in range(0, len(bits), rows))
    return float(np.array(largest).view(array.dtype)) <= limit
