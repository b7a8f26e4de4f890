"""One run of nodes as a `Graph`, and the tensors of a call as its arrays."""

import logging
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch.fx import Node

from mpkc.graph import Graph
from mpkc.graph.torch_report import tally
from mpkc.ir.graph import Value
from mpkc.ir.rows import BATCH_ROWS, PREFILL_BLOCK_ROWS
from mpkc.torch_backend.nodes import Layout, Op, base_of, inner_shape, name_of, shape_of, tensor_of
from mpkc.torch_backend.placement import layout_of
from runtime_loader.functions import Function
from runtime_loader.functions.arrays import describe
from runtime_loader.functions.launches import has_usable_layout

logger = logging.getLogger("mpkc")

_ROW_COUNTS = (1, 2, 4, 8, BATCH_ROWS, PREFILL_BLOCK_ROWS, 8 * PREFILL_BLOCK_ROWS)
"""A kernel is built for the first of these counts that holds a call's rows."""


@dataclass(frozen=True)
class Options:
    target: str | os.PathLike[str] | None = None
    sms: int | None = None
    superoptimize: bool = False


@dataclass(frozen=True)
class _Input:
    node: Node
    layout: Layout
    is_cache: bool

    @property
    def shape(self) -> tuple[int | None, ...]:
        if self.is_cache:
            return tuple(size if isinstance(size, int) else None for size in shape_of(self.node)[-3:])
        return inner_shape(self.node, self.layout)

    def array(self, tensor: torch.Tensor) -> torch.Tensor:
        """A view with the rows first."""
        sizes = dict(zip(self.layout.axes, tensor.shape, strict=True))
        rows = [sizes.get(row, 1) for row in range(len(self.layout.rows))]
        own = tensor.shape[-3:] if self.is_cache else self.shape
        array = tensor.permute(_rows_first(self.layout)).reshape(*rows, *own)
        return array.to(torch.bfloat16) if self.is_cache else array


class Kernel:
    """Dynamo shares a graph among equal modules, so this keeps a loaded function for each set of weights."""

    def __init__(self, members: Mapping[Node, tuple[Op, Layout]], outputs: Sequence[Node], options: Options) -> None:
        self._members, self._outputs, self._options = members, outputs, options
        inputs = (
            _Input(x.node, layout_of(x, layout), x.is_cache)
            for op, layout in members.values()
            for x in op.operands
            if x.node not in members
        )
        self._inputs = list(dict.fromkeys(inputs))
        self._matrices = list(dict.fromkeys(_matrix(node, op) for node, (op, _) in members.items() if op.matrix))
        self._functions: dict[tuple[int, ...], tuple[object, Function]] = {}
        self.sources = [each.node for each in self._inputs] + [node for node, _ in self._matrices]
        self.call: Callable[..., list[torch.Tensor]] = lambda *tensors: self._call(tensors)
        self.call.__name__ = "mpkc_kernel"  # FX names the call in the code that it generates.

    def __str__(self) -> str:
        operands = [node for node, _ in self._matrices] + [each.node for each in self._inputs if each.is_cache]
        rounds = any(tensor_of(node).dtype != torch.bfloat16 for node in operands)
        names = tally([name_of(node) for node in self._members if not base_of(node)])
        return names + ". It rounds matrices, keys and values to bfloat16" * rounds

    def _call(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        arrays = [each.array(tensor) for each, tensor in zip(self._inputs, tensors, strict=False)]
        rows = torch.broadcast_shapes(
            *(x.shape[: -len(each.shape)] for each, x in zip(self._inputs, arrays, strict=True))
        )
        function = self._function(prod(rows), tensors[len(arrays) :], arrays[0].device)
        pairs = zip(function.kernel.arrays, arrays, strict=False)
        results = function(
            *(
                x if has_usable_layout(spec, describe(x)) else x.clone(memory_format=torch.contiguous_format)
                for spec, x in pairs
            )
        )
        arrays = list(results.values()) if isinstance(results, dict) else [results]
        return [_as_tensor(x, node, self._members[node][1]) for x, node in zip(arrays, self._outputs, strict=True)]

    def _function(self, rows: int, matrices: Sequence[torch.Tensor], device: torch.device) -> Function:
        rows = next((count for count in _ROW_COUNTS if count >= rows), _ROW_COUNTS[-1])
        key = rows, *(matrix.data_ptr() for matrix in matrices)
        stamp = [(x.stride(), x.is_inference() or x._version) for x in matrices]
        if key not in self._functions:
            # Freed memory may come to hold other weights.
            for matrix in matrices:
                weakref.finalize(matrix.untyped_storage(), self._functions.pop, key, None).atexit = False
        if key not in self._functions or self._functions[key][0] != stamp:
            self._functions.pop(key, None)
            if device.type == "cpu":
                logger.warning("The tensors are on the CPU, so the emulator runs the kernel. It is much slower.")
            graph = self._graph(rows, matrices)
            graph = graph.superoptimize(timed=device.type == "cuda") if self._options.superoptimize else graph
            self._functions[key] = (
                stamp,
                graph.compile(device=device.type, gpu=device.index if device.type == "cuda" else None),
            )
        return self._functions[key][1]

    def _graph(self, rows: int, matrices: Sequence[torch.Tensor]) -> Graph:
        g = Graph(rows, target=self._options.target, sms=self._options.sms)
        inputs = {
            each: g.input(f"x{n}", each.shape, "bfloat16" if each.is_cache else tensor_of(each.node).dtype)
            for n, each in enumerate(self._inputs)
        }
        weights = {
            matrix: g.weight(f"w{n}", tensor.T if matrix[1] else tensor)
            for n, (matrix, tensor) in enumerate(zip(self._matrices, matrices, strict=True))
        }
        values: dict[Node, Value] = {}
        for node, (op, layout) in self._members.items():
            operands = [
                values.get(x.node) or inputs[_Input(x.node, layout_of(x, layout), x.is_cache)] for x in op.operands
            ]
            operands += [weights[_matrix(node, op)]] if op.matrix else []
            values[node] = g.reshape(op.build(g, layout, *operands), *inner_shape(node, layout))
        for n, node in enumerate(self._outputs):
            g.output(f"y{n}", values[node], tensor_of(node).dtype)
        return g


def _matrix(node: Node, op: Op) -> tuple[Node, bool]:
    """A matmul's matrix, and whether that is [inputs, outputs]."""
    return op.matrix, name_of(node) != "linear"


def _rows_first(layout: Layout) -> list[int]:
    return [layout.axes.index(row) for row in range(len(layout.rows)) if row in layout.axes] + layout.inner


def _as_tensor(array: torch.Tensor, node: Node, layout: Layout) -> torch.Tensor:
    """A kernel's output, with its axes in memory as PyTorch would have ordered them. A later view may rely on that."""
    own = array[tuple(slice(None) if row in layout.axes else 0 for row in range(len(layout.rows)))]
    order, strides = _rows_first(layout), [_hint(stride) for stride in tensor_of(node).stride()]
    tensor = (own if layout.inner else own[..., 0]).permute(_inverse(order))
    in_memory = sorted(range(len(order)), key=lambda axis: -strides[axis])
    return tensor.permute(in_memory).contiguous().permute(_inverse(in_memory))


def _inverse(order: list[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def _hint(size: Any) -> int:
    return int(size.node.hint if isinstance(size, torch.SymInt) else size)
