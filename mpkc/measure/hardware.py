"""What the GPU itself can do and uses: read bandwidth and energy."""

import time
from collections.abc import Callable, Sequence
from statistics import median

from runtime_loader.cuda.cupy_device import CupyDevice
from runtime_loader.cuda.device import Device
from runtime_loader.cuda.packing import READ_JOB
from runtime_loader.cuda.staging import fill_random

# The shape of a block of `mpkc_read` in weights.cuh.
_READ_THREADS, _READ_BLOCK_BYTES = 512, 32768
_PROBE_BYTES, _FLUSH_BYTES = 8 << 30, 512 << 20
_LAUNCHES, _ROUNDS = 8, 5


def read_bandwidth(device: Device) -> float:
    """Bytes a second. Launches are queued back to back, so that the host's latency does not lower the figure."""
    source, size, read = _random_buffer(device, min(_PROBE_BYTES, device.free_bytes() * 3 // 4))
    seconds = []
    for _ in range(_ROUNDS):
        device.synchronize()
        start = time.perf_counter()
        for _ in range(_LAUNCHES):
            read()
        device.synchronize()
        seconds.append(time.perf_counter() - start)
    device.free(source)
    return size * _LAUNCHES / median(seconds)


def cache_flusher(device: Device) -> Callable[[], None]:
    """A function that queues a read of more than L2 holds. It takes longer than the host needs for a launch."""
    return _random_buffer(device, min(_FLUSH_BYTES, device.free_bytes() // 4))[2]


def _random_buffer(device: Device, most_bytes: int) -> tuple[int, int, Callable[[], None]]:
    """A new buffer's address and size, and a function that queues a read of all of it."""
    blocks = most_bytes // _READ_BLOCK_BYTES
    source = device.allocate((size := blocks * _READ_BLOCK_BYTES) + 4)
    fill_random(device, source, size // 2, 0)
    job = READ_JOB.pack(source=source, sink=source + size)
    return source, size, lambda: device.launch("mpkc_read", blocks, _READ_THREADS, job)


def energy_meter(devices: Sequence[Device]) -> Callable[[], float] | None:
    """A function that gives the joules that the whole boards have used so far, where NVML offers that."""
    try:
        import pynvml
    except ImportError:
        return None
    if not (buses := [device.gpu.pci_bus_id for device in devices if isinstance(device, CupyDevice)]):
        return None

    def joules() -> float:
        return float(sum(map(pynvml.nvmlDeviceGetTotalEnergyConsumption, handles))) / 1e3

    try:
        pynvml.nvmlInit()
        handles = [pynvml.nvmlDeviceGetHandleByPciBusId(bus) for bus in buses]
        joules()
    except pynvml.NVMLError:
        return None
    return joules
