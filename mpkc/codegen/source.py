"""A schedule as CUDA source. Each constant of a stage becomes a member of a struct for its task template."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Protocol, runtime_checkable

import jinja2

from mpkc.codegen.bindings import Bindings, OwnBuffers, float_literal
from mpkc.codegen.formulas import emit_formula
from mpkc.ir import tables
from mpkc.ir.formula import Formula
from mpkc.ir.rows import BATCH_ROWS, PREFILL_BLOCK_ROWS
from mpkc.ir.schedule import CONTROL_BYTES, MAX_RING_SLOTS, Schedule
from mpkc.ir.stages import SLOT_BYTES, WARPS, Stage
from mpkc.ir.state import PAGE_TOKENS, layers_type
from mpkc.ir.storage import BufferRef, WeightRef
from runtime_loader.cuda.packing import pack_declarations
from runtime_loader.cuda.structs import kernel_structs

_GEOMETRY = {
    "kWarps": WARPS,
    "kSlotBytes": SLOT_BYTES,
    "kMaxSlots": MAX_RING_SLOTS,
    "kControlBytes": CONTROL_BYTES,
    "kBatchRows": BATCH_ROWS,
    "kPrefillRows": PREFILL_BLOCK_ROWS,
    "kPageTokens": PAGE_TOKENS,
}

_DRAFTER_RULES = "follows", "span_rows", "lead", "blank"


@runtime_checkable
class _HasDeviceType(Protocol):
    @property
    def device_type(self) -> str: ...


def entry_point_name(schedule: Schedule) -> str:
    return schedule.entry_point


def generate_source(schedules: Sequence[Schedule]) -> str:
    number_tables: dict[tuple[float, ...], str] = {}
    kernels, graph, drafting = dict[str, list[object]](), schedules[0].graph, schedules[0].linkage.drafting
    for schedule in schedules:
        kernels.setdefault(entry_point_name(schedule), []).append(_program(schedule, number_tables))
    structs = kernel_structs(len(schedules[0].lists), graph.ranks, graph.states, len(graph.arrays))
    encodings = [weight.encoding for weight in graph.weights]
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    return environment.from_string(Path(__file__).with_name("kernel.cu.j2").read_text(encoding="utf-8")).render(
        defines={
            "RANKS": graph.ranks,
            "ARRAYS": len(graph.arrays),
            "BULK_COPIES": schedules[0].features.bulk_copies,
            "CLUSTERS": any(schedule.cluster_sms > 1 for schedule in schedules),
            "MOVABLE_REGISTERS": schedules[0].features.movable_registers,
            "DRAFTER": drafting is not None,
            "DRAFTER_PART": next((n for n, programs in enumerate(kernels.values()) if len(programs) > 1), 0),
            **{f"DRAFTER_{name.upper()}": getattr(drafting, name, 0) for name in _DRAFTER_RULES},
        },
        structs=[struct.declaration for struct in structs] + pack_declarations(encodings),
        headers=sorted({stage.header for schedule in schedules for stage in schedule.graph.stages})
        + sorted({encoding.header for encoding in encodings}),
        geometry=" && ".join(f"{name} == {value}" for name, value in _GEOMETRY.items()),
        number_tables=[(name, ", ".join(map(float_literal, values))) for values, name in number_tables.items()],
        kernels=kernels,
    )


def _program(schedule: Schedule, number_tables: dict[tuple[float, ...], str]) -> dict[str, object]:
    bodies = groupby(enumerate(schedule.graph.stages), key=lambda pair: pair[1].layers)
    keys = [stage.shared_code or number for number, stage in enumerate(schedule.graph.stages)]
    stages = [
        {
            "template": type(stage).__name__,
            # Names come from checkpoints and users, and must not be able to end the comment.
            "comment": re.sub(r"[^A-Za-z0-9_+]", "_", stage.name),
            "members": "\n".join(_members(stage, Bindings(schedule, stage, number_tables))),
            "code": keys.index(key),
        }
        for stage, key in zip(schedule.graph.stages, keys, strict=True)
    ]
    return {
        "name": schedule.name,
        "kind": schedule.graph.rows.kind,
        "role": schedule.name if schedule.name != schedule.kernel else "model",
        "schedule": schedule,
        "stages": stages,
        "has_operand_ring": any(stage.streams_operand for stage in schedule.graph.stages),
        "bodies": [(layers_type(layers), [n for n, _ in numbered]) for layers, numbered in bodies if layers],
        "buffers": OwnBuffers.of(schedule),
        "symbol": tables.symbol(schedule.name),
        "lists": [", ".join(f"{{{a},{b},{c},{d}}}" for a, b, c, d in row) for row in tables.encode(schedule).tolist()],
    }


def _members(stage: Stage, bindings: Bindings) -> Iterator[str]:
    schedule = bindings.schedule
    constants = stage.constants(schedule.features.movable_registers)
    constants |= {"streams_inputs": bool(stage.streamed_buffers), "streams_operand": stage.streams_operand}
    constants["uses_wgmma"] = stage.uses_wgmma
    yield f"static constexpr Subset kSubset = Subset::k{bindings.subset.title()};"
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
            case Formula():
                operand = constants.get("operand")
                yield emit_formula(name, value, bindings, operand if isinstance(operand, Formula) else None)
            case _HasDeviceType():
                yield f"using {name} = {value.device_type};"
            case None:
                pass  # The task's template does without that member.
            case _:
                raise AssertionError(f"{field} of {stage.kind} has no C++ form: {value!r}")
