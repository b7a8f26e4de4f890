"""Compiles CUDA source with NVRTC, which needs no GPU, driver or toolkit."""

import ctypes
import marshal
import re
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from runtime_loader.errors import MpkcError

HEADER_FOLDERS = Path(__file__).with_name("device"), Path(__file__).parents[1] / "kernels"
_PROGRAM = str(Path(__file__).with_name("nvrtc_process.py"))

_WHEEL, _WHEEL_LIBRARY = "nvidia-cuda-nvrtc-cu12", "nvidia/cuda_nvrtc/lib/libnvrtc.so.12"
_ASSEMBLER_WHEELS = "nvidia-cuda-nvcc-cu12", "nvidia-cuda-nvcc"
_OPTIONS = (
    "--std=c++20",
    "--device-as-default-execution-space",
    # Where there is a driver, NVRTC would answer from the driver's cache, without the report on registers.
    "--no-cache",
    # Generated formulas leave values unused, and loop over no reductions.
    "--diag-suppress=177,186,550",
)
_OUT_OF_MEMORY = 1
"""From nvrtc.h."""

_BYTES = r".*?(0x\w+) bytes.*?(0x\w+) max"
_LIMITS = {
    rf"too much shared data{_BYTES}": "needs {} bytes of static shared memory, and the limit is {}",
    rf"too much local data{_BYTES}": "needs {} bytes of local memory for each thread, and the limit is {}",
    rf"too much (?:global )?constant data{_BYTES}": "needs {} bytes of constant memory, and the limit is {}",
    rf"too much parameter space{_BYTES}": "needs {} bytes of parameters, and the limit is {}",
    r"space overflowed \((\d+) bytes required, max (\d+)": "needs {} bytes of parameters, and the limit is {}",
    r"(?:failed with register count of '|Insufficient registers \()(\d+)": "needs more than a thread's {} registers",
    r"too large or complicated|excessive (?:recursi|constexpr)": "is past NVRTC's limit on the complexity of a program",
}
"""What NVRTC and ptxas say when a kernel is too large, which is no bug, and what that means."""


@dataclass(frozen=True)
class Cubin:
    data: bytes
    log: str

    def resources(self, kernel: str) -> tuple[int, int]:
        """The registers of one thread, and the bytes of its stack frame, in which any spills lie."""
        found = re.search(
            rf"properties for {kernel}\n.*?(\d+) bytes stack frame.*?Used (\d+) registers", self.log, re.S
        )
        if found is None:
            raise MpkcError(f"NVRTC {version()} did not report on {kernel}:\n{self.log}")
        return int(found[2]), int(found[1])


@cache
def _library() -> ctypes.CDLL:
    """CUDA 12 if it is installed: its cubins also load on newer drivers, while those of 13 need a driver for 13."""
    try:
        return ctypes.CDLL(str(metadata.distribution(_WHEEL).locate_file(_WHEEL_LIBRARY)))
    except (metadata.PackageNotFoundError, OSError):
        pass
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return ctypes.CDLL(load_nvidia_dynamic_lib("nvrtc").abs_path)
    except (ImportError, RuntimeError, OSError):
        raise MpkcError(f"Building needs NVRTC, which is not installed. Run `pip install {_WHEEL}`.") from None


def version() -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _library().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def identity() -> str:
    """Tells patch releases apart too, which `version` does not."""
    numbers = ".".join(map(str, version()))
    wheels = (_WHEEL, "nvidia-cuda-nvrtc")
    releases = (found.version for wheel in wheels for found in metadata.distributions(name=wheel))
    return next((release for release in releases if release.startswith(f"{numbers}.")), numbers)


def require_architecture(architecture: str) -> None:
    count = ctypes.c_int()
    _library().nvrtcGetNumSupportedArchs(ctypes.byref(count))
    _library().nvrtcGetSupportedArchs(numbers := (ctypes.c_int * count.value)())
    known = [f"sm_{number}" for number in numbers if number >= 80]
    if architecture.removesuffix("a") not in known:
        raise MpkcError(
            f"NVRTC {identity()} cannot compile for {architecture}. It knows {', '.join(known)}. For a newer GPU, run "
            f"`pip uninstall {_WHEEL}` and `pip install --upgrade nvidia-cuda-nvrtc`."
        )


def read_headers() -> dict[str, bytes]:
    """The device runtime and every kind of task, by the names under which they are included."""
    paths = ((folder, path) for folder in HEADER_FOLDERS for path in sorted(folder.rglob("*.cuh")))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for folder, path in paths}


@cache
def assembler() -> str | None:
    """The path of the ptxas that was released with this NVRTC, if it is installed."""
    wheels = (found for name in _ASSEMBLER_WHEELS for found in metadata.distributions(name=name))
    files = (file for wheel in wheels if wheel.version == identity() for file in wheel.files or ())
    return next((str(file.locate()) for file in files if file.name == "ptxas"), None)


def compile_cubin(source: str, architecture: str, defines: Sequence[str] = (), parts: int = 1) -> Cubin:
    """Several `parts` become PTX at the same time, each with its number as MPKC_PART, if there is an `assembler`.

    The PTX is then assembled as one program. Linking cubins would not do, because it makes ptxas ignore `setmaxnreg`.
    """
    require_architecture(architecture)
    # The headers go in by name and content, so no path of this machine can reach the cubin.
    headers = {name.encode(): text for name, text in read_headers().items()}

    def job(result: str, *own_options: str) -> tuple[Any, ...]:
        options = *own_options, *_OPTIONS, *(f"-D{define}" for define in defines)
        return result, _library()._name, source.encode(), headers, [option.encode() for option in options]

    if parts == 1 or not assembler():
        return Cubin(*_run([job("CUBIN", f"-arch={architecture}", "-Xptxas=-v", "-Xptxas=--split-compile=3")])[0])
    virtual = architecture.replace("sm_", "-arch=compute_")
    modules = [ptx for ptx, _ in _run([job("PTX", virtual, f"-DMPKC_PART={part}") for part in range(parts)])]
    options = [f"-arch={architecture}", "-v", f"--split-compile={parts}"]
    return Cubin(*_run([("assemble", assembler(), _joined(modules), options)])[0])


def _joined(modules: Sequence[bytes]) -> bytes:
    """Each module starts with the same directives, and declares again the constants of the headers."""
    declared, lines = set[bytes](), list[bytes]()
    for line in (line for module in modules for line in module.rstrip(b"\0").splitlines()):
        if line not in declared:
            lines.append(line)
        if line.startswith((b".version", b".target", b".address_size", b".global", b".extern")):
            declared.add(line)
    return b"\n".join(lines)


def _run(jobs: Sequence[tuple[Any, ...]]) -> list[tuple[bytes, str]]:
    """Each job gets a process. Outside the terminal's process group, those leave what Ctrl-C means to this one."""
    with ExitStack() as stack:

        def start(job: tuple[Any, ...]) -> tuple[subprocess.Popen[bytes], IO[bytes]]:
            # Files never fill up as pipes do, so no process waits for its turn to be read.
            request, notes = (stack.enter_context(TemporaryFile()) for _ in range(2))
            marshal.dump(job, request)
            request.seek(0)
            command = [sys.executable, "-I", "-S", _PROGRAM]
            process = subprocess.Popen(command, stdin=request, stdout=subprocess.PIPE, stderr=notes, process_group=0)
            stack.callback(stack.enter_context(process).kill)
            return process, notes

        return [_result(*started) for started in list(map(start, jobs))]


def _result(process: subprocess.Popen[bytes], notes: IO[bytes]) -> tuple[bytes, str]:
    """The code and the log."""
    answer, _ = process.communicate()
    notes.seek(0)
    said = notes.read().decode(errors="replace")
    if process.returncode == -signal.SIGKILL:
        raise MpkcError("NVRTC was killed, as it is when this machine runs out of memory. Free some, and build again.")
    if process.returncode:
        raise MpkcError(f"NVRTC {identity()} crashed with status {process.returncode}. Please report it.\n{said}")
    status, log, code = marshal.loads(answer)
    if status:
        raise MpkcError(_explain(status, log.decode(errors="replace") + said))
    return code, log.decode(errors="replace")


def _explain(status: int, log: str) -> str:
    if status == _OUT_OF_MEMORY or re.search("out of memory|[Aa]llocation failure", log):
        return "NVRTC ran out of this machine's memory. Free some, or build a smaller graph."
    for pattern, limit in _LIMITS.items():
        if found := re.search(pattern, log):
            exceeded = limit.format(*(int(figure, 0) for figure in found.groups()))
            return f"The kernel {exceeded}. Divide the graph into smaller ones, or build without a tuning."
    return f"NVRTC {identity()} refused the generated source, which is a bug in mpkc:\n{log}"
