"""Floating-point arithmetic: as the kernel rounds, or in FP64 as the measure of that."""

from collections.abc import Iterator
from functools import lru_cache
from math import log2, prod

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike

from mpkc.ir.functions import FUNCTIONS, REDUCTIONS
from mpkc.ir.ops import Reduction, Shape
from mpkc.search.arithmetic import generator, row_blocks
from runtime_loader.weights.origins import Origin

_BYTE_DEVIATION = 74
"""Of a random signed byte."""


class Floats:
    """Inputs and weights are random bytes times a power of two, which BF16 holds exactly."""

    def __init__(self, magnitude: float, *, rounds: bool) -> None:
        self._magnitude, self._rounds, self._type = magnitude, rounds, np.float32 if rounds else np.float64
        self._matmuls: dict[tuple[Origin, int, bytes], np.ndarray] = {}

    def random(self, label: str, shape: Shape) -> np.ndarray:
        return np.asarray(_bytes(label, shape) * self._type(self._magnitude / 64))

    def parameter(self, origin: Origin, shape: Shape) -> np.ndarray:
        return np.asarray(_bytes(f"parameter {origin.name}", shape) / 256 + origin.random_mean, self._type)

    def constant(self, values: ArrayLike) -> np.ndarray:
        return np.asarray(values, np.float32).astype(self._type)

    def apply(self, function: str, *operands: np.ndarray) -> np.ndarray:
        return operands[0] if function == "copy" else np.asarray(FUNCTIONS[function](*operands), self._type)

    def reduce(self, function: Reduction, x: np.ndarray) -> np.ndarray:
        return np.asarray(REDUCTIONS[function].reduce(x, axis=-1, keepdims=True))

    def linear(self, origin: Origin, outputs: int, x: np.ndarray) -> np.ndarray:
        x = self._rounded(x)
        if (key := (origin, outputs, x.tobytes())) not in self._matmuls:
            blocks = [self._rounded(self._matrix(origin))] if origin.recipe else self._blocks(origin, outputs, len(x))
            self._matmuls[key] = np.concatenate([block @ x for block in blocks])
        return self._matmuls[key]

    def scores(self, vectors: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        return self.mix(vectors, matrix.T)

    def mix(self, vectors: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        return np.asarray(self._rounded(vectors) @ self._rounded(matrix))

    def _rounded(self, x: np.ndarray) -> np.ndarray:
        return x.astype(ml_dtypes.bfloat16).astype(np.float32) if self._rounds else x

    def _matrix(self, origin: Origin) -> np.ndarray:
        if origin.recipe:
            return origin.recipe.combine(*map(self._matrix, origin.recipe.parts))
        return np.concatenate(list(self._blocks(origin, *origin.shape)))

    def _blocks(self, origin: Origin, rows: int, columns: int) -> Iterator[np.ndarray]:
        """The matmul with it has about the magnitude of its operand."""
        bits, scale = generator("weight", origin.name), self._type(2 ** -round(log2(_BYTE_DEVIATION * columns**0.5)))
        return (_draw(bits, (count, columns)) * scale for count in row_blocks(rows, columns))


@lru_cache(maxsize=16)
def _bytes(label: str, shape: Shape) -> np.ndarray:
    return _draw(generator(label), shape)


def _draw(bits: np.random.BitGenerator, shape: Shape) -> np.ndarray:
    return bits.random_raw(prod(shape) // 8 + 1).view(np.int8)[: prod(shape)].reshape(shape)
