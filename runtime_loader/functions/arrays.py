"""Where the elements of a NumPy, CuPy or torch array lie. Whoever passes one has imported its library already."""

import ctypes
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from runtime_loader.artifact.manifest import DType
from runtime_loader.errors import UsageError


@dataclass(frozen=True)
class Strided:
    array: Any
    """Keeps the memory alive."""
    library: str
    gpu: int | None
    """None for the host's memory."""
    address: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes."""

    @property
    def whereabouts(self) -> str:
        return f"a {self.library} array on {'the host' if self.gpu is None else f'GPU {self.gpu}'}"

    def stream(self) -> int | None:
        """The one on which its library works now."""
        if self.gpu is None:
            return None
        if self.library == "torch":
            return int(sys.modules["torch"].cuda.current_stream(self.gpu).cuda_stream)
        return int(sys.modules["cupy"].cuda.get_current_stream(self.gpu).ptr)

    def new(self, shape: tuple[int, ...], dtype: DType) -> "Strided":
        """An empty array of the same library in the same memory."""
        if self.library == "torch":
            return describe(self.array.new_empty(shape, dtype=getattr(sys.modules["torch"], dtype)))
        if self.library == "cupy":
            with self.array.device:
                return describe(sys.modules["cupy"].empty(shape, numpy_type(dtype)))
        return describe(np.empty(shape, numpy_type(dtype)))


def numpy_type(dtype: str) -> np.dtype[Any]:
    import ml_dtypes  # Slow to import.

    return np.dtype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)


def host_bytes(address: int, shape: Sequence[int], strides: Sequence[int], dtype: str) -> np.ndarray:
    """A view of an array's memory, from its first element to its last."""
    if 0 in shape:
        return np.empty(0, np.uint8)
    size = numpy_type(dtype).itemsize + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


def library_of(array: object) -> str:
    for library, class_name in (("torch", "Tensor"), ("cupy", "ndarray")):
        if isinstance(array, getattr(sys.modules.get(library), class_name, ())):
            return library
    return "numpy"


def describe(array: Any) -> Strided:
    library, shape = library_of(array), tuple(array.shape)
    if library == "torch":
        if array.device.type not in ("cpu", "cuda"):
            raise UsageError(f"A tensor is on {array.device}. Move it to a CUDA device or the CPU.")
        strides = tuple(stride * array.element_size() for stride in array.stride())
        gpu, dtype = array.device.index if array.is_cuda else None, str(array.dtype).removeprefix("torch.")
        return Strided(array, library, gpu, array.data_ptr(), dtype, shape, strides)
    gpu, address = (array.device.id, array.data.ptr) if library == "cupy" else (None, array.ctypes.data)
    return Strided(array, library, gpu, address, array.dtype.name, shape, tuple(array.strides))


def to_numpy(array: Any) -> np.ndarray:
    """Copies from a GPU, and not otherwise."""
    library = library_of(array)
    if library != "torch":
        return np.asarray(array.get() if library == "cupy" else array)
    torch, tensor = sys.modules["torch"], array.detach().cpu()
    is_bf16 = tensor.dtype == torch.bfloat16
    return np.asarray(tensor.view(torch.int16).numpy().view(numpy_type("bfloat16")) if is_bf16 else tensor.numpy())
