"""What the FP4 formats share: E2M1 codes, and a scale of one byte for each group."""

from abc import ABC

import numpy as np

from runtime_loader.weights.formats import Floats, QuantizedFormat, ZeroPoints

LARGEST = np.float32(6)

_SIZES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_NUMBERS = np.concatenate([_SIZES, -_SIZES])


class E2m1Format(QuantizedFormat, ABC):
    bits, scale_bytes = 4, 1
    headroom = 2.0**64

    def nearest_codes(self, numbers: Floats) -> np.ndarray:
        import ml_dtypes  # It is slow to import, and a build never comes here.

        return np.clip(numbers, -LARGEST, LARGEST).astype(ml_dtypes.float4_e2m1fn).view(np.uint8)

    def dequantize(self, codes: np.ndarray, scales: Floats, zeros: ZeroPoints) -> Floats:
        return np.asarray(_NUMBERS[codes] * scales)
