"""Times one step of a loaded kernel, for `mpkc tune`."""

import time
from collections.abc import Callable
from math import prod
from statistics import median

import numpy as np

from mpkc.measure.hardware import cache_flusher
from mpkc.measure.workload import Workload
from runtime_loader.cuda.launcher import CudaLauncher
from runtime_loader.cuda.staging import fill_random
from runtime_loader.engine import Engine
from runtime_loader.functions import Function, Launch, Pointer
from runtime_loader.functions.arrays import numpy_type
from runtime_loader.weights.layout import ceil_div

_ROUNDS = 5


def time_decoder(engine: Engine, workload: Workload) -> float:
    def step_seconds() -> float:
        arrivals = [time.perf_counter() for _ in loan.run(spans, workload.new_tokens)]
        return (arrivals[-1] - arrivals[0]) / (len(arrivals) - 1)

    with workload.borrow(engine) as loan:
        spans = workload.spans(loan, workload.prompts(engine))
        return _median_after_warming(step_seconds)


def time_function(function: Function, context: int, launches: int) -> float:
    """Times a function on noise, with all its rows. On a GPU, L2 is flushed first, as if other layers had run."""
    kernel, launcher = function.kernel, function.launcher
    rows, is_sequence = kernel.entry_points[0].rows, bool(kernel.states)
    shapes = [[size or context for size in array.shape] for array in kernel.arrays]
    if not isinstance(launcher, CudaLauncher):
        inputs = [np.ones((rows, *shape)) for shape, x in zip(shapes, kernel.arrays, strict=True) if x.role != "output"]
        return _median_after_warming(lambda: _seconds_of(lambda: function(*inputs)))
    device, pointers = launcher.device, []
    for array, shape in zip(kernel.arrays, shapes, strict=True):
        row_bytes = prod(shape) * numpy_type(array.dtype).itemsize
        pointers.append(Pointer(device.allocate(rows * row_bytes), row_bytes, row_bytes // shape[0]))
        fill_random(device, pointers[-1].address, ceil_div(rows * row_bytes, 2), 0)
    launch, flush = Launch(rows, 0 if is_sequence else context, tuple(pointers)), cache_flusher(device)

    def run(with_kernel: bool) -> None:
        for _ in range(launches):
            flush()
            if with_kernel:
                launcher.queue(launch, ceil_div(rows, kernel.page_tokens) * is_sequence)
        device.synchronize()

    launcher.launch([launch], None)
    return _median_after_warming(lambda: _seconds_of(lambda: run(True)) - _seconds_of(lambda: run(False))) / launches


def _seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _median_after_warming(measure: Callable[[], float]) -> float:
    return median([measure() for _ in range(1 + _ROUNDS)][1:])
