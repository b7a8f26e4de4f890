"""Random floats: as the kernel rounds them, or in FP64 as the measure of that."""

import hashlib
from collections.abc import Iterator
from functools import lru_cache
from math import log2, prod

import numpy as np

from mpkc.evaluation.numbers import FloatingPoint
from mpkc.ir.index import Integers
from mpkc.ir.ops import Shape
from runtime_loader.weights.origins import Origin

_BLOCK_ELEMENTS = 1 << 17
_BYTE_DEVIATION = 74
"""The standard deviation of a random signed byte."""


class RandomFloats(FloatingPoint):
    """Inputs and weights are random bytes times a power of two, which BF16 holds exactly."""

    def __init__(self, magnitude: float, *, rounds: bool) -> None:
        super().__init__(np.float32 if rounds else np.float64, rounds=rounds)
        self._magnitude = magnitude
        self._matmuls: dict[tuple[Origin, int, bytes], np.ndarray] = {}

    def random(self, label: str, shape: Shape) -> np.ndarray:
        return np.asarray(_bytes(label, shape) * self.dtype(self._magnitude / 64))

    def parameter(self, origin: Origin, shape: Shape) -> np.ndarray:
        return np.asarray(_bytes(f"parameter {origin.name}", shape) / 256 + origin.random_mean, self.dtype)

    def top_k(self, x: np.ndarray, count: int) -> tuple[Integers, np.ndarray]:
        """Always the last, since rounding must not decide a near-tie."""
        return np.indices(x.shape)[-1][..., -count:], x[..., -count:]

    def linear(self, origin: Origin, outputs: int, x: np.ndarray) -> np.ndarray:
        if (key := (origin, outputs, x.tobytes())) not in self._matmuls:
            blocks = [self.to_bf16(self._matrix(origin))] if origin.recipe else self._blocks(origin, outputs, len(x))
            self._matmuls[key] = np.concatenate([block @ x for block in blocks])
        return self._matmuls[key]

    def _matrix(self, origin: Origin) -> np.ndarray:
        if origin.recipe:
            return origin.recipe.combine(*map(self._matrix, origin.recipe.parts))
        return np.concatenate(list(self._blocks(origin, *origin.shape)))

    def _blocks(self, origin: Origin, rows: int, columns: int) -> Iterator[np.ndarray]:
        """The matmul with it has about the magnitude of its operand."""
        bits, scale = generator("weight", origin.name), self.dtype(2 ** -round(log2(_BYTE_DEVIATION * columns**0.5)))
        return (_draw(bits, (count, columns)) * scale for count in row_blocks(rows, columns))


def generator(*labels: object) -> np.random.BitGenerator:
    return np.random.SFC64(int.from_bytes(hashlib.sha256(ascii(labels).encode()).digest()))


def row_blocks(rows: int, columns: int) -> Iterator[int]:
    """Numbers of rows that stay in the processor's cache."""
    most = max(1, _BLOCK_ELEMENTS // columns)
    return (min(most, rows - start) for start in range(0, rows, most))


@lru_cache(maxsize=16)
def _bytes(label: str, shape: Shape) -> np.ndarray:
    return _draw(generator(label), shape)


def _draw(bits: np.random.BitGenerator, shape: Shape) -> np.ndarray:
    return bits.random_raw(prod(shape) // 8 + 1).view(np.int8)[: prod(shape)].reshape(shape)
