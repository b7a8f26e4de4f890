"""Brings pieces of tensors to a GPU, or makes random ones there, for the pack kernels to lay out."""

from dataclasses import replace
from typing import Self

import numpy as np

from runtime_loader.cuda.device import Device
from runtime_loader.cuda.structs import Struct
from runtime_loader.weights.dlpack import Array, GpuArray, extent_of
from runtime_loader.weights.layout import Shard, ceil_div
from runtime_loader.weights.origins import Origin, seed_of

STAGING_BYTES = 64 << 20

RANDOM_JOB = Struct("RandomJob", target="u16*", count="u64", first_counter="u64", mean="float")
RANDOM_COLUMNS_JOB = Struct("RandomColumnsJob", row=RANDOM_JOB, zeros="u64", tensor_columns="u64")
GATHER_JOB = Struct(
    "GatherJob",
    source="const char*",
    target="char*",  # [row, zeros + columns], with a row for each block.
    item_bytes="u64",
    row_stride="u64",  # Strides are in bytes. A negative one wraps around.
    column_stride="u64",
    zeros="u64",
    columns="u64",
)
CHECK_JOB = Struct("CheckJob", source="const void*", source_type="u64", count="u64", misfit="u32*", limit="float")

# These mirror `kThreads`, `kItemsPerThread` and the types of `read_source` in the device headers.
THREADS = 256
_ITEMS_PER_BLOCK = 16 * THREADS
_SOURCE_TYPES = {"bfloat16": 0, "float16": 1, "float32": 2}


class Staging:
    """Named buffers that grow. All work is on one stream, so a buffer can be refilled as soon as a kernel is queued."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._buffers: dict[str, tuple[int, int]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.device.synchronize()
        for address, _ in self._buffers.values():
            self.device.free(address)

    def reserve(self, name: str, size: int) -> int:
        address, capacity = self._buffers.get(name, (0, -1))
        if size > capacity:
            if address:
                self.device.synchronize()
                self.device.free(self._buffers.pop(name)[0])
            self._buffers[name] = (address := self.device.allocate(size)), size
        return address

    def put(self, name: str, contents: np.ndarray) -> int:
        self.device.upload(address := self.reserve(name, contents.nbytes), np.ascontiguousarray(contents))
        return address

    def put_floats(self, origin: Origin, tensor: Array | None, rows: range, columns: Shard) -> dict[str, int]:
        """Stages a piece of `tensor`, or of random numbers, with `columns.at` zeros before each row.

        Returns the fields by which a job names it.
        """
        if isinstance(tensor, GpuArray):
            source = self._gather(tensor[rows.start : rows.stop, columns.start : columns.stop], columns.at)
            return {"source": source, "source_type": _SOURCE_TYPES[tensor.dtype.name]}
        if tensor is not None:
            piece = tensor[rows.start : rows.stop, columns.start : columns.stop]
            piece = np.pad(piece, ((0, 0), (columns.at, 0))) if columns.at else piece
            return {"source": self.put("floats", piece), "source_type": _SOURCE_TYPES[tensor.dtype.name]}
        count, stride = columns.stop - columns.start, origin.shape[-1]
        address = self.reserve("floats", 2 * len(rows) * (columns.at + count))
        seed = seed_of(origin.name) + rows.start * stride + columns.start
        if count == stride:
            fill_random(self.device, address, len(rows) * count, seed, origin.random_mean)
        else:
            row = {"target": address, "count": count, "first_counter": seed, "mean": origin.random_mean}
            job = RANDOM_COLUMNS_JOB.pack(row=RANDOM_JOB.record(row), zeros=columns.at, tensor_columns=stride)
            self.device.launch("mpkc_random_columns", len(rows), THREADS, job)
        return {"source": address, "source_type": _SOURCE_TYPES["bfloat16"]}

    def check(self, staged: dict[str, int], count: int, limit: float, misfit: int) -> None:
        """Sets the word at `misfit` if any of the staged floats is NaN, or larger than `limit`."""
        job = CHECK_JOB.pack(**staged, count=count, misfit=misfit, limit=limit)
        self.device.launch("mpkc_check", ceil_div(count, _ITEMS_PER_BLOCK), THREADS, job)

    def _gather(self, piece: GpuArray, zeros: int) -> int:
        """The address of the piece's rows, one after the other. A piece that lies like that already is not copied."""
        if piece.gpu != self.device.index:  # Peer access does not reach the memory of every allocator.
            extent = extent_of(piece)
            self.device.copy(address := self.reserve("from another GPU", len(extent)), extent.start, len(extent))
            piece = replace(piece, address=address + piece.address - extent.start)
        if piece.is_contiguous and not zeros:
            return piece.address
        (rows, columns), item_bytes = piece.shape, piece.dtype.itemsize
        target = self.reserve("floats", rows * (zeros + columns) * item_bytes)
        strides = {"row_stride": piece.strides[0] % 2**64, "column_stride": piece.strides[1] % 2**64}
        job = GATHER_JOB.pack(
            source=piece.address, target=target, item_bytes=item_bytes, **strides, zeros=zeros, columns=columns
        )
        self.device.launch("mpkc_gather", rows, THREADS, job)
        return target


def fill_random(device: Device, address: int, count: int, seed: int, mean: float = 0.0) -> None:
    """Writes `count` random BF16 numbers."""
    job = RANDOM_JOB.pack(target=address, count=count, first_counter=seed, mean=mean)
    device.launch("mpkc_random", ceil_div(count, _ITEMS_PER_BLOCK), THREADS, job)
