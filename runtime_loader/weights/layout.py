"""How weights lie in device memory. The compiler, the pack kernel and the emulator all follow this.

`vector`: FP32, in order.
`tiles`: a tile is 8 rows, stored as strips of 128 columns from left to right. Columns are padded with zeros to a strip.
A strip of BF16 is 16 blocks of 8x8, each row by row: one `ldmatrix` operand, and one `wgmma` core matrix.
A strip of codes is laid out as `codegen/device/encodings.cuh` says, with its scales at its end.
"""

from dataclasses import dataclass
from typing import Literal

TILE_ROWS = 8
STRIP_COLUMNS = 128
SMALLEST_GROUP = 32

Code = Literal["bf16", "fp8", "int4"]
CODE_BITS: dict[Code, int] = {"bf16": 16, "fp8": 8, "int4": 4}


@dataclass(frozen=True)
class Encoding:
    """Of a matrix on the device."""

    code: Code = "bf16"
    group: int = STRIP_COLUMNS
    """The columns of a row that share a scale: 32, 64 or 128."""
    reordered: bool = False
    """Whether its columns are shuffled. A table after the tiles then gives each input's column, in 32 bits."""

    @property
    def strip_bytes(self) -> int:
        scales = 0 if self.code == "bf16" else 4 * STRIP_COLUMNS // self.group
        return TILE_ROWS * (STRIP_COLUMNS * CODE_BITS[self.code] // 8 + scales)

    @property
    def bits(self) -> int:
        return CODE_BITS[self.code]

    @property
    def slot_strips(self) -> int:
        """How many strips each warp takes from one slot of the ring."""
        return 16 // self.bits

    @property
    def device_type(self) -> str:
        """The C++ type that decodes a strip."""
        return self.code.title() + ("" if self.code == "bf16" else f"<{self.group}>")

    @property
    def header(self) -> str:
        """The header that defines `device_type` and the kernels that pack it."""
        return "quantized_weights.cuh"

    def tile_bytes(self, columns: int) -> int:
        return ceil_div(columns, STRIP_COLUMNS) * self.strip_bytes


BF16 = Encoding()


@dataclass(frozen=True)
class Shard:
    """A rank holds `start` to `stop` of a tensor's axis, from its own position `at` on. All else it has is zeros."""

    start: int
    stop: int
    at: int = 0


@dataclass(frozen=True)
class Shards:
    """How a tensor is divided along its first or its last axis."""

    axis: int
    extent: int
    """Of that axis, in the checkpoint."""
    spans: tuple[Shard, ...]
    """One for each rank. Two may overlap, and one may be empty."""


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def padded_columns(columns: int) -> int:
    return round_up(columns, STRIP_COLUMNS)
