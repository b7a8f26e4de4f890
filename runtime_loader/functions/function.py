"""A loaded function."""

import threading
from typing import Any, Self

import numpy as np

from runtime_loader.artifact.manifest import Array, Kernel
from runtime_loader.errors import UsageError
from runtime_loader.functions.arrays import Strided, describe, library_of, numpy_type
from runtime_loader.functions.launches import Launcher, Layout


class Function:
    """Made by `load_function` and `Graph.compile`. Threads may share it. Calling, `close` and `with` are public."""

    def __init__(self, kernel: Kernel, launcher: Launcher) -> None:
        self.kernel, self.launcher = kernel, launcher
        self._inputs = [array for array in kernel.arrays if array.role != "output"]
        self._outputs = kernel.arrays[len(self._inputs) :]
        self._lock, self._is_closed = threading.Lock(), False

    def __call__(self, /, *in_order: Any, **by_name: Any) -> Any:
        """Gives the output, or a dict of several, as arrays of the inputs' library.

        CuPy and torch arrays on the GPU are used where they lie. The kernel then goes to their library's current
        stream, and the call does not wait for it.
        """
        inputs = self._bind(in_order, by_name)
        layout, first = Layout(self.kernel, inputs), inputs[0]
        if layout.length == 0 and "empty_cache" not in self.kernel.capabilities:
            raise UsageError("Attention has nothing to attend to: the cache has the length 0.")
        outputs = [first.new((*layout.rows, *filter(None, spec.shape)), spec.dtype) for spec in self._outputs]
        with self._lock:
            if self._is_closed:
                raise UsageError("The function is closed. Load it again.")
            if first.gpu is None:
                self.launcher.launch_on_copies(layout, inputs + outputs)
            else:
                self.launcher.launch(list(layout.launches(inputs + outputs)), first.stream())
        results = {spec.name: output.array for spec, output in zip(self._outputs, outputs, strict=True)}
        return results if len(results) > 1 else outputs[0].array

    def close(self) -> None:
        """Frees the device's memory."""
        with self._lock:
            if not self._is_closed:
                self._is_closed = True
                self.launcher.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _bind(self, in_order: tuple[Any, ...], by_name: dict[str, Any]) -> list[Strided]:
        names = [spec.name for spec in self._inputs]
        given = dict(zip(names, in_order, strict=False)) | by_name
        if len(in_order) + len(by_name) != len(names) or given.keys() != set(names):
            raise UsageError(
                f"The function takes {names}, and got {len(in_order)} in order and {list(by_name)} by name."
            )
        inputs = [_describe_input(spec, given[spec.name]) for spec in self._inputs]
        if len(places := {array.whereabouts for array in inputs}) > 1:
            raise UsageError(f"The inputs must be of one kind, and there is {' and '.join(sorted(places))}.")
        if inputs[0].gpu not in (None, self.launcher.gpu):
            raise UsageError(f"The function is loaded on {self.launcher.name}, and got {inputs[0].whereabouts}.")
        return inputs


def _describe_input(spec: Array, given: Any) -> Strided:
    if library_of(given) != "numpy":
        return describe(given)
    numbers = np.asarray(given)
    if numbers.dtype.kind not in "biuf" and numbers.dtype.name != "bfloat16":
        raise UsageError(f"{spec.name!r} must be an array of real numbers, not {type(given).__name__}.")
    converted = np.asarray(numbers, numpy_type(spec.dtype), order="C")
    # A view may start anywhere, and a new array is aligned.
    return describe(converted.copy() if converted.ctypes.data % 16 else converted)
