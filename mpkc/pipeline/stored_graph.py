"""`given.json`: the graph before any pass and its target, from which `mpkc tune` builds its candidates."""

import logging
from functools import cache
from typing import Any, get_args

from pydantic import AliasChoices, BaseModel, Field, TypeAdapter

import mpkc.kernels  # noqa: F401 (its folders define ops)
from mpkc.ir import ops
from mpkc.ir.graph import Graph, Loop, Value
from mpkc.ir.lowering import LOWERINGS
from mpkc.ir.rows import Rows
from mpkc.ir.state import Layers
from mpkc.pipeline.cache import compile_cached, default_cache_dir
from mpkc.targets.target import Target
from runtime_loader.artifact.folder import Artifact
from runtime_loader.artifact.manifest import FORMAT_VERSION, GRAPH_FILE, DType
from runtime_loader.support.files import real_path

logger = logging.getLogger("mpkc")


class _StoredValue(BaseModel):
    op: str
    fields: dict[str, Any]
    inputs: tuple[int, ...]
    shape: ops.Shape
    loop: int | None


class _StoredGraph(BaseModel):
    target: Target
    rows: Rows
    iterations: tuple[int, ...] = Field(validation_alias=AliasChoices("iterations", "trips"))
    layers: tuple[Layers, ...] = ()
    """For each body of a loop: its iterations. Format 1 has only loops of one body, and leaves them out."""
    values: tuple[_StoredValue, ...]
    inputs: tuple[int, ...]
    outputs: dict[str, int]
    output_types: dict[str, DType]


@cache
def _adapter(op: str) -> TypeAdapter[Any]:
    return TypeAdapter(next(kind for kind in (*get_args(ops.Op), *LOWERINGS) if kind.__name__ == op))


def dump_graph(graph: Graph, target: Target) -> bytes:
    numbers = {value: n for n, value in enumerate(dict.fromkeys([*graph.inputs, *graph.values]))}
    loops = list(dict.fromkeys(value.loop for value in graph.values if value.loop))
    values = (
        _StoredValue(
            op=(op := type(value.op).__name__),
            fields=_adapter(op).dump_python(value.op, mode="json", exclude_defaults=True),
            inputs=tuple(numbers[x] for x in value.inputs),
            shape=value.shape,
            loop=loops.index(value.loop) if value.loop else None,
        )
        for value in numbers
    )
    stored = _StoredGraph(
        target=target,
        rows=graph.rows,
        iterations=tuple(loop.iterations for loop in loops),
        layers=tuple(loop.layers for loop in loops),
        values=tuple(values),
        inputs=tuple(numbers[value] for value in graph.inputs),
        outputs={name: numbers[value] for name, value in graph.outputs.items()},
        output_types=graph.output_types,
    )
    return stored.model_dump_json().encode()


def read_graph(artifact: Artifact) -> tuple[Graph, Target]:
    stored = _StoredGraph.model_validate_json(artifact.read(GRAPH_FILE))
    layers = stored.layers or [tuple(range(iterations)) for iterations in stored.iterations]
    loops = list(map(Loop, stored.iterations, layers))
    values: list[Value] = []
    for each in stored.values:
        op = _adapter(each.op).validate_python(each.fields)
        loop = None if each.loop is None else loops[each.loop]
        values.append(Value(op, tuple(values[n] for n in each.inputs), each.shape, loop))
    outputs, inputs = {name: values[n] for name, n in stored.outputs.items()}, tuple(values[n] for n in stored.inputs)
    return Graph(outputs, stored.rows, inputs=inputs, output_types=stored.output_types), stored.target


def in_current_format(artifact: Artifact) -> Artifact:
    """The view in which the emulator and the tools can read an artifact's schedules.

    Only its own release could read the schedules of an older format, so its graph is compiled again, through the cache.
    """
    if artifact.manifest.format_version == FORMAT_VERSION:
        return artifact
    logger.info("The artifact has format %d. Its schedules are compiled again.", artifact.manifest.format_version)
    kernels, files = [], dict[str, bytes]()
    for view in artifact.for_each_target():
        compiled, folder = (
            compile_cached(*read_graph(view), real_path(default_cache_dir())),
            view.manifest.kernel.folder,
        )
        kernels.append(compiled.kernel.model_copy(update={"folder": folder}))
        files |= {folder + name: data for name, data in compiled.files.items()}
    changes = {"format_version": FORMAT_VERSION, "kernel": kernels[0], "other_kernels": tuple(kernels[1:])}
    return Artifact(artifact.folder, artifact.manifest.model_copy(update=changes), files)
