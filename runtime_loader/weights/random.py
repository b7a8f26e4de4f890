"""Seeded weights, the same on the GPU and in the emulator.

Element n of a tensor is the sum of four bytes of SplitMix64 at the tensor's seed plus n: nearly normal, with a standard
deviation of 0.018. The arithmetic is exact up to the rounding to BF16, so every device gets the same bits.
"""

import hashlib
from math import prod

import numpy as np

_BLOCK = 1 << 16


def seed_of(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode(errors="replace")).digest()[:7], "little")


def random_tensor(name: str, shape: tuple[int, ...], mean: float) -> np.ndarray:
    import ml_dtypes  # Slow to import, and a GPU needs only the seeds.

    values, seed = np.empty(prod(shape), ml_dtypes.bfloat16), seed_of(name)
    for start in range(0, values.size, _BLOCK):
        block = values[start : start + _BLOCK]
        mixed = np.arange(seed + start, seed + start + block.size, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        mixed = (mixed ^ mixed >> 30) * np.uint64(0xBF58476D1CE4E5B9)
        mixed = (mixed ^ mixed >> 27) * np.uint64(0x94D049BB133111EB)
        total = sum((mixed >> shift & 255).astype(np.float32) for shift in (32, 40, 48, 56))
        block[:] = np.float32(mean) + (total - np.float32(510)) / np.float32(8192)
    return values.reshape(shape)
