"""Keeps track of where fusion has put each value and each weight."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

from mpkc.ir import ops
from mpkc.ir.graph import Graph, Loop, Value
from mpkc.ir.rows import Rows
from mpkc.ir.storage import Buffer, BufferRef, PackedWeight, WeightRef
from runtime_loader.weights.layout import STRIP_COLUMNS


class Places:
    def __init__(self, graph: Graph, results: Mapping[Value, Value]) -> None:
        """`results` has the value that the stage of each matmul, or of each sum of parts, stores."""
        self._graph = graph
        self.on_outputs = _needed_for_outputs_only(graph, results)
        self.buffers: list[Buffer] = []
        self.written: dict[Value, BufferRef] = {}
        self.reserved: dict[Value, BufferRef] = {}
        """Values whose place is fixed before a stage writes them: outputs, and the versions of carried buffers."""

        self.ordered_for: dict[Value, int] = {}
        """Copies that fusion has made as the operand of a weight with a reordered encoding."""

        # Straight segments and loops alternate, so the segment before a loop is where its invariants go.
        self.iterations = [1]
        self.straight_segment = 0
        self._loop_segments: dict[Loop, int] = {}
        for value in graph.values:
            if isinstance(value.op, ops.Final):
                self._open_loop(value)
        for name, value in () if graph.has_token_loop else graph.outputs.items():
            self.reserved[value] = self.add(Buffer(name, value.size, len(self.iterations) - 1, graph.rows, "output"))

        self._packed = {
            value: _packed(value, value in results and results[value].size < value.size)
            for value in graph.values
            if ops.weights_of(value.op)
        }
        # Sorted, so that every entry point finds the one copy of the weights in the same place.
        resident = [replace(weight, compressed=False) for weight in graph.resident.weights]
        own = sorted(set(self._packed.values()).difference(resident), key=repr)
        self.weights = [*graph.resident.weights, *own]
        self._references = {weight: WeightRef(n) for n, weight in enumerate([*resident, *own])}

        # The values that something other than a matmul reads, directly or through reshapes.
        self._read_as_rows: set[Value] = set()
        for user in reversed(graph.values):
            is_matmul = isinstance(user.op, ops.MatMul) and not needs_own_operand(user.op)
            if not is_matmul and (user in self._read_as_rows or not isinstance(user.op, ops.Reshape)):
                self._read_as_rows.update(user.inputs)
            if user in self.on_outputs:
                self._read_as_rows.update(x for x in user.inputs if x not in self.on_outputs)

    def pack(self, value: Value) -> WeightRef:
        return self._references[self._packed[value]]

    def array(self, op: ops.Input) -> int:
        return [array.name for array in self._graph.arrays].index(op.name)

    def segment(self, value: Value) -> int:
        return self._loop_segments[value.loop] if value.loop else self.straight_segment

    def rows_of(self, value: Value) -> Rows:
        return self._graph.rows.outputs if value in self.on_outputs else self._graph.rows

    def add(self, buffer: Buffer) -> BufferRef:
        self.buffers.append(buffer)
        return BufferRef(len(self.buffers) - 1, "current" if buffer.segment % 2 else "first")

    def write(self, value: Value, name: str) -> BufferRef:
        """Where the stage that is being added stores `value`."""
        ref = self.written[value] = self.reserved.get(value) or self.add(self._buffer_for(value, name))
        return ref

    def as_rows(self, value: Value) -> Value:
        """Notes that a value which fusion has made is not for a matmul."""
        self._read_as_rows.add(value)
        return value

    def is_operand(self, value: Value) -> bool:
        """Whether a stage can store `value` in the form that a matmul of many rows reads, and in no other."""
        if ref := self.written.get(value):
            return self.buffers[ref.buffer].layout == "operand"
        fixed = value in self.reserved or isinstance(value.op, ops.Carried | ops.Final | ops.Exchange | ops.Route)
        return self._graph.rows.kind != "single" and not fixed and value not in self._read_as_rows

    def _buffer_for(self, value: Value, name: str) -> Buffer:
        where = self.segment(value), self.rows_of(value)
        # Whatever computes the input of an exchange sends it, so that it leaves as soon as it is known.
        for user in self._graph.users.get(value, []):
            if isinstance(user.op, ops.Exchange):
                return Buffer(name, user.size, *where, routing=user.op.routing)
        if isinstance(value.op, ops.Route):
            return Buffer(name, value.size, *where, "kept")  # For the host to read after the step.
        layout: Literal["rows", "operand"] = "operand" if self.is_operand(value) else "rows"
        return Buffer(name, value.size, *where, layout=layout, ordered_for=self.ordered_for.get(value))

    def _open_loop(self, final: Value) -> None:
        segment = len(self.iterations)
        buffer = self.add(Buffer("carried", final.size, segment, self._graph.rows, "carried")).buffer
        for carried, result in zip(final.inputs[::2], final.inputs[1::2], strict=True):
            assert carried.loop is not None
            self._loop_segments[carried.loop], iterations = segment, carried.loop.iterations
            self.reserved |= {carried.inputs[0]: BufferRef(buffer, "first"), result: BufferRef(buffer, "next")}
            self.written |= {carried: BufferRef(buffer, "current"), final: BufferRef(buffer, "last")}
        self.iterations += [iterations, 1]


def needs_own_operand(op: ops.MatMul) -> bool:
    """Whether many rows need a copy of its vector: in another order, or with each head padded to whole strips."""
    weight = op.weights[0]
    return weight.encoding.reordered or (op.heads > 1 and weight.shape[1] % STRIP_COLUMNS > 0)


def _packed(value: Value, interleaved: bool) -> PackedWeight:
    parts = ops.weights_of(value.op)
    layers = value.layers if parts[0].per_iteration else (0,)
    return PackedWeight(parts, "vector" if isinstance(value.op, ops.Parameter) else "tiles", layers, interleaved)


def _needed_for_outputs_only(graph: Graph, results: Mapping[Value, Value]) -> set[Value]:
    """The values that lead to no state and no loop, such as the head's. A prefill computes them for few of its rows."""
    if not graph.has_token_loop or graph.rows.outputs == graph.rows:
        return set()
    pending = [x for x in graph.values if isinstance(x.op, ops.StatefulOp | ops.Attention | ops.Final)]
    others = set(graph.values)
    while pending:
        if (value := pending.pop()) in others:
            others.remove(value)
            # One stage computes a matmul and its result, and experts work on the rows that were sorted for them.
            pending += [*value.inputs, results.get(value, value)]
            pending += graph.users[value] if isinstance(value.op, ops.Route) else []
    return others
