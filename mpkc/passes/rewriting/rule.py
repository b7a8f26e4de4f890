"""What the rules share."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from typing import Literal

from mpkc.ir import ops
from mpkc.ir.graph import Graph, Value, make_value
from runtime_loader.weights.origins import Origin, Recipe

Sites = Iterator[dict[Value, Value]]
"""For each place where an identity applies: values of the graph, and equal ones that are built over their inputs."""
Rule = Callable[[Graph], Sites]

_DEEPEST_RECIPE = 32
"""A manifest holds recipes as nested JSON, which its parser reads only to a limited depth."""


def all_at_once(sites: Sites) -> dict[Value, Value]:
    """Joins sites into one. They must replace different values."""
    return {value: equal for site in sites for value, equal in site.items()}


def is_function(value: Value, name: str) -> bool:
    return value.op == ops.Elementwise(name)


def plain_weight(graph: Graph, value: Value) -> ops.Weight | None:
    """The weight of a matmul that has one user, if a recipe can derive another weight from it."""
    if not isinstance(value.op, ops.MatMul) or not value.op.is_plain or len(graph.users[value]) != 1:
        return None
    weight, *others = value.op.weights
    return None if others or weight.scheme or weight.shards or _depth(weight) >= _DEEPEST_RECIPE else weight


def _depth(weight: ops.Weight | Origin) -> int:
    return 1 + max(map(_depth, weight.recipe.parts)) if weight.recipe else 0


def derived(
    operation: Literal["sum", "product", "join", "scale"], shape: ops.Shape, *parts: ops.Weight, factor: float = 1.0
) -> ops.Weight:
    names = [part.name for part in parts] + [repr(factor)] * (operation == "scale")
    recipe = Recipe(operation, tuple(part.origin for part in parts), factor)
    return ops.Weight(f"{operation}({', '.join(names)})", shape, recipe=recipe)


def matmul(x: Value, weight: ops.Weight, replaced: Value) -> Value:
    """A new matmul. If its weight differs between iterations, it stays in the loop of the value that it replaces."""
    value = make_value(ops.MatMul((weight,)), (x,), weight.shape[:1])
    return replace(value, loop=replaced.loop) if weight.per_iteration else value


def pairs_of_terms(
    graph: Graph, keys: Callable[[Value], Iterable[Hashable]]
) -> Iterator[tuple[Value, Value, Value, list[Value]]]:
    """Each sum with any two of its terms that share a key, and the others, however it is bracketed and ordered."""

    def is_inner(value: Value) -> bool:
        users = graph.users[value]
        return is_function(value, "add") and len(users) == 1 and is_function(users[0], "add")

    for total in graph.values:
        if not is_function(total, "add") or is_inner(total):
            continue
        terms, pending = [], list(total.inputs[::-1])
        while pending:
            if is_inner(value := pending.pop()):
                pending += value.inputs[::-1]
            else:
                terms.append(value)
        with_key: dict[Hashable, list[int]] = defaultdict(list)
        for second, term in enumerate(terms):
            groups = [with_key[key] for key in keys(term)]
            for first in sorted(set[int]().union(*groups)):
                yield total, terms[first], term, [*terms[:first], *terms[first + 1 : second], *terms[second + 1 :]]
            for group in groups:
                group.append(second)
