"""A schedule as CUDA source. Each constant of a stage becomes a member of a struct for its task template."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import jinja2

from mpkc.codegen.bindings import Bindings, float_literal
from mpkc.codegen.formulas import emit_formula
from mpkc.codegen.own_buffers import OwnBuffers
from mpkc.ir import tables
from mpkc.ir.formula import Formula
from mpkc.ir.ops import Window
from mpkc.ir.rows import BATCH_ROWS, PREFILL_BLOCK_ROWS
from mpkc.ir.schedule import CONTROL_BYTES, MAX_RING_SLOTS, Schedule
from mpkc.ir.stages import PAGE_TOKENS, SLOT_BYTES, WARPS, Stage
from mpkc.ir.storage import BufferRef, WeightRef
from mpkc.kernels.attention.tasks import Cache, CallerCache
from mpkc.kernels.matmul.tasks import Matmul, SingleMatmulBase
from runtime_loader.cuda.packing import pack_declarations
from runtime_loader.weights.layout import Encoding

_GEOMETRY = {
    "kWarps": WARPS,
    "kSlotBytes": SLOT_BYTES,
    "kMaxSlots": MAX_RING_SLOTS,
    "kControlBytes": CONTROL_BYTES,
    "kBatchRows": BATCH_ROWS,
    "kPrefillRows": PREFILL_BLOCK_ROWS,
    "kPageTokens": PAGE_TOKENS,
}


def entry_point_name(schedule: Schedule) -> str:
    return f"mpkc_{schedule.graph.rows.kind}"


def generate_source(schedules: Sequence[Schedule]) -> str:
    number_tables: dict[tuple[float, ...], str] = {}
    entries = [_entry_point(Bindings(schedule, number_tables)) for schedule in schedules]
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    return environment.from_string(Path(__file__).with_name("kernel.cu.j2").read_text(encoding="utf-8")).render(
        defines={
            "RANKS": schedules[0].graph.ranks,
            "ARRAYS": len(schedules[0].graph.arrays),
            "BULK_COPIES": schedules[0].features.bulk_copies,
            "MOVABLE_REGISTERS": schedules[0].features.movable_registers,
        },
        structs=pack_declarations(weight.encoding for weight in schedules[0].graph.weights),
        headers=sorted({stage.header for schedule in schedules for stage in schedule.graph.stages})
        + sorted({weight.encoding.header for weight in schedules[0].graph.weights}),
        geometry=" && ".join(f"{name} == {value}" for name, value in _GEOMETRY.items()),
        number_tables=[(name, ", ".join(map(float_literal, values))) for values, name in number_tables.items()],
        entries=entries,
    )


def _entry_point(bindings: Bindings) -> dict[str, object]:
    schedule = bindings.schedule
    stages = [
        {
            "template": type(stage).__name__,
            # Names come from checkpoints and users, and must not be able to end the comment.
            "comment": re.sub(r"[^A-Za-z0-9_+]", "_", stage.name),
            "streams_inputs": bool(stage.streamed_buffers),
            "members": "\n".join(_members(stage, bindings)),
        }
        for stage in schedule.graph.stages
    ]
    return {
        "name": entry_point_name(schedule),
        "kind": schedule.graph.rows.kind,
        "schedule": schedule,
        "stages": stages,
        "buffers": OwnBuffers.of(schedule),
        "symbol": tables.symbol(schedule.graph.rows.kind),
        "lists": [", ".join(f"{{{a},{b},{c},{d}}}" for a, b, c, d in row) for row in tables.encode(schedule).tolist()],
    }


def _members(stage: Stage, bindings: Bindings) -> Iterator[str]:
    constants = stage.constants()
    if isinstance(stage, SingleMatmulBase):
        constants["held_strips"] = stage.held_strips(bindings.schedule.features.movable_registers)
    for field, value in constants.items():
        name = field.title().replace("_", "")
        match value:
            case bool():
                yield f"static constexpr bool k{name} = {str(value).lower()};"
            case int():
                yield f"static constexpr u32 k{name} = {value};"
            case float():
                yield f"static constexpr float k{name} = {float_literal(value)};"
            case BufferRef():
                yield f"using {name} = {bindings.buffer(value)};"
            case WeightRef():
                yield f"using {name} = {bindings.weight(value)};"
                yield f"using {name}Order = {bindings.order(value)};"
            case Encoding():
                yield f"using {name} = {value.device_type};"
            case Cache(_, heads, head_size, CallerCache(keys, values, length)):
                yield f"using {name} = GivenCache<{keys}, {values}, {length}, {heads}, {head_size}>;"
            case Cache(offset, heads, head_size):
                yield f"using {name} = ::Cache<{offset}, {heads}, {head_size}>;"
            case Window(size, exceptions):
                bits = sum(1 << iteration for iteration in exceptions)
                masks = (f"{bits >> start & 2**64 - 1:#x}" for start in range(0, bits.bit_length(), 64))
                yield f"using {name} = ::Window<{', '.join([str(size), *masks])}>;"
            case Formula():
                yield emit_formula(name, value, bindings, stage.operand if isinstance(stage, Matmul) else None)
