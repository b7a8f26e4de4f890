"""GPU memory that the processes of one host can all reach. NVSHMEM maps it, and takes no part in a step."""

import os
from typing import Any

from runtime_loader.cluster.link import Group
from runtime_loader.errors import MpkcError

_SETTINGS = {
    "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME": "lo",  # Its processes are on one machine.
    "NVSHMEM_REMOTE_TRANSPORT": "none",
    "NVSHMEM_DISABLE_NCCL": "1",
    "NVSHMEM_DISABLE_NVLS": "1",
}


class NvshmemHeap:
    """All ranks make the same calls. Two allocations are then equally far apart wherever they are mapped."""

    def __init__(self, ranks: Group, gpu: int) -> None:
        for name, value in _SETTINGS.items():
            os.environ.setdefault(name, value)
        try:
            import nvshmem.core
            from cuda.core import Device
        except ImportError as error:
            raise MpkcError(
                f"Ranks in several processes need NVSHMEM, which does not import ({error}). Install mpkc with the "
                "extra [cluster], or [cluster-cu13] beside [cu13]."
            ) from None
        self._nvshmem, self._ranks, self._device = nvshmem.core, ranks, Device(gpu)
        self._buffers: dict[int, Any] = {}
        self._mappings: list[Any] = []

    def allocate(self, size: int) -> int:
        self._device.set_current()
        if not self._buffers:
            uid = self._ranks.share(None if self._ranks.rank else self._nvshmem.get_unique_id())[0]
            rank, ranks = self._ranks.rank, self._ranks.size
            self._nvshmem.init(device=self._device, uid=uid, rank=rank, nranks=ranks, initializer_method="uid")
        self._ranks.share()  # NVSHMEM's own wait would not notice that a process is gone.
        buffer = self._nvshmem.buffer(max(size, 1))
        self._buffers[int(buffer.handle)] = buffer
        return int(buffer.handle)

    def mapped(self, address: int, rank: int) -> int:
        """Where this process finds another rank's counterpart of one of its own allocations."""
        self._mappings.append(self._nvshmem.get_peer_buffer(self._buffers[address], rank))
        return int(self._mappings[-1].handle)

    def close(self) -> None:
        if self._buffers and not self._ranks.link.fault:
            self._device.set_current()
            self._ranks.share()
            while self._buffers:
                self._nvshmem.free(self._buffers.popitem()[1])
            self._nvshmem.finalize()
