"""Exact arithmetic in two finite fields.

A number is a pair in one 64-bit word: its value modulo P above, and its value modulo Q below. 4 has the order Q modulo
P, so with exp(x) = 4^(x mod Q), sums in the second field become products in the first. The result of an exponential
has no second part, and nor has what is computed from it. Every other function is a hash of its argument.
"""

import zlib
from collections.abc import Callable
from functools import cache
from typing import assert_never

import numpy as np
from numpy.typing import ArrayLike

from mpkc.ir.index import Integers
from mpkc.ir.ops import IDENTITIES, Reduction, Shape
from mpkc.search.floats import generator, row_blocks
from runtime_loader.weights.origins import Origin

P, Q = 4_294_967_087, 2_147_483_543
_MODULI, _LOW = (P, Q), 2**32 - 1
_ABSENT = _LOW
_MIXERS = 0x7FEB352D, 0x846CA68B
_EXACT_COLUMNS = 2**19
"""FP64 adds up twice as many products of 16-bit numbers exactly."""

_RING: dict[str, Callable[..., np.ndarray]] = {
    "add": lambda m, a, b: a + b,
    "sub": lambda m, a, b: a + m - b,
    "mul": lambda m, a, b: a * b,
    "div": lambda m, a, b: a * _power(b, np.array([m - 2], np.uint64), m),
    "neg": lambda m, a: m - a,
}


class Fields:
    def __init__(self, seed: int) -> None:
        self._seed, self._random = seed, cache(self._draw)
        self._products: dict[tuple[Origin, int, bytes], np.ndarray] = {}

    def random(self, label: str, shape: Shape) -> np.ndarray:
        return self._random(label, shape)

    def parameter(self, origin: Origin, shape: Shape) -> np.ndarray:
        return self._random(f"parameter {origin.name}", shape)

    def constant(self, values: ArrayLike) -> np.ndarray:
        """Every FP32 number is a fraction, and keeps its exact value."""
        floats = np.asarray(values, np.float32)
        return np.array([_fraction(value) for value in floats.ravel().tolist()], np.uint64).reshape(floats.shape)

    def integers(self, x: np.ndarray) -> Integers:
        return first_field(x).astype(np.int64)

    def to_bf16(self, x: np.ndarray) -> np.ndarray:
        return x

    def to_fp8(self, x: np.ndarray) -> np.ndarray:
        return x

    def top_k(self, x: np.ndarray, count: int) -> tuple[Integers, np.ndarray]:
        """A field has no order. The last stand for the largest, with values that depend on every element."""
        return np.indices(x.shape)[-1][..., -count:], self.apply("mul", x[..., -count:], self.reduce("max", x))

    def apply(self, function: str, *operands: np.ndarray) -> np.ndarray:
        firsts, seconds = zip(*map(_parts, operands), strict=True)
        if function in IDENTITIES:
            return operands[0]
        if function in _RING:
            absent = np.any(np.broadcast_arrays(*(second == _ABSENT for second in seconds)), axis=0)
            return _pair(_RING[function](P, *firsts), _RING[function](Q, *(x % Q for x in seconds)), absent)
        if function == "max":
            return self.reduce("max", np.stack(np.broadcast_arrays(*operands), axis=-1))[..., 0]
        (only,) = firsts  # A hash stands for any function of one operand, and would ignore a second.
        hashed = self._hash(function, only)
        if function == "exp":
            power = _power(np.array([4], np.uint64), seconds[0], P)
            return _pair(np.where(seconds[0] == _ABSENT, hashed, power), hashed, True)
        return _pair(hashed, self._hash("second", hashed % P), False)

    def reduce(self, function: Reduction, x: np.ndarray) -> np.ndarray:
        first, second = _parts(x)
        if function == "sum":
            return _pair(first.sum(-1, keepdims=True), second.sum(-1, keepdims=True), _any_absent(x))
        if x.shape[-1] == 1:
            return x
        # A sum under a bijection is associative and commutative as a maximum is, and depends on every element.
        largest = _unmix(_mix(first).sum(-1, keepdims=True) & _LOW) % P
        return _pair(largest, self._hash("second", largest), False)

    def linear(self, origin: Origin, outputs: int, x: np.ndarray) -> np.ndarray:
        if (key := (origin, outputs, x.tobytes())) not in self._products:
            self._products[key] = self._linear(origin, outputs, x)
        return self._products[key]

    def scores(self, vectors: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        """Operands without a second part get a new one, so that a later layer's softmax can be split too."""
        return _contract(self._completed(vectors), self._completed(matrix))

    def mix(self, vectors: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        return _contract(vectors, matrix.T)

    def _linear(self, origin: Origin, outputs: int, x: np.ndarray) -> np.ndarray:
        # No rule relates the heads' rows of a matrix to its other rows, so they count as a weight of their own.
        if origin.recipe is None or origin.recipe.operation in ("head_rows", "transposed_head_rows"):
            bits, limbs = generator(self._seed, "weight", origin.name), _limbs(x[None])
            blocks = (bits.random_raw((rows, len(x))) for rows in row_blocks(outputs, len(x)))
            return _join_limbs(np.concatenate([_multiply(block, limbs) for block in blocks]), _any_absent(x))[:, 0]
        first, *others = origin.recipe.parts
        match origin.recipe.operation:
            case "scale":
                return self.apply("mul", self.linear(first, outputs, x), self.constant([origin.recipe.factor]))
            case "product":
                return self.linear(first, outputs, self.linear(others[0], others[0].shape[0], x))
            case "join":
                operands = np.split(x, [first.shape[1]])
            case "sum":
                operands = [x, x]
            case _:
                assert_never(origin.recipe.operation)
        return self.apply("add", self.linear(first, outputs, operands[0]), self.linear(others[0], outputs, operands[1]))

    def _draw(self, label: str, shape: Shape) -> np.ndarray:
        return _pair(*_parts(generator(self._seed, label).random_raw(shape)), False)

    def _hash(self, function: str, x: np.ndarray) -> np.ndarray:
        salt = zlib.crc32(f"{self._seed} {function}".encode())
        return _mix((_mix(x ^ salt) + salt) & _LOW)

    def _completed(self, x: np.ndarray) -> np.ndarray:
        if not _any_absent(x).any():
            return x
        first, second = _parts(x)
        return _pair(first, np.where(second == _ABSENT, self._hash("second", first), second), False)


def first_field(x: np.ndarray) -> np.ndarray:
    """What has to be equal."""
    return _parts(x)[0]


def _parts(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return x >> 32, x & _LOW


def _pair(first: np.ndarray, second: np.ndarray, absent: np.ndarray | bool) -> np.ndarray:
    return np.asarray(first % P << 32 | np.where(absent, np.uint64(_ABSENT), second % Q))


def _any_absent(x: np.ndarray) -> np.ndarray:
    return np.asarray(((x & _LOW) == _ABSENT).any(-1, keepdims=True))


@cache
def _fraction(value: float) -> int:
    numerator, denominator = value.as_integer_ratio()
    first, second = (numerator * pow(denominator, -1, modulus) % modulus for modulus in _MODULI)
    return first << 32 | second


def _power(base: np.ndarray, exponent: np.ndarray, modulus: int) -> np.ndarray:
    result = np.ones(np.broadcast_shapes(base.shape, exponent.shape), np.uint64)
    for bit in range(32):
        result, base = result * np.where(exponent >> bit & 1, base, np.uint64(1)) % modulus, base * base % modulus
    return result


def _mix(x: np.ndarray) -> np.ndarray:
    for factor in _MIXERS:
        x = (x ^ x >> 16) * factor & _LOW
    return np.asarray(x ^ x >> 16)


def _unmix(x: np.ndarray) -> np.ndarray:
    for factor in reversed(_MIXERS):
        x = (x ^ x >> 16) * pow(factor, -1, 2**32) & _LOW
    return np.asarray(x ^ x >> 16)


def _contract(vectors: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    return _join_limbs(_multiply(matrix, _limbs(vectors)), _any_absent(matrix) | _any_absent(vectors).T).T


def _limbs(vectors: np.ndarray) -> np.ndarray:
    """Matmuls go through BLAS. A matrix is seen as 16-bit limbs, and this is what each of those has to meet.

    It is [column and limb of the matrix, vector and field and limb of the result].
    """
    limbs = np.zeros((vectors.shape[1], 2, 2, len(vectors), 2, 2))
    for field, (modulus, part) in enumerate(zip(_MODULI, _parts(vectors), strict=True)):
        for limb in range(2):
            shifted = (part.T << 16 * limb) % modulus
            limbs[:, 1 - field, limb, :, field] = np.stack([shifted & 0xFFFF, shifted >> 16], axis=-1)
    return limbs.reshape(4 * vectors.shape[1], -1)


def _multiply(matrix: np.ndarray, limbs: np.ndarray) -> np.ndarray:
    own = np.ascontiguousarray(matrix, "<u8").view("<u2")
    runs = (slice(start, start + 4 * _EXACT_COLUMNS) for start in range(0, len(limbs), 4 * _EXACT_COLUMNS))
    return np.asarray(sum((own[:, run].astype(np.float64) @ limbs[run]).astype(np.uint64) for run in runs))


def _join_limbs(sums: np.ndarray, absent: np.ndarray) -> np.ndarray:
    limbs = sums.reshape(len(sums), -1, 2, 2)
    first, second = (limbs[..., n, 0] + (limbs[..., n, 1] % modulus << 16) for n, modulus in enumerate(_MODULI))
    return _pair(first, second, absent)
