"""Cuts a model's loop into a range of layers for each host. Every other pass then sees one host's graph."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from math import prod

from mpkc.ir import ops
from mpkc.ir.graph import Graph, Loop, Value, elementwise, make_value
from mpkc.kernels.relay.tasks import Receive, Send
from runtime_loader.artifact.manifest import Part
from runtime_loader.errors import UsageError, option


@dataclass(frozen=True)
class HostGraph:
    graph: Graph
    part: Part


def most_hosts(graph: Graph) -> int:
    loops = [value for value in graph.values if isinstance(value.op, ops.Final)]
    return 1 if _obstacle(graph) or not (loop := loops[0].inputs[0].loop) else loop.iterations


def cut_into_hosts(graph: Graph, hosts: int, compresses: bool) -> list[HostGraph]:
    """In the order of the layers. The host with the most bytes of weights has as few as it can."""
    if obstacle := _obstacle(graph):
        raise UsageError(f"{option('hosts', hosts)} can't divide this model: {obstacle}. Build it for one host.")
    if hosts > (layers := most_hosts(graph)):
        raise UsageError(f"{option('hosts', hosts)} is more than the model's {layers} layers. Give {layers} or fewer.")
    (end,) = (value for value in graph.values if isinstance(value.op, ops.Final))
    edges = balanced_edges(_bytes_by_layer(graph, end, layers, compresses), hosts)
    parts = (Part(start=start, stop=stop, layers=layers, residual_size=end.size) for start, stop in pairwise(edges))
    return [HostGraph(_with_layers(graph, end, part), part) for part in parts]


def balanced_edges(sizes: Sequence[int], parts: int) -> list[int]:
    """Where each of so many ranges starts, and where the last ends. None is empty, and the largest sum is the least."""
    sums = [0, *accumulate(sizes)]

    def filled_up_to(limit: int) -> list[int]:
        edges = [0]
        for later in reversed(range(parts)):
            edges.append(min(bisect_left(sums, sums[edges[-1]] + limit + 1) - 1, len(sizes) - later))
        return edges

    limits = range(max(sizes), sums[-1] + 1)
    edges = filled_up_to(limits[bisect_left(limits, len(sizes), key=lambda limit: filled_up_to(limit)[-1])])
    # Filling leaves the last ranges short, so those are balanced again among themselves.
    return [0, *(edges[1] + edge for edge in balanced_edges(sizes[edges[1] :], parts - 1))] if parts > 2 else edges


def _obstacle(graph: Graph) -> str | None:
    kinds = [type(value.op) for value in graph.values]
    if kinds.count(ops.Final) != 1:
        return "its layers are not one loop"
    if ops.SharedCache in kinds:
        return "some of its layers read the KV cache of others"
    return "its layers have inputs besides the residual" if ops.IterationRow in kinds else None


def _bytes_by_layer(graph: Graph, end: Value, layers: int, compresses: bool) -> list[int]:
    """What comes before the loop counts for its first layer, and what comes after it for its last."""

    def size_of(values: Iterable[Value]) -> int:
        weights = [weight for value in values for weight in ops.weights_of(value.op)]
        floats = sum(prod(x.shape) * x.experts for x in weights if not x.scheme) * (3 if compresses else 4) // 2
        return floats + sum(x.scheme.fewest_bytes(*x.shape) * x.experts for x in weights if x.scheme)

    before = {value for value in Graph({"end": end}).values if not value.loop}
    sizes = [size_of(x for x in graph.values if x.loop and layer in x.layers) for layer in range(layers)]
    sizes[0] += size_of(before)
    sizes[-1] += size_of(value for value in graph.values if not value.loop and value not in before)
    return sizes


def _with_layers(graph: Graph, end: Value, part: Part) -> Graph:
    """Its iterations count from 0, and its weights keep their names."""
    own = range(part.start, part.stop)

    def renumbered(layers: Iterable[int]) -> tuple[int, ...]:
        return tuple(layer - own.start for layer in layers if layer in own)

    bodies = {x.loop: Loop(len(own), layers) for x in end.inputs if (layers := renumbered(x.layers))}
    received = elementwise("copy", make_value(Receive(), (), end.shape))

    def rule(original: Value, value: Value) -> Value:
        if original is end:
            kept = (new for old, new in zip(end.inputs, value.inputs, strict=True) if old.loop in bodies)
            return replace(value, inputs=tuple(kept))
        if original.loop not in bodies:
            return value
        op = ops.with_weights(value.op, lambda x: replace(x, first_layer=own.start) if x.per_iteration else x)
        match op:
            case ops.Carried() if not part.is_first:
                value = replace(value, inputs=(received,))
            case ops.PerIteration(rows):
                op = ops.PerIteration(rows[own.start : own.stop])
            case ops.Attention(window=window):
                op = replace(op, window=replace(window, exceptions=renumbered(window.exceptions)))
        return replace(value, op=op, loop=bodies[original.loop])

    sender = replace(graph, outputs={"residual": make_value(Send(), (end,), (1,))})
    return (graph if part.is_last else sender).rewrite(rule)
