"""A quantized matrix, whatever its container, and its values."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Offsets = NDArray[np.uint32]

IN_ORDER = (0, 1, 2, 3, 4, 5, 6, 7)
_ROWS_AT_ONCE = 512


@dataclass(frozen=True, kw_only=True)
class Packing:
    """How codes lie in a tensor: one in each byte, or eight in each 32-bit word."""

    inputs_first: bool = False
    words_along: Literal["outputs", "inputs"] | None = None
    nibbles: tuple[int, ...] = IN_ORDER
    """The place of each of a word's eight codes, from the lowest bits."""

    def piece(self, tensor: np.ndarray, rows: range, columns: range) -> tuple[NDArray[np.uint8], Offsets, Offsets]:
        """The bytes that hold those codes. The offsets of a row and of a column add up to a code's place in them."""
        axes = [("outputs", rows), ("inputs", columns)][:: -1 if self.inputs_first else 1]
        per_item = [8 if name == self.words_along else 1 for name, _ in axes]
        cuts = tuple(slice(part.start // n, -(-part.stop // n)) for (_, part), n in zip(axes, per_item, strict=True))
        piece, item_codes = np.ascontiguousarray(tensor[cuts]), max(per_item)
        offsets = {}
        for (name, part), n, cut, stride in zip(axes, per_item, cuts, (piece.shape[1], 1), strict=True):
            items, within = divmod(np.arange(part.start, part.stop), n)
            offsets[name] = ((items - cut.start) * stride * item_codes + np.take(self.nibbles, within)).astype(
                np.uint32
            )
        return piece.view(np.uint8).ravel(), offsets["outputs"], offsets["inputs"]

    def unpack(self, tensor: np.ndarray, rows: range, columns: range) -> NDArray[np.uint8]:
        piece, of_rows, of_columns = self.piece(tensor, rows, columns)
        codes = np.stack([piece & 15, piece >> 4], axis=1).ravel() if self.words_along else piece
        return np.asarray(codes[of_rows[:, None] + of_columns])


@dataclass(frozen=True, kw_only=True)
class Codes:
    """A weight is its code, less the zero point if there are any, times the scale of its row and group."""

    tensor: np.ndarray
    packing: Packing
    scales: NDArray[np.float32]
    zeros: NDArray[np.uint8] | None
    """Both [row, group]. Without zero points, the codes are FP8 E4M3."""
    groups: NDArray[np.intp]
    """Of each column."""

    def values(self, rows: range, scales: np.ndarray | None = None) -> NDArray[np.float32]:
        import ml_dtypes  # Slow to import, and a GPU needs none of this.

        codes, part = self.packing.unpack(self.tensor, rows, range(len(self.groups))), slice(rows.start, rows.stop)
        if self.zeros is None:
            numbers = codes.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
        else:
            numbers = codes.astype(np.float32) - self.zeros[part][:, self.groups]
        return np.asarray(numbers * (self.scales if scales is None else scales)[part][:, self.groups], np.float32)

    def as_the_kernel_decodes(self, rows: range) -> np.ndarray:
        """It rounds the scale to BF16, and then the product."""
        import ml_dtypes

        scales = self.scales.astype(ml_dtypes.bfloat16).astype(np.float32)
        parts = (rows[start : start + _ROWS_AT_ONCE] for start in range(0, len(rows), _ROWS_AT_ONCE))
        return np.concatenate([self.values(part, scales).astype(ml_dtypes.bfloat16) for part in parts])
