"""Unsigned 4-bit integers. A weight is its code less the zero point, times the scale."""

import numpy as np

from runtime_loader.weights.formats import Floats, QuantizedFormat, ZeroPoints

_LARGEST = np.float32(15)


class Int4(QuantizedFormat):
    name, bits = "int4", 4
    has_zero_points = True

    def quantize(self, groups: Floats) -> tuple[np.ndarray, Floats, ZeroPoints]:
        low, high = np.minimum(0, groups.min(axis=2)), np.maximum(0, groups.max(axis=2))
        scales = self.usable_scales((high - low) / _LARGEST)
        zeros = np.clip(np.rint(-low / scales), 0, _LARGEST).astype(np.uint8)
        codes = np.clip(np.rint(groups / scales[..., None]) + zeros[..., None], 0, _LARGEST)
        return codes.astype(np.uint8), scales, zeros

    def dequantize(self, codes: np.ndarray, scales: Floats, zeros: ZeroPoints) -> Floats:
        assert zeros is not None
        return (codes.astype(np.float32) - zeros) * scales


FORMAT = Int4()
