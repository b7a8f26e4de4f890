"""The ways to divide an axis among the ranks. Every rank gets the same size, so that all can run the same code."""

from dataclasses import dataclass

from runtime_loader.weights.layout import TILE_ROWS, Shard, Shards, ceil_div, round_up


class UnsplittableError(Exception):
    pass


@dataclass(frozen=True)
class Split:
    """A window on an axis for each rank. Together they cover it, and they overlap where it does not divide.

    Repeating a neighbour's work costs no time, since a step waits for its slowest rank. Zeros would not do as
    padding: a norm can turn them into NaN.
    """

    extent: int
    size: int
    starts: tuple[int, ...]
    repeats: int = 1
    """How often the axis and its windows repeat: once for each chosen expert."""

    @staticmethod
    def evenly(extent: int, ranks: int, grain: int = 1) -> "Split":
        size = min(extent, round_up(ceil_div(extent, ranks), grain))
        return Split(extent, size, tuple(min(rank * size, extent - size) for rank in range(ranks)))

    @staticmethod
    def of_heads(heads: int, cache_heads: int, ranks: int) -> "Split":
        """A rank gets whole cache heads with their queries, or else some queries of one cache head."""
        if cache_heads >= ranks:
            return Split.evenly(cache_heads, ranks).over(heads)
        group = Split.evenly(heads // cache_heads, ranks // cache_heads)
        starts = [first + start for first in range(0, heads, group.extent) for start in group.starts]
        return Split(heads, group.size, (*starts, *starts[-1:] * (ranks - len(starts))))

    @property
    def copies(self) -> int:
        """How many ranks have each element, or 0 if that differs."""
        copies = len(self.starts) * self.size // self.extent
        return copies if self.starts == tuple(sorted([*range(0, self.extent, self.size)] * copies)) else 0

    def over(self, extent: int) -> "Split":
        """The same fractions of an axis of another length."""
        if self.repeats > 1:
            if extent != self.repeats * self.extent:
                raise UnsplittableError
            return self
        if any(edge * extent % self.extent for edge in (self.size, *self.starts)):
            raise UnsplittableError
        size, *starts = (edge * extent // self.extent for edge in (self.size, *self.starts))
        return Split(extent, size, tuple(starts))

    def within(self, extent: int, start: int) -> "Split":
        """The same elements, on a longer axis where this one begins at `start`."""
        return Split(extent, self.size, tuple(start + own for own in self.starts))

    def of_cache(self, cache_heads: int) -> "Split":
        """The cache heads that these query heads use."""
        group = self.extent // cache_heads
        if self.size >= group:
            return self.over(cache_heads)
        if any(start % group + self.size > group for start in self.starts):
            raise UnsplittableError
        return Split(cache_heads, 1, tuple(start // group for start in self.starts))

    def outputs(self) -> Shards:
        return Shards(0, self.extent, tuple(Shard(start, start + self.size) for start in self.starts))

    def inputs(self) -> Shards:
        """The columns of a matmul. One that two ranks have is zero on the later, so that the sum counts it once."""
        stops = [start + self.size for start in self.starts]
        spans = zip(self.starts, [0, *stops], stops, strict=False)
        return Shards(1, self.extent, tuple(Shard(taken, stop, taken - start) for start, taken, stop in spans))


def consecutive_rows(rows: int, ranks: int) -> tuple[int, Shards]:
    """The rows of each rank, such that joining all ranks gives the whole and then padding."""
    size = round_up(ceil_div(rows, ranks), TILE_ROWS)
    spans = (Shard(min(rank * size, rows), min((rank + 1) * size, rows)) for rank in range(ranks))
    return size, Shards(0, rows, tuple(spans))
