"""A rank's pool of spills, for the strips of compressed weights that 12 bits cannot hold."""

from collections.abc import Callable

import numpy as np

from runtime_loader.cuda.device import Device
from runtime_loader.cuda.structs import SPILLS
from runtime_loader.weights.formats.bf12 import SPILL_BYTES

_FIRST_CAPACITY = 4096


class SpillPool:
    def __init__(self, device: Device, description: int) -> None:
        """`description` is the address at which kernels find the pool."""
        self._device, self._description, self._address = device, description, 0
        self.used = self._capacity = 0
        self._grow(_FIRST_CAPACITY)

    def fill(self, launch: Callable[[], None]) -> None:
        """Calls `launch` again if some of its strips found no room."""
        launch()
        if (wanted := self._wanted()) > self._capacity:
            self.used = self._capacity
            self._grow(wanted * 3 // 2)
            launch()
        self.used = wanted

    def _wanted(self) -> int:
        self._device.download(state := np.empty(1, SPILLS.dtype), self._description)
        return int(state["used"][0])

    def _grow(self, capacity: int) -> None:
        """The old spills pass through the host, so that the GPU never holds both pools."""
        held = np.empty(self.used * SPILL_BYTES, np.uint8)
        if self._address:
            self._device.download(held, self._address)
            self._device.free(self._address)
        self._address, self._capacity = self._device.allocate(capacity * SPILL_BYTES), capacity
        if self.used:
            self._device.upload(self._address, held)
        self._device.upload(self._description, np.array([(self._address, capacity, self.used)], SPILLS.dtype))
