"""The order in which values get their stages, and in which every SM therefore runs them."""

from mpkc.ir import ops
from mpkc.ir.graph import Graph, Value
from mpkc.ir.lowering import LOWERINGS


def routes_first(graph: Graph) -> list[Value]:
    """The graph's order, except that experts are chosen as soon as their router has its input.

    Their weights cannot be fetched until then. Whatever the routing overtakes, such as a shared expert, fills that gap.
    """
    order = list(graph.values)
    for route in (value for value in graph.values if isinstance(value.op, ops.Route)):
        needed, start = {route}, (stop := order.index(route) + 1)
        while start and _can_reorder(value := order[start - 1], route, graph, needed):
            needed.update(value.inputs if value in needed else ())
            start -= 1
        order[start:stop] = sorted(order[start:stop], key=lambda value: value not in needed)
    return order


def _can_reorder(value: Value, route: Value, graph: Graph, needed: set[Value]) -> bool:
    if value.loop is not route.loop or isinstance(value.op, ops.Final):
        return False
    has_stage = type(value.op) in LOWERINGS or isinstance(value.op, ops.AddParts | ops.Exchange)
    return value is route or value in graph.routers or not (has_stage and value in needed)
