"""Where things lie: states in their pools, buffers in the arena, and the ring in shared memory."""

from collections.abc import Sequence
from dataclasses import replace

from mpkc.ir import ops
from mpkc.ir.graph import Graph, Value
from mpkc.ir.schedule import MAX_RING_SLOTS, MemoryLayout, Placement, Schedule
from mpkc.ir.stages import SLOT_BYTES
from mpkc.ir.state import Declaration, Layers, StatePart
from mpkc.ir.verify_schedule import ScheduleError, verify_schedule
from mpkc.targets.target import Target
from runtime_loader.errors import MpkcError
from runtime_loader.weights.layout import ceil_div, round_up

_MAX_ARENA_WORDS = 2**32


def place_states(graph: Graph, target: Target) -> Graph:
    """Gives each op's state its place in a pool. It comes before any rewrite, so that all entry points agree."""
    placed, of_drafter = list(graph.resident.state_parts), graph.rows.is_drafters
    # A drafter's later graphs declare the state of its first again, in the same order.
    unnamed = (part for part in graph.resident.state_parts if part.of_drafter and not part.declared.name)

    def place(declared: Declaration) -> StatePart:
        named = (part for part in placed if part.declared.name == declared.name)
        if part := next(named if declared.name else unnamed, None):
            if part.declared != declared:
                raise MpkcError(f"invalid graph: a drafter has the state {part} in two shapes")
            return part
        pool = declared.kind, declared.window, of_drafter
        last = next((x for x in placed[::-1] if (x.declared.kind, x.declared.window, x.of_drafter) == pool), None)
        state, offset = (last.state, last.end) if last else (len({part.state for part in placed}), 0)
        placed.append(StatePart(declared, state, offset, of_drafter=of_drafter))
        return placed[-1]

    def rule(original: Value, value: Value) -> Value:
        if not isinstance(op := value.op, ops.StatefulOp):
            return value
        return replace(value, op=replace(op, parts=tuple(map(place, op.declare_state(original, graph)))))

    return graph.rewrite(rule)


def lay_out_memory(schedule: Schedule, target: Target) -> Schedule:
    """Returns the smaller of two layouts that the verifier proves."""
    (schedule,) = size_ring([schedule], target)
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


def size_ring(schedules: Sequence[Schedule], target: Target) -> list[Schedule]:
    """The programs of one kernel share a ring. It gets all the shared memory that their tasks leave over."""
    stages = [stage for schedule in schedules for stage in schedule.graph.stages]
    widest = max(stages, key=lambda stage: stage.scratch_bytes)
    scratch_bytes, slot_bytes = round_up(max(1, widest.scratch_bytes), 128), max(x.slot_bytes for x in stages)
    beside_ring = replace(schedules[0], memory=MemoryLayout(scratch_bytes=scratch_bytes)).shared_bytes
    # The operand ring's slots take barriers too.
    most = MAX_RING_SLOTS - scratch_bytes // SLOT_BYTES * any(stage.streams_operand for stage in stages)
    slots = min(most, target.plan.ring_slots or most, (target.shared_bytes - beside_ring) // slot_bytes)
    fewest = max(stage.fewest_ring_slots for stage in stages)
    slots = max(slots, min(fewest, (target.shared_bytes - beside_ring) // slot_bytes))
    if slots < fewest:
        raise MpkcError(
            f"{widest.name!r} needs {beside_ring + fewest * slot_bytes:,} bytes of shared memory and "
            f"--target {target.name} has {target.shared_bytes:,}: its input is too wide for this GPU"
        )
    ring = MemoryLayout((), 0, scratch_bytes, slots, slot_bytes, _copies_in_flight(target, slots, slot_bytes))
    return [
        replace(x, memory=replace(ring, placements=x.memory.placements, arena_words=x.memory.arena_words))
        for x in schedules
    ]


def _copies_in_flight(target: Target, slots: int, slot_bytes: int) -> tuple[int, ...]:
    """The target's limits are for slots of about 16 KiB. Those of half as much again keep about its bytes in flight."""
    halves, limits = 2 * slot_bytes // SLOT_BYTES, target.copies_in_flight
    return tuple(ceil_div(2 * limits[min((n * halves + 1) // 2, len(limits) - 1)], halves) for n in range(slots))
