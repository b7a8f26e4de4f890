"""A graph's inputs, weights and outputs, and its way to a kernel."""

import copy
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np

from mpkc import api
from mpkc.graph import arguments
from mpkc.graph.function_artifact import save_function
from mpkc.graph.operations import Operations, declared_weight
from mpkc.ir import builder, graph, ops
from mpkc.ir.builder import Value
from mpkc.ir.graph import python_number
from mpkc.ir.rows import BATCH_ROWS, PREFILL_BLOCK_ROWS, SINGLE, Rows
from mpkc.ir.verify_graph import verify_graph, verify_operands
from mpkc.measure.workload import Workload
from mpkc.pipeline.target_selection import choose_target
from mpkc.pipeline.tuning import Tuning, read_tuning, with_plans
from mpkc.targets.target import Target
from mpkc.tuner import Trials, predict_best, time_best
from runtime_loader.artifact.manifest import DType
from runtime_loader.cuda.driver import find_gpus
from runtime_loader.errors import UsageError
from runtime_loader.functions import Function
from runtime_loader.functions.arrays import library_of, to_numpy
from runtime_loader.support.files import real_path
from runtime_loader.support.progress import time_progress
from runtime_loader.weights.layout import round_up

_TIMED_LAUNCHES = 50


class Graph(Operations):
    """Declare inputs and weights, compose ops, name the outputs, and compile. docs/graphs.md is its manual."""

    def __init__(
        self,
        rows: int = 1,
        *,
        target: str | os.PathLike[str] | None = None,
        sms: int | None = None,
        tuning: str | os.PathLike[str] | None = None,
    ) -> None:
        """The kernel is made for calls with `rows` rows. A call with more takes several launches."""
        self._rows = arguments.size("rows", rows)
        self._target_name = None if target is None else arguments.path("target", target)
        self._sms = None if sms is None else arguments.size("sms", sms)
        self.tuning: Tuning | None = None if tuning is None else read_tuning(arguments.path("tuning", tuning))
        self._inputs: dict[str, Value] = {}
        self._outputs: dict[str, Value] = {}
        self._output_types: dict[str, DType] = {}
        self._tensors: dict[str, Any] = {}
        self._weight_shapes: dict[str, ops.Shape] = {}

    def input(self, name: str, shape: int | Sequence[int | None], dtype: Any = "float32") -> Value:
        """`shape` is that of one row. A cache for attention may be [heads, None, size]: each call gives its length."""
        sizes = arguments.items(shape)
        is_cache = len(sizes) == 3 and sizes[1] is None
        known = _shape(name, sizes[::2] if is_cache else sizes)
        sizes = (known[0], None, known[1]) if is_cache else known
        value = builder.array_input(self._new_name(name), *sizes, dtype=arguments.data_type(dtype))
        return self._inputs.setdefault(name, verify_operands(value))

    def weight(self, name: str, values: Any) -> Value:
        """`values` is a NumPy, CuPy or torch array, or only its shape as a tuple.

        With `{}` in the name, it is a list with an array for each iteration of `repeat`, or again only their shape.
        """
        if not isinstance(name, str) or not name or "{e}" in name:
            raise UsageError(f"A weight's name must be a string without {{e}} in it, not {name!r}.")
        tensors = () if isinstance(values, tuple) else arguments.items(values) if "{}" in name else (values,)
        try:
            arrays = [np.asarray(array) if library_of(array) == "numpy" else array for array in tensors]
        except ValueError:
            raise UsageError(f"The values of {name!r} must be an array, and their rows differ in length.") from None
        shape, *others = sorted({_shape(name, tuple(array.shape)) for array in arrays}) or [_shape(name, values)]
        if others:
            raise UsageError(f"{name!r} needs one shape, and has {[shape, *others]}.")
        named = {name.replace("{}", str(n)): array for n, array in enumerate(arrays)}
        if self._weight_shapes.setdefault(name, shape) != shape or any(
            self._tensors.get(key, x) is not x for key, x in named.items()
        ):
            raise UsageError(f"There already is another weight named {name!r}.")
        self._tensors |= named
        return builder.parameter(ops.Weight(name, shape))

    def embed(self, table: Value, *, by_position: bool = False) -> Value:
        """In a decoder: the row of a weight [entries, size] for the step's token, or for its position."""
        index = builder.position() if arguments.flag("by_position", by_position) else builder.token()
        return builder.gather(declared_weight("table", table), index)

    def output(self, name: str, value: Value, dtype: Any = "float32") -> None:
        if not isinstance(value, Value):
            raise UsageError(f"The output {name!r} must be a value of the graph, not {type(value).__name__}.")
        self._output_types[self._new_name(name)] = arguments.data_type(dtype)
        self._outputs[name] = value

    def compile(
        self, *, device: str = "auto", weights: str | os.PathLike[str] | None = None, gpu: int | None = None
    ) -> Function:
        """Builds the kernel, or takes it from the cache, and loads it as `load_function` does."""
        weights = None if weights is None else arguments.path("weights", weights)
        gpu = None if gpu is None else arguments.integer("gpu", gpu)
        with TemporaryDirectory(prefix="mpkc-") as folder:
            out = self._save(Path(folder, "out"), bundles=weights is None, emulated=device == "cpu")
            return api.load_function(out, device=device, weights=weights, gpu=gpu)

    def save(self, out: str | os.PathLike[str]) -> Path:
        """Writes an artifact, with the weights if they were given. It needs no GPU."""
        return self._save(real_path(arguments.path("out", out)), bundles=True)

    def superoptimize(self, *, seconds: float = 60, context: int = 1024, timed: bool | None = None) -> Self:
        """Gives a copy with the best `tuning` that it finds. `context` is the length of caches that leave it open.

        It times its best candidates if there is a GPU, unless `timed` says otherwise.
        """
        if not (python_number(seconds) or 0) > 0:
            raise UsageError(f"seconds must be a positive number, not {seconds!r}.")
        seconds, context = float(seconds), arguments.size("context", context)
        timed = bool(find_gpus()) if timed is None else arguments.flag("timed", timed)
        tuned, target = copy.copy(self), choose_target(self._target_name, self._sms, emulated=not timed)
        vars(tuned).update({name: dict(value) for name, value in vars(self).items() if isinstance(value, dict)})
        function = self._function(target)
        if timed:
            trials = Trials(function, target, None, Workload(context, _TIMED_LAUNCHES), "cuda", None)
            with time_progress(seconds) as progress:
                tuned.tuning = time_best(function, target, context, seconds, trials, progress)
        else:
            tuned.tuning = predict_best(function, target, context, seconds)
        return tuned

    def _save(self, out: Path, bundles: bool, emulated: bool = False) -> Path:
        tunings = [self.tuning] if self.tuning else []
        tuned_for = [tuning.subject.target for tuning in tunings]
        function = self._function(target := choose_target(self._target_name, self._sms, 1, tuned_for, emulated))
        (target,) = with_plans([target], function, tunings)
        tensors = {
            name: to_numpy(self._tensors[name]) for name in function.tensors if bundles and name in self._tensors
        }
        save_function(out, function, target, tensors)
        return out

    def _function(self, target: Target) -> graph.Graph:
        if not self._inputs:
            raise UsageError("The graph has no input. Declare one with `Graph.input`.")
        function = replace(
            builder.function(**self._outputs),
            inputs=tuple(self._inputs.values()),
            output_types=dict(self._output_types),
        )
        if any(isinstance(value.op, ops.Input) and value not in function.inputs for value in function.values):
            raise UsageError("An output depends on an input of another graph.")
        function = replace(function, rows=_rows_for(function, self._rows, target))
        verify_graph(function)
        return function

    def _new_name(self, name: str) -> str:
        if not isinstance(name, str) or not name or name in self._inputs or name in self._outputs:
            raise UsageError(f"Each input and output needs a name of its own, and {name!r} is not one.")
        return name


def _rows_for(function: graph.Graph, rows: int, target: Target) -> Rows:
    """Only a prefill attends over its rows, and only the other kernels stream a cache of the caller's."""
    kinds = {type(value.op) for value in function.values}
    if ops.CacheWrite in kinds or (rows > BATCH_ROWS and kinds.isdisjoint({ops.CacheRead, ops.Dot})):
        most = max(PREFILL_BLOCK_ROWS, min(target.prefill_rows, max(2 * PREFILL_BLOCK_ROWS, 16 * target.sms)))
        return Rows("prefill", round_up(min(rows, most), PREFILL_BLOCK_ROWS))
    return SINGLE if rows == 1 else Rows("batch", min(rows, BATCH_ROWS))


def _shape(name: str, sizes: Sequence[Any]) -> ops.Shape:
    if not len(sizes) or not all(arguments.is_integer(size) and size > 0 for size in sizes):
        raise UsageError(
            f"The shape of {name!r} must be positive integers, or for a cache [heads, None, size], not {sizes!r}."
        )
    return arguments.for_each_axis(f"The shape of {name!r}", tuple(sizes))
