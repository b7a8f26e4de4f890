"""The number systems' protocol, floating point as one of them, and what both ops and tasks build from them."""

import math
from collections.abc import Callable
from typing import Any, Protocol

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike

from mpkc.ir.cache_entry import CacheEntry
from mpkc.ir.index import Integers
from mpkc.ir.ops import IDENTITIES, Reduction

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(IDENTITIES, lambda x: x),
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "exp": np.exp,
    "log": np.log,
    "max": np.maximum,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf, otypes=[float]),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "relu": lambda x: np.maximum(x, 0),
    "floor": np.floor,
    "softplus": lambda x: np.logaddexp(x, 0),
}
_REDUCTIONS = {"sum": np.add, "max": np.maximum}


class Numbers(Protocol):
    """A number is an element of a numpy array, so indexing and reshaping apply. Zero is numpy's zero."""

    def constant(self, values: ArrayLike) -> np.ndarray:
        """The numbers for FP32 values."""

    def integers(self, x: np.ndarray) -> Integers:
        """The inverse of `constant`, for small whole numbers."""

    def apply(self, function: str, *operands: np.ndarray) -> np.ndarray:
        """An elementwise function of `ops.ARITY`."""

    def reduce(self, function: Reduction, x: np.ndarray) -> np.ndarray:
        """The result's last axis has size 1."""

    def top_k(self, x: np.ndarray, count: int) -> tuple[Integers, np.ndarray]:
        """The places and the values of the largest along the last axis."""

    def to_bf16(self, x: np.ndarray) -> np.ndarray:
        """Marks where the device rounds: before its tensor cores, and into the KV cache."""

    def to_fp8(self, x: np.ndarray) -> np.ndarray:
        """Marks where the device rounds the vectors along the last axis into a KV cache in FP8."""

    def scores(self, vectors: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        """[n, k] and [m, k] give [n, m]."""

    def mix(self, vectors: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        """[n, k] and [k, m] give [n, m]."""


class FloatingPoint:
    def __init__(self, dtype: type[np.floating] = np.float32, *, rounds: bool) -> None:
        """With `rounds` and FP32, it rounds as the device does."""
        self.dtype, self.rounds = dtype, rounds

    def constant(self, values: ArrayLike) -> np.ndarray:
        return np.asarray(np.asarray(values, np.float32), self.dtype)

    def integers(self, x: np.ndarray) -> Integers:
        return x.astype(np.int64)

    def apply(self, function: str, *operands: np.ndarray) -> np.ndarray:
        return np.asarray(_FUNCTIONS[function](*operands), self.dtype)

    def reduce(self, function: Reduction, x: np.ndarray) -> np.ndarray:
        return np.asarray(_REDUCTIONS[function].reduce(x, axis=-1, keepdims=True))

    def top_k(self, x: np.ndarray, count: int) -> tuple[Integers, np.ndarray]:
        places = np.argsort(-x, axis=-1, kind="stable")[..., :count]
        return places, np.take_along_axis(x, places, axis=-1)

    def to_bf16(self, x: np.ndarray) -> np.ndarray:
        return x.astype(ml_dtypes.bfloat16).astype(self.dtype) if self.rounds else x

    def to_fp8(self, x: np.ndarray) -> np.ndarray:
        return round_to_fp8(x).astype(self.dtype) if self.rounds else x

    def scores(self, vectors: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        return np.asarray(vectors @ matrix.T)

    def mix(self, vectors: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        return np.asarray(vectors @ matrix)


def round_to_fp8(vectors: np.ndarray) -> np.ndarray:
    """To BF16, and then to E4M3 times a power of two for each vector. kernels/attention/vectors.cuh explains it."""
    x = vectors.astype(ml_dtypes.bfloat16).astype(np.float32)
    largest = np.abs(x).max(axis=-1, keepdims=True)
    scale = np.ldexp(np.float32(1), np.clip(np.frexp(largest)[1] - 1, -64, 14) - 7)
    codes = np.clip(x / scale, -448, 448).astype(ml_dtypes.float8_e4m3fn)
    return np.where(np.isfinite(largest), codes.astype(np.float32) * scale, np.float32(np.nan))


def to_cache(numbers: Numbers, entry: CacheEntry, vectors: np.ndarray) -> np.ndarray:
    return numbers.to_fp8(vectors) if entry.is_fp8 else numbers.to_bf16(vectors)


def exponentials(numbers: Numbers, scores: np.ndarray, largest: np.ndarray) -> np.ndarray:
    return numbers.apply("exp", numbers.apply("sub", scores, largest))


def attend(
    numbers: Numbers,
    queries: np.ndarray,
    entries: np.ndarray,
    scale: float,
    cap: float,
    sinks: np.ndarray | None = None,
    hidden: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each query: the weighted values, the largest score and the sum of the weights.

    `entries` is [position, key or value, element], and a latent's one vector is both. `sinks` is [query, 1].
    `hidden` is [query, position], and only floats can hide any.
    """
    keys, values = entries[:, 0], entries[:, -1]
    scores = numbers.apply("mul", numbers.scores(numbers.to_bf16(queries), keys), numbers.constant([scale]))
    if cap:
        limit = numbers.constant([cap])
        scores = numbers.apply("mul", numbers.apply("tanh", numbers.apply("div", scores, limit)), limit)
    if hidden is not None and hidden.any():
        # Zero times NaN is NaN, so a value that is not finite spoils the score instead, which can be hidden.
        finite = np.isfinite(values).all(axis=1)
        scores = np.where(hidden, -np.inf, np.where(finite, scores, np.nan))
        values = np.where(finite[:, None], values, 0)
    if sinks is not None:
        scores = np.hstack([scores, np.broadcast_to(sinks, (len(scores), 1))])
    largest = numbers.reduce("max", scores)
    weights = exponentials(numbers, scores, largest)
    return numbers.mix(numbers.to_bf16(weights[:, : len(values)]), values), largest, numbers.reduce("sum", weights)
