"""Ways to break a schedule."""

from dataclasses import replace

from mpkc.ir.schedule import Run, Signal
from mpkc.ir.tasks import Wait
from mpkc.pipeline.compiler import lower_entry_points
from tests.support.devices import read_model, write_model_artifact


def find(schedule, kind):
    """The SM and the place in its list of every command of a kind."""
    return [(sm, n) for sm, commands in enumerate(schedule.lists) for n, c in enumerate(commands) if type(c) is kind]


def find_tasks(schedule, name):
    stages = schedule.graph.stages
    return [(sm, n) for sm, n in find(schedule, Run) if stages[schedule.lists[sm][n].stage].name == name]


def splice(schedule, sm, start, stop, *commands):
    """Puts `commands` in the place of a range of one SM's list."""
    lists = list(schedule.lists)
    lists[sm] = (*lists[sm][:start], *commands, *lists[sm][stop:])
    return replace(schedule, lists=tuple(lists))


def drop(schedule, sm, n):
    return splice(schedule, sm, n, n + 1)


def drop_a_signal(schedule):
    """One that the end of the step waits for."""
    sm, n = find_tasks(schedule, "final_sampling")[0]
    assert isinstance(schedule.lists[sm][n + 1], Signal)
    return drop(schedule, sm, n + 1)


def drop_an_early_signal(schedule):
    """One that the first layer waits for, where all buffers are counted."""
    sm, n = find_tasks(schedule, "o_proj")[0]
    assert isinstance(schedule.lists[sm][n + 1], Signal)
    return drop(schedule, sm, n + 1)


def drop_a_task(schedule):
    return drop(schedule, *find_tasks(schedule, "o_proj")[0])


def drop_the_waits_of(*names):
    """Those tasks then read their inputs while they are written, as they do after the watchdog has fired."""

    def damage(schedule):
        for sm, n in sorted((place for name in names for place in find_tasks(schedule, name)), reverse=True):
            while isinstance(schedule.lists[sm][n - 1], Wait):
                schedule, n = drop(schedule, sm, n - 1), n - 1
        return schedule

    return damage


def build_damaged(device, folder, damage, kinds=("single",), **target_changes):
    model, target = read_model(folder), device.target(**target_changes)
    entries = [
        replace(entry, schedule=damage(entry.schedule)) if entry.graph.rows.kind in kinds else entry
        for entry in lower_entry_points(model.graph, target)
    ]
    return write_model_artifact(folder, model, device.emit(entries, target))
