"""Building and loading. Each imports its own side when called, so running never loads the compiler."""

import logging
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from runtime_loader.artifact.folder import Artifact, open_artifact
from runtime_loader.artifact.manifest import CUBIN_FILE, FORMAT_VERSION, IR_FILES
from runtime_loader.artifact.on_hub import download_artifact, names_a_repository
from runtime_loader.cluster.joining import is_several
from runtime_loader.cluster.link import Group
from runtime_loader.cluster.member import RankBackend
from runtime_loader.cluster.seating import Seat
from runtime_loader.cuda.driver import find_gpus
from runtime_loader.engine import Engine
from runtime_loader.errors import UsageError, option
from runtime_loader.functions import Function
from runtime_loader.loading import load_function as load_function_on_gpu
from runtime_loader.loading import load_on_gpu, load_on_processes, open_gpu
from runtime_loader.scheduling import SchedulingOptions
from runtime_loader.support.files import real_path
from runtime_loader.text.files import MODEL_CONFIG
from runtime_loader.weights.sources import RANDOM, WeightsArgument, find_weights

if TYPE_CHECKING:
    from mpi4py import MPI

logger = logging.getLogger("mpkc")

DEVICES = ("auto", "cuda", "cpu")


def build(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    gpus: int = 1,
    hosts: int = 1,
    target: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
    sms: int | None = None,
    max_seq_len: int | None = None,
    max_batch: int = 64,
    revision: str | None = None,
    config_only: bool = False,
    bundle_weights: bool = False,
    quantize: str | None = None,
    compress: bool | None = None,
    draft: str | os.PathLike[str] | None = None,
    draft_tokens: int | None = None,
    kv_cache_dtype: str = "bf16",
    tuning: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    no_cache: bool = False,
) -> Path:
    """Compiles `model`, a Hub id, a folder or a preset, into `out`. The keywords are the flags of `mpkc build`."""
    from mpkc.pipeline.cache import default_cache_dir
    from mpkc.pipeline.job import BuildJob, Options
    from mpkc.pipeline.output import check_replaceable

    if no_cache and cache_dir is not None:
        raise UsageError(f"{option('no_cache')} and {option('cache_dir')} contradict each other. Drop one of them.")
    options = Options(
        gpus=gpus,
        hosts=hosts,
        target=target,
        sms=sms,
        max_seq_len=max_seq_len,
        max_batch=max_batch,
        revision=revision,
        config_only=config_only,
        bundle_weights=bundle_weights,
        quantize=quantize,
        compress=compress,
        draft=draft,
        draft_tokens=draft_tokens,
        kv_cache_dtype=kv_cache_dtype,
        tuning=tuning,
    )
    check_replaceable(folder := real_path(out))
    BuildJob(model, options).write(folder, None if no_cache else real_path(cache_dir or default_cache_dir()))
    return folder


def load(
    out: str | os.PathLike[str],
    device: str = "auto",
    weights: str | os.PathLike[str] | None = None,
    devices: Sequence[int] | None = None,
    *,
    lora: str | os.PathLike[str] | None = None,
    kv_cache_tokens: int | None = None,
    max_batch: int | None = None,
    prefill_chunk: int | None = None,
    prefix_reuse: bool = True,
    speculate: str = "auto",
    comm: "MPI.Intracomm | None" = None,
) -> Engine:
    """Loads `out`: an artifact, or a checkpoint, which is built into the cache first. Either is a folder or a Hub id.

    "auto" takes the GPU, or the emulator on a machine that has none. `lora` is a PEFT adapter to merge in. With
    `comm`, all its processes must call this, and only the first can use what it gets. The others close theirs, which
    waits until the first has closed its own.
    """
    _check_device(device, "devices", devices)
    options = SchedulingOptions(
        kv_cache_tokens=kv_cache_tokens,
        max_batch=max_batch,
        prefill_chunk=prefill_chunk,
        prefix_reuse=prefix_reuse,
        speculate=speculate,
    )

    def open_it() -> Artifact:
        return open_artifact(locate_artifact(out, weights, devices, options.max_batch, comm))

    if is_several(comm):
        return load_on_processes(comm, open_it, partial(_open_rank, device, devices), weights, options, lora)
    (artifact := open_it()).require("generate")
    artifact.require_one_host()
    options.check(artifact.manifest)
    if _takes_gpu(device, names_gpus=devices is not None):
        return load_on_gpu(artifact, weights, devices, options, lora)

    from mpkc.emulator import Emulator

    emulator = Emulator(artifact := _for_emulator(artifact))
    options.batch_on(emulator)  # Refuses before the weights load.
    found = find_weights(artifact, weights, lora)
    emulator.load_weights(found.tensors)
    return Engine(artifact, found, emulator, options)


def locate_artifact(
    out: str | os.PathLike[str],
    weights: WeightsArgument,
    devices: Sequence[int] | None,
    max_batch: int | None,
    comm: "MPI.Intracomm | None" = None,
) -> str | os.PathLike[str]:
    """The folder of the artifact that `out` stands for. A checkpoint is built to suit the other keywords of `load`."""
    if names_a_repository(out):
        if downloaded := download_artifact(os.fspath(out)):
            return downloaded
    elif not _is_checkpoint(real_path(out)):
        return out

    from mpkc.pipeline.cache import default_cache_dir
    from mpkc.pipeline.job import BuildJob, Options

    options = Options(
        gpus=len(devices) if devices else comm.Get_size() if comm else 1,
        max_batch=max(max_batch or 1, Options.max_batch),
        config_only=weights == RANDOM,
    )
    return BuildJob(out, options).write_into_cache(real_path(default_cache_dir()))


def load_function(
    out: str | os.PathLike[str],
    *,
    device: str = "auto",
    weights: str | os.PathLike[str] | None = None,
    gpu: int | None = None,
) -> Function:
    """Loads what `Graph.save` wrote. `weights` is a folder or "random", and `gpu` is 0 unless it is given."""
    _check_device(device, "gpu", gpu)
    if _takes_gpu(device, names_gpus=gpu is not None):
        return load_function_on_gpu(out, weights=weights, gpu=gpu or 0)

    from mpkc.emulator.launcher import EmulatedLauncher

    artifact = open_artifact(out)
    artifact.require("call")
    artifact = _for_emulator(artifact)
    return Function(artifact.manifest.kernel, EmulatedLauncher(artifact, find_weights(artifact, weights).tensors))


def _open_rank(
    device: str, devices: Sequence[int] | None, artifact: Artifact, seat: Seat, ranks: Group
) -> tuple[Artifact, RankBackend]:
    if _takes_gpu(device, names_gpus=devices is not None):
        return open_gpu(devices, artifact, seat, ranks)

    from mpkc.emulator import Emulator

    return artifact, Emulator(artifact.for_each_host()[seat.host], ranks)


def _is_checkpoint(folder: Path) -> bool:
    """An artifact has a config too, and one that has lost a file must be reported as damaged."""
    config, *of_artifacts = (os.path.lexists(folder / name) for name in (MODEL_CONFIG, CUBIN_FILE, IR_FILES["source"]))
    return config and not any(of_artifacts)


def _for_emulator(artifact: Artifact) -> Artifact:
    """Only an older format needs the compiler."""
    if artifact.manifest.format_version == FORMAT_VERSION:
        return artifact
    from mpkc.pipeline.stored_graph import in_current_format

    return in_current_format(artifact)


def _check_device(device: str, keyword: str, gpus: object) -> None:
    if device not in DEVICES:
        raise UsageError(f"{option('device')} must be one of {', '.join(DEVICES)}, not {device!r}.")
    if device == "cpu" and gpus is not None:
        raise UsageError(f"{option(keyword)} names GPUs, and {option('device', 'cpu')} uses none. Drop one of them.")


def _takes_gpu(device: str, names_gpus: bool) -> bool:
    if device == "cuda" or names_gpus or (device == "auto" and find_gpus()):
        return True
    if device == "auto":
        logger.warning("There is no GPU here, so the CPU emulator runs the kernel's schedule. It is much slower.")
    return False
