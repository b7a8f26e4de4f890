"""What stages read and write: activation buffers, packed weights, and regions of buffers."""

from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Literal

import numpy as np

from mpkc.ir.index import Integers
from mpkc.ir.ops import Routing, Weight
from mpkc.ir.rows import Rows
from mpkc.ir.state import Layers
from runtime_loader.weights.layout import BF12, TILE_ROWS, Encoding, padded_columns, round_up

Role = Literal["scratch", "carried", "output", "kept"]
Version = Literal["first", "current", "next", "last"] | int
"""A number is that of an earlier iteration of the reader's own loop."""
Region = tuple[tuple[int, int], ...]
"""Disjoint half-open ranges of elements, in order."""


@dataclass(frozen=True)
class Buffer:
    """Activations, `size` for each row. A buffer written in a loop has a version for each iteration."""

    name: str
    size: int
    segment: int
    rows: Rows
    role: Role = "scratch"
    """A carried buffer has one more version: the first is written before its loop, the last is read after it.

    An output lies in the caller's array of its name. The versions of a kept one never share memory.
    """
    layout: Literal["rows", "operand"] = "rows"
    """FP32 row by row, or BF16 as a matmul of many rows reads it. operands.cuh has the two forms of that."""
    routing: Routing | None = None
    """Set if it holds an `Exchange`. A write then names elements of the vector that is sent to the ranks."""
    ordered_for: int | None = None
    """The weight with a reordered encoding whose operand it is. Its columns are stored in that order."""

    @property
    def row_words(self) -> int:
        """A row starts on a line of the GPU's caches."""
        return round_up(self.size, 32) if self.layout == "rows" else padded_columns(self.size) // 2

    @property
    def words(self) -> int:
        """The size of one version."""
        return self.row_words * self.stored_rows

    @property
    def stored_rows(self) -> int:
        """A prefill copies its operands in blocks of 8 rows, and a batch's operand has two halves."""
        if self.layout == "rows":
            return self.rows.count
        return round_up(self.rows.count, 8) if self.rows.kind == "prefill" else 2 * self.rows.count

    def versions(self, iterations: int) -> int:
        return iterations + (self.role == "carried")


@dataclass(frozen=True)
class BufferRef:
    """One version of a buffer, relative to the iteration of the stage that names it."""

    buffer: int
    version: Version

    def version_at(self, iteration: int, iterations: int) -> int:
        if isinstance(self.version, int):
            return self.version
        return {"first": 0, "current": iteration, "next": iteration + 1, "last": iterations}[self.version]

    def __str__(self) -> str:
        return f"b{self.buffer}.{self.version}"


@dataclass(frozen=True)
class Access:
    ref: BufferRef
    region: Region
    writes: bool = False
    rows: tuple[int, int] = (0, 1)
    scattered: bool = False
    """Whether the step decides which part of the region it touches. Whoever reads a version of a buffer waits for all
    its scattered writes."""


@dataclass(frozen=True)
class PackedWeight:
    """Checkpoint tensors as they lie on the device; `runtime_loader.weights.layout` describes the two layouts."""

    parts: tuple[Weight, ...]
    layout: Literal["tiles", "vector"]
    layers: Layers
    """The iterations that each have a copy, or only 0 if one serves all."""
    interleaved: bool = False
    """Whether the parts alternate tile by tile, or follow each other row by row."""
    compressed: bool = False

    @property
    def copies(self) -> int:
        return len(self.layers)

    @property
    def columns(self) -> int:
        return self.parts[0].shape[-1]

    @property
    def padded_columns(self) -> int:
        return padded_columns(self.columns)

    @property
    def encoding(self) -> Encoding:
        return BF12 if self.compressed else self.parts[0].encoding

    @property
    def experts(self) -> int:
        return self.parts[0].experts

    @property
    def expert_bytes(self) -> int:
        if self.layout == "vector":
            return round_up(4 * prod(self.parts[0].shape), 128)
        rows = sum(round_up(part.shape[0], TILE_ROWS if self.interleaved else 1) for part in self.parts)
        return round_up(rows, TILE_ROWS) // TILE_ROWS * self.encoding.tile_bytes(self.columns)

    @property
    def order_offset(self) -> int:
        """Where its tiles end."""
        return round_up(self.experts * self.expert_bytes, 128)

    @property
    def bytes(self) -> int:
        """The size of one copy."""
        return self.order_offset + (4 * self.padded_columns if self.encoding.reordered else 0)


@dataclass(frozen=True)
class WeightRef:
    """A position in `StageGraph.weights`."""

    weight: int

    def __str__(self) -> str:
        return f"w{self.weight}"


def region_of(elements: Integers) -> Region:
    ordered = np.unique(elements)
    breaks = np.flatnonzero(np.diff(ordered) > 1)
    starts, lasts = ordered[np.r_[0, breaks + 1]], ordered[np.r_[breaks, -1]]
    return tuple(zip(starts.tolist(), (lasts + 1).tolist(), strict=True))


@lru_cache(maxsize=256)
def sent_region(received: Region, buffer: Buffer, ranks: int) -> Region:
    """The elements of the ranks' vectors that end up in a region of an exchanged buffer, on one rank or another."""
    part = buffer.size // ranks
    within_part = np.r_[elements_of(received)] % part
    receivers = np.arange(ranks if buffer.routing == "scatter" else 1)
    return region_of((receivers[:, None] * part + within_part).ravel())


def elements_of(region: Region) -> slice | Integers:
    """A numpy index for `region`."""
    return slice(*region[0]) if len(region) == 1 else np.concatenate([np.arange(*bounds) for bounds in region])
