"""Splits the bodies of a loop, so that layers which are quantized differently run different code."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace

from mpkc.ir import ops
from mpkc.ir.graph import Graph, Loop, Value

KindOfLayer = Callable[[Sequence[Value], int], Hashable]
"""Takes the values of a body, and one of its layers."""


def split_bodies(graph: Graph, kind_of: KindOfLayer) -> Graph:
    """Gives a body one copy for each kind of its layers."""

    def copies(carried: Value, end: Value) -> Iterator[Value]:
        assert carried.loop is not None
        body = [value for value in graph.values if value.loop is carried.loop]
        by_kind = defaultdict(list)
        for layer in carried.layers:
            by_kind[kind_of(body, layer)].append(layer)
        for layers in by_kind.values():
            loop, own = Loop(carried.loop.iterations, tuple(layers)), dict[Value, Value]()
            for value in body:
                own[value] = replace(value, inputs=tuple(own.get(x, x) for x in value.inputs), loop=loop)
            yield from (own[carried], own[end])

    def split(final: Value) -> Value:
        bodies = zip(final.inputs[::2], final.inputs[1::2], strict=True)
        return replace(final, inputs=tuple(value for body in bodies for value in copies(*body)))

    return graph.substitute({value: split(value) for value in graph.values if isinstance(value.op, ops.Final)})
