"""A quantized matrix on the host, whatever its format and its container."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from runtime_loader.weights.formats import Floats, QuantizedFormat, ZeroPoints, to_bf16

Offsets = NDArray[np.uint32]

_ROWS_AT_ONCE = 512


@dataclass(frozen=True, kw_only=True)
class Packing:
    """How codes lie in a tensor: one in each element, or four bits for each in words, which may be bytes."""

    inputs_first: bool = False
    words_along: Literal["outputs", "inputs"] | None = None
    nibbles: tuple[int, ...] = (0, 1, 2, 3, 4, 5, 6, 7)
    """The place of each of a word's codes, from the lowest bits."""

    def piece(self, tensor: np.ndarray, rows: range, columns: range) -> tuple[np.ndarray, Offsets, Offsets]:
        """The part of `tensor` with those rows and columns, flat, and an offset for each row and for each column.

        The two offsets of a code add up to its place in that part, counted in codes.
        """
        axes = [("outputs", rows), ("inputs", columns)][:: -1 if self.inputs_first else 1]
        per_item = [2 * tensor.itemsize if name == self.words_along else 1 for name, _ in axes]
        cuts = tuple(
            as_slice(part) if n == 1 else slice(part.start // n, -(-part.stop // n), 1)
            for (_, part), n in zip(axes, per_item, strict=True)
        )
        piece, item_codes = np.ascontiguousarray(tensor[cuts]), max(per_item)
        offsets = {}
        for (name, part), n, cut, stride in zip(axes, per_item, cuts, (piece.shape[1], 1), strict=True):
            items, within = divmod(np.arange(part.start, part.stop, part.step), n)
            places = (items - cut.start) // cut.step * stride * item_codes + np.take(self.nibbles, within)
            offsets[name] = places.astype(np.uint32)
        unsigned = "u1" if self.words_along else f"u{piece.itemsize}"
        return piece.view(unsigned).ravel(), offsets["outputs"], offsets["inputs"]

    def unpack(self, tensor: np.ndarray, rows: range, columns: range) -> np.ndarray:
        piece, row_offsets, column_offsets = self.piece(tensor, rows, columns)
        codes = np.stack([piece & 15, piece >> 4], axis=1).ravel() if self.words_along else piece
        return np.asarray(codes[row_offsets[:, None] + column_offsets])


@dataclass(frozen=True)
class Codes:
    format: QuantizedFormat
    tensor: np.ndarray
    packing: Packing
    scales: np.ndarray
    zeros: ZeroPoints
    """The scales and the zero points have the shape [row, group]."""
    groups: NDArray[np.intp]
    """The group of each column."""
    global_scales: Floats | None = None
    """With the shape [row, 1]."""

    def values(self, rows: range) -> Floats:
        scales, global_scales = self._scales_of(rows)
        return self._dequantize(rows, scales if global_scales is None else scales * global_scales)

    def as_the_kernel_decodes(self, rows: range) -> np.ndarray:
        """The kernel has the scales as a strip stores them, and rounds each weight to BF16."""
        headroom = np.float32(self.format.headroom)

        def decode(part: range) -> np.ndarray:
            values = self._dequantize(part, self.format.decoded_scales(*self._scales_of(part)))
            return to_bf16(values if headroom == 1 else to_bf16(values / headroom) * headroom)

        parts = (rows[start : start + _ROWS_AT_ONCE] for start in range(0, len(rows), _ROWS_AT_ONCE))
        with np.errstate(invalid="ignore"):
            return np.concatenate(list(map(decode, parts)))

    def _scales_of(self, rows: range) -> tuple[Floats, Floats | None]:
        part = as_slice(rows)
        return self.scales[part].astype(np.float32), None if self.global_scales is None else self.global_scales[part]

    def _dequantize(self, rows: range, scales: Floats) -> Floats:
        codes = self.packing.unpack(self.tensor, rows, range(len(self.groups)))
        zeros = None if self.zeros is None else self.zeros[as_slice(rows)][:, self.groups]
        return self.format.dequantize(codes, scales[:, self.groups], zeros)


def as_slice(indices: range) -> slice:
    return slice(indices.start, indices.stop, indices.step)


def quantize(matrix: np.ndarray, format: QuantizedFormat, group: int) -> Codes:
    """Rounds each weight to the nearest code. `mpkc_quantize` gives the same bits."""
    rows, columns = matrix.shape
    padded = np.pad(matrix.astype(np.float32), ((0, 0), (0, -columns % group)))
    with np.errstate(invalid="ignore"):
        if (global_scales := format.choose_global_scales(padded)) is not None:
            padded /= global_scales
        codes, scales, zeros = format.quantize(padded.reshape(rows, -1, group))
    return Codes(format, codes.reshape(rows, -1), Packing(), scales, zeros, np.arange(columns) // group, global_scales)
