from collections.abc import Iterator
from itertools import chain
from typing import TYPE_CHECKING

import click

from runtime_loader.artifact.folder import Artifact, open_artifact
from runtime_loader.artifact.manifest import CUBIN_FILE, IR_FILES, EntryPoint
from runtime_loader.cuda.driver import dotted
from runtime_loader.support.progress import format_bytes
from runtime_loader.weights.layout import BF12

if TYPE_CHECKING:
    from mpkc.ir.schedule import Schedule


@click.command()
@click.argument("out")
@click.option("--show", type=click.Choice(list(IR_FILES)), help="Print one IR level, or the CUDA source.")
@click.option("--target", metavar="NAME", help="One of its targets.  [default: all, and for --show the first]")
def inspect(out: str, show: str | None, target: str | None) -> None:
    """Summarize the artifact in OUT."""
    artifact = open_artifact(out)
    chosen = artifact.for_each_target() if target is None else [artifact.for_target(target)]
    if show:
        click.echo(chosen[0].read(IR_FILES[show]), nl=False)
        return
    for label, text in chain(_summary(chosen[0]), *map(_target, chosen)):
        click.echo(f"{label:<12}{text}".rstrip())


def _summary(artifact: Artifact) -> Iterator[tuple[str, str]]:
    manifest, kernel = artifact.manifest, artifact.manifest.kernel
    if model := manifest.model:
        yield "Model", f"{model.name!r} ({model.model_type}), {model.vocab_size} tokens, {model.max_seq_len} positions"
    if drafter := kernel.drafter:
        source = f" from {info.source}" if (info := manifest.drafter) and info.source else ""
        yield "Drafter", f"{drafter.kind}{source}, up to {drafter.tokens} drafts a round"
    for array in kernel.arrays:
        yield "Output" if array.role == "output" else "Input", f"{array.name!r} {list(array.shape)} in {array.dtype}"
    codes = {f"{scheme.code}, " for step in kernel.pack_steps if (scheme := step.origin.scheme)}
    yield "Weights", "".join(codes) + _whereabouts(artifact)
    yield "Built by", f"mpkc {kernel.compiler} with NVRTC {kernel.nvrtc}, format version {manifest.format_version}"
    yield "Key", manifest.key


def _target(artifact: Artifact) -> Iterator[tuple[str, str]]:
    from mpkc.kernels.program import program_names, read_schedule
    from mpkc.pipeline.stored_graph import in_current_format, read_graph

    kernel, needs = artifact.manifest.kernel, artifact.manifest.kernel.requires
    gpus = f"{needs.gpus} GPUs of " if needs.gpus > 1 else ""
    yield "", ""
    yield (
        "Target",
        f"{needs.target}: {needs.architecture}, {gpus}{needs.sms} SMs, driver for CUDA {dotted(needs.driver_cuda)}+",
    )
    yield (
        "Per GPU",
        f"{format_bytes(kernel.device_bytes)}, of which {format_bytes(kernel.buffers['weights'])} is weights",
    )
    for state in kernel.states:
        size, page = f"{format_bytes(state.unit_bytes)} more per GPU", f"for each page of {kernel.page_tokens} tokens"
        owner = ", for the drafter" if state.of_drafter else ""
        if state.kind == "recurrent":
            yield "State", f"{size} for each slot of recurrent state{owner}"
        else:
            window = f", within a window of {state.window}" if state.window else ""
            yield "KV cache", f"{'fp8, ' if state.is_fp8 else ''}{size} {page}{window}{owner}"
    if any(step.encoding == BF12 for step in kernel.pack_steps):
        yield "Compressed", "BF16 matrices take 12 bits a weight, without loss"
    yield "Tuning", str(read_graph(artifact)[1].plan)
    ms = 1e3 * kernel.predicted_step_seconds
    predicted = f"{ms:.2f} ms a token" if artifact.manifest.model else f"{1e3 * ms:.1f} µs a launch"
    yield "Predicted", f"{predicted} at a short context (a prediction, not a measurement)"
    yield "Cubin", format_bytes(artifact.manifest.files[kernel.folder + CUBIN_FILE].bytes)
    current = in_current_format(artifact)
    schedules = [read_schedule(current, name) for name in program_names(current)]
    for entry in current.manifest.kernel.all_entry_points:
        programs = [schedule for schedule in schedules if schedule.entry_point == entry.name]
        yield from chain(_entry_point(entry, programs[0]), *map(_program, programs))


def _entry_point(entry: EntryPoint, schedule: "Schedule") -> Iterator[tuple[str, str]]:
    yield "", ""
    yield "Kernel", f"{entry.name}: {entry.rows} rows, {entry.threads} threads, {entry.stack_bytes} bytes of stack"
    yield "Memory", f"{entry.shared_bytes} bytes shared, {format_bytes(entry.buffers['arena'])} of activations"
    limits = schedule.memory.copies_in_flight or (schedule.memory.ring_slots,)
    yield "Ring", f"{schedule.memory.ring_slots} slots, up to {max(limits)} copies in flight"


def _program(schedule: "Schedule") -> Iterator[tuple[str, str]]:
    from mpkc.ir.schedule import Run

    graph, label = schedule.graph, "Schedule" if schedule.name == schedule.kernel else schedule.name.title()
    tasks = [command.stage for commands in schedule.lists for command in commands if isinstance(command, Run)]
    per_step = sum(graph.runs_of(graph.stages[stage]) for stage in tasks)
    yield label, f"{per_step} tasks a step, {len(schedule.events)} events, {len(graph.buffers)} buffers"
    for number, stage in enumerate(graph.stages):
        yield (
            f"  s{number}",
            f"{graph.runs_of(stage):>3} x {tasks.count(number):>4} {stage.kind:<23} {stage.name!r}",
        )


def _whereabouts(artifact: Artifact) -> str:
    if artifact.manifest.bundles_weights:
        return "bundled"
    return f"from {artifact.manifest.source}" if artifact.manifest.source else "to be given with --weights"
