import platform
from collections.abc import Callable
from importlib import metadata

import click

from mpkc.targets.target import target_names
from mpkc.version import VERSION
from runtime_loader.cuda.cupy_device import CupyDevice, import_cupy
from runtime_loader.cuda.driver import LEAST_CAPABILITY, dotted, find_gpus
from runtime_loader.errors import MpkcError, as_flag
from runtime_loader.support.progress import format_bytes


@click.command()
def doctor() -> None:
    """Say what this machine has and lacks for building, running and verifying."""
    click.echo(f"mpkc {VERSION} on Python {platform.python_version()}, {platform.system()} {platform.machine()}")
    checks: dict[str, Callable[[], str]] = {
        "Build": _building,
        "Build for here": _building_for_here,
        "Run on a GPU": _running,
        "Run on the CPU": lambda: _versions("", "numpy", "ml-dtypes", "pyelftools"),
        "Compare logits": lambda: _versions("[verify]", "torch", "transformers"),
    }
    for purpose, check in checks.items():
        try:
            click.echo(f"{purpose:<16}yes  {check()}")
        except MpkcError as error:
            click.echo(f"{purpose:<16}no   {error.spelled(as_flag)}")


def _building() -> str:
    from mpkc.codegen import nvrtc

    return f"NVRTC {nvrtc.identity()}; targets {', '.join(target_names())}"


def _building_for_here() -> str:
    from mpkc.pipeline.target_selection import target_here

    target = target_here()
    return f"target {target.name}: {target.architecture}, {target.sms} SMs, {format_bytes(target.memory_bytes)}"


def _running() -> str:
    if not (gpus := find_gpus()):
        raise MpkcError("There is no NVIDIA GPU, or no driver for it.")
    found = "; ".join(
        f"{gpu.index}: {gpu.name}, capability {dotted(gpu.compute_capability)}, {gpu.sms} SMs" for gpu in gpus
    )
    if not (usable := [gpu for gpu in gpus if not gpu.why_unsupported()]):
        raise MpkcError(f"{found}. mpkc needs capability {dotted(LEAST_CAPABILITY)} or later.")
    CupyDevice(usable[0]).close()
    return f"{found}; driver for CUDA {dotted(usable[0].driver_cuda)}; CuPy {import_cupy(usable[0]).__version__}"


def _versions(extra: str, *packages: str) -> str:
    try:
        return ", ".join(f"{package} {metadata.version(package)}" for package in packages)
    except metadata.PackageNotFoundError as error:
        raise MpkcError(
            f"{error.name} is missing. Install {f'mpkc with the extra {extra}' if extra else 'it'}."
        ) from None
