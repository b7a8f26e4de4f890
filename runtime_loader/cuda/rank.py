"""One rank's buffers on its GPU."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from runtime_loader.artifact.manifest import EntryKind, EntryPoint, Kernel
from runtime_loader.cuda.device import Device
from runtime_loader.cuda.faults import FaultRecord

# `Status` in context.cuh: a stop request, whether any SM gave up, then a record for each SM.
_STATUS_WORDS, _RECORD_WORDS = 2, 5


class Rank:
    def __init__(self, number: int, device: Device, kernel: Kernel) -> None:
        self.number, self.device, self._kernel = number, device, kernel
        self.bound = {"rank": number, "cache": 0, "cache_pages": 0, "trace": 0, "request": 0, "results": 0}
        """The parameters that all entry points share."""
        self._own_buffers: dict[EntryKind, dict[str, int]] = {}
        self._status = np.empty(_STATUS_WORDS + _RECORD_WORDS * kernel.requires.sms, np.uint32)
        self._request_words = 0

    def allocate(self) -> None:
        self.bound |= self._zeros(self._kernel.buffers | {"status": self._status.nbytes})
        self._own_buffers = {entry.kind: self._zeros(entry.buffers) for entry in self._kernel.entry_points}

    def parameters(self, kind: EntryKind) -> dict[str, int]:
        return self.bound | self._own_buffers[kind]

    def drop_cache(self) -> None:
        self.free("cache")
        self.bound["cache_pages"] = 0

    def make_cache(self, pages: int) -> None:
        self.bound |= self._zeros({"cache": pages * self._kernel.page_bytes}) | {"cache_pages": pages}

    def prepare(self, entry: EntryPoint, request: np.ndarray) -> None:
        """All is in place when this returns, because an upload waits for the stream."""
        self.clear_status()
        self.clear_buffers(entry)
        self.put_request(request)

    def clear_status(self) -> None:
        self.device.clear(self.bound["status"], self._status.nbytes)

    def clear_buffers(self, entry: EntryPoint) -> None:
        for name in entry.cleared:
            if entry.buffers[name]:
                self.device.clear(self._own_buffers[entry.kind][name], entry.buffers[name])

    def forget_request(self) -> None:
        """The next one gets new memory, and this one stays as it is."""
        self.bound["request"] = self._request_words = 0

    def put_request(self, request: np.ndarray) -> None:
        if len(request) > self._request_words:
            self.free("request")
            self._request_words = 0
            self.bound["request"] = self.device.allocate(2 * request.nbytes + (1 << 16))
            self._request_words = 2 * len(request) + (1 << 14)
        self.device.upload(self.bound["request"], request)

    def request_stop(self) -> None:
        self.device.upload_beside_kernel(self.bound["status"], np.ones(1, np.uint32))

    def faults(self) -> list[FaultRecord]:
        self.device.download(self._status, self.bound["status"])
        by_sm = self._status[_STATUS_WORDS:].reshape(-1, _RECORD_WORDS)
        records = (FaultRecord(int(sm), *by_sm[sm].tolist()) for sm in np.flatnonzero(by_sm[:, 0]))
        return [replace(record, rank=self.number) for record in records]

    def free(self, name: str) -> None:
        if self.bound[name]:
            self.device.free(self.bound[name])
            self.bound[name] = 0

    def _zeros(self, sizes: Mapping[str, int]) -> dict[str, int]:
        addresses = {name: self.device.allocate(size) for name, size in sizes.items()}
        for name, size in sizes.items():
            self.device.clear(addresses[name], size)
        return addresses
