import json
from collections.abc import Iterator
from itertools import chain

import click

from mpkc.cli.summary import Json, summarize
from runtime_loader.artifact.folder import open_artifact
from runtime_loader.artifact.manifest import IR_FILES
from runtime_loader.checkpoint import Source
from runtime_loader.errors import UsageError
from runtime_loader.support.progress import format_bytes

Lines = Iterator[tuple[str, str]]


@click.command()
@click.argument("out")
@click.option("--show", type=click.Choice(list(IR_FILES)), help="Print one IR level, or the CUDA source.")
@click.option("--target", metavar="NAME", help="One of its targets.  [default: all, and for --show the first]")
@click.option("--json", "as_json", is_flag=True, help="Print the summary as one JSON object.")
def inspect(out: str, show: str | None, target: str | None, as_json: bool) -> None:
    """Summarize the artifact in OUT."""
    if show and as_json:
        raise UsageError("--show prints text in place of the summary, so --json has no effect. Drop one of them.")
    artifact = open_artifact(out)
    chosen = artifact.for_each_target() if target is None else [artifact.for_target(target)]
    if show:
        for host in chosen[0].for_each_host():
            click.echo(host.read(IR_FILES[show]), nl=False)
        return
    summary = summarize(chosen)
    if as_json:
        click.echo(json.dumps(summary, indent=2))
        return
    for label, text in chain(_overview(summary), *(_target(each, summary["model"]) for each in summary["targets"])):
        click.echo(f"{label:<12}{text}".rstrip())


def _overview(summary: Json) -> Lines:
    if model := summary["model"]:
        yield "Model", "{name!r} ({model_type}), {vocab_size} tokens, {max_seq_len} positions".format_map(model)
    if drafter := summary["drafter"]:
        source = f" from {Source(**drafter['source'])}" if drafter["source"] else ""
        yield "Drafter", f"{drafter['kind']}{source}, up to {drafter['tokens']} drafts a round"
    for array in summary["arrays"]:
        yield "Output" if array["role"] == "output" else "Input", "{name!r} {shape} in {dtype}".format_map(array)
    yield "Weights", ", ".join([*summary["weights"]["quantization"], _whereabouts(summary["weights"])])
    yield "Built by", "mpkc {compiler} with NVRTC {nvrtc}, format version {format_version}".format_map(summary)
    yield "Key", summary["key"]


def _target(target: Json, model: Json | None) -> Lines:
    gpus = f"{target['gpus']} GPUs of " if target["gpus"] > 1 else ""
    yield "", ""
    yield "Target", "{name}: {architecture}, {0}{sms} SMs, driver for CUDA {driver_cuda}+".format(gpus, **target)
    if hosts := target.get("hosts"):
        yield "Predicted", f"{target['predicted_step_ms']:.2f} ms a token through {len(hosts)} hosts, plus the network"
    for number, host in enumerate(hosts or ()):
        yield "", ""
        yield (
            f"Host {number}",
            "layers {layers[0]} to {layers[1]}, processes {processes[0]} to {processes[1]}".format_map(host),
        )
        yield from _host(host, model)
    yield from () if hosts else _host(target, model)


def _host(target: Json, model: Json | None) -> Lines:
    yield (
        "Per GPU",
        f"{format_bytes(target['device_bytes'])}, of which {format_bytes(target['weight_bytes'])} is weights",
    )
    yield from (_state(state, target["page_tokens"]) for state in target["states"])
    if target["compressed"]:
        yield "Compressed", "BF16 matrices take 12 bits a weight, without loss"
    yield "Tuning", target["tuning"]
    ms = target["predicted_step_ms"]
    predicted = f"{ms:.2f} ms a token" if model else f"{1e3 * ms:.1f} µs a launch"
    yield "Predicted", f"{predicted} at a short context (a prediction, not a measurement)"
    yield "Cubin", format_bytes(target["cubin_bytes"])
    for kernel in target["kernels"]:
        yield from chain(_kernel(kernel), *map(_schedule, kernel["schedules"]))


def _state(state: Json, page_tokens: int) -> tuple[str, str]:
    size, owner = f"{format_bytes(state['unit_bytes'])} more per GPU", ", for the drafter" if state["drafter"] else ""
    if state["kind"] == "recurrent":
        return "State", f"{size} for each slot of recurrent state{owner}"
    window = f", within a window of {state['window']}" if state["window"] else ""
    return "KV cache", f"{'fp8, ' if state['fp8'] else ''}{size} for each page of {page_tokens} tokens{window}{owner}"


def _kernel(kernel: Json) -> Lines:
    yield "", ""
    yield "Kernel", "{name}: {rows} rows, {threads} threads, {stack_bytes} bytes of stack".format_map(kernel)
    yield "Memory", f"{kernel['shared_bytes']} bytes shared, {format_bytes(kernel['activation_bytes'])} of activations"
    yield "Ring", "{ring_slots} slots, up to {copies_in_flight} copies in flight".format_map(kernel)


def _schedule(schedule: Json) -> Lines:
    per_step = sum(stage["runs"] * stage["tasks"] for stage in schedule["stages"])
    label = (schedule["name"] or "schedule").title()
    yield label, f"{per_step} tasks a step, {schedule['events']} events, {schedule['buffers']} buffers"
    for number, stage in enumerate(schedule["stages"]):
        yield f"  s{number}", "{runs:>3} x {tasks:>4} {kind:<23} {name!r}".format_map(stage)


def _whereabouts(weights: Json) -> str:
    if weights["bundled"]:
        return "bundled"
    return f"from {Source(**weights['source'])}" if weights["source"] else "to be given with --weights"
