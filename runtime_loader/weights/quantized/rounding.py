"""Quantizes to the nearest code, with a scale for each group of a row. `mpkc_quantize` gives the same bits."""

import numpy as np

from runtime_loader.weights.codes import Codes, Packing
from runtime_loader.weights.layout import ceil_div
from runtime_loader.weights.quantized.scheme import Scheme

_LARGEST_FP8, _LARGEST_INT4 = np.float32(448), np.float32(15)
_SMALLEST_SCALE = np.float32(2.0**-100)


def quantize(matrix: np.ndarray, scheme: Scheme) -> Codes:
    import ml_dtypes  # Slow to import, and a GPU needs none of this.

    def scale_for(span: np.ndarray) -> np.ndarray:
        return np.asarray(np.maximum(span, _SMALLEST_SCALE).astype(ml_dtypes.bfloat16), np.float32)

    (rows, columns), count = matrix.shape, ceil_div(matrix.shape[1], scheme.group)
    padded = np.pad(matrix.astype(np.float32), ((0, 0), (0, count * scheme.group - columns)))
    grouped, zeros = padded.reshape(rows, count, scheme.group), None
    low, high = np.minimum(0, grouped.min(axis=2)), np.maximum(0, grouped.max(axis=2))
    with np.errstate(invalid="ignore"):
        if scheme.code == "fp8":
            scales = scale_for(np.maximum(-low, high) / _LARGEST_FP8)
            numbers = np.clip(grouped / scales[..., None], -_LARGEST_FP8, _LARGEST_FP8)
            codes = numbers.astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
        else:
            scales = scale_for((high - low) / _LARGEST_INT4)
            zeros = np.clip(np.rint(-low / scales), 0, _LARGEST_INT4).astype(np.uint8)
            codes = np.clip(np.rint(grouped / scales[..., None]) + zeros[..., None], 0, _LARGEST_INT4).astype(np.uint8)
    groups = np.arange(columns) // scheme.group
    return Codes(tensor=codes.reshape(rows, -1), packing=Packing(), scales=scales, zeros=zeros, groups=groups)
