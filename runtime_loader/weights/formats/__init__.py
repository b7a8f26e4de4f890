"""The formats of a matrix on the device.

Each module of this package defines one as `FORMAT`. Its device code is `mpkc/codegen/device/formats/<name>.cuh`.
"""

import importlib
import pkgutil
from abc import ABC, abstractmethod
from functools import cache
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator

Floats = NDArray[np.float32]
ZeroPoints = NDArray[np.uint8] | None

_SMALLEST_SCALE = np.float32(2.0**-100)


class Format:
    name: str
    """How manifests and `--quantize` call it. Its header, and the C++ types in that, are named after it."""
    bits: int
    """The size of one weight, without scales."""
    smallest_group = 32
    """The fewest columns that may share a scale. It is a power of two."""
    headroom = 1.0
    """A strip decodes to its weights divided by this power of two, and a matmul multiplies its sums by it again."""

    def row_bytes(self, columns: int, group: int) -> int:
        """The size of one row of a strip, scales included."""
        return columns * self.bits // 8

    def strip_type(self, group: int) -> str:
        """The C++ type that loads and decodes a strip."""
        return self.name.title()


class QuantizedFormat(Format, ABC):
    """Stores a code for each weight, and a scale for each group of columns in a row.

    Its methods are the numpy reference for its header, and give the same bits.
    """

    scale_bytes = 4
    """What a strip stores for each group of a row, the zero point included."""
    default_group = 128
    """The group size that `--quantize` uses."""
    scale_type = "float32"
    """The numpy type in which the packer takes scales."""
    has_zero_points = False
    has_global_scales = False
    """Whether each row has one more scale, which multiplies those of its groups. It rules out zero points."""

    def row_bytes(self, columns: int, group: int) -> int:
        return super().row_bytes(columns, group) + columns // group * self.scale_bytes

    def strip_type(self, group: int) -> str:
        return f"{self.name.title()}<{group}>"

    @property
    def packer_type(self) -> str:
        """The C++ type that quantizes floats and lays codes out in strips."""
        return f"{self.name.title()}Packer"

    @abstractmethod
    def quantize(self, groups: Floats) -> tuple[np.ndarray, Floats, ZeroPoints]:
        """Rounds weights of shape [row, group, column] to codes, with scales and zero points of shape [row, group]."""

    @abstractmethod
    def dequantize(self, codes: np.ndarray, scales: Floats, zeros: ZeroPoints) -> Floats:
        """The values of codes, each of which comes with its own scale and zero point."""

    def choose_global_scales(self, matrix: Floats) -> Floats | None:
        """What each row is divided by before it is quantized, with the shape [row, 1]."""
        return None

    def decoded_scales(self, scales: Floats, global_scales: Floats | None) -> Floats:
        """What the kernel multiplies each group's codes by."""
        return self.stored_scales(scales)

    def stored_scales(self, scales: Floats) -> Floats:
        """What is left of scales once they are in a strip."""
        return to_bf16(scales).astype(np.float32)

    def usable_scales(self, exact: Floats) -> Floats:
        """The nearest scales that a strip can store and that a weight can be divided by."""
        return self.stored_scales(np.maximum(exact, _SMALLEST_SCALE))


def to_bf16(values: np.ndarray) -> np.ndarray:
    import ml_dtypes  # It is slow to import, and loading onto a GPU never comes here.

    return values.astype(ml_dtypes.bfloat16)


@cache
def formats() -> dict[str, Format]:
    modules = (importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
    return {module.FORMAT.name: module.FORMAT for module in modules}


def quantized_formats() -> dict[str, QuantizedFormat]:
    return {name: each for name, each in sorted(formats().items()) if isinstance(each, QuantizedFormat)}


def _known(name: str) -> str:
    if name not in formats():
        raise ValueError(f"this mpkc has no weight format {name!r}")
    return name


FormatName = Annotated[str, AfterValidator(_known)]
