"""Decides which nodes a kernel can take, and which axes of each are its rows.

A matmul or an attention knows its rows. They spread forward to what is computed from it, and then each node that is
taken asks its operands for the layout that it needs.
"""

import operator
from collections.abc import Set
from dataclasses import dataclass, field

import torch
from torch.fx import Node

from mpkc.torch_backend import arithmetic, attention, shapes
from mpkc.torch_backend.nodes import (
    Layout,
    Op,
    Operand,
    UnsupportedError,
    base_of,
    inner_shape,
    is_barrier,
    name_of,
    shape_of,
    tensor_of,
)

_TYPES = (torch.float32, torch.bfloat16, torch.float16)
ALONE = "it is next to no matmul or attention that mpkc takes"
_COPY_OF_ITS_OWN = "attention does without it, but something else needs it"


@dataclass
class Placement:
    taken: dict[Node, tuple[Op, Layout]] = field(default_factory=dict)
    reasons: dict[Node, str] = field(default_factory=dict)
    """Why each of the other nodes stays in PyTorch."""
    needed: set[Node] = field(default_factory=set)


def place(graph: torch.fx.Graph, parameters: Set[Node]) -> Placement:
    placement, ops, natural = Placement(), dict[Node, Op](), dict[Node, Layout]()
    barriers_before, barriers = dict[Node, int](), 0
    for node in graph.nodes:
        barriers_before[node] = barriers = barriers + is_barrier(node)
        if node.op != "call_function" or tensor_of(node) is None:
            continue
        try:
            op = _translate(node, parameters)
            if any(barriers_before[skipped] != barriers or is_barrier(skipped) for skipped in op.absorbed):
                raise UnsupportedError("something is written between its parts")
        except UnsupportedError as error:
            placement.reasons[node] = str(error)
            continue
        ops[node] = op
        if layout := _natural_layout(node, op, natural):
            natural[node] = layout

    wanted: dict[Node, Layout] = {}
    absorbed: set[Node] = set()
    for node in reversed(graph.nodes):
        if node not in placement.needed and node.op != "output" and not is_barrier(node):
            continue
        placement.needed.add(node)
        # A view costs PyTorch nothing, so it is taken only on the way to something else.
        layout = wanted.get(node) or (None if base_of(node) or node in absorbed else natural.get(node))
        if node in ops and ops[node].anchors:
            layout = natural[node]
        if node in ops and layout and not (reason := _misfit(node, ops[node], layout)):
            op = ops[node]
            placement.taken[node] = op, layout
            absorbed.update(op.absorbed)
            placement.needed.update([operand.node for operand in op.operands], [op.matrix] if op.matrix else [])
            for operand in (operand for operand in op.operands if not operand.is_cache):
                wanted.setdefault(operand.node, layout_of(operand, layout))
            if not base_of(node):
                continue
        elif node in ops:
            placement.reasons[node] = reason if layout else _COPY_OF_ITS_OWN if node in absorbed else ALONE
        placement.needed.update(node.all_input_nodes)
    return placement


def layout_of(operand: Operand, result: Layout) -> Layout:
    pairs = zip(operand.axes, shape_of(operand.node), strict=True)
    return Layout(result.rows, tuple(None if axis is None or size == 1 else result.axes[axis] for axis, size in pairs))


def _translate(node: Node, parameters: Set[Node]) -> Op:
    if is_barrier(node):
        raise UnsupportedError("it has side effects")
    is_known = getattr(node.target, "namespace", "") == "aten" or node.target is operator.getitem
    name = name_of(node) if is_known else ""
    if name in arithmetic.ELEMENTWISE:
        op = arithmetic.elementwise(node, name)
    elif name in arithmetic.REDUCTIONS:
        op = arithmetic.reduction(node, name)
    elif name in ("rms_norm", "layer_norm"):
        op = arithmetic.norm(node, name)
    elif name in ("linear", "matmul", "mm"):
        op = (name == "matmul" and attention.spelled_out_attention(node)) or arithmetic.matmul(node, name, parameters)
    elif name == "scaled_dot_product_attention":
        op = attention.fused_attention(node)
    elif name in shapes.RESHAPES and node.target is not torch.ops.aten.view.dtype:
        op = shapes.reshape(node)
    elif name in shapes.PERMUTATIONS:
        op = shapes.permute(node)
    elif name in ("slice", "select", "getitem"):
        op = shapes.part(node)
    elif name in ("cat", "stack"):
        op = shapes.join(node)
    else:
        raise UnsupportedError("mpkc has no such op")
    nodes = node, *(operand.node for operand in op.operands), op.matrix or node
    tensors = list(map(tensor_of, nodes))
    if any(x.dtype not in _TYPES or x.layout != torch.strided or x.device != tensors[0].device for x in tensors):
        raise UnsupportedError("its tensors are not dense float32, bfloat16 or float16 on one device")
    if tensors[0].device.type not in ("cuda", "cpu") or any(0 in shape_of(x) for x in nodes):
        raise UnsupportedError("it is empty, or on neither a CUDA device nor the CPU")
    return op


def _natural_layout(node: Node, op: Op, natural: dict[Node, Layout]) -> Layout | None:
    shape = shape_of(node)
    if op.anchors:
        rows = [axis for axis in op.free if shape[axis] != 1]
        return Layout(
            tuple(shape[axis] for axis in rows), tuple(rows.index(n) if n in rows else None for n in range(len(shape)))
        )
    for operand in op.operands:
        if layout := natural.get(operand.node):
            moved = {axis: row for axis, row in zip(operand.axes, layout.axes, strict=True) if row is not None}
            if None not in moved:
                return Layout(layout.rows, tuple(map(moved.get, range(len(shape)))))
    return None


def _misfit(node: Node, op: Op, layout: Layout) -> str:
    if any(row is not None and axis not in op.free for axis, row in enumerate(layout.axes)):
        return "it mixes the rows of the matmuls next to it"
    inner = [inner_shape(x.node, layout_of(x, layout)) for x in op.operands if not x.is_cache]
    is_static = all(isinstance(size, int) for shape in (inner_shape(node, layout), *inner) for size in shape)
    return "" if is_static else "a size within its rows changes between calls"
