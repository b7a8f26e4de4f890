"""Proves a schedule: its memory layout and its lists are sound, and playing it finds no deadlock and no race."""

from collections import Counter
from itertools import pairwise

from mpkc.ir.schedule import MAX_RING_SLOTS, EndSegment, Run, Schedule, Signal, split_segments
from mpkc.ir.tasks import Wait
from mpkc.ir.verify_order import ScheduleError, verify_order
from mpkc.ir.verify_tags import verify_tags

__all__ = ["ScheduleError", "verify_schedule"]


def verify_schedule(schedule: Schedule, shared_bytes: int) -> None:
    _check_shared_memory(schedule, shared_bytes)
    _check_arena(schedule)
    _check_lists(schedule)
    verify_order(schedule)
    verify_tags(schedule)
    _check_clusters(schedule)


def _check_shared_memory(schedule: Schedule, shared_bytes: int) -> None:
    stages, memory = schedule.graph.stages, schedule.memory
    if schedule.shared_bytes > shared_bytes:
        raise ScheduleError(f"it needs {schedule.shared_bytes} bytes of shared memory, and there are {shared_bytes}")
    if any(stage.scratch_bytes > memory.scratch_bytes for stage in stages):
        raise ScheduleError("a task needs more scratch in shared memory than is reserved")
    if any(stage.slot_bytes > memory.slot_bytes for stage in stages):
        raise ScheduleError("a task puts more into a slot of the ring than it holds")
    limits = memory.copies_in_flight
    if (
        not max(stage.fewest_ring_slots for stage in stages) <= memory.ring_slots == len(limits) <= MAX_RING_SLOTS
        or min(limits) < 1
    ):
        raise ScheduleError(f"a ring of {memory.ring_slots} slots with {memory.copies_in_flight} in flight would stall")


def _check_arena(schedule: Schedule) -> None:
    graph, memory = schedule.graph, schedule.memory
    spans = []
    for number, (buffer, place) in enumerate(zip(graph.buffers, memory.placements, strict=True)):
        if place.copies not in (1, 2, len(place.layers) or buffer.versions(graph.iterations[buffer.segment])):
            raise ScheduleError(f"b{number} cannot take turns among {place.copies} copies")
        for copy in range(place.copies):
            start = place.offset + copy * place.copy_stride
            if not 0 <= start <= memory.arena_words - buffer.words:
                raise ScheduleError(f"b{number} reaches outside the arena")
            spans.append((start, start + buffer.words, f"b{number}"))
    for (_, stop, first), (start, _, second) in pairwise(sorted(spans)):
        if start < stop:
            raise ScheduleError(f"{first} and {second} overlap")


def _check_lists(schedule: Schedule) -> None:
    graph = schedule.graph
    signals: Counter[int] = Counter()
    for sm, commands in enumerate(schedule.lists):
        if commands.count(EndSegment()) != len(graph.iterations) or commands[-1] != EndSegment():
            raise ScheduleError(f"SM {sm} does not have {len(graph.iterations)} segments")
        for segment, body in enumerate(split_segments(commands)):
            for command in body:
                if isinstance(command, Run) and not _fits(schedule, command, sm, segment):
                    raise ScheduleError(f"SM {sm} cannot do {command} in segment {segment}")
                if isinstance(command, Signal | Wait):
                    earlier = isinstance(command, Wait) and command.instance == "last"
                    if (schedule.events[command.event].segment == segment) == earlier:
                        raise ScheduleError(f"SM {sm} uses e{command.event} in the wrong segment")
                if isinstance(command, Signal):
                    signals[command.event] += 1
        choices = [c for c in commands if isinstance(c, Run) and graph.stages[c.stage].ends_step]
        if graph.has_token_loop and choices != [commands[-2]]:
            raise ScheduleError(f"SM {sm} does not end its step by choosing the token")
    for number, event in enumerate(schedule.events):
        if signals[number] != event.arrivals:
            raise ScheduleError(f"e{number} expects {event.arrivals} signals and gets {signals[number]}")


def _check_clusters(schedule: Schedule) -> None:
    """The SMs of a cluster wait for each other. That closes no cycle if all lists follow the order of the stages."""
    if (size := schedule.cluster_sms) == 1:
        return
    stages, runs = schedule.graph.stages, [[c for c in own if isinstance(c, Run)] for own in schedule.lists]
    shared = [
        [(run.stage, run.first - sm) for run in own if stages[run.stage].streams_operand] for sm, own in enumerate(runs)
    ]
    for sm, own in enumerate(runs):
        if any(earlier.stage > later.stage for earlier, later in pairwise(own)):
            raise ScheduleError(f"SM {sm} is in a cluster, and does not follow the order of the stages")
        is_in_place = all(offset == 0 and stages[stage].cluster_sms == size for stage, offset in shared[sm])
        if len(runs) % size or shared[sm] != shared[sm - sm % size] or not is_in_place:
            raise ScheduleError(f"SM {sm} does not share its operands with the rest of its cluster")


def _fits(schedule: Schedule, run: Run, sm: int, segment: int) -> bool:
    if not 0 <= run.stage < len(schedule.graph.stages):
        return False
    stage = schedule.graph.stages[run.stage]
    in_range = 0 <= run.first <= stage.units - run.count and 0 < run.count <= stage.max_units
    in_range &= run.first % stage.section_units + run.count <= stage.section_units
    return in_range and stage.segment == segment and (not stage.on_every_sm or (run.first, run.count) == (sm, 1))
