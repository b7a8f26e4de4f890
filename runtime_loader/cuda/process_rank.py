"""One rank of a host whose other ranks are in processes of their own. The kernels are those of one process."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

from runtime_loader.artifact.folder import Artifact
from runtime_loader.artifact.manifest import EntryPoint
from runtime_loader.checkpoint import Checkpoint
from runtime_loader.cluster.link import Group
from runtime_loader.cuda.backend import CudaBackend
from runtime_loader.cuda.device import Device
from runtime_loader.cuda.faults import FaultRecord
from runtime_loader.cuda.packing import pack_weights
from runtime_loader.cuda.rank import Rank
from runtime_loader.cuda.request import Request


class Heap(Protocol):
    """See `NvshmemHeap`."""

    def allocate(self, size: int) -> int: ...

    def mapped(self, address: int, rank: int) -> int: ...

    def close(self) -> None: ...


class ProcessRankBackend(CudaBackend):
    def __init__(self, artifact: Artifact, device: Device, group: Group, sharers: int, heap: Heap | None) -> None:
        """`sharers` processes use its GPU. Only a host of several ranks needs a heap."""
        self._group, self._heap = group, heap
        super().__init__(artifact, [device], group.rank, sharers)

    def load_weights(self, checkpoint: Checkpoint | None) -> None:
        if (heap := self._heap) is None:
            super().load_weights(checkpoint)
            return
        self.checkpoint, own = checkpoint, self._leader
        own.allocate(heap.allocate)
        pack_weights(self.ranks, self._kernel, checkpoint)
        if own.spills:  # Another rank may look up a row of compressed embeddings.
            own.spills.move(heap.allocate, max(self._group.share(own.spills.used)))
        self._peers = [own if rank == own.number else self._peer(rank, heap) for rank in range(self._group.size)]

    def follow(self, *call: Any) -> None:
        """Takes part in a launch of the first rank's."""
        name, request, fields = call
        entry = next(entry for entry in self._kernel.all_entry_points if entry.name == name)
        with self._launched(entry, request, [0], fields, None):
            pass

    def close(self) -> None:
        try:
            super().close()
        finally:
            if self._heap:
                self._heap.close()

    def _peer(self, number: int, heap: Heap) -> Rank:
        own, peer = self._leader, Rank(number, self._leader.device, self._kernel)
        peer.bound = {name: heap.mapped(own.bound[name], number) for name in (*self._kernel.buffers, "status")}
        for entry, buffers in own.own_buffers.items():
            peer.own_buffers[entry] = {name: heap.mapped(address, number) for name, address in buffers.items()}
        return peer

    def _prepare(self, entry: EntryPoint, request: Request, fields: dict[str, int]) -> None:
        with self._group.link.all_or_nothing():
            self._group.tell("follow", entry.name, replace(request, last_tokens=(), result_rows=[]), fields)
            super()._prepare(entry, request, fields)
            self._group.share()

    def _of_all_ranks(self, records: Sequence[FaultRecord]) -> list[FaultRecord]:
        return [record for own in self._group.share(records) for record in own]

    def _pause(self) -> None:
        self._group.link.poll()
        super()._pause()
