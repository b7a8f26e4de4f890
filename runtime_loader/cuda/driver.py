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
_KERNEL_EXEC_TIMEOUT = 17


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

    def likeness(self, device_name: str, sms: int) -> tuple[int, int]:
        """Ranks the targets that this GPU could run: by how much of its name they have, then by their SMs."""
        is_named = re.search(rf"\b{re.escape(device_name)}\b", self.name, re.IGNORECASE)
        return len(device_name) if is_named else 0, -abs(self.sms - sms)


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

    def ask(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        if status := getattr(driver, function)(ctypes.byref(answer), *arguments):
            raise MpkcError(f"The NVIDIA driver fails in {function} (CUDA error {status}). Check it with nvidia-smi.")
        return answer.value

    def text(function: str, device: int) -> str:
        answer = ctypes.create_string_buffer(256)
        getattr(driver, function)(answer, len(answer), device)
        return answer.value.decode(errors="replace")

    def describe(index: int) -> Gpu:
        device, version = ask("cuDeviceGet", index), ask("cuDriverGetVersion")
        major, minor, sms, shared_bytes = (
            ask("cuDeviceGetAttribute", attribute, device)
            for attribute in (
                _CAPABILITY_MAJOR,
                _CAPABILITY_MINOR,
                _MULTIPROCESSOR_COUNT,
                _MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
            )
        )
        name, bus = text("cuDeviceGetName", device), text("cuDeviceGetPCIBusId", device)
        driver_cuda = version // 1000, version % 1000 // 10
        limits_launch_time = bool(ask("cuDeviceGetAttribute", _KERNEL_EXEC_TIMEOUT, device))
        return Gpu(index, name, (major, minor), sms, shared_bytes, driver_cuda, bus, limits_launch_time)

    return [describe(index) for index in range(ask("cuDeviceGetCount"))]


def can_reach(gpu: Gpu, other: Gpu) -> bool:
    """Whether kernels on one GPU can be given access to the memory of another."""
    driver, handles, answer = ctypes.CDLL(_LIBRARY), (ctypes.c_int(), ctypes.c_int()), ctypes.c_int()
    for handle, index in zip(handles, (gpu.index, other.index), strict=True):
        driver.cuDeviceGet(ctypes.byref(handle), index)
    return driver.cuDeviceCanAccessPeer(ctypes.byref(answer), *handles) == 0 and answer.value == 1


def dotted(version: tuple[int, int]) -> str:
    return f"{version[0]}.{version[1]}"
