"""NVFP4. A weight is an E2M1 number times an E4M3 scale, which 16 weights share, times a global scale.

The matrices of one matmul have different global scales, so a strip has one for each row, in 16 bits.
"""

import numpy as np

from runtime_loader.weights.e2m1 import LARGEST, E2m1Format
from runtime_loader.weights.formats import Floats, ZeroPoints, to_bf16

_SMALLEST_E4M3, _LARGEST_E4M3 = np.float32(2.0**-9), np.float32(448)
_FOR_A_SCALE_OF_ZERO = np.float32(2.0**-20)
_SMALLEST_GLOBAL, _LARGEST_GLOBAL = np.float32(2.0**-48), np.float32(2.0**15)


class Nvfp4(E2m1Format):
    name, scale_type = "nvfp4", "float8_e4m3fn"
    smallest_group = default_group = 16
    has_global_scales = True

    def row_bytes(self, columns: int, group: int) -> int:
        return super().row_bytes(columns, group) + 2

    def choose_global_scales(self, matrix: Floats) -> Floats:
        return _stored_global_scales(abs(matrix).max(axis=1, keepdims=True) / (LARGEST * _LARGEST_E4M3))

    def quantize(self, groups: Floats) -> tuple[np.ndarray, Floats, ZeroPoints]:
        import ml_dtypes  # It is slow to import, and a build never comes here.

        exact = np.clip(abs(groups).max(axis=2) / LARGEST, _SMALLEST_E4M3, _LARGEST_E4M3)
        scales = exact.astype(ml_dtypes.float8_e4m3fn).astype(np.float32)
        return self.nearest_codes(groups / scales[..., None]), scales, None

    def decoded_scales(self, scales: Floats, global_scales: Floats | None) -> Floats:
        assert global_scales is not None
        stored = np.where(np.signbit(scales), np.float32(np.nan), np.maximum(scales, _FOR_A_SCALE_OF_ZERO))
        return to_bf16(stored * _stored_global_scales(global_scales)).astype(np.float32)


def _stored_global_scales(exact: Floats) -> Floats:
    """They keep 11 significant bits. One that is out of all proportion becomes NaN, so that its rows fail."""
    rounded = ((np.maximum(exact, _SMALLEST_GLOBAL).view(np.uint32) + 0x1000) >> 13 << 13).view(np.float32)
    return np.where((exact >= 0) & (exact <= _LARGEST_GLOBAL), rounded, np.float32(np.nan))


FORMAT = Nvfp4()
