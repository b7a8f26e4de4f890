"""Writes an update over the ranks' packed weights, in place.

There is no room for a second copy of the weights, and so no way back. So the update is first rehearsed: that checks
every number, and allocates all that the writing will need.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from runtime_loader.artifact.manifest import Kernel, PackStep
from runtime_loader.cuda.packing import RankPacker, compressed_tiles
from runtime_loader.cuda.rank import Rank
from runtime_loader.cuda.staging import Staging
from runtime_loader.cuda.structs import SPILLS
from runtime_loader.errors import MpkcError, UsageError
from runtime_loader.weights.dlpack import Array, GpuArray
from runtime_loader.weights.layout import BF12, STRIP_COLUMNS, TILE_ROWS, Shard, ceil_div
from runtime_loader.weights.new_tensors import Update, phase
from runtime_loader.weights.origins import Origin


class _Write(NamedTuple):
    step: PackStep
    origin: Origin
    offset: int
    matrix: Array


def write_update(ranks: Sequence[Rank], kernel: Kernel, update: Update, *, reads_gpu_arrays: bool) -> None:
    """Unless the cubin has the kernels to read arrays where they lie, they go through the host."""
    device = ranks[0].device
    update = replace(update, download=device.download)
    with phase("waiting for the arrays"):
        for gpu in update.gpus:
            device.wait_for_gpu(gpu)
    with ExitStack() as stack:
        stagings = [stack.enter_context(Staging(rank.device)) for rank in ranks]
        try:
            with phase("finding the matrices"):
                update.check_ties()
                writes = list(_writes(kernel, update, reads_gpu_arrays))
            with phase("reclaiming spills"):
                for rank, staging in zip(ranks, stagings, strict=True):
                    if rank.spills:
                        rank.spills.reclaim(compressed_tiles(rank, kernel), staging)
            with phase("rehearsing"):
                for rank, staging in zip(ranks, stagings, strict=True):
                    _Rehearsal(rank, kernel, staging).run(writes, update)
        except UsageError:
            raise
        except MpkcError as error:
            raise MpkcError(f"{error.message} No weight was changed.") from None
        packers = [RankPacker(rank, kernel, staging) for rank, staging in zip(ranks, stagings, strict=True)]
        # Ctrl-C interrupts only this thread, which then still waits for the other to finish.
        with phase("writing"), ThreadPoolExecutor(1) as thread:
            thread.submit(_write_all, packers, writes).result()


def _writes(kernel: Kernel, update: Update, reads_gpu_arrays: bool) -> Iterator[_Write]:
    """Vectors, and the few matrices that numpy computes from others, come through the host."""
    for step in kernel.pack_steps:
        for origin, offset in step.placements():
            if not update.replaces(origin):
                continue
            matrix: Array | None = None
            if reads_gpu_arrays and step.layout == "tiles" and len(origin.shape) == 2 and not origin.recipe:
                view = origin.view_in(update.infos)
                if isinstance(array := update.arrays[view.tensor], GpuArray) and not origin.is_integer:
                    matrix = origin.part_of(array, view)
            yield _Write(step, origin, offset, origin.read_matrix(update) if matrix is None else matrix)


def _write_all(packers: Sequence[RankPacker], writes: Sequence[_Write]) -> None:
    # A new thread has no CUDA context until it calls the runtime, and a launch calls only the driver.
    for packer in packers:
        packer.staging.device.synchronize()
    for write in writes:
        for packer in packers:
            packer.pack(*write)
    for packer in packers:
        packer.staging.device.synchronize()


class _Rehearsal(RankPacker):
    """Stages every piece as the packer does, and writes no weight."""

    def run(self, writes: Sequence[_Write], update: Update) -> None:
        device, misfits = self.staging.device, np.zeros(len(writes) + 1, np.uint32)
        first_misfit = self.staging.put("misfits", misfits)
        # A pool without room makes the kernel count the strips that would spill.
        self._no_pool, self._shared_strips = self.staging.put("no pool", counted := np.zeros(1, SPILLS.dtype)), 0
        names = [
            write.origin.view_in(update.infos).tensor if isinstance(write.matrix, GpuArray) else "" for write in writes
        ]
        for number, (write, name) in enumerate(zip(writes, names, strict=True)):
            self._check = (update.limits[name], first_misfit + 4 * number) if name else None
            self.pack(*write)
        device.download(misfits, first_misfit)
        if misfits.any():
            raise update.out_of_range(names[misfits.argmax()])
        if self.rank.spills:
            device.download(counted, self._no_pool)
            self.rank.spills.reserve(int(counted["used"][0]) + self._shared_strips)

    def put_floats(self, origin: Origin, matrix: Array | None, rows: range, columns: Shard) -> dict[str, int]:
        staged = super().put_floats(origin, matrix, rows, columns)
        if self._check:
            self.staging.check(staged, len(rows) * (columns.at + columns.stop - columns.start), *self._check)
        return staged

    def write(self, kernel: str, blocks: int, job: bytes) -> None:
        pass

    def compress(self, fields: dict[str, int], rows: int, columns: int) -> None:
        """A tile that the piece shares with other rows may spill, whatever the piece alone does."""
        first_row, tile_bytes = fields["first_row"] % TILE_ROWS, BF12.tile_bytes(columns)
        target = self.staging.reserve("tiles", size := ceil_div(first_row + rows, TILE_ROWS) * tile_bytes)
        self.staging.device.clear(target, size)
        fields = fields | {"target": target, "first_row": first_row, "tile_stride": tile_bytes}
        self.launch_compress(fields, rows, columns, self._no_pool)
        self._shared_strips += (bool(first_row) + bool((first_row + rows) % TILE_ROWS)) * ceil_div(
            columns, STRIP_COLUMNS
        )
