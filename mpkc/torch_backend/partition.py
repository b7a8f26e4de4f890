"""Cuts a graph into kernels, in its own order.

A kernel stays open as long as it can. What PyTorch has to compute from its results waits until it is closed. A kernel
is closed at a side effect, or when its next node needs something that is waiting.
"""

import operator
from collections import Counter

import torch
from torch.fx import Node

from mpkc.graph.torch_report import Report
from mpkc.torch_backend.kernel import Kernel, Options
from mpkc.torch_backend.nodes import Layout, Op, base_of, is_barrier, name_of, shape_of, tensor_of, with_inputs
from mpkc.torch_backend.placement import ALONE, Placement, layout_of

_MOST_ANCHORS, _MOST_NODES = 16, 400
"""A kernel has code for each of its stages, and takes longer to compile with each."""
_MOST_ARRAYS = 60


def partition(
    module: torch.fx.GraphModule, placement: Placement, options: Options, report: Report
) -> torch.fx.GraphModule:
    cutter = _Cutter(placement, options, report)
    for node in module.graph.nodes:
        if node in placement.needed or node.op == "placeholder":
            cutter.add(node)
    return torch.fx.GraphModule(module, cutter.graph)


class _Cutter:
    def __init__(self, placement: Placement, options: Options, report: Report) -> None:
        self._placement, self._options, self._report = placement, options, report
        self.graph, self._copies = torch.fx.Graph(), dict[Node, Node]()
        self._open: dict[Node, tuple[Op, Layout]] = {}
        self._waiting: list[Node] = []
        """PyTorch's nodes that need the open kernel. A view is among them even if the kernel has it too."""
        self._later_uses = Counter(source for node in placement.needed for source in self._sources(node))
        """For each node: how often the nodes that are still to be added read it."""

    def add(self, node: Node) -> None:
        taken = self._placement.taken.get(node)
        if node.op == "output" or is_barrier(node) or (taken and not base_of(node) and not self._may_join(*taken)):
            self._close()
        self._later_uses.subtract(self._sources(node))
        if taken and not base_of(node):
            self._open[node] = taken
        elif all(source in self._copies for source in node.all_input_nodes):
            self._copy(node)
        else:
            self._waiting.append(node)
            if taken and self._may_join(*taken):
                self._open[node] = taken

    def _may_join(self, op: Op, layout: Layout) -> bool:
        members = [*self._open.values(), (op, layout)]
        caches = ([x.node for x in each.operands if x.is_cache] for each, _ in members)
        lengths = {shape_of(keys)[-2] for keys, *_ in filter(None, caches)}
        return (
            all(
                x.node in self._copies
                or (x.node in self._open and not x.is_cache and self._open[x.node][1] == layout_of(x, layout))
                for x in op.operands
            )
            and layout.rows == members[0][1].rows
            and sum(not isinstance(length, int) for length in lengths) <= 1
            and not (lengths and any(each.is_sequence for each, _ in members))
            and sum(each.anchors for each, _ in members) <= _MOST_ANCHORS
            and len(members) <= _MOST_NODES
            and len({x.node for each, _ in members for x in each.operands} - self._open.keys()) <= _MOST_ARRAYS
        )

    def _close(self) -> None:
        members, waiting, self._open, self._waiting = self._open, self._waiting, {}, []
        wanted = {node for node in (*members, *waiting) if self._later_uses[node]}
        for node in reversed(waiting):
            wanted.update(node.all_input_nodes if node in wanted else ())
        outputs = [node for node in members if node in wanted and not base_of(node)]
        if outputs and any(op.anchors for op, _ in members.values()):
            kernel = Kernel(members, outputs, self._options)
            self._report.kernels.append(str(kernel))
            results = self.graph.call_function(kernel.call, tuple(self._copies[node] for node in kernel.sources))
            self._copies |= {
                node: self.graph.call_function(operator.getitem, (results, n)) for n, node in enumerate(outputs)
            }
        for node in (node for node in (*outputs, *waiting) if node in wanted):
            self._copy(node)

    def _sources(self, node: Node) -> list[Node]:
        if node not in self._placement.taken or base_of(node):
            return list(node.all_input_nodes)
        return [operand.node for operand in self._placement.taken[node][0].operands]

    def _copy(self, node: Node) -> None:
        """Leaves a node to PyTorch, with all that it needs and that no kernel has stored."""
        for each in with_inputs(node, self._copies):
            self._copies[each] = self.graph.node_copy(each, self._copies.__getitem__)
            if each.op == "call_function" and tensor_of(each) is not None and not base_of(each):
                self._report.leave(name_of(each), self._placement.reasons.get(each, ALONE))
