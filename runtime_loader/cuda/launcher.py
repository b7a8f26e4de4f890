"""Launches a function's kernel. A launch only queues work, so a CUDA graph can capture it."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from runtime_loader.artifact.folder import Artifact
from runtime_loader.artifact.manifest import CUBIN_FILE
from runtime_loader.checkpoint import Checkpoint
from runtime_loader.cuda.device import Device
from runtime_loader.cuda.faults import explain
from runtime_loader.cuda.packing import pack_weights
from runtime_loader.cuda.rank import Rank, launch_argument
from runtime_loader.cuda.request import Request, encode_request
from runtime_loader.cuda.time_limit import patience_us
from runtime_loader.functions.arrays import Strided, host_bytes
from runtime_loader.functions.launches import Launch, Layout
from runtime_loader.scheduling.backend import Span
from runtime_loader.weights.layout import ceil_div


class CudaLauncher:
    needs_finite_state = False
    _argument = staticmethod(launch_argument)

    def __init__(self, artifact: Artifact, device: Device, checkpoint: Checkpoint | None) -> None:
        """It owns the device."""
        self._kernel, self.device = artifact.manifest.kernel, device
        self.name = f"GPU {device.index} ({device.name})"
        self.gpu: int | None = device.index
        self.patience_us = patience_us([device])
        (self._entry,), self._rank = self._kernel.entry_points, Rank(0, device, self._kernel)
        try:
            device.load_module(artifact.read(CUBIN_FILE))
            self._rank.allocate()
            pack_weights([self._rank], self._kernel, checkpoint)
            self._gave_up, self._rank.bound["results"] = device.allocate_mapped(1)
            self._gave_up[0] = 0
            self._make_pools(pages=0)
        except BaseException:
            device.close()
            raise

    def launch(self, launches: Sequence[Launch], stream: int | None) -> None:
        """A kernel that gives up after its call has returned fails the next call."""
        positions = max((launch.first_position + launch.rows for launch in launches), default=0)
        pages = ceil_div(positions, self._kernel.page_tokens) if self._kernel.states else 0
        with self.device.on_stream(stream):
            self._raise_any_fault()
            if pages > self._pages:
                self._make_pools(max(pages, 2 * self._pages))
            for launch in launches:
                self.queue(launch, pages)
            if stream is None:
                self.device.synchronize()
                self._raise_any_fault()

    def launch_on_copies(self, layout: Layout, arrays: Sequence[Strided]) -> None:
        with ExitStack() as stack:
            copies = [replace(array, address=self.device.allocate(_span(array).nbytes)) for array in arrays]
            for spec, array, copy in zip(layout.specs, arrays, copies, strict=True):
                stack.callback(self.device.free, copy.address)
                if spec.role != "output":
                    self.device.upload(copy.address, _span(array))
            self.launch(list(layout.launches(copies)), None)
            for spec, array, copy in zip(layout.specs, arrays, copies, strict=True):
                if spec.role == "output":
                    self.device.download(_span(array), copy.address)

    def close(self) -> None:
        try:
            with self.device.on_stream(None):
                self._raise_any_fault()
        finally:
            self.device.close()

    def queue(self, launch: Launch, pages: int) -> None:
        """The pools must have that many pages."""
        entry, rank = self._entry, self._rank
        rank.clear_buffers(entry)
        if pages and launch.first_position == 0 and self.needs_finite_state:
            for (address, _), size in zip(rank.pools, rank.pool_bytes, strict=True):
                self.device.clear(address, size)
        fields = self._fields | {"rows": launch.rows, "spans": min(launch.rows, entry.spans), "steps": 1}
        fields |= {"first_position": launch.first_position, "patience_us": self.patience_us}
        argument = self._argument(rank, entry, fields, [rank], launch.pointers)
        self.device.launch(entry.name, self._kernel.requires.sms, entry.threads, argument, entry.shared_bytes)

    def _make_pools(self, pages: int) -> None:
        """The smaller ones stay, with their request, because a captured launch may still use them."""
        self._pages = pages
        self._rank.make_pools([pages] * len(self._kernel.states))
        self._rank.forget_request()
        span = Span(token_ids=[0], outputs=0, tables=[range(pages)] * len(self._kernel.states))
        request = self._encode([span] * self._entry.spans)
        self._rank.put_request(request.words)
        self._fields = request.fields

    def _encode(self, spans: Sequence[Span]) -> Request:
        return encode_request(spans, 1, 0, picks_outputs=True)

    def _raise_any_fault(self) -> None:
        if self._gave_up[0]:
            records = self._rank.faults()
            self._rank.clear_status()
            self._gave_up[0] = 0
            raise explain(records, self._entry, 0)


def _span(array: Strided) -> np.ndarray:
    return host_bytes(array.address, array.shape, array.strides, array.dtype)
