"""Checks a call's arrays against the manifest, and cuts their rows into launches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Protocol

import numpy as np

from runtime_loader.artifact.manifest import Array, Kernel
from runtime_loader.errors import UsageError
from runtime_loader.functions.arrays import Strided, numpy_type

_COPY_ALIGNMENT = 16
_MAX_POSITIONS = 2**24
"""FP32 cannot count further."""


@dataclass(frozen=True)
class Pointer:
    """`Array` in context.cuh. The strides are in bytes."""

    address: int
    row_stride: int
    head_stride: int


@dataclass(frozen=True)
class Launch:
    rows: int
    first_position: int
    """Of its rows in their sequence, or else the length of the caches that the call gives."""
    pointers: tuple[Pointer, ...]


class Launcher(Protocol):
    """A GPU, or the emulator."""

    name: str
    gpu: int | None

    def launch(self, launches: Sequence[Launch], stream: int | None) -> None:
        """Queues them on the stream. With None, they have ended when it returns."""

    def launch_on_copies(self, layout: "Layout", arrays: Sequence[Strided]) -> None:
        """For arrays on the host."""

    def close(self) -> None: ...


class Layout:
    """The axes before an array's own are those of the rows, and broadcast as in numpy."""

    def __init__(self, kernel: Kernel, inputs: Sequence[Strided]) -> None:
        self.specs, self._most_rows = kernel.arrays, kernel.entry_points[0].rows
        self._is_sequence = bool(kernel.states)
        pairs = list(zip(self.specs, inputs, strict=False))
        lengths = {length for spec, array in pairs for length in _check(spec, array)}
        if len(lengths) > 1:
            raise UsageError(f"The caches of one call must have one length, and these have {sorted(lengths)}.")
        self.length = lengths.pop() if lengths else 0
        leading = {spec.name: array.shape[: -len(spec.shape)] for spec, array in pairs}
        try:
            self.rows: tuple[int, ...] = np.broadcast_shapes(*leading.values())
        except ValueError:
            raise UsageError(f"The inputs' rows do not broadcast: {leading}.") from None
        if max(self.length, self.rows[-1] if self._is_sequence and self.rows else 0) >= _MAX_POSITIONS:
            raise UsageError(f"A sequence must be shorter than {_MAX_POSITIONS} positions.")

    def launches(self, arrays: Sequence[Strided]) -> Iterator[Launch]:
        """`arrays` are the inputs and then the outputs."""
        if not prod(self.rows):
            return
        pairs = list(zip(self.specs, arrays, strict=True))
        shape, strides = self._joined_axes(np.array([self._row_strides(spec, array) for spec, array in pairs]))
        for outer in np.ndindex(*shape[:-1]):
            for start in range(0, shape[-1], self._most_rows):
                pointers = tuple(
                    Pointer(array.address + int(own @ (*outer, start)), int(own[-1]), _head_stride(spec, array))
                    for (spec, array), own in zip(pairs, strides, strict=True)
                )
                rows = min(self._most_rows, shape[-1] - start)
                yield Launch(rows, start if self._is_sequence else self.length, pointers)

    def _row_strides(self, spec: Array, array: Strided) -> list[int]:
        own = [stride * (size > 1) for size, stride in zip(array.shape, array.strides, strict=True)][: -len(spec.shape)]
        return [0] * (1 + len(self.rows) - len(own)) + own

    def _joined_axes(self, strides: np.ndarray) -> tuple[list[int], np.ndarray]:
        """Makes the last axis as long as the strides allow, unless it is a sequence."""
        shape = [1, *self.rows]
        while len(shape) > 1 and not self._is_sequence:
            if shape[-1] == 1:
                strides = strides[:, :-1]
            elif shape[-2] == 1 or (strides[:, -2] == strides[:, -1] * shape[-1]).all():
                strides = np.delete(strides, -2, axis=1)
            else:
                break
            shape[-2:] = [shape[-2] * shape[-1]]
        return shape, strides


def _head_stride(spec: Array, array: Strided) -> int:
    return array.strides[-3] if spec.role == "streamed" and array.shape[-3] > 1 else 0


def _check(spec: Array, array: Strided) -> list[int]:
    """Gives the length that the array has where the manifest leaves it open."""
    own = array.shape[-len(spec.shape) :]
    if len(own) < len(spec.shape) or any(
        wanted not in (None, size) for wanted, size in zip(spec.shape, own, strict=True)
    ):
        raise UsageError(f"{spec.name!r} has the shape {list(array.shape)}. It must end in {list(spec.shape)}.")
    if array.dtype != spec.dtype:
        raise UsageError(f"{spec.name!r} is {array.dtype}. Convert it to {spec.dtype}, or declare the input so.")
    if not has_usable_layout(spec, array):
        needs = f", and each head aligned to {_COPY_ALIGNMENT} bytes" if spec.role == "streamed" else ""
        raise UsageError(f"{spec.name!r} has the strides {list(array.strides)}. Make it contiguous{needs}.")
    return [size for wanted, size in zip(spec.shape, own, strict=True) if wanted is None]


def has_usable_layout(spec: Array, array: Strided) -> bool:
    """Rows may lie anywhere, and so may the heads of a streamed input. What is within them must be contiguous."""
    item = numpy_type(spec.dtype).itemsize
    packed, alignment = (2, _COPY_ALIGNMENT) if spec.role == "streamed" else (len(spec.shape), item)
    axes = [
        (size, stride, prod(array.shape[n + 1 :]))
        for n, (size, stride) in enumerate(zip(array.shape, array.strides, strict=True))
    ]
    return 0 in array.shape or (
        all(size == 1 or stride == item * inner for size, stride, inner in axes[-packed:])
        and all(size == 1 or (stride >= 0 and stride % alignment == 0) for size, stride, _ in axes[:-packed])
        and array.address % alignment == 0
    )
