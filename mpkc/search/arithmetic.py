"""The numbers in which a graph can be evaluated, and the ops that both of its interpreters build from them."""

import hashlib
from collections.abc import Iterator
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from mpkc.ir.ops import Reduction, Shape
from runtime_loader.weights.origins import Origin

_BLOCK_ELEMENTS = 1 << 17


class Arithmetic(Protocol):
    """Numbers are elements of numpy arrays, whose indexing and reshaping therefore apply."""

    def random(self, label: str, shape: Shape) -> np.ndarray:
        """An input. The same label gives the same numbers."""

    def parameter(self, origin: Origin, shape: Shape) -> np.ndarray: ...

    def constant(self, values: ArrayLike) -> np.ndarray: ...

    def apply(self, function: str, *operands: np.ndarray) -> np.ndarray: ...

    def reduce(self, function: Reduction, x: np.ndarray) -> np.ndarray:
        """Leaves the last axis with size 1."""

    def linear(self, origin: Origin, outputs: int, x: np.ndarray) -> np.ndarray:
        """The matmul of a vector with a random weight, which is too large to keep."""

    def scores(self, vectors: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        """[n, k] and [m, k] give [n, m]."""

    def mix(self, vectors: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        """[n, k] and [k, m] give [n, m]."""


def generator(*labels: object) -> np.random.BitGenerator:
    return np.random.SFC64(int.from_bytes(hashlib.sha256(ascii(labels).encode()).digest()))


def row_blocks(rows: int, columns: int) -> Iterator[int]:
    """Numbers of rows that stay in the processor's cache."""
    most = max(1, _BLOCK_ELEMENTS // columns)
    return (min(most, rows - start) for start in range(0, rows, most))


def attend(
    numbers: Arithmetic, queries: np.ndarray, keys: np.ndarray, values: np.ndarray, scale: float, cap: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each query: the weighted values, the largest score and the sum of the weights."""
    scores = numbers.apply("mul", numbers.scores(queries, keys), numbers.constant([scale]))
    if cap:
        limit = numbers.constant([cap])
        scores = numbers.apply("mul", numbers.apply("tanh", numbers.apply("div", scores, limit)), limit)
    largest = numbers.reduce("max", scores)
    weights = numbers.apply("exp", numbers.apply("sub", scores, largest))
    return numbers.mix(weights, values), largest, numbers.reduce("sum", weights)


def route(numbers: Arithmetic, scores: np.ndarray, choices: int) -> np.ndarray:
    """No rule looks into a route, so this stands for one: the first experts, with weights that need every score."""
    weights = numbers.apply("sigmoid", numbers.apply("add", scores[:choices], numbers.reduce("max", scores)))
    return np.concatenate([numbers.constant(range(choices)), weights])


def past(numbers: Arithmetic, offset: int, iteration: int, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    """The keys and values that earlier rows have left in a part of the KV pool."""
    return numbers.random(f"keys {offset} {iteration}", shape), numbers.random(f"values {offset} {iteration}", shape)
