"""Asks the NVIDIA driver which GPUs there are. It needs no CuPy, so it can tell "no GPU" from "no CuPy"."""

import ctypes
import re
from dataclasses import dataclass
from pathlib import Path

from runtime_loader.errors import MpkcError

_LIBRARY = "libcuda.so.1"
# From cuda.h.
_STUB_LIBRARY, _NO_DEVICE = 34, 100
_MULTIPROCESSOR_COUNT, _CAPABILITY_MAJOR, _CAPABILITY_MINOR, _MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 16, 75, 76, 97
_KERNEL_EXEC_TIMEOUT, _MEMORY_KILOHERTZ, _MEMORY_BUS_BITS = 17, 36, 37

LEAST_CAPABILITY = (8, 0)
"""Older GPUs have neither BF16 tensor cores nor `cp.async`."""


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    compute_capability: tuple[int, int]
    sms: int
    shared_bytes: int
    driver_cuda: tuple[int, int]
    pci_bus_id: str = ""
    limits_launch_time: bool = False
    """Whether the driver kills a kernel that runs for seconds, as it does on a GPU that drives a display."""
    memory_bytes: int = 0
    memory_bytes_per_second: int = 0
    """The peak that its clock and bus allow, or 0 if the driver does not report those."""

    def is_named(self, words: str) -> bool:
        return bool(re.search(rf"(?<!\w){re.escape(words)}(?!\w)", self.name, re.IGNORECASE))

    def why_unsupported(self) -> str | None:
        if self.compute_capability >= LEAST_CAPABILITY:
            return None
        return (
            f"GPU {self.index} ({self.name}) has compute capability {dotted(self.compute_capability)}, "
            f"and mpkc needs {dotted(LEAST_CAPABILITY)} or later."
        )


def find_gpus() -> list[Gpu]:
    try:
        driver = ctypes.CDLL(_LIBRARY)
    except OSError as error:
        if any(Path("/dev").glob("nvidia[0-9]*")):
            raise MpkcError(f"There is a GPU, but no driver library ({error}). Install the NVIDIA driver.") from None
        return []
    status = driver.cuInit(0)
    if status in (_STUB_LIBRARY, _NO_DEVICE):
        return []
    if status != 0:
        raise MpkcError(f"The NVIDIA driver does not start (CUDA error {status}). Check it with nvidia-smi.")

    def ask(function: str, *arguments: int, kind: type[ctypes.c_int | ctypes.c_size_t] = ctypes.c_int) -> int:
        answer = kind()
        if status := getattr(driver, function)(ctypes.byref(answer), *arguments):
            raise MpkcError(f"The NVIDIA driver fails in {function} (CUDA error {status}). Check it with nvidia-smi.")
        return answer.value

    def text(function: str, device: int) -> str:
        answer = ctypes.create_string_buffer(256)
        getattr(driver, function)(answer, len(answer), device)
        return answer.value.decode(errors="replace")

    def describe(index: int) -> Gpu:
        device, version = ask("cuDeviceGet", index), ask("cuDriverGetVersion")

        def attribute(number: int) -> int:
            return ask("cuDeviceGetAttribute", number, device)

        def attribute_or_zero(number: int) -> int:
            driver.cuDeviceGetAttribute(ctypes.byref(answer := ctypes.c_int()), number, device)
            return answer.value

        # Memory transfers on both edges of its clock.
        bits_per_second = 2 * 1000 * attribute_or_zero(_MEMORY_KILOHERTZ) * attribute_or_zero(_MEMORY_BUS_BITS)
        return Gpu(
            index=index,
            name=text("cuDeviceGetName", device),
            compute_capability=(attribute(_CAPABILITY_MAJOR), attribute(_CAPABILITY_MINOR)),
            sms=attribute(_MULTIPROCESSOR_COUNT),
            shared_bytes=attribute(_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
            driver_cuda=(version // 1000, version % 1000 // 10),
            pci_bus_id=text("cuDeviceGetPCIBusId", device),
            limits_launch_time=bool(attribute(_KERNEL_EXEC_TIMEOUT)),
            memory_bytes=ask("cuDeviceTotalMem_v2", device, kind=ctypes.c_size_t),
            memory_bytes_per_second=bits_per_second // 8,
        )

    return [describe(index) for index in range(ask("cuDeviceGetCount"))]


def can_reach(gpu: Gpu, other: Gpu) -> bool:
    """Whether kernels on one GPU can be given access to the memory of another."""
    driver, handles, answer = ctypes.CDLL(_LIBRARY), (ctypes.c_int(), ctypes.c_int()), ctypes.c_int()
    for handle, index in zip(handles, (gpu.index, other.index), strict=True):
        driver.cuDeviceGet(ctypes.byref(handle), index)
    return driver.cuDeviceCanAccessPeer(ctypes.byref(answer), *handles) == 0 and answer.value == 1


def dotted(version: tuple[int, int]) -> str:
    return f"{version[0]}.{version[1]}"
