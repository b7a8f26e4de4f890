"""Drops the waits that the order of the lists already ensures. Even a wait for a fired event takes a trip to L2."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from mpkc.ir.schedule import Command, EndSegment, Run, Schedule, Signal
from mpkc.ir.state import Layers
from mpkc.ir.tasks import Wait
from mpkc.targets.target import Target


def drop_known_waits(schedule: Schedule, target: Target) -> Schedule:
    order = _ListOrder(schedule)
    lists = [tuple(order.needed_commands(sm)) for sm in range(len(schedule.lists))]
    awaited = sorted({command.event for commands in lists for command in commands if isinstance(command, Wait)})
    numbers = {event: number for number, event in enumerate(awaited)}

    def renumbered(commands: tuple[Command, ...]) -> Iterator[Command]:
        for command in commands:
            if not isinstance(command, Wait | Signal):
                yield command
            elif command.event in numbers:
                yield replace(command, event=numbers[command.event])

    events = tuple(schedule.events[event] for event in awaited)
    return replace(schedule, events=events, lists=tuple(tuple(renumbered(commands)) for commands in lists))


class _ListOrder:
    def __init__(self, schedule: Schedule) -> None:
        self._schedule, self._stages = schedule, schedule.graph.stages
        self._covers = cache(self._find_whether_covers)
        self._signallers: list[dict[int, int]] = [{} for _ in schedule.events]
        """For each event and each SM that signals it: the place in its list of the last task that does."""
        for sm, commands in enumerate(schedule.lists):
            task = 0
            for place, command in enumerate(commands):
                if isinstance(command, Run):
                    task = place
                elif isinstance(command, Signal):
                    self._signallers[command.event][sm] = task

    def needed_commands(self, sm: int) -> Iterator[Command]:
        """Of one task's waits, that for the latest stage comes first, as it may cover the others."""
        commands, pending = self._schedule.lists[sm], list[Wait]()
        done: list[tuple[Wait, Run]] = []
        for place, command in enumerate(commands):
            if isinstance(command, Wait):
                pending.append(command)
                continue
            if isinstance(command, Run):
                for wait in sorted(pending, key=lambda wait: -self._schedule.events[wait.event].stage):
                    if not self._is_known(wait, command, sm, done, commands[place:]):
                        done.append((wait, command))
                        yield wait
                pending = []
            yield command

    def _is_known(
        self, wait: Wait, run: Run, sm: int, done: list[tuple[Wait, Run]], later: tuple[Command, ...]
    ) -> bool:
        """The producer warp knows only what it has waited for itself."""
        stage, event = self._stages[run.stage], self._schedule.events[wait.event]
        if not stage.streamed_buffers and not event.collective and self._signallers[wait.event].keys() == {sm}:
            return True
        in_earlier_iteration = _waits_until_the_segment_ends(later) if wait.instance == "previous" else ()
        for other, owner in (*done, *in_earlier_iteration):
            if stage.streamed_buffers and not self._stages[owner.stage].streamed_buffers:
                continue
            same_wait = other.instance == wait.instance and self._body(owner.stage) == self._body(run.stage)
            in_its_own_time = wait.instance != "current" == other.instance and self._body(owner.stage) == self._body(
                event.stage
            )
            if (same_wait or in_its_own_time) and self._covers(other.event, wait.event):
                return True
        return False

    def _body(self, stage: int) -> tuple[int, Layers]:
        return self._stages[stage].segment, self._stages[stage].layers

    def _find_whether_covers(self, event: int, other: int) -> bool:
        """A signal releases all that its SM has done before."""
        first, second = self._schedule.events[event], self._schedule.events[other]
        if self._body(first.stage) != self._body(second.stage) or second.collective > first.collective:
            return False
        return all(self._signallers[event].get(sm, -1) >= task for sm, task in self._signallers[other].items())


def _waits_until_the_segment_ends(commands: tuple[Command, ...]) -> Iterator[tuple[Wait, Run]]:
    """Only those for their own iteration, which are never dropped for a later one."""
    pending: list[Wait] = []
    for command in commands[: commands.index(EndSegment())]:
        if isinstance(command, Wait) and command.instance == "current":
            pending.append(command)
        elif isinstance(command, Run):
            yield from ((wait, command) for wait in pending)
            pending = []
