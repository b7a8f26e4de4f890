"""Any library's array, seen in its own memory: as a numpy array on the host, or as a `GpuArray`."""

import ctypes
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod
from types import SimpleNamespace
from typing import Any, Self

import numpy as np

from runtime_loader.errors import UsageError
from runtime_loader.functions.arrays import library_of, numpy_type

_ON_HOST, _ON_GPU = (1, 3), (2, 13)
"""DLPack's numbers for ordinary and pinned memory, and for CUDA's device and managed memory."""
_TYPES = {(4, 16): "bfloat16", (2, 16): "float16", (2, 32): "float32", (0, 32): "int32", (0, 64): "int64"}
"""By DLPack's type code and bits."""
_WRONG_TYPE = "its elements are not bfloat16, float16 or float32"

Download = Callable[[np.ndarray, int], None]
"""Fills an array from an address on a GPU."""


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_open_capsule = ctypes.PYFUNCTYPE(ctypes.POINTER(_DLTensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass(frozen=True)
class GpuArray:
    """It can be indexed and transposed as a numpy array can, which reads no element."""

    owner: object
    """Keeps the memory alive."""
    gpu: int
    address: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes."""

    @property
    def T(self) -> Self:
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])

    def __getitem__(self, index: int | slice | tuple[slice, ...]) -> Self:
        if isinstance(index, int):
            address = self.address + index * self.strides[0]
            return replace(self, address=address, shape=self.shape[1:], strides=self.strides[1:])
        address, shape, strides = self.address, list(self.shape), list(self.strides)
        for axis, cut in enumerate(index if isinstance(index, tuple) else (index,)):
            kept = range(shape[axis])[cut]
            address += kept.start * strides[axis]
            shape[axis], strides[axis] = len(kept), kept.step * strides[axis]
        return replace(self, address=address, shape=tuple(shape), strides=tuple(strides))

    @property
    def is_contiguous(self) -> bool:
        return self.strides == _row_major(self.shape, self.dtype.itemsize)

    def to_host(self, download: Download) -> np.ndarray:
        extent = extent_of(self)
        download(copy := np.empty(len(extent), np.uint8), extent.start)
        return np.ndarray(self.shape, self.dtype, copy, self.address - extent.start, self.strides)


Array = np.ndarray | GpuArray


def address_of(array: Array) -> int:
    return array.address if isinstance(array, GpuArray) else array.ctypes.data


def extent_of(array: Array) -> range:
    """The addresses from its lowest byte to its highest."""
    start, reaches = address_of(array), [(n - 1) * step for n, step in zip(array.shape, array.strides, strict=True)]
    return range(
        start + sum(min(0, x) for x in reaches), start + sum(max(0, x) for x in reaches) + array.dtype.itemsize
    )


def import_array(array: Any) -> Array:
    """Work that the producer has queued on a GPU may still be writing to it."""
    if isinstance(array, np.ndarray):
        if not array.dtype.isnative:
            raise UsageError("its bytes are not in this machine's order")
        return np.asarray(array)
    if not hasattr(array, "__dlpack__"):
        raise UsageError(f"it is a {type(array).__name__}, and neither a numpy array nor one that has DLPack")
    try:
        kind, number = array.__dlpack_device__()
        capsule = _torch_capsule(array) if library_of(array) == "torch" else array.__dlpack__()
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise UsageError(f"DLPack cannot export it ({error})") from None
    tensor = _open_capsule(capsule, b"dltensor").contents
    if (tensor.code, tensor.bits) not in _TYPES or tensor.lanes != 1:
        raise UsageError(_WRONG_TYPE)
    if kind not in _ON_HOST + _ON_GPU or not tensor.data:
        raise UsageError("its elements are neither in the host's memory nor in a CUDA GPU's")
    dtype, shape = numpy_type(_TYPES[tensor.code, tensor.bits]), tuple(tensor.shape[: tensor.ndim])
    strides = _row_major(shape, dtype.itemsize)
    if tensor.strides:
        # CuPy divides a negative stride as an unsigned number, which the product undoes by wrapping around.
        strides = tuple(ctypes.c_int64(dtype.itemsize * stride).value for stride in tensor.strides[: tensor.ndim])
    # A capsule that is not marked as consumed releases the producer's array when it is dropped.
    address = tensor.data + tensor.byte_offset
    if kind in _ON_GPU:
        return GpuArray(capsule, number, address, dtype, shape, strides)
    layout = {"version": 3, "data": (address, True), "typestr": f"<u{dtype.itemsize}", "shape": shape}
    return np.asarray(SimpleNamespace(owner=capsule, __array_interface__=layout | {"strides": strides})).view(dtype)


def _torch_capsule(tensor: Any) -> object:
    """Its own `__dlpack__` refuses parameters, and tensors that are not on the current GPU."""
    if tensor.untyped_storage().nbytes() == 0 or tensor.data_ptr() == 0:
        raise BufferError("it has no memory of its own: gather a sharded tensor first")
    return sys.modules["torch"].to_dlpack(tensor.detach())


def _row_major(shape: tuple[int, ...], item_bytes: int) -> tuple[int, ...]:
    return tuple(item_bytes * prod(shape[axis + 1 :]) for axis in range(len(shape)))
