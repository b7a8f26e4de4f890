"""How weights lie in device memory. The compiler, the pack kernels and the emulator all follow this.

`vector`: FP32, in order.
`tiles`: a tile is 8 rows, stored as strips of 128 columns from left to right. Columns are padded with zeros to a whole
strip. What is within a strip depends on the matrix's format.
"""

from dataclasses import dataclass

from runtime_loader.weights.formats import Format, FormatName, formats

TILE_ROWS = 8
STRIP_COLUMNS = 128


@dataclass(frozen=True)
class Encoding:
    """How one matrix is stored on the device: a format, and the choices that the format leaves open."""

    code: FormatName = "bf16"
    group: int = STRIP_COLUMNS
    """How many columns of a row share a scale. It divides a strip."""
    reordered: bool = False
    """Whether the columns are permuted, as for act-order. A table of 32-bit columns then follows the tiles."""

    @property
    def format(self) -> Format:
        return formats()[self.code]

    @property
    def bits(self) -> int:
        return self.format.bits

    @property
    def strip_bytes(self) -> int:
        return TILE_ROWS * self.format.row_bytes(STRIP_COLUMNS, self.group)

    @property
    def slot_strips(self) -> int:
        """How many strips each warp takes from one slot of the ring."""
        return ceil_div(16, self.bits)

    @property
    def has_valid_groups(self) -> bool:
        return self.group >= self.format.smallest_group

    @property
    def device_type(self) -> str:
        """The C++ type that decodes a strip."""
        return self.format.strip_type(self.group)

    @property
    def header(self) -> str:
        """The header that defines `device_type` and packs it."""
        return f"formats/{self.code}.cuh"

    def tile_bytes(self, columns: int) -> int:
        return ceil_div(columns, STRIP_COLUMNS) * self.strip_bytes


BF16, BF12 = Encoding(), Encoding("bf12")


@dataclass(frozen=True)
class Shard:
    """A rank holds `start` to `stop` of a tensor's axis, from its own position `at` on. All else it has is zeros."""

    start: int
    stop: int
    at: int = 0


@dataclass(frozen=True)
class Shards:
    """How a tensor is divided among the ranks, along its first or its last axis."""

    axis: int
    extent: int
    """The length of that axis in the checkpoint."""
    spans: tuple[Shard, ...]
    """Each rank's shard. Two may overlap, and one may be empty. Stored manifests fix this field's name."""


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def padded_columns(columns: int) -> int:
    return round_up(columns, STRIP_COLUMNS)
