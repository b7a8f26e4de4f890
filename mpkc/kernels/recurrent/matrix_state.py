"""A recurrence whose state is a matrix for each head, as in Gated DeltaNet and Mamba-2: its op and its stages."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from mpkc.ir import builder, ops
from mpkc.ir.formula import Formula
from mpkc.ir.graph import Graph, Value, make_value
from mpkc.ir.lowering import Fusion, lowers
from mpkc.ir.rows import BATCH_ROWS, Rows
from mpkc.ir.stages import THREADS, WARPS, Costs, ItemStage, Stage
from mpkc.ir.state import Declaration, StateAccess, StatePart
from mpkc.ir.storage import Access, BufferRef
from runtime_loader.weights.layout import ceil_div

CHUNK_ROWS = 16
"""The rows that the chunked form takes at once, and the grain of keys and values: the side of an `mma` tile."""
MAX_KEY_SIZE, MAX_VALUE_SIZE = 256, CHUNK_ROWS * WARPS


@dataclass(frozen=True)
class Recurrence(ops.TaskOp):
    """Each value head has a matrix S, which starts as zeros. Neighbouring heads share a query q and a key k.

    A position multiplies S by exp(log decay), adds rate (v - Sk) kᵀ to it, and gives Sq. Without `delta_rule`, it adds
    rate v kᵀ.
    """

    delta_rule: bool

    splits_first_axis = True

    def problem(self, value: Value) -> str | None:
        queries, keys, values, *scalars = (operand.shape for operand in value.inputs)
        if queries != keys or {len(keys), len(values)} != {2} or values[0] % keys[0] or {*scalars} != {values[:1]}:
            return "needs queries and keys of one shape, a whole number of values for each, and two numbers a value"
        if keys[1] % CHUNK_ROWS or values[1] % CHUNK_ROWS or keys[1] > MAX_KEY_SIZE or values[1] > MAX_VALUE_SIZE:
            return f"needs keys of up to {MAX_KEY_SIZE} and values of up to {MAX_VALUE_SIZE}, in steps of {CHUNK_ROWS}"
        return None

    def declare_state(self, value: Value, graph: Graph) -> list[Declaration]:
        key_size = value.inputs[1].shape[1]
        return [Declaration("recurrent", (*value.shape, key_size), "float32", 4 * value.size * key_size, value.layers)]


def recurrence(q: Value, k: Value, v: Value, log_decays: Value, rates: Value, *, delta_rule: bool) -> Value:
    return make_value(Recurrence(delta_rule), (q, k, v, log_decays, rates), v.shape)


@dataclass(frozen=True, kw_only=True)
class _OfHeads(Stage):
    key_heads: int
    key_size: int
    heads: int
    value_size: int
    delta_rule: bool

    def key_head_of(self, head: int) -> int:
        return head * self.key_heads // self.heads


@dataclass(frozen=True, kw_only=True)
class _WithValues(_OfHeads):
    """Its formulas have vectors of one element."""

    values: Formula
    log_decays: Formula
    rates: Formula


def _slot_values(key_size: int) -> int:
    return THREADS // (8 if key_size <= 128 else 16)


@dataclass(frozen=True, kw_only=True)
class UpdateState(_WithValues):
    """The recurrent form, for few rows. A unit is as many of a head's values as have their state in its ring slots."""

    queries: Formula
    keys: Formula
    state: StatePart
    output: BufferRef
    unit_slots: int

    header = "recurrent/update_state.cuh"
    waits_for_last_step = True

    @property
    def unit_values(self) -> int:
        return self.unit_slots * _slot_values(self.key_size)

    @property
    def units(self) -> int:
        return self.heads * ceil_div(self.value_size, self.unit_values)

    @property
    def max_units(self) -> int:
        return 1

    def locate(self, unit: int) -> tuple[int, range]:
        """Its head, and its values within that."""
        head, part = divmod(unit, self.units // self.heads)
        return head, range(part * self.unit_values, min((part + 1) * self.unit_values, self.value_size))

    def touches(self, first: int, count: int, variant: int) -> list[Access]:
        head, values = self.locate(first)
        start = head * self.value_size + values.start
        return [
            *(read for formula in (self.queries, self.keys) for read in formula.reads(self.key_head_of(head), 1)),
            *(read for formula in (self.log_decays, self.rates) for read in formula.reads(head, 1)),
            *self.values.reads(start, len(values)),
            Access(self.output, ((start, start + len(values)),), writes=True),
        ]

    def state_accesses(self, first: int, count: int, variant: int) -> list[StateAccess]:
        parts, own = (self.state,), range(first, first + 1)
        return [StateAccess(parts, own, "read_past", by_producer=True), StateAccess(parts, own, "write")]

    @property
    def scratch_bytes(self) -> int:
        return 4 * min(self.rows.count, BATCH_ROWS) * (2 * self.key_size + self.unit_values + 4)

    def streamed_bytes(self, first: int, count: int, position: int) -> int:
        return 4 * self.rows.count * len(self.locate(first)[1]) * self.key_size

    def work_seconds(self, costs: Costs) -> float:
        return ceil_div(self.units, costs.sms) * (costs.ATTEND_SECONDS + costs.sweep_seconds(self.keys, 32))

    def constants(self, movable_registers: bool = True) -> dict[str, object]:
        return super().constants(movable_registers) | {"unit_values": self.unit_values}


@dataclass(frozen=True, kw_only=True)
class _Chunked(ItemStage, _OfHeads):
    """For the spans that do not decode. The tasks take the items in turn."""

    records: BufferRef
    """What `PrepareChunks` leaves for `ScanChunks`. It runs on through the rows of its buffer."""


def _record_words(rows: Rows, key_heads: int, key_size: int, heads: int, value_size: int) -> int:
    """For each row. `Records` in chunks.cuh has the layout, and `Chunks` says why there are no more chunks."""
    chunk = CHUNK_ROWS * (key_heads * key_size + heads * (CHUNK_ROWS + 2 + value_size // 2))
    return ceil_div((rows.count // CHUNK_ROWS + 3 * rows.spans) * chunk, rows.count)


@dataclass(frozen=True, kw_only=True)
class PrepareChunks(_Chunked, _WithValues):
    """The part of the chunked form that needs no state. An item is one chunk for one key head, and takes a warp."""

    queries: BufferRef
    keys: BufferRef

    header = "recurrent/prepare_chunks.cuh"

    def touches(self, first: int, count: int, variant: int) -> list[Access]:
        return [
            *(Access(ref, ((0, self.key_heads * self.key_size),)) for ref in (self.queries, self.keys)),
            *(read for formula in (self.values, self.log_decays, self.rates) for read in formula.all_reads),
            Access(self.records, ((0, 1),), writes=True, scattered=True),
        ]


@dataclass(frozen=True, kw_only=True)
class ScanChunks(_Chunked):
    """Takes a state through a span's chunks, on the tensor cores. An item is one span for one head."""

    state: StatePart
    output: BufferRef

    header = "recurrent/scan_chunks.cuh"

    def items(self, task: int, spans: int) -> Iterator[tuple[int, int]]:
        """The span and the head of each of a task's items."""
        return (divmod(item, self.heads) for item in range(task, spans * self.heads, self.tasks))

    def touches(self, first: int, count: int, variant: int) -> list[Access]:
        written = Access(self.output, ((0, self.heads * self.value_size),), writes=True, scattered=True)
        return [Access(self.records, ((0, 1),), scattered=True), written]

    @property
    def streamed_buffers(self) -> tuple[BufferRef, ...]:
        return (self.records,)

    def state_accesses(self, first: int, count: int, variant: int) -> list[StateAccess]:
        return [StateAccess((self.state,), range(1), "read_past"), StateAccess((self.state,), range(1), "write")]

    def streamed_bytes(self, first: int, count: int, position: int) -> int:
        """If one span has all the rows."""
        return len([*self.items(first, 1)]) * self.rows.count * (4 * self.key_size + 2 * self.value_size)


@lowers(Recurrence)
def add_recurrence(fusion: Fusion, value: Value, op: Recurrence) -> None:
    queries, keys, *others = value.inputs
    sizes = dict(zip(("key_heads", "key_size", "heads", "value_size"), keys.shape + value.shape, strict=True))
    fields: dict[str, Any] = sizes | {"delta_rule": op.delta_rule}
    inputs: dict[str, Any] = {
        name: fusion.formula(builder.reshape(x, x.size, 1))
        for name, x in zip(("values", "log_decays", "rates"), others, strict=True)
    }
    rows = fusion.rows_of(value)
    if few_rows := rows.decoding if rows.kind == "prefill" else rows:
        own: dict[str, Any] = {"queries": fusion.formula(queries), "keys": fusion.formula(keys), "rows": few_rows}
        # Two tasks in a row on one SM would each wait for their inputs.
        own["unit_slots"] = 1 + (value.shape[0] * ceil_div(value.shape[1], _slot_values(keys.shape[1])) > fusion.sms)
    if rows.kind == "prefill":
        stored = {"queries": fusion.store_for_prompts(queries), "keys": fusion.store_for_prompts(keys)}
        chunked: dict[str, Any] = {"records": fusion.buffer(value, "chunks", _record_words(rows, **sizes))}
        chunked["tasks"] = min(fusion.sms, value.size)
        fusion.add(PrepareChunks, "prepare_chunks", value, **fields, **inputs, **stored, **chunked)
    fields |= {"state": op.parts[0], "output": fusion.write(value, "recurrence")}
    if few_rows:
        fusion.add(UpdateState, "recurrence", value, **fields, **inputs, **own)
    if rows.kind == "prefill":
        fusion.add(ScanChunks, "scan_chunks", value, **fields, **chunked)
