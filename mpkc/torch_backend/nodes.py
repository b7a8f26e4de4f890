"""What the backend asks of an FX node, and how it describes one that it can take."""

import operator
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.multiprocessing.reductions import StorageWeakRef

from mpkc.ir.graph import Value

Size = Any
"""An int, or a sympy expression for a size that Dynamo has left open."""
Axes = tuple[int | None, ...]

_IN_PLACE = ("add_", "sub_", "mul_", "div_", "relu_", "silu_", "sigmoid_", "tanh_", "masked_fill_")
_OUT_OF_PLACE = "mpkc_out_of_place"


class UnsupportedError(Exception):
    """Its message completes "It stays in PyTorch, as ..."."""


@dataclass(frozen=True)
class Layout:
    """Which axes of a tensor are rows of a kernel. An axis of size 1 never is."""

    rows: tuple[Size, ...]
    axes: Axes
    """For each axis of the tensor: which of `rows` it is, or None if it lies within a row."""

    @property
    def inner(self) -> list[int]:
        return [axis for axis, row in enumerate(self.axes) if row is None]


@dataclass(frozen=True)
class Operand:
    node: Node
    axes: Axes
    """For each axis of the operand: the axis of the result that runs along it."""
    is_cache: bool = False
    """A cache's last three axes are [heads, length, size], and it has to be in memory when the kernel starts."""


@dataclass(frozen=True)
class Op:
    operands: Sequence[Operand]
    free: Sequence[int]
    """The axes of the result along which the op does the same again and again, so that they may be rows."""
    build: Callable[..., Value]
    """Builds the op from the graph, the result's layout, and then the values of the operands and of the matrix."""
    anchors: bool = False
    """Whether the op is worth a kernel. All its free axes must then be rows."""
    is_sequence: bool = False
    """Whether the op makes the last axis of the rows a sequence."""
    matrix: Node | None = None
    absorbed: Sequence[Node] = ()
    """The nodes between the op and its operands."""


def name_of(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def is_aten(node: object, *names: str) -> bool:
    return isinstance(node, Node) and getattr(node.target, "namespace", "") == "aten" and name_of(node) in names


def arguments(node: Node) -> dict[str, Any]:
    """A node's arguments under the names in its schema, defaults included."""
    schema = node.target._schema.arguments
    args = {each.name: each.default_value for each in schema} | dict(node.kwargs)
    return args | {each.name: value for each, value in zip(schema, node.args, strict=False)}


def tensor_of(node: object) -> Any:
    value = node.meta.get("val") if isinstance(node, Node) else None
    return value if isinstance(value, torch.Tensor) else None


def shape_of(node: Node) -> tuple[Size, ...]:
    sizes = (size.node.expr if isinstance(size, torch.SymInt) else size for size in tensor_of(node).shape)
    return tuple(int(size) if getattr(size, "is_number", True) else size for size in sizes)


def inner_shape(node: Node, layout: Layout) -> tuple[Size, ...]:
    return tuple(shape_of(node)[axis] for axis in layout.inner) or (1,)


def base_of(node: Node) -> Node | None:
    """The tensor of which the node is a view, if it is one."""
    source = node.args[0] if node.op == "call_function" and node.args else None
    if node.target is operator.getitem and isinstance(source, Node) and source.op == "call_function":
        source = source.args[0]
    tensors = tensor_of(node), tensor_of(source)
    if any(tensor is None for tensor in tensors) or _writes(node) or _OUT_OF_PLACE in node.meta:
        return None
    return source if len({StorageWeakRef(tensor.untyped_storage()) for tensor in tensors}) == 1 else None


def with_inputs(node: Node, known: Container[Node] = ()) -> list[Node]:
    """The node and all that it is computed from, each after its inputs. The walk ends at those that are `known`."""
    order: dict[Node, None] = {}
    stack = [] if node in known else [node]
    while stack:
        if pending := [x for x in stack[-1].all_input_nodes if x not in known and x not in order]:
            stack += reversed(pending)
        else:
            order[stack.pop()] = None
    return list(order)


def _writes(node: Node) -> bool:
    return bool(getattr(getattr(node.target, "_schema", None), "is_mutable", False))


def is_barrier(node: Node) -> bool:
    """Whether nothing may move across the node."""
    if node.op != "call_function" or getattr(node.target, "__module__", "") == "_operator":
        return False
    if isinstance(node.meta.get("val"), torch.SymInt | torch.SymBool | torch.SymFloat | int):
        return False
    return getattr(node.target, "namespace", "") != "aten" or _writes(node) or _is_random(node)


def drop_unseen_writes(graph: torch.fx.Graph) -> None:
    """Turns `x += y` into `x + y` where nothing can see the old `x` afterwards, which removes a barrier."""
    for node in graph.nodes:
        if not is_aten(node, *_IN_PLACE) or not isinstance(written := node.args[0], Node):
            continue
        is_own = is_aten(written, name_of(written)) and not base_of(written) and not is_barrier(written)
        others = [user for user in written.users if user is not node]
        is_last = all(
            user < node and tensor_of(user) is not None and not base_of(user) and not is_barrier(user)
            for user in others
        )
        types = {tensor.dtype for tensor in map(tensor_of, node.all_input_nodes) if tensor is not None} - {torch.bool}
        if is_own and is_last and len(types) == 1:
            node.target = getattr(getattr(torch.ops.aten, name_of(node)[:-1]), node.target._overloadname)
            node.meta[_OUT_OF_PLACE] = True


def _is_random(node: Node) -> bool:
    """Dropout and attention carry the tag whether they drop anything or not."""
    drops = arguments(node).get("train", True) and arguments(node).get("dropout_p", 1) > 0
    return torch.Tag.nondeterministic_seeded in node.target.tags and bool(drops)
