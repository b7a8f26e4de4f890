"""Brings pieces of tensors to a GPU, where a kernel of the cubin then lays them out."""

from math import prod

import numpy as np

from runtime_loader.artifact.manifest import PackStep
from runtime_loader.cuda.device import Device, argument
from runtime_loader.weights.layout import Shard, ceil_div
from runtime_loader.weights.origins import Origin
from runtime_loader.weights.random import seed_of

STAGING_BYTES = 64 << 20

# As in weights.cuh.
THREADS = 256
_RANDOM_PER_BLOCK = 16 * THREADS
_SOURCE_TYPES = {"bfloat16": 0, "float16": 1, "float32": 2}


class Staging:
    """Named buffers that grow. All work is on one stream, so a buffer can be refilled as soon as a kernel is queued."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._buffers: dict[str, tuple[int, int]] = {}

    def reserve(self, name: str, size: int) -> int:
        address, capacity = self._buffers.get(name, (0, -1))
        if size > capacity:
            if address:
                self.device.synchronize()
                self.device.free(address)
            self._buffers[name] = (address := self.device.allocate(size)), size
        return address

    def put(self, name: str, contents: np.ndarray) -> int:
        self.device.upload(address := self.reserve(name, contents.nbytes), np.ascontiguousarray(contents))
        return address

    def put_floats(self, origin: Origin, tensor: np.ndarray | None, rows: range, columns: Shard) -> tuple[int, int]:
        """With `columns.at` zeros before each row, and random if there is no tensor. Gives the address and the type."""
        if tensor is not None:
            piece = tensor[rows.start : rows.stop, columns.start : columns.stop]
            piece = np.pad(piece, ((0, 0), (columns.at, 0))) if columns.at else piece
            return self.put("floats", piece), _SOURCE_TYPES[tensor.dtype.name]
        count, stride = columns.stop - columns.start, origin.shape[-1]
        address = self.reserve("floats", 2 * len(rows) * (columns.at + count))
        seed = seed_of(origin.name) + rows.start * stride + columns.start
        if count == stride:
            fill_random(self.device, address, len(rows) * count, seed, origin.random_mean)
        else:
            job = argument(address, count, seed, origin.random_mean, columns.at, stride)
            self.device.launch("mpkc_random_columns", len(rows), THREADS, job)
        return address, _SOURCE_TYPES["bfloat16"]

    def close(self) -> None:
        self.device.synchronize()
        for address, _ in self._buffers.values():
            self.device.free(address)


def fill_random(device: Device, address: int, count: int, seed: int, mean: float = 0.0) -> None:
    """Writes `count` BF16 numbers."""
    device.launch("mpkc_random", ceil_div(count, _RANDOM_PER_BLOCK), THREADS, argument(address, count, seed, mean))


def pieces_of(step: PackStep, rank: int) -> tuple[list[range], Shard]:
    """The rows that a rank holds of the weight seen as a matrix, cut so that each piece fits, and its columns."""
    shape = step.origin.shape
    rows, columns = range(prod(shape[:-1])), Shard(0, shape[-1])
    if step.shards and step.shards.axis == len(shape) - 1:
        columns = step.shards.spans[rank]
    elif step.shards:
        span, rows_in_each = step.shards.spans[rank], len(rows) // shape[0]
        rows = rows[span.start * rows_in_each : span.stop * rows_in_each]
    if columns.start == columns.stop:
        return [], columns
    at_once = max(1, STAGING_BYTES // (4 * (columns.at + columns.stop - columns.start)))
    return [rows[start : start + at_once] for start in range(0, len(rows), at_once)], columns
