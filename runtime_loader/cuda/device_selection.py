"""Settles which GPUs run an artifact and which of its kernels, or says what keeps them from it."""

import os
import shlex
from collections.abc import Sequence
from itertools import permutations

from runtime_loader.artifact.folder import Artifact
from runtime_loader.artifact.manifest import Manifest, ModelInfo
from runtime_loader.cuda.driver import Gpu, can_reach, dotted
from runtime_loader.errors import MpkcError, UsageError, option

_EMULATOR = option("device", "cpu")
_OLDEST_NVRTC = (12, 0)


class NoUsableGpu(MpkcError):
    """Its message advises the emulator, which a caller that cannot use that has to replace."""


def choose_gpus(manifest: Manifest, present: Sequence[Gpu], devices: Sequence[int] | None) -> list[Gpu]:
    """One for each rank. Several ranks may have the same."""
    needs = manifest.kernel.requires
    if devices is not None and len(devices) != needs.gpus:
        raise UsageError(
            f"{option('devices')} names {len(devices)} GPUs, and the artifact was built with "
            f"{option('gpus', needs.gpus)}."
        )
    if not present:
        raise NoUsableGpu(f"There is no NVIDIA GPU here. Use a machine that has one, or the emulator: {_EMULATOR}.")
    if devices is None and len(present) < needs.gpus:
        fits_one = needs.gpus * needs.sms <= present[0].sms
        sharing = f", or put all its ranks on one with {option('devices')} {','.join('0' * needs.gpus)}"
        raise MpkcError(
            f"The artifact needs {needs.gpus} GPUs, and this machine has {len(present)}. "
            f"{_rebuild(manifest, present)}{sharing if fits_one else ''}."
        )
    for index in devices or ():
        if not 0 <= index < len(present):
            raise UsageError(f"There is no GPU {index}: this machine has {len(present)}, counted from 0.")
    gpus = [present[index] for index in devices or range(needs.gpus)]
    for gpu in gpus:
        if problem := gpu.why_unsupported():
            others = ", ".join(str(other.index) for other in present if not other.why_unsupported())
            raise NoUsableGpu(f"{problem} Use {f'GPU {others}' if others else 'another machine'}, or {_EMULATOR}.")
    for gpu, other in permutations(dict.fromkeys(gpus), 2):
        if not can_reach(gpu, other):
            raise MpkcError(
                f"GPU {gpu.index} ({gpu.name}) has no peer access to GPU {other.index} ({other.name}). Choose other "
                f"{option('devices')}: `nvidia-smi topo -p2p rw` shows the pairs that have it. Or rebuild with "
                f"{option('gpus', 1)}."
            )
    return gpus


def choose_kernel(artifact: Artifact, gpus: Sequence[Gpu]) -> Artifact:
    """The view of the artifact whose kernel suits these GPUs best. All ranks run the same one."""
    misfits: dict[str, str] = {}
    for view in sorted(artifact.for_each_target(), key=lambda view: _likeness(view, gpus[0]), reverse=True):
        problems = (_misfit(view.manifest, gpu, gpus) for gpu in gpus)
        if (problem := next(filter(None, problems), None)) is None:
            return view
        misfits[view.manifest.kernel.requires.target] = problem
    nearest, problem = next(iter(misfits.items()))
    others = f"None of the targets {', '.join(misfits)} fits. For {nearest}: " if len(misfits) > 1 else ""
    raise MpkcError(others + problem)


def _likeness(view: Artifact, gpu: Gpu) -> tuple[int, ...]:
    """Ranks kernels by their capability, then by how much of the GPU's name they have, then by their SMs."""
    needs = view.manifest.kernel.requires
    named = len(needs.device_name) if gpu.is_named(needs.device_name) else 0
    return needs.compute_capability == gpu.compute_capability, named, -abs(gpu.sms - needs.sms)


def _misfit(manifest: Manifest, gpu: Gpu, gpus: Sequence[Gpu]) -> str | None:
    """What keeps `gpu`, one of the ranks' `gpus`, from running the kernel."""
    needs, ranks, rebuild = manifest.kernel.requires, gpus.count(gpu), _rebuild(manifest, gpus)
    shared_bytes = max(entry.shared_bytes for entry in manifest.kernel.entry_points)
    if gpu.compute_capability != needs.compute_capability:
        is_mixed = any(other.compute_capability != gpu.compute_capability for other in gpus)
        cure = f"All ranks run one kernel, so give {option('devices')} of one capability" if is_mixed else rebuild
        return (
            f"The artifact needs compute capability {dotted(needs.compute_capability)}, and {gpu.name} has "
            f"{dotted(gpu.compute_capability)}. {cure}."
        )
    if gpu.shared_bytes < shared_bytes:
        return (
            f"The artifact needs {shared_bytes} bytes of shared memory a block, and {gpu.name} has {gpu.shared_bytes}. "
            f"{rebuild}."
        )
    if gpu.sms < needs.sms * ranks:
        each = f" for each of the {ranks} ranks that {option('devices')} puts on GPU {gpu.index}" if ranks > 1 else ""
        return f"The artifact needs {needs.sms} SMs{each}, and {gpu.name} has {gpu.sms}. {rebuild}."
    if gpu.driver_cuda < needs.driver_cuda:
        older = f" Or install an NVRTC no newer than it. {rebuild}." if gpu.driver_cuda >= _OLDEST_NVRTC else ""
        return (
            f"The artifact needs a driver for CUDA {dotted(needs.driver_cuda)}, and this one is for "
            f"{dotted(gpu.driver_cuda)}. Upgrade the driver.{older}"
        )
    return None


def _rebuild(manifest: Manifest, gpus: Sequence[Gpu]) -> str:
    """How to make the same artifact for these GPUs, one for each rank. A build is for the first that it sees."""
    cards = [gpu.index for gpu in dict.fromkeys(gpus)]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    names = ",".join(visible[index] if any(visible) else str(index) for index in cards)
    setting = "" if cards == list(range(len(cards))) else f"CUDA_VISIBLE_DEVICES={shlex.quote(names)} "
    if manifest.model is None:
        return f"Save the graph again {setting and 'with '}{setting}on this machine, with no target"
    sms = f" --sms {min(gpu.sms // gpus.count(gpu) for gpu in gpus)}" if len(cards) < len(gpus) else ""
    return f"Rebuild it on this machine: `{setting}{_build_command(manifest, manifest.model, len(gpus))}{sms}`"


def _build_command(manifest: Manifest, model: ModelInfo, gpus: int) -> str:
    if source := manifest.source:
        words = [source.location, *(["--revision", source.revision] if source.revision else [])]
    else:
        words = [model.name, "--config-only"] if not manifest.bundles_weights else ["MODEL"]
    if gpus > 1:
        words += ["--gpus", str(gpus)]
    words += ["--max-seq-len", str(model.max_seq_len)]
    if (rows := max(1, manifest.kernel.rows("batch"))) != 8:
        words += ["--max-batch", str(rows)]
    schemes = {step.origin.scheme for step in manifest.kernel.pack_steps}
    words += [word for x in schemes if x and x.container == "floats" for word in ("--quantize", x.code)]
    if manifest.kernel.has_fp8_cache:
        words += ["--kv-cache-dtype", "fp8"]
    if manifest.bundles_weights:
        words.append("--bundle-weights")
    return f"mpkc build {shlex.join(words)} -o OUT"
