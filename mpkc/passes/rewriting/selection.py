"""Instruction selection: replaces a run of general ops with the one op, such as attention, that has an inner loop.

The rules lead to such runs without knowing of them.
"""

from mpkc.ir import builder, ops
from mpkc.ir.graph import Graph, Value
from mpkc.ir.verify_graph import cache_problem
from mpkc.passes.rewriting.rule import Sites, all_at_once, is_function


def select_ops(graph: Graph) -> Graph:
    while replacements := all_at_once(_attention(graph)):
        graph = graph.substitute(replacements)
    return graph


def _attention(graph: Graph) -> Sites:
    """V e / sum(e), where e = exp(c K q - m) for a constant c and any m that is the same along e."""
    for value in graph.values if graph.rows.kind != "prefill" else ():
        if not is_function(value, "div") or [x.op for x in value.inputs] != [ops.Dot(True), ops.Reduce("sum")]:
            continue
        (weights, values), (summed,) = (x.inputs for x in value.inputs)
        if weights is not summed or not is_function(weights, "exp"):
            continue
        scores, scale = _without_constant(_without_shift(weights.inputs[0]))
        if scores.op == ops.Dot(False) and scores.shape == weights.shape:
            queries, keys = scores.inputs
            if not cache_problem(keys, values) and scale > 0:
                yield {value: builder.attention(queries, builder.cache_read(keys, values), scale)}


def _without_shift(value: Value) -> Value:
    return value.inputs[0] if is_function(value, "sub") and value.inputs[1].shape[-1] == 1 else value


def _without_constant(value: Value) -> tuple[Value, float]:
    for rest, factor in (value.inputs, value.inputs[::-1]) if is_function(value, "mul") else ():
        if isinstance(factor.op, ops.Constant) and factor.size == 1:
            return rest, factor.op.values[0]
    return value, 1.0
