"""The few things that the backend asks of a GPU. All work goes to one stream, in order."""

from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np
from numpy.typing import NDArray


class Device(Protocol):
    """Each rank has one, also where several ranks share a GPU."""

    name: str
    index: int
    """The number of its GPU."""
    limits_launch_time: bool

    def load_module(self, cubin: bytes) -> None: ...

    def load_kernel(self, kernel: str, shared_bytes: int) -> None:
        """A first launch would load it, and may then wait for another rank's kernel, which waits for this one."""

    def reach(self, index: int) -> None:
        """Lets its kernels use the memory of another GPU."""

    def free_bytes(self) -> int: ...

    def allocate(self, size: int) -> int: ...

    def free(self, address: int) -> None: ...

    def allocate_mapped(self, words: int) -> tuple[NDArray[np.int32], int]:
        """Host memory that a running kernel can write, and its address for the kernel and for `free`."""

    def clear(self, address: int, size: int) -> None: ...

    def upload(self, address: int, source: np.ndarray) -> None: ...

    def upload_beside_kernel(self, address: int, source: np.ndarray) -> None:
        """Does not wait for the stream."""

    def download(self, target: np.ndarray, address: int) -> None: ...

    def copy(self, target: int, source: int, size: int) -> None:
        """The source may be on any GPU."""

    def launch(self, kernel: str, blocks: int, threads: int, argument: bytes, shared_bytes: int = 0) -> None:
        """With shared memory the launch is cooperative: all blocks run at once, or it fails."""

    def on_stream(self, stream: int | None) -> AbstractContextManager[None]:
        """The body's work goes to a stream of the caller's, or with None to the own, after all earlier work."""

    def is_idle(self) -> bool: ...

    def synchronize(self) -> None: ...

    def wait_for_gpu(self, index: int) -> None:
        """Waits for all that this process has queued on that GPU, on any stream."""

    def close(self) -> None:
        """Frees all that was allocated."""
