"""Where things lie: states in their pools, buffers in the arena, and the ring in shared memory."""

from dataclasses import replace

from mpkc.ir import ops
from mpkc.ir.graph import Graph, Value
from mpkc.ir.schedule import MAX_RING_SLOTS, Placement, Schedule
from mpkc.ir.stages import SLOT_BYTES
from mpkc.ir.state import Declaration, Layers, StatePart
from mpkc.ir.verify_schedule import ScheduleError, verify_schedule
from mpkc.targets.target import Target
from runtime_loader.errors import MpkcError
from runtime_loader.weights.layout import round_up

_MAX_ARENA_WORDS = 2**32


def place_states(graph: Graph, target: Target) -> Graph:
    """Gives each op's state its place in a pool. It comes before any rewrite, so that all entry points agree."""
    last_parts: dict[tuple[str, int], StatePart] = {}

    def place(declared: Declaration) -> StatePart:
        last = last_parts.get(pool := (declared.kind, declared.window))
        part = StatePart(declared, last.state, last.end) if last else StatePart(declared, len(last_parts), 0)
        last_parts[pool] = part
        return part

    def rule(original: Value, value: Value) -> Value:
        if not isinstance(op := value.op, ops.StatefulOp):
            return value
        return replace(value, op=replace(op, parts=tuple(map(place, op.declare_state(original, graph)))))

    return graph.rewrite(rule)


def lay_out_memory(schedule: Schedule, target: Target) -> Schedule:
    """Returns the smaller of two layouts that the verifier proves."""
    schedule = _size_ring(schedule, target)
    try:
        placed = _place_buffers(schedule, reuse=True)
        verify_schedule(placed, target.shared_bytes)
    except ScheduleError:
        placed = _place_buffers(schedule, reuse=False)
        verify_schedule(placed, target.shared_bytes)
    return placed


def _place_buffers(schedule: Schedule, reuse: bool) -> Schedule:
    """With `reuse`, iterations share a counted buffer's memory. Tags never allow that: they order nothing else."""
    graph = schedule.graph
    placements: list[Placement] = []
    words = 0
    # One row's buffers are too small to be worth counting off a body's iterations at run time.
    bodies = graph.layers_of_buffers() if graph.rows.kind != "single" else {}
    for number, (buffer, place) in enumerate(zip(graph.buffers, schedule.memory.placements, strict=True)):
        layers: Layers = ()
        copies = versions = buffer.versions(graph.iterations[buffer.segment])
        if reuse and place.handoff in ("counted", "collective") and buffer.role != "kept":
            copies = min(versions, 2 if buffer.role == "carried" else 1)
        elif versions > 1 and (layers := bodies.get(number, ())):
            copies = len(layers)
        placements.append(Placement(place.handoff, words, copies, buffer.words, layers))
        words += buffer.words * copies
    if words >= _MAX_ARENA_WORDS:
        raise MpkcError(
            f"The activations of a {graph.rows.kind} step take {4 * words:,} bytes, and the limit is 16 GiB."
        )
    return replace(schedule, memory=replace(schedule.memory, placements=tuple(placements), arena_words=words))


def _size_ring(schedule: Schedule, target: Target) -> Schedule:
    """The ring gets all the shared memory that the tasks leave over."""
    stages = schedule.graph.stages
    widest = max(stages, key=lambda stage: stage.scratch_bytes)
    slot_bytes = max(stage.slot_bytes for stage in stages)
    memory = replace(schedule.memory, scratch_bytes=round_up(max(1, widest.scratch_bytes), 128), slot_bytes=slot_bytes)
    beside_ring = replace(schedule, memory=memory).shared_bytes
    # The operand ring's slots take barriers too.
    most = MAX_RING_SLOTS - memory.scratch_bytes // SLOT_BYTES * any(stage.streams_operand for stage in stages)
    slots = min(most, target.plan.ring_slots or most, (target.shared_bytes - beside_ring) // slot_bytes)
    fewest = max(stage.fewest_ring_slots for stage in stages)
    slots = max(slots, min(fewest, (target.shared_bytes - beside_ring) // slot_bytes))
    if slots < fewest:
        raise MpkcError(
            f"{widest.name!r} needs {beside_ring + fewest * slot_bytes:,} bytes of shared memory and "
            f"--target {target.name} has {target.shared_bytes:,}: its input is too wide for this GPU"
        )
    limits = (*target.copies_in_flight, *target.copies_in_flight[-1:] * slots)[:slots]
    return replace(schedule, memory=replace(memory, ring_slots=slots, copies_in_flight=limits))
