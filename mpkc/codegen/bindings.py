"""A schedule's buffers, weights and constants as the device code and the loader see them."""

from dataclasses import dataclass

from mpkc.ir.schedule import Schedule
from mpkc.ir.stages import Stage
from mpkc.ir.state import numbering_type
from mpkc.ir.storage import BufferRef, WeightRef


def float_literal(value: float) -> str:
    """Nine digits identify an FP32 number."""
    return f"{value:.8e}f"


class Bindings:
    """The C++ types through which one stage reaches them."""

    def __init__(self, schedule: Schedule, stage: Stage, number_tables: dict[tuple[float, ...], str]) -> None:
        self.schedule, self.number_tables = schedule, number_tables
        self.subset = stage.rows.subset

    def buffer(self, ref: BufferRef) -> str:
        graph, place = self.schedule.graph, self.schedule.memory.placements[ref.buffer]
        buffer = graph.buffers[ref.buffer]
        if buffer.role == "output":
            return self.array([(x.role, x.name) for x in graph.arrays].index(("output", buffer.name)))
        if ref.version in ("current", "next"):
            # More than two copies are one for each version.
            offset, mask = place.offset, place.copies - 1 if place.copies <= 2 else 0xFFFFFFFF
        else:
            offset, mask = self.schedule.address(ref, iteration=0), 0
        numbering = f", {numbering_type(place.layers)}" if place.layers else ""
        tagged = str(place.handoff == "tagged").lower()
        where = f"Place<{offset}, {place.copy_stride}, {int(ref.version == 'next')}, {mask:#x}{numbering}>"
        if buffer.layout == "operand":
            order = "" if buffer.ordered_for is None else f", {self.order(WeightRef(buffer.ordered_for))}"
            if buffer.rows.kind == "prefill":
                return f"PrefillOperand<{where}, {buffer.stored_rows}{order}>"
            return f"BatchOperand<{where}, {buffer.rows.count}, {buffer.row_words}, {tagged}{order}>"
        routing = f", Routing::k{buffer.routing.title()}, {buffer.size // graph.ranks}" if buffer.routing else ""
        plain = f"Buffer<{where}, {buffer.row_words}, {tagged}{routing}>"
        return f"AtOutputRows<{plain}>" if self.subset == "outputs" and buffer.rows == graph.rows else plain

    def array(self, number: int) -> str:
        return f"Elements<{number}, Type::k{self.schedule.graph.arrays[number].dtype.title()}>"

    def weight(self, reference: WeightRef, start: int = 0) -> str:
        weight, offset = self.schedule.graph.weights[reference.weight], self.schedule.weight_offsets[reference.weight]
        return f"Weight<{offset + start}, {weight.bytes if weight.copies > 1 else 0}, {numbering_type(weight.layers)}>"

    def order(self, reference: WeightRef) -> str:
        weight = self.schedule.graph.weights[reference.weight]
        return f"ColumnOrder<{self.weight(reference, weight.order_offset)}>" if weight.encoding.reordered else "InOrder"

    def number_table(self, values: tuple[float, ...]) -> str:
        return self.number_tables.setdefault(values, f"numbers{len(self.number_tables)}")


@dataclass(frozen=True)
class OwnBuffers:
    """The arena and the counters of an entry point: their sizes, and who makes them zero for a launch."""

    sizes: dict[str, int]
    cleared_by_host: tuple[str, ...] = ()
    arena_half: int = 0
    counters_half: int = 0
    """In words, where the kernel does the clearing, as `device/halves.cuh` explains."""

    @staticmethod
    def of(schedule: Schedule) -> "OwnBuffers":
        arena, counters = 4 * schedule.memory.arena_words, schedule.counter_bytes
        has_tags = any(place.handoff == "tagged" for place in schedule.memory.placements)
        if not schedule.graph.arrays:
            return OwnBuffers({"arena": arena, "counters": counters}, ("arena",) * has_tags + ("counters",))
        sizes = {"arena": arena * (1 + has_tags), "counters": 2 * counters + 4 * len(schedule.lists)}
        return OwnBuffers(sizes, arena_half=arena // 4 * has_tags, counters_half=counters // 4)
