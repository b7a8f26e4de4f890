"""The text form of each IR level. It is stable, so two builds can be compared with `diff`."""

from collections.abc import Iterable, Iterator
from dataclasses import fields
from itertools import groupby
from typing import assert_never

from mpkc.ir import formula as f
from mpkc.ir import ops
from mpkc.ir.graph import Graph
from mpkc.ir.schedule import Command, EndSegment, Run, Schedule, Signal
from mpkc.ir.stages import StageGraph
from mpkc.ir.state import Layers, StatePart
from mpkc.ir.storage import Access, Region
from mpkc.ir.tasks import TaskGraph, Wait


def format_graph(graph: Graph) -> str:
    names = {value: f"%{n}" for value, n in graph.numbers.items()}
    lines = []
    for loop, values in groupby(graph.values, key=lambda value: value.loop):
        lines += [f"repeat {loop.iterations}{_layers(loop.layers, loop.iterations)}:"] if loop else []
        for value in values:
            call = " ".join([_op(value.op), *(names[operand] for operand in value.inputs)])
            lines.append(f"{'  ' if loop else ''}{names[value]} = {call} : {list(value.shape)}")
    return _text([*lines, *(f"output {name!r} = {names[value]}" for name, value in graph.outputs.items())])


def format_tasks(tasks: TaskGraph) -> str:
    lines = list(_stage_graph(tasks.graph))
    for number, task in enumerate(tasks.tasks):
        parts = [f"t{number} = s{task.stage}[{task.first}:{task.first + task.count}]"]
        parts += map(_access, task.accesses)
        parts += [f"after {_tasks(d.producers)} {d.instance} {tasks.handoffs[d.buffer]}" for d in task.dependencies]
        lines.append(", ".join([*parts, *map(_command, task.waits)]))
    lines += [f"e{n} = {_tasks(event.tasks)}{_reach(event.collective)}" for n, event in enumerate(tasks.events)]
    return _text(lines)


def format_schedule(schedule: Schedule) -> str:
    memory = schedule.memory
    lines = [
        f"ring: {memory.ring_slots} slots, {memory.copies_in_flight} copies in flight",
        f"shared memory: {schedule.shared_bytes} bytes, {memory.scratch_bytes} of them scratch",
        f"arena: {memory.arena_words} words",
    ]
    for n, place in enumerate(memory.placements):
        lines.append(f"b{n}: {place.handoff} at {place.offset} + {place.copies} x {place.copy_stride}")
    lines += [f"w{n}: at byte {offset}" for n, offset in enumerate(schedule.weight_offsets[:-1])]
    for n, event in enumerate(schedule.events):
        lines.append(
            f"e{n}: {event.arrivals} arrivals at counter {schedule.counter_offsets[n]}{_reach(event.collective)}"
        )
    return _text(
        [*lines, *(f"sm{n}: {' '.join(map(_command, commands))}" for n, commands in enumerate(schedule.lists))]
    )


def format_formula(formula: f.Formula) -> Iterator[str]:
    for n, instruction in enumerate(formula.instructions):
        words = [_instruction(instruction), *(f"v{operand}" for operand in instruction.operands)]
        yield f"v{n} = {' '.join(words)}{'  <- result' if n == formula.result else ''}"


def _stage_graph(graph: StageGraph) -> Iterator[str]:
    yield from (f"a{n} = {x.role} {x.name!r} {list(x.shape)} in {x.dtype}" for n, x in enumerate(graph.arrays))
    for n, buffer in enumerate(graph.buffers):
        shape = [buffer.rows.count, buffer.size]
        routing = f", by {buffer.routing} among {graph.ranks} ranks" if buffer.routing else ""
        yield f"b{n} = {buffer.role} {buffer.name!r} {shape} in {buffer.layout} layout{routing}"
    for n, weight in enumerate(graph.weights):
        joint = " interleaved with " if weight.interleaved else " then "
        yield f"w{n} = {weight.copies} x {weight.layout} {joint.join(map(_weight, weight.parts))}"
    for segment, iterations in enumerate(graph.iterations):
        yield f"segment {segment}, {iterations} x:"
        for n, stage in enumerate(graph.stages):
            if stage.segment != segment:
                continue
            settings = stage.constants()
            formulas = {name: value for name, value in settings.items() if isinstance(value, f.Formula)}
            plain = (f"{name}={value}" for name, value in settings.items() if name not in formulas)
            yield f"  s{n} = {stage.kind} {stage.name!r}{_layers(stage.layers, iterations)} {' '.join(plain)}"
            for name, formula in formulas.items():
                yield f"    {name}, g < {formula.vectors}, i < {formula.size}:"
                yield from (f"      {line}" for line in format_formula(formula))


def _op(op: ops.Op) -> str:
    if isinstance(op, ops.Elementwise):
        return op.function
    if isinstance(op, ops.Constant):
        return f"constant {_numbers(op.values)}"
    if isinstance(op, ops.PerIteration):
        return f"per iteration {_numbers(op.rows[0])}, and {len(op.rows) - 1} more rows"
    details = list(map(_weight, ops.weights_of(op))) or [_field(getattr(op, x.name)) for x in fields(op)]
    return " ".join([type(op).__name__.lower(), *details])


def _instruction(instruction: f.Instruction) -> str:
    match instruction:
        case f.Number(value):
            return f"{value:.9g}"
        case f.Scalar(name) | f.Apply(name):
            return name
        case f.ReadBuffer(source, index, stride) if stride:
            return f"{source}[{index} + iteration * {stride}]"
        case f.ReadBuffer(source, index) | f.ReadVector(source, index):
            return f"{source}[{index}]"
        case f.ReadArray(array, index):
            return f"a{array}[{index}]"
        case f.ReadRow(weight, row, index):
            return f"{weight}[{row}, {index}]"
        case f.ReadTable(values, index, stride):
            return f"{_numbers(values)}[{index}{f' + iteration * {stride}' if stride else ''}]"
        case f.Accumulator(way):
            return f"matmul lane {way}"
        case f.OperandTotal(number):
            return f"operand's v{number}"
        case f.Select(index, bound):
            return f"select {index} < {bound}"
        case f.Total(function):
            return f"{function} over i"
        case _:
            assert_never(instruction)


def _access(access: Access) -> str:
    verb = ("writes" if access.writes else "reads") + " some of" * access.scattered
    return f"{verb} {access.ref}{_region((access.rows,))}{_region(access.region)}"


def _command(command: Command) -> str:
    match command:
        case Run(stage, first, count):
            return f"s{stage}[{first}:{first + count}]"
        case Wait(event, instance):
            return f"wait(e{event}.{instance})"
        case Signal(event):
            return f"signal(e{event})"
        case EndSegment():
            return "|"
        case _:
            assert_never(command)


def _weight(weight: ops.Weight) -> str:
    experts = f"{weight.experts} experts of " if weight.experts > 1 else ""
    text = f"{experts}{weight.name!r}{list(weight.shape)}{f' in {weight.scheme.code}' if weight.scheme else ''}"
    if weight.shards is None:
        return text
    spans = (f"{span.start}:{span.stop}{f'@{span.at}' if span.at else ''}" for span in weight.shards.spans)
    return f"{text}{{axis {weight.shards.axis}: {' | '.join(spans)}}}"


def _field(value: object) -> str:
    is_parts = isinstance(value, tuple) and any(isinstance(item, StatePart) for item in value)
    return " ".join(map(str, value)) if isinstance(value, tuple) and is_parts else repr(value)


def _layers(layers: Layers, iterations: int) -> str:
    return f" in {list(layers)}" if 0 < len(layers) < iterations else ""


def _reach(collective: bool) -> str:
    return " on every rank" if collective else ""


def _numbers(values: tuple[float, ...]) -> str:
    shown = ", ".join(f"{value:.9g}" for value in values[:3])
    return f"({shown}, and {len(values) - 3} more)" if len(values) > 3 else f"({shown})"


def _region(region: Region) -> str:
    shown = ", ".join(f"{start}:{stop}" for start, stop in region[:4])
    return f"[{shown}, and {len(region) - 4} more]" if len(region) > 4 else f"[{shown}]"


def _tasks(numbers: tuple[int, ...]) -> str:
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0])]
    return "+".join(f"t{run[0]}" if len(run) == 1 else f"t{run[0]}..t{run[-1]}" for run in runs)


def _text(lines: Iterable[str]) -> str:
    return "".join(f"{line}\n" for line in lines)
