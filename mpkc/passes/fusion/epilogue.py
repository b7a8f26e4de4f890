"""Finds how much of the graph after a matmul or a sum of parts can run on its outputs while they are on the SM."""

import heapq
from collections.abc import Mapping, Set
from dataclasses import dataclass

from mpkc.ir import ops
from mpkc.ir.graph import Graph, Value
from mpkc.kernels.matmul.tasks import MAX_WAYS

_ANCHORS = ops.MatMul | ops.Route | ops.Attention | ops.Exchange | ops.AddParts | ops.Carried | ops.Final | ops.TaskOp
_MAX_OPS = 48
"""No other stage can take over a part of an epilogue, so its length is bounded here and not by the inliner."""


@dataclass(frozen=True)
class Epilogue:
    root: Value
    """The value that the stage stores."""
    values: Set[Value]
    """The matmul and the values computed from it, which include all on the way to `root`."""


def find_epilogues(graph: Graph) -> dict[Value, Epilogue]:
    """For each matmul and each sum of parts."""
    latest_anchor: dict[Value, int] = {}
    for n, value in enumerate(graph.values):
        earlier = max((latest_anchor[operand] for operand in value.inputs), default=-1)
        latest_anchor[value] = n if isinstance(value.op, _ANCHORS) else earlier
    sums = (value for value in graph.values if isinstance(value.op, ops.MatMul | ops.AddParts))
    return {value: _find_epilogue(graph, value, latest_anchor) for value in sums}


def _find_epilogue(graph: Graph, matmul: Value, latest_anchor: Mapping[Value, int]) -> Epilogue:
    """Ends at the last value through which every use of `matmul` flows, and whose element i needs only the outputs i.

    Storing that value alone is enough. What comes after it is recomputed by the stages that read it.
    """
    # Element i of each of these values reads the matmul's outputs i + offset.
    offsets = {matmul: {0}}
    unseen_users = {matmul: set(graph.users[matmul])}
    root, waiting = matmul, sorted(graph.numbers[user] for user in graph.users[matmul])
    while waiting and len(offsets) <= _MAX_OPS:
        if (value := graph.values[heapq.heappop(waiting)]) in offsets:
            continue
        inside = [operand for operand in value.inputs if operand in offsets]
        others_ready = all(x in offsets or latest_anchor[x] < latest_anchor[matmul] for x in value.inputs)
        if isinstance(value.op, ops.Slice):
            offsets[value] = {offset + value.op.start for offset in offsets[inside[0]]}
        elif isinstance(value.op, ops.Elementwise) and all(operand.shape == value.shape for operand in inside):
            offsets[value] = set().union(*(offsets[operand] for operand in inside))
        if value not in offsets or not others_ready or value.loop is not matmul.loop:
            break
        # What experts write is scattered. With tags, that must not be a loop's buffer, which has other writers.
        if isinstance(matmul.op, ops.MatMul) and matmul.op.choices and value.op == ops.Elementwise("copy"):
            break
        for operand in inside:
            unseen_users[operand].discard(value)
        if not any(unseen_users.values()) and _interleaves(matmul, value.size, offsets[value]):
            root = value
        if value in graph.outputs.values() or value.op == ops.Elementwise("store"):
            break
        unseen_users[value] = set(graph.users[value])
        for user in unseen_users[value]:
            heapq.heappush(waiting, graph.numbers[user])
    return Epilogue(root, offsets.keys())


def _interleaves(matmul: Value, width: int, offsets: set[int]) -> bool:
    """Whether the offsets are those of whole weights, whose tiles can then be interleaved."""
    op = matmul.op
    sizes = list(map(op.outputs_of, op.weights)) if isinstance(op, ops.MatMul) else []
    whole_weights = len(sizes) <= MAX_WAYS and set(sizes) == {width}
    return offsets == set(range(0, matmul.size, width)) and (width == matmul.size or whole_weights)
