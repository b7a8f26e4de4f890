"""FP8 E4M3. A weight is its code's number times the scale."""

import numpy as np

from runtime_loader.weights.formats import Floats, QuantizedFormat, ZeroPoints

_LARGEST = np.float32(448)


class Fp8(QuantizedFormat):
    name, bits = "fp8", 8

    def quantize(self, groups: Floats) -> tuple[np.ndarray, Floats, ZeroPoints]:
        import ml_dtypes  # It is slow to import, and loading onto a GPU never comes here.

        scales = self.usable_scales(abs(groups).max(axis=2) / _LARGEST)
        numbers = np.clip(groups / scales[..., None], -_LARGEST, _LARGEST)
        return numbers.astype(ml_dtypes.float8_e4m3fn).view(np.uint8), scales, None

    def dequantize(self, codes: np.ndarray, scales: Floats, zeros: ZeroPoints) -> Floats:
        import ml_dtypes

        return np.asarray(codes.view(ml_dtypes.float8_e4m3fn), np.float32) * scales


FORMAT = Fp8()
