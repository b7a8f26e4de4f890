"""A `Device` on CuPy's bindings of the CUDA runtime and driver. It uses no CuPy arrays: they would compile kernels."""

import ctypes
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from importlib import metadata
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime_loader.cuda.driver import Gpu, dotted
from runtime_loader.errors import MpkcError, UsageError, option


def import_cupy(gpu: Gpu) -> Any:
    extra = "cu13" if gpu.driver_cuda >= (13, 0) else "cu12"
    if extra == "cu12" and any(metadata.distributions(name="cupy-cuda13x")):
        raise MpkcError(
            f"cupy-cuda13x needs a driver for CUDA 13, and this one is for {dotted(gpu.driver_cuda)}. "
            "Upgrade the driver, or uninstall cupy-cuda13x and install mpkc with the extra [cu12]."
        )
    try:
        import cupy
    except (ImportError, OSError, RuntimeError) as error:
        raise MpkcError(
            f"{gpu.name} needs CuPy, which does not import ({error}). Install mpkc with the extra [{extra}], "
            f"or use {option('device', 'cpu')}."
        ) from None
    return cupy


class CupyDevice:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self.name, self.index = gpu, gpu.name, gpu.index
        self.limits_launch_time, self._process = gpu.limits_launch_time, os.getpid()
        self._cuda = import_cupy(gpu).cuda
        self._runtime, self._driver = self._cuda.runtime, self._cuda.driver
        self._releases: dict[int, Callable[[int], None]] = {}
        """For each allocation, stream and module, the call that frees it."""
        self._finalizer = weakref.finalize(self, _release_all, self._releases, self._process)
        self._finalizer.atexit = False
        with self._selected():
            self._stream, self._side_stream = (
                self._own(
                    self._runtime.streamCreateWithFlags(self._runtime.streamNonBlocking), self._runtime.streamDestroy
                )
                for _ in range(2)
            )
        self._last_stream = self._stream

    def load_module(self, cubin: bytes) -> None:
        with self._selected():
            self._module = self._own(self._driver.moduleLoadData(cubin), self._driver.moduleUnload)

    def load_kernel(self, kernel: str, shared_bytes: int) -> None:
        with self._selected():
            self._function(kernel, shared_bytes)

    def reach(self, index: int) -> None:
        """The access stays for the life of the process, as another engine may rely on it."""
        with self._selected():
            try:
                self._runtime.deviceEnablePeerAccess(index)
            except self._runtime.CUDARuntimeError as error:
                if error.status != _PEER_ACCESS_ALREADY_ENABLED:
                    raise

    def free_bytes(self) -> int:
        with self._selected():
            return int(self._runtime.memGetInfo()[0])

    def allocate(self, size: int) -> int:
        with self._selected():
            return self._own(self._runtime.malloc(max(size, 1)), self._runtime.free)

    def allocate_mapped(self, words: int) -> tuple[NDArray[np.int32], int]:
        with self._selected():
            # With unified addressing, which every supported GPU has, host and device use the same address.
            address = self._own(
                self._runtime.hostAlloc(4 * words, self._runtime.hostAllocMapped), self._runtime.freeHost
            )
        return np.ctypeslib.as_array((ctypes.c_int32 * words).from_address(address)), address

    def free(self, address: int) -> None:
        with self._selected():
            self._releases.pop(address)(address)

    def clear(self, address: int, size: int) -> None:
        with self._selected():
            self._runtime.memsetAsync(address, 0, size, self._stream)

    def upload(self, address: int, source: np.ndarray) -> None:
        self._copy(address, source.ctypes.data, source.nbytes, self._stream)

    def upload_beside_kernel(self, address: int, source: np.ndarray) -> None:
        self._copy(address, source.ctypes.data, source.nbytes, self._side_stream)

    def download(self, target: np.ndarray, address: int) -> None:
        self._copy(target.ctypes.data, address, target.nbytes, self._stream)

    def copy(self, target: int, source: int, size: int) -> None:
        self._copy(target, source, size, self._stream)

    def launch(self, kernel: str, blocks: int, threads: int, argument: bytes, shared_bytes: int = 0) -> None:
        struct = ctypes.create_string_buffer(argument)
        parameters = (ctypes.c_void_p * 1)(ctypes.addressof(struct))
        with self._selected():
            function = self._function(kernel, shared_bytes)
            shape = (function, blocks, 1, 1, threads, 1, 1, shared_bytes, self._stream, ctypes.addressof(parameters))
            if shared_bytes:
                # CuPy's own kernel objects would shrink a grid that is too large, and a static schedule would hang.
                self._driver.launchCooperativeKernel(*shape)
            else:
                self._driver.launchKernel(*shape, 0)

    @contextmanager
    def on_stream(self, stream: int | None) -> Iterator[None]:
        own, stream = self._stream, self._stream if stream is None else stream
        with self._selected():
            # The last stream may be gone by now, so it cannot be waited for alone. A capture runs nothing yet.
            if stream != self._last_stream and not self._runtime.streamIsCapturing(stream):
                self._runtime.deviceSynchronize()
        self._stream = self._last_stream = stream
        try:
            yield
        finally:
            self._stream = own

    def is_idle(self) -> bool:
        with self._selected():
            status = self._runtime.streamQuery(self._stream)
        if status not in (0, _NOT_READY):
            self.synchronize()
        return bool(status != _NOT_READY)

    def synchronize(self) -> None:
        with self._selected():
            self._runtime.streamSynchronize(self._stream)

    def wait_for_gpu(self, index: int) -> None:
        with self._selected(), self._cuda.Device(index):
            self._runtime.deviceSynchronize()

    def close(self) -> None:
        with self._selected() if os.getpid() == self._process else nullcontext():
            self._finalizer()

    def _function(self, kernel: str, shared_bytes: int) -> int:
        function: int = self._driver.moduleGetFunction(self._module, kernel)
        if shared_bytes:
            attribute = self._driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self._driver.funcSetAttribute(function, attribute, shared_bytes)
        return function

    def _copy(self, target: int, source: int, size: int, stream: int) -> None:
        with self._selected():
            self._runtime.memcpyAsync(target, source, size, self._runtime.memcpyDefault, stream)
            self._runtime.streamSynchronize(stream)

    def _own(self, handle: int, release: Callable[[int], None]) -> int:
        self._releases[handle] = release
        return handle

    @contextmanager
    def _selected(self) -> Iterator[None]:
        """Makes this GPU current for the calling thread, and turns CUDA's errors into ours."""
        if os.getpid() != self._process:
            raise UsageError(
                "CUDA does not work in a process that was forked after it started. "
                "Start the process with the method `spawn`, and load the artifact there."
            )
        try:
            with self._cuda.Device(self.gpu.index):
                yield
        except (self._runtime.CUDARuntimeError, self._driver.CUDADriverError) as error:
            raise MpkcError(f"CUDA failed on {self.name}: {error}. `mpkc doctor` checks the installation.") from None


_NOT_READY, _PEER_ACCESS_ALREADY_ENABLED = 600, 704


def _release_all(releases: dict[int, Callable[[int], None]], process: int) -> None:
    """A forked child has copies of the handles, and leaves them to the process that owns them."""
    while releases and os.getpid() == process:
        handle, release = releases.popitem()
        release(handle)
