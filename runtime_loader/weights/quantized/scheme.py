from dataclasses import dataclass
from math import gcd
from typing import Literal

from runtime_loader.weights.layout import STRIP_COLUMNS

Container = Literal["floats", "fp8", "awq", "gptq", "gptq_v2", "compressed-tensors"]


@dataclass(frozen=True)
class Scheme:
    """How a matrix is quantized. One in the container `floats` is quantized as it is loaded."""

    code: Literal["fp8", "int4"]
    container: Container
    group: int = 128
    """The inputs that share a scale, or 0 for all."""
    block_rows: int = 1
    """The outputs that share one."""
    symmetric: bool = False
    """Whether the zero point is always 8, and not stored."""
    reordered: bool = False
    """Whether a group's inputs are scattered, as GPTQ's `g_idx` says."""

    @property
    def for_floats(self) -> "Scheme":
        """The nearest that the loader itself can make, as it must of random weights."""
        return Scheme(self.code, "floats", gcd(self.group, STRIP_COLUMNS))
