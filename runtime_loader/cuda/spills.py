"""A rank's pool of spills, for the strips of compressed weights that 12 bits cannot hold."""

from collections.abc import Callable, Iterable

import numpy as np

from runtime_loader.cuda.device import Device
from runtime_loader.cuda.staging import THREADS, Staging
from runtime_loader.cuda.structs import SPILLS, Struct
from runtime_loader.weights.formats.bf12 import SPILL_BYTES
from runtime_loader.weights.layout import ceil_div

SPILLS_JOB = Struct(
    "SpillsJob",
    first_tile="char*",
    tile_stride="u64",
    tiles="u64",
    strips="u64",  # In each tile.
    words="u32*",  # The pool.
    table="u32*",  # A word for each spill.
)

_FIRST_CAPACITY = 4096


class SpillPool:
    def __init__(self, device: Device, description: int) -> None:
        """`description` is the address at which kernels find the pool."""
        self._device, self._description, self._address = device, description, 0
        self.used = self._capacity = self._reclaim_at = 0
        self._grow(_FIRST_CAPACITY)

    def fill(self, launch: Callable[[], None]) -> None:
        """Calls `launch` again if some of its strips found no room."""
        launch()
        if (wanted := self._wanted()) > self._capacity:
            self.used = self._capacity
            self._grow(wanted * 3 // 2)
            launch()
        self.used = wanted

    def reserve(self, more: int) -> None:
        """Makes room for that many new spills. If there is no memory for them, the pool stays as it was."""
        if (wanted := self.used + more) > self._capacity:
            self.move(self._device.allocate, wanted * 5 // 4)

    def move(self, allocate: Callable[[int], int], capacity: int) -> None:
        old = self._address
        self._device.copy(address := allocate(capacity * SPILL_BYTES), old, self.used * SPILL_BYTES)
        self._publish(address, capacity)
        self._device.free(old)

    def reclaim(self, tiles: Iterable[dict[str, int]], staging: Staging) -> None:
        """A strip that is packed again and no longer spills leaves a hole. Once the pool has doubled, this closes them.

        `tiles` are all the compressed ones, by the first fields of `SPILLS_JOB`.
        """
        if self.used <= self._reclaim_at:
            return
        matrices, table = list(tiles), staging.put("spills", in_use := np.zeros(self.used, np.uint32))

        def launch(kernel: str) -> None:
            for fields in matrices:
                job = SPILLS_JOB.pack(**fields, words=self._address, table=table)
                self._device.launch(kernel, ceil_div(fields["tiles"] * fields["strips"], THREADS), THREADS, job)

        launch("mpkc_mark_spills")
        self._device.download(in_use, table)
        if (kept := int(in_use.sum())) < self.used:
            places = np.arange(self.used, dtype=np.uint32)
            places[kept + np.flatnonzero(in_use[kept:])] = np.flatnonzero(in_use[:kept] == 0)
            self._device.upload(table, places)
            launch("mpkc_move_spills")
            self.used = kept
            self._publish(self._address, self._capacity)
        self._reclaim_at = 2 * kept + _FIRST_CAPACITY

    def _wanted(self) -> int:
        self._device.download(state := np.empty(1, SPILLS.dtype), self._description)
        return int(state["used"][0])

    def _grow(self, capacity: int) -> None:
        """The old spills pass through the host, so that the GPU never holds both pools."""
        held = np.empty(self.used * SPILL_BYTES, np.uint8)
        if self._address:
            self._device.download(held, self._address)
            self._device.free(self._address)
        self._publish(self._device.allocate(capacity * SPILL_BYTES), capacity)
        if self.used:
            self._device.upload(self._address, held)

    def _publish(self, address: int, capacity: int) -> None:
        distance = (address - self._description) % 2**64
        self._device.upload(self._description, np.array([(distance, capacity, self.used)], SPILLS.dtype))
        self._address, self._capacity = address, capacity
