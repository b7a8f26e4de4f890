"""Runs a function's launches in the emulator. It follows the same pointers and strides as a kernel."""

from collections.abc import Sequence
from math import prod

import numpy as np

from mpkc.emulator.backend import Emulator
from runtime_loader.artifact.folder import Artifact
from runtime_loader.artifact.manifest import Array
from runtime_loader.checkpoint import Checkpoint
from runtime_loader.functions.arrays import Strided, host_bytes, numpy_type
from runtime_loader.functions.launches import Launch, Layout, Pointer
from runtime_loader.weights.layout import ceil_div


class EmulatedLauncher:
    name = Emulator.name
    gpu: int | None = None

    def __init__(self, artifact: Artifact, checkpoint: Checkpoint | None) -> None:
        self._kernel, self.emulator = artifact.manifest.kernel, Emulator(artifact)
        self.emulator.load_weights(checkpoint)

    def launch(self, launches: Sequence[Launch], stream: int | None) -> None:
        specs, states = self._kernel.arrays, self._kernel.states
        tokens = max((launch.first_position + launch.rows for launch in launches), default=0)
        pages = ceil_div(tokens, self._kernel.page_tokens) if states else 0
        self.emulator.resize_states([pages] * len(states))
        for launch in launches:
            views = [_view(spec, pointer, launch) for spec, pointer in zip(specs, launch.pointers, strict=True)]
            inputs = [view.astype(np.float32) for spec, view in zip(specs, views, strict=True) if spec.role != "output"]
            outputs = self.emulator.call(inputs, launch.first_position, launch.rows, pages)
            for view, values in zip(views[len(inputs) :], outputs, strict=True):
                with np.errstate(over="ignore"):
                    view[:] = values.reshape(view.shape)

    def launch_on_copies(self, layout: Layout, arrays: Sequence[Strided]) -> None:
        self.launch(list(layout.launches(arrays)), None)

    def close(self) -> None:
        self.emulator.close()


def _view(spec: Array, pointer: Pointer, launch: Launch) -> np.ndarray:
    dtype, own = numpy_type(spec.dtype), [size or launch.first_position for size in spec.shape]
    shape = launch.rows, *own
    strides = [pointer.row_stride, *(dtype.itemsize * prod(own[n + 1 :]) for n in range(len(own)))]
    if 0 in shape:
        return np.empty(shape, dtype)
    if spec.role == "streamed":
        strides[1] = pointer.head_stride
    return np.ndarray(shape, dtype, host_bytes(pointer.address, shape, strides, spec.dtype), strides=strides)
