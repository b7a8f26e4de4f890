"""What `inspect` knows of an artifact, as JSON values. Its text is made from the same."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from runtime_loader.artifact.folder import Artifact
from runtime_loader.artifact.manifest import CUBIN_FILE, EntryPoint
from runtime_loader.cuda.driver import dotted
from runtime_loader.weights.layout import BF12

if TYPE_CHECKING:
    from mpkc.ir.schedule import Schedule

Json = dict[str, Any]


def summarize(views: Sequence[Artifact]) -> Json:
    """`views` are one artifact, once for each target to describe."""
    manifest, kernel = views[0].manifest, views[0].manifest.kernel
    model, drafter = manifest.model, kernel.drafter
    drafters_source = manifest.drafter and manifest.drafter.source
    return {
        "key": manifest.key,
        "format_version": manifest.format_version,
        "compiler": kernel.compiler,
        "nvrtc": kernel.nvrtc,
        "model": model and model.model_dump(include={"name", "model_type", "vocab_size", "max_seq_len"}),
        "drafter": drafter
        and {
            "kind": drafter.kind,
            "tokens": drafter.tokens,
            "source": drafters_source and drafters_source.model_dump(),
        },
        "arrays": [{"name": x.name, "role": x.role, "shape": list(x.shape), "dtype": x.dtype} for x in kernel.arrays],
        "weights": {
            "bundled": manifest.bundles_weights,
            "source": manifest.source and manifest.source.model_dump(),
            "quantization": sorted({scheme.code for step in kernel.pack_steps if (scheme := step.origin.scheme)}),
        },
        "targets": list(map(_target, views)),
    }


def _target(artifact: Artifact) -> Json:
    """With several hosts, each is described as a target is. All but the predicted time is then that of host 0."""
    hosts = list(map(_host, artifact.for_each_host()))
    if len(hosts) == 1:
        return hosts[0]
    ranks, parts = hosts[0]["gpus"], [kernel.part for kernel in artifact.manifest.kernel.hosts if kernel.part]
    return hosts[0] | {
        "predicted_step_ms": sum(host["predicted_step_ms"] for host in hosts),
        "hosts": [
            host | {"layers": [part.start, part.stop - 1], "processes": [number * ranks, (number + 1) * ranks - 1]}
            for number, (host, part) in enumerate(zip(hosts, parts, strict=True))
        ],
    }


def _host(artifact: Artifact) -> Json:
    from mpkc.kernels.program import program_names, read_schedule
    from mpkc.pipeline.stored_graph import in_current_format, read_graph

    kernel, needs, current = artifact.manifest.kernel, artifact.manifest.kernel.requires, in_current_format(artifact)
    schedules = [read_schedule(current, name) for name in program_names(current)]
    return {
        "name": needs.target,
        "architecture": needs.architecture,
        "gpus": needs.gpus,
        "sms": needs.sms,
        "driver_cuda": dotted(needs.driver_cuda),
        "device_bytes": kernel.device_bytes,
        "weight_bytes": kernel.buffers["weights"],
        "compressed": any(step.encoding == BF12 for step in kernel.pack_steps),
        "page_tokens": kernel.page_tokens,
        "states": [
            {"kind": x.kind, "unit_bytes": x.unit_bytes, "window": x.window, "fp8": x.is_fp8, "drafter": x.of_drafter}
            for x in kernel.states
        ],
        "tuning": str(read_graph(artifact)[1].plan),
        "predicted_step_ms": 1e3 * kernel.predicted_step_seconds,
        "cubin_bytes": artifact.manifest.files[kernel.folder + CUBIN_FILE].bytes,
        "kernels": [
            _entry_point(entry, [schedule for schedule in schedules if schedule.entry_point == entry.name])
            for entry in current.manifest.kernel.all_entry_points
        ],
    }


def _entry_point(entry: EntryPoint, programs: "list[Schedule]") -> Json:
    memory = programs[0].memory
    return {
        **entry.model_dump(include={"name", "rows", "threads", "stack_bytes", "shared_bytes"}),
        "activation_bytes": entry.buffers["arena"],
        "ring_slots": memory.ring_slots,
        "copies_in_flight": max(memory.copies_in_flight or (memory.ring_slots,)),
        "schedules": list(map(_schedule, programs)),
    }


def _schedule(schedule: "Schedule") -> Json:
    from mpkc.ir.schedule import Run

    graph = schedule.graph
    tasks = [command.stage for commands in schedule.lists for command in commands if isinstance(command, Run)]
    return {
        "name": None if schedule.name == schedule.kernel else schedule.name,
        "events": len(schedule.events),
        "buffers": len(graph.buffers),
        "stages": [
            {"name": stage.name, "kind": stage.kind, "runs": graph.runs_of(stage), "tasks": tasks.count(number)}
            for number, stage in enumerate(graph.stages)
        ],
    }
