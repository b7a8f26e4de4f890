"""The three things that can run an artifact, and how to build one from any op graph for any target."""

import platform
import shutil
from dataclasses import dataclass

import pytest

import mpkc
from mpkc.codegen import nvrtc
from mpkc.codegen.describe import describe_kernel
from mpkc.codegen.source import entry_point_name, generate_source
from mpkc.frontend import lower_model
from mpkc.ir import tables
from mpkc.kernels.attention.tasks import Attend
from mpkc.kernels.program import dump_program, read_program
from mpkc.pipeline.cache import default_cache_dir
from mpkc.pipeline.compiler import Compiled, emit, lower_entry_points
from mpkc.pipeline.output import write_artifact
from mpkc.pipeline.stored_graph import dump_graph
from mpkc.pipeline.target_selection import choose_target
from runtime_loader.artifact.folder import open_artifact
from runtime_loader.artifact.manifest import CUBIN_FILE, GRAPH_FILE, IR_FILES, PROGRAM_FILE, Manifest, ModelInfo
from runtime_loader.checkpoint import open_checkpoint
from runtime_loader.cuda.driver import find_gpus
from tests.support import host_gpu
from tests.support.sharing import compile_once

SINGLE_ONLY = {"max_batch": 1, "prefill_rows": 0}
"""The default here, as it compiles in a third of the time."""
ALL_ENTRY_POINTS = {"max_batch": 16, "prefill_rows": 512}
COUNTERS_ONLY = {"max_tagged_elements": 0}
EARLY_SPLIT = {"max_unsplit_cache_bytes": 0}
"""Splits attention from the second piece of the cache on."""

HAS_HOST_HARNESS = platform.machine() == "x86_64" and bool(shutil.which(host_gpu.COMPILER))

needs_host = pytest.mark.host
MARKS = {"emulator": [], "host": [needs_host], "gpu": [pytest.mark.gpu]}


def on(*names):
    """Narrows the `device` fixture."""
    return pytest.mark.parametrize("device", [pytest.param(name, marks=MARKS[name]) for name in names], indirect=True)


@dataclass(frozen=True)
class Device:
    name: str

    def target(self, sms=3, **changes):
        """A GPU uses all of its SMs, whatever `sms` is. Ranks that share one divide them."""
        if self.name != "gpu":
            return choose_target("h100", sms).model_copy(update=SINGLE_ONLY | changes)
        target, sharing = choose_target(None, None), gpus_for(changes.get("gpus", 1)).count(0)
        return target.model_copy(update=SINGLE_ONLY | changes | {"sms": target.sms // sharing})

    def compile(self, graph, target):
        if self.name == "gpu":
            return compile_once(graph, target, default_cache_dir())
        return self.emit(lower_entry_points(graph, target), target)

    def emit(self, entries, target):
        return (emit if self.name == "gpu" else emit_without_machine_code)(entries, target)

    def build_model(self, folder, **target_changes):
        """Builds the checkpoint in `folder`, and puts the artifact beside it."""
        model = read_model(folder)
        return write_model_artifact(folder, model, self.compile(model.graph, self.target(**target_changes)))

    def load(self, out, weights=None, **options):
        if open_artifact(out).manifest.model is None:
            if self.name == "host":
                return host_gpu.load_function_on_host(out, weights)
            return mpkc.load_function(out, device="cpu" if self.name == "emulator" else "cuda", weights=weights)
        if self.name == "host":
            return host_gpu.load_on_host(out, weights, **options)
        if self.name == "emulator":
            return mpkc.load(out, "cpu", weights, **options)
        return mpkc.load(out, "cuda", weights, gpus_for(open_artifact(out).manifest.kernel.requires.gpus), **options)


EMULATOR, HOST, GPU = map(Device, MARKS)


def gpus_for(ranks):
    """A GPU for each rank if the machine has enough, or else the first for all."""
    return list(range(ranks)) if len(find_gpus()) >= ranks else [0] * ranks


def read_model(folder):
    checkpoint = open_checkpoint(folder)
    return lower_model(checkpoint.config(), tensors=checkpoint)


def write_model_artifact(folder, model, compiled):
    info = ModelInfo(
        name=folder.name,
        model_type=model.model_type,
        vocab_size=model.vocab_size,
        max_seq_len=model.max_positions,
        settings=model.settings,
        tied=model.tied,
    )
    return write_graph_artifact(folder, compiled, info)


def write_graph_artifact(folder, compiled, info=None):
    """Puts an artifact beside `folder`, which holds its weights."""
    out, source = folder.with_name(f"{folder.name}.out"), open_checkpoint(folder).source
    write_artifact(out, Manifest(key="", files={}, kernel=compiled.kernel, model=info, source=source), compiled.files)
    return out


def first_split_position(out, kind="single"):
    stage = next(stage for stage in read_program(open_artifact(out), kind).graph.stages if isinstance(stage, Attend))
    assert stage.max_splits > 1, "this target has too few SMs to split attention"
    return next(position for position in range(1 << 20) if stage.variant(position) > 1)


def emit_without_machine_code(entries, target):
    """The emulator reads only a cubin's tables and the harness only the source, so NVRTC's seconds can be saved."""
    schedules = [entry.schedule for entry in entries]
    kernels = (
        f'extern "C" __global__ void {name}() {{}}\n' for name in dict.fromkeys(map(entry_point_name, schedules))
    )
    cubin = nvrtc.compile_cubin("".join([*map(_table, schedules), *kernels]), target.architecture)
    files = {
        CUBIN_FILE: cubin.data,
        PROGRAM_FILE: dump_program(schedules),
        GRAPH_FILE: dump_graph(entries[0].original, target),
        IR_FILES["source"]: generate_source(schedules).encode(),
    }
    return Compiled(describe_kernel(entries[0].original, schedules, target, cubin), files)


def _table(schedule):
    words = ",".join(map(str, tables.encode(schedule).ravel().tolist()))
    return f"__device__ int {tables.symbol(schedule.name)}[] = {{{words}}};\n"
