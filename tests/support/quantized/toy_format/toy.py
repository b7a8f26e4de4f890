"""A format that mpkc does not have: 4-bit codes around 8, in groups of 16 whose scale is a power of two in one byte."""

import numpy as np

from runtime_loader.weights.formats import QuantizedFormat


class Toy(QuantizedFormat):
    name, bits = "toy", 4
    scale_bytes, smallest_group, default_group = 1, 16, 16

    def quantize(self, groups):
        scales = self.usable_scales(abs(groups).max(axis=2) / 4)
        return np.clip(np.rint(groups / scales[..., None]) + 8, 0, 15).astype(np.uint8), scales, None

    def dequantize(self, codes, scales, zeros):
        return (codes.astype(np.float32) - 8) * scales

    def stored_scales(self, scales):
        return (scales.view(np.uint32) >> 23 << 23).view(np.float32)


FORMAT = Toy()
