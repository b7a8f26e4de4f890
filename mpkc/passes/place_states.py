"""Gives each op's state its place in a pool. It comes before any rewrite, so that all entry points agree."""

from dataclasses import replace

from mpkc.ir import ops
from mpkc.ir.graph import Graph, Value
from mpkc.ir.state import Declaration, StatePart
from mpkc.targets.target import Target


def place_states(graph: Graph, target: Target) -> Graph:
    last_parts: dict[tuple[str, int], StatePart] = {}

    def place(declared: Declaration) -> StatePart:
        last = last_parts.get(pool := (declared.kind, declared.window))
        part = StatePart(declared, last.state, last.end) if last else StatePart(declared, len(last_parts), 0)
        last_parts[pool] = part
        return part

    def rule(original: Value, value: Value) -> Value:
        if not isinstance(op := value.op, ops.StatefulOp):
            return value
        return replace(value, op=replace(op, parts=tuple(map(place, op.declare_state(original, graph)))))

    return graph.rewrite(rule)
