"""Puts an artifact, its weights and a device together."""

import logging
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from runtime_loader.artifact.folder import Artifact, open_artifact
from runtime_loader.checkpoint import Checkpoint
from runtime_loader.cluster.joining import OpenRank, is_several, join
from runtime_loader.cluster.link import Group
from runtime_loader.cluster.member import RankBackend
from runtime_loader.cluster.seating import Seat
from runtime_loader.cuda.backend import CudaBackend
from runtime_loader.cuda.cupy_device import CupyDevice
from runtime_loader.cuda.device import Device
from runtime_loader.cuda.device_selection import choose_gpus, choose_kernel
from runtime_loader.cuda.driver import find_gpus
from runtime_loader.cuda.launcher import CudaLauncher
from runtime_loader.cuda.nvshmem_heap import NvshmemHeap
from runtime_loader.cuda.process_rank import ProcessRankBackend
from runtime_loader.cuda.structs import structs_digest
from runtime_loader.engine import Engine
from runtime_loader.errors import MpkcError, option
from runtime_loader.format1.launches import Format1Backend, Format1Launcher
from runtime_loader.functions import Function
from runtime_loader.scheduling import SchedulingOptions
from runtime_loader.weights.sources import WeightsArgument, find_weights

if TYPE_CHECKING:
    from mpi4py import MPI

logger = logging.getLogger("mpkc")


def load(
    out: str | os.PathLike[str],
    *,
    weights: WeightsArgument = None,
    lora: WeightsArgument = None,
    devices: Sequence[int] | None = None,
    kv_cache_tokens: int | None = None,
    max_batch: int | None = None,
    prefill_chunk: int | None = None,
    prefix_reuse: bool = True,
    speculate: str = "auto",
    comm: "MPI.Intracomm | None" = None,
) -> Engine:
    """Loads the artifact in `out` on the GPU.

    `weights` is a folder, a Hub id or "random"; `lora` is a PEFT adapter's folder or Hub id, which is merged into
    them; `devices` has a GPU for each rank. With `comm`, all its processes must call this, and only the first can use
    what it gets. The others close theirs, which waits until the first has closed its own.
    """
    options = SchedulingOptions(
        kv_cache_tokens=kv_cache_tokens,
        max_batch=max_batch,
        prefill_chunk=prefill_chunk,
        prefix_reuse=prefix_reuse,
        speculate=speculate,
    )
    if is_several(comm):
        return load_on_processes(comm, lambda: open_artifact(out), partial(open_gpu, devices), weights, options, lora)
    return load_on_gpu(open_artifact(out), weights, devices, options, lora)


def load_function(out: str | os.PathLike[str], *, weights: WeightsArgument = None, gpu: int = 0) -> Function:
    """Loads what `mpkc.Graph.save` wrote. `weights` is a folder or "random"."""
    artifact = open_artifact(out)
    artifact.require("call")
    (chosen,) = choose_gpus(artifact.manifest, find_gpus(), [gpu])
    artifact = choose_kernel(artifact, [chosen])
    tensors = find_weights(artifact, weights).tensors
    return Function(artifact.manifest.kernel, launcher_for(artifact, CupyDevice(chosen), tensors))


def load_on_gpu(
    artifact: Artifact,
    weights: WeightsArgument,
    devices: Sequence[int] | None,
    options: SchedulingOptions,
    lora: WeightsArgument = None,
) -> Engine:
    artifact.require("generate")
    artifact.require_one_host()
    options.check(artifact.manifest)
    if devices is not None and len(set(devices)) < len(devices):
        # Ranks wait for each other, so those on one GPU must not queue behind each other. The default is 8 queues.
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    gpus = choose_gpus(artifact.manifest, find_gpus(), devices)
    artifact = choose_kernel(artifact, gpus)
    if artifact.manifest.other_kernels:
        logger.info("Target: %s, for the %s here", artifact.manifest.kernel.requires.target, gpus[0].name)

    backend = backend_for(artifact, [CupyDevice(gpu) for gpu in gpus])
    try:
        options.batch_on(backend)  # Refuses before the weights load.
        found = find_weights(artifact, weights, lora)
        backend.load_weights(found.tensors)
        return Engine(artifact, found, backend, options)
    except BaseException:
        backend.close()
        raise


def load_on_processes(
    comm: Any,
    open_it: Callable[[], Artifact],
    open_rank: OpenRank,
    weights: WeightsArgument,
    options: SchedulingOptions,
    lora: WeightsArgument,
) -> Engine:
    """A follower passes for an engine, so that programs with one process need not allow for it."""

    def open_and_check() -> Artifact:
        (artifact := open_it()).require("generate")
        options.check(artifact.manifest)
        return artifact

    return cast(Engine, join(comm, open_and_check, open_rank, lambda host: find_weights(host, weights, lora), options))


def open_gpu(
    devices: Sequence[int] | None, artifact: Artifact, seat: Seat, ranks: Group
) -> tuple[Artifact, RankBackend]:
    """Processes that share a GPU take turns on all its SMs."""
    indices, present = seat.gpus(devices), find_gpus()
    if devices is None and 0 < len(present) <= indices[seat.process]:
        raise MpkcError(
            f"There are more processes on this machine than its {len(present)} GPUs. Start fewer on it, let each see "
            f"all its GPUs, or let them share with {option('devices')}."
        )
    gpu = choose_gpus(artifact.manifest, present, [indices[process] for process in seat.processes_of_host])[ranks.rank]
    artifact, places = choose_kernel(artifact, [gpu]), list(zip(seat.machines, indices, strict=True))
    _require_todays_structs(host := artifact.for_each_host()[seat.host])
    device, heap = CupyDevice(gpu), NvshmemHeap(ranks, gpu.index) if ranks.size > 1 else None
    return artifact, ProcessRankBackend(host, device, ranks, places.count(places[seat.process]), heap)


def _require_todays_structs(artifact: Artifact) -> None:
    if artifact.manifest.format_version > 1 and artifact.manifest.kernel.structs != structs_digest():
        raise MpkcError("This artifact is of an unreleased draft of format 2, whose kernels differ. Rebuild it.")


def backend_for(artifact: Artifact, devices: Sequence[Device]) -> CudaBackend:
    _require_todays_structs(artifact)
    return (Format1Backend if artifact.manifest.format_version == 1 else CudaBackend)(artifact, devices)


def launcher_for(artifact: Artifact, device: Device, checkpoint: Checkpoint | None) -> CudaLauncher:
    _require_todays_structs(artifact)
    return (Format1Launcher if artifact.manifest.format_version == 1 else CudaLauncher)(artifact, device, checkpoint)
