"""MXFP4. A weight is an E2M1 number times a power of two, which 32 weights share."""

import numpy as np

from runtime_loader.weights.e2m1 import LARGEST, E2m1Format
from runtime_loader.weights.formats import Floats, ZeroPoints

_SMALLEST_SCALE, _LARGEST_SCALE = np.float32(2.0**-100), np.float32(2.0**65)


class Mxfp4(E2m1Format):
    name, scale_type = "mxfp4", "float8_e8m0fnu"
    smallest_group = default_group = 32

    def quantize(self, groups: Floats) -> tuple[np.ndarray, Floats, ZeroPoints]:
        """Scales are rounded up, so that no weight is clipped."""
        exact = np.maximum(abs(groups).max(axis=2) / LARGEST, _SMALLEST_SCALE)
        exponents = np.minimum((exact.view(np.uint32) + 0x7FFFFF) >> 23, 255).astype(np.uint32)
        scales = (exponents << 23).view(np.float32)
        return self.nearest_codes(groups / scales[..., None]), scales, None

    def stored_scales(self, scales: Floats) -> Floats:
        """E8M0's NaN and its largest numbers become infinite, so that their rows fail."""
        return np.where(scales <= _LARGEST_SCALE, scales, np.float32(np.inf))


FORMAT = Mxfp4()
