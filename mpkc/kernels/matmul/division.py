"""How the tasks of a prefill's matmul share a step. `Division` in division.cuh is the same rule."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from runtime_loader.weights.layout import TILE_ROWS, ceil_div

GROUP_TILES = 16
ROW_GRAIN = 32
FEWEST_STRIPS, MOST_PARTS = 2, 12


class Part(NamedTuple):
    """Some strips of an item."""

    item: int
    strips: range


@dataclass(frozen=True)
class Division:
    """An item is a group of 16 tiles for one block of rows, and the tasks take whole items in turn.

    If it `cuts`, each item of a last turn that would leave tasks idle is cut along its columns into equal parts. Tasks
    that read the same bytes then do so at the same time, which L2 serves faster.
    """

    tasks: int
    cluster: int
    """This many neighbouring tasks have neighbouring groups, and the same strips of the same block."""
    groups: int
    strips: int
    rows: int
    block_rows: int
    cuts: bool

    @property
    def blocks(self) -> int:
        return ceil_div(self.rows, self.block_rows)

    @property
    def items(self) -> int:
        return self.groups * self.blocks

    @property
    def cut_items(self) -> int:
        return self.items % self.tasks if self.cuts else 0

    @property
    def whole_items(self) -> int:
        return self.items - self.cut_items

    @property
    def item_parts(self) -> int:
        """Of an item that is cut."""
        return min(self.tasks // max(1, self.cut_items), self.strips // FEWEST_STRIPS, MOST_PARTS)

    @property
    def partial_sums(self) -> int:
        """Each task that has a part has a place for them."""
        return self.cut_items * self.item_parts * self.block_rows * GROUP_TILES * TILE_ROWS

    def item(self, group: int, block: int) -> int:
        return (group // self.cluster * self.blocks + block) * self.cluster + group % self.cluster

    def locate(self, item: int) -> tuple[int, int]:
        """Its group and its block."""
        groups, block = divmod(item // self.cluster, self.blocks)
        return groups * self.cluster + item % self.cluster, block

    def parts(self, task: int) -> Iterator[Part]:
        yield from (Part(item, range(self.strips)) for item in range(task, self.whole_items, self.tasks))
        if task < self.cut_items * self.item_parts:
            part, cut = divmod(task, self.cut_items)
            yield Part(self.whole_items + cut, range(*(n * self.strips // self.item_parts for n in (part, part + 1))))

    def microseconds(self, width: int) -> float:
        """Fitted to an H100 whose tensor cores take `width` rows at once. It only ranks divisions."""
        strip, storing = 0.85 + 0.0024 * width, 1 + 0.03 * self.block_rows
        whole = ceil_div(self.whole_items, self.tasks) * (self.strips * strip + storing)
        if not self.cut_items:
            return whole
        adding = 3 + 0.1 * self.cut_items * self.block_rows / self.tasks
        return whole + ceil_div(self.strips, self.item_parts) * strip + storing + adding


@dataclass(frozen=True)
class Choices:
    """For each number of grains of rows, from 1 on: the rows of a block, and whether it cuts."""

    each: tuple[tuple[int, bool], ...] = ()

    @property
    def device_type(self) -> str:
        digits = "".join(f"{block_rows // ROW_GRAIN - 1 | cuts << 3:x}" for block_rows, cuts in self.each)
        return f"Choices<{', '.join(f'0x{digits[at : at + 16][::-1]}' for at in range(0, len(digits), 16))}>"
