"""Places the buffers in the arena, and gives the ring all the shared memory that the tasks leave over."""

from dataclasses import replace

from mpkc.ir.schedule import MAX_RING_SLOTS, MIN_RING_SLOTS, Placement, Schedule
from mpkc.ir.verify_schedule import ScheduleError, verify_schedule
from mpkc.targets.target import Target
from runtime_loader.errors import MpkcError
from runtime_loader.weights.layout import round_up

_MAX_ARENA_WORDS = 2**32


def plan_memory(schedule: Schedule, target: Target) -> Schedule:
    """Returns the smaller of two plans that the verifier proves."""
    schedule = _plan_ring(schedule, target)
    try:
        plan = _plan_arena(schedule, reuse=True)
        verify_schedule(plan, target.shared_bytes)
    except ScheduleError:
        plan = _plan_arena(schedule, reuse=False)
        verify_schedule(plan, target.shared_bytes)
    return plan


def _plan_arena(schedule: Schedule, reuse: bool) -> Schedule:
    """With `reuse`, iterations share a counted buffer's memory. Tags never allow that: they order nothing else."""
    graph = schedule.graph
    placements: list[Placement] = []
    words = 0
    for buffer, place in zip(graph.buffers, schedule.memory.placements, strict=True):
        copies = versions = buffer.versions(graph.iterations[buffer.segment])
        if reuse and place.handoff in ("counted", "collective") and buffer.role != "kept":
            copies = min(versions, 2 if buffer.role == "carried" else 1)
        placements.append(Placement(place.handoff, words, copies, buffer.words))
        words += buffer.words * copies
    if words >= _MAX_ARENA_WORDS:
        raise MpkcError(
            f"The activations of a {graph.rows.kind} step take {4 * words:,} bytes, and the limit is 16 GiB."
        )
    return replace(schedule, memory=replace(schedule.memory, placements=tuple(placements), arena_words=words))


def _plan_ring(schedule: Schedule, target: Target) -> Schedule:
    stages = schedule.graph.stages
    widest = max(stages, key=lambda stage: stage.scratch_bytes)
    slot_bytes = max(stage.slot_bytes for stage in stages)
    memory = replace(schedule.memory, scratch_bytes=round_up(max(1, widest.scratch_bytes), 128), slot_bytes=slot_bytes)
    beside_ring = replace(schedule, memory=memory).shared_bytes
    slots = min(
        MAX_RING_SLOTS, target.plan.ring_slots or MAX_RING_SLOTS, (target.shared_bytes - beside_ring) // slot_bytes
    )
    if slots < MIN_RING_SLOTS:
        raise MpkcError(
            f"{widest.name!r} needs {beside_ring + MIN_RING_SLOTS * slot_bytes:,} bytes of shared memory and "
            f"--target {target.name} has {target.shared_bytes:,}: its input is too wide for this GPU"
        )
    # A prefill is bound by arithmetic, so there is no short wait for a long queue to hurt.
    given = () if schedule.graph.rows.kind == "prefill" else target.copies_in_flight
    limits = (*given, *given[-1:] * slots)[:slots]
    return replace(schedule, memory=replace(memory, ring_slots=slots, copies_in_flight=limits))
