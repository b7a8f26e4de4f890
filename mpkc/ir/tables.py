"""The per-SM lists as the table of integers that the cubin holds. `codegen/device/commands.cuh` reads the same words.

| command    | opcode            | a                   | b          | c                            |
|------------|-------------------|---------------------|------------|------------------------------|
| Run        | RUN               | stage               | first unit | count                        |
| Wait       | WAIT_ by instance | two stages          | counter    | arrivals, or 0 if collective |
| Signal     | SIGNAL            | stage               | counter    | arrivals if collective, or 0 |
| EndSegment | END_SEGMENT       |                     | iterations      |                              |

A wait names the stage that needs it in the low 16 bits, and above them the one that signals. A command is skipped in an
iteration that does not run its stages.

A counter is that of the event's first iteration, except under WAIT_LAST, which also serves an iteration that is given
by its number. Short lists are padded with SKIP.
The arrivals of a collective event are counted by those who signal: the last of each rank tells all ranks.
"""

from bisect import bisect_right
from dataclasses import replace
from enum import IntEnum
from typing import assert_never

import numpy as np
from numpy.typing import NDArray

from mpkc.ir.schedule import Command, EndSegment, Run, Schedule, Signal
from mpkc.ir.tasks import Instance, Wait
from runtime_loader.errors import MpkcError

Tables = NDArray[np.int32]
"""[SM, command, word]"""


def symbol(program: str) -> str:
    return f"mpkc_{program}_commands"


class Opcode(IntEnum):
    SKIP = 0
    RUN = 1
    WAIT_CURRENT = 2
    WAIT_PREVIOUS = 3
    WAIT_LAST = 4
    SIGNAL = 5
    END_SEGMENT = 6


_WAITS: dict[Instance, int] = {
    "current": Opcode.WAIT_CURRENT,
    "previous": Opcode.WAIT_PREVIOUS,
    "last": Opcode.WAIT_LAST,
}


def encode(schedule: Schedule) -> Tables:
    tables = np.zeros((len(schedule.lists), schedule.list_length, 4), np.int32)
    counters, events = schedule.counter_offsets, schedule.events
    for table, commands in zip(tables, schedule.lists, strict=True):
        iterations = iter(schedule.graph.iterations)
        for n, command in enumerate(commands):
            match command:
                case Run(stage, first, count):
                    table[n] = Opcode.RUN, stage, first, count
                case Wait(event, instance):
                    stage = next(later.stage for later in commands[n:] if isinstance(later, Run))
                    counter = counters[event + 1] - 1 if instance == "last" else counters[event]
                    table[n] = (
                        _WAITS.get(instance, Opcode.WAIT_LAST),
                        stage | events[event].stage << 16,
                        counter + (instance if isinstance(instance, int) else 0),
                        0 if events[event].collective else events[event].arrivals,
                    )
                case Signal(event):
                    table[n] = (
                        Opcode.SIGNAL,
                        events[event].stage,
                        counters[event],
                        events[event].arrivals if events[event].collective else 0,
                    )
                case EndSegment():
                    table[n] = Opcode.END_SEGMENT, 0, next(iterations), 0
                case _:
                    assert_never(command)
    return tables


def decode(tables: Tables, without_lists: Schedule) -> Schedule:
    """Completes a schedule with the lists in `tables`, and refuses tables that it would not encode to again."""
    instances = {opcode: instance for instance, opcode in _WAITS.items()}
    segments = {number: stage.segment for number, stage in enumerate(without_lists.graph.stages)}

    def command(opcode: int, a: int, b: int, c: int) -> Command:
        event = bisect_right(without_lists.counter_offsets, b) - 1
        if opcode == Opcode.WAIT_LAST and segments.get(a & 0xFFFF) == segments.get(a >> 16):
            return Wait(event, b - without_lists.counter_offsets[event])
        if opcode in instances:
            return Wait(event, instances[opcode])
        return Run(a, b, c) if opcode == Opcode.RUN else Signal(event) if opcode == Opcode.SIGNAL else EndSegment()

    lists = tuple(tuple(command(*row) for row in table if row[0] != Opcode.SKIP) for table in tables.tolist())
    schedule = replace(without_lists, lists=lists)
    try:
        agrees = bool((tables >= 0).all()) and np.array_equal(encode(schedule), tables)
    except (IndexError, StopIteration):
        agrees = False
    if not agrees:
        raise MpkcError("the cubin's tables do not fit the artifact's events and segments: rebuild it")
    return schedule
