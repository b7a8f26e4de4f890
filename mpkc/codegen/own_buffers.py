"""The arena and the counters of an entry point: their sizes, and who makes them zero for a launch."""

from dataclasses import dataclass

from mpkc.ir.schedule import Schedule


@dataclass(frozen=True)
class OwnBuffers:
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
