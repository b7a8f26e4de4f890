from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

from mpkc.cli.options import loading_options
from mpkc.measure.workload import Workload
from runtime_loader.artifact.folder import open_artifact
from runtime_loader.cuda.device_selection import NoUsableGpu
from runtime_loader.errors import MpkcError, UsageError
from runtime_loader.loading import load_on_gpu
from runtime_loader.scheduling.worker import SchedulingOptions
from runtime_loader.support.files import real_path

if TYPE_CHECKING:
    from mpkc.measure.trace import Trace

_STALLS = 5


@click.command()
@loading_options
@click.option("--context", type=int, default=96, show_default=True, help="The tokens that the step attends to.")
@click.option("--batch", type=int, default=1, show_default=True, help="The sequences in the step.")
@click.option("--prefill", is_flag=True, help="Record the prefill of --context tokens instead.")
@click.option("-o", "--output", type=click.Path(file_okay=False, path_type=Path), default="profile", show_default=True)
def profile(context: int, batch: int, prefill: bool, output: Path, **loading: Any) -> None:
    """Record each task of one step on each SM. Needs a GPU and NVRTC."""
    from mpkc.kernels.program import read_schedule
    from mpkc.measure.export import write_html, write_perfetto
    from mpkc.measure.trace import compile_instrumented, record_trace
    from mpkc.pipeline.staging import check_creatable, replacing_file
    from mpkc.pipeline.stored_graph import in_current_format

    if loading["device"] == "cpu":
        raise UsageError("`mpkc profile` reads the GPU's clock, so it cannot use --device cpu.")
    artifact = open_artifact(loading["out"])
    Workload(context, 1, batch).check(artifact)
    widest = min(view.manifest.kernel.rows("prefill") for view in artifact.for_each_target())
    if prefill and not widest:
        raise UsageError("--prefill has nothing to record: this artifact has no prefill kernel. Drop it.")
    if prefill and (batch > 1 or context > widest):
        raise UsageError(f"--prefill records one launch: give no --batch, and a --context of at most {widest}.")
    if real_path(output).is_relative_to(real_path(artifact.folder)):
        raise UsageError("--output is inside OUT, which holds only what `mpkc build` writes. Give another folder.")
    files = {output / "trace.json": write_perfetto, output / "timeline.html": write_html}
    for path in files:
        check_creatable(path)
        if path.is_dir():
            raise MpkcError(f"Cannot write {str(path)!r}: it is a folder. Move it away, or give another --output.")
    try:
        engine = load_on_gpu(in_current_format(artifact), loading["weights"], loading["devices"], SchedulingOptions())
    except NoUsableGpu:
        raise MpkcError("`mpkc profile` needs a GPU that mpkc supports. `mpkc doctor` lists those here.") from None
    with engine:
        kernel = engine.artifact.manifest.kernel  # The engine has picked one of the artifact's targets.
        schedule = read_schedule(engine.artifact, kernel.entry_point_for(context if prefill else batch).kind)
        cubin = compile_instrumented(schedule, kernel.requires.architecture)
        trace = record_trace(engine, schedule, cubin, context, batch, prefill)
    for path, write in files.items():
        with replacing_file(path) as new:
            write(trace, new)
    print_summary(trace)
    click.echo(f"Wrote {output / 'timeline.html'} for a browser and {output / 'trace.json'} for Perfetto", err=True)


def print_summary(trace: "Trace") -> None:
    from mpkc.measure.summary import longest_stalls, time_by_op

    ops = time_by_op(trace)
    floor, step = sum(op.floor for op in ops), trace.nanoseconds / 1e3
    click.echo(f"{trace.model!r} on {trace.device} at position {trace.position}: {step:.1f} us, floor {floor:.1f} us")
    table = Table("Op", box=None, pad_edge=False)
    for heading in ("Calls", "Time us", "Floor us", "Hand-off", "Ring wait", "Input wait", "Run"):
        table.add_column(heading, justify="right")
    for op in ops:
        means = (f"{mean:.2f}" for mean in (op.handoff, op.stream_wait, op.input_wait, op.run))
        table.add_row(Text(op.name), str(op.calls), f"{op.time:.1f}", f"{op.floor:.1f}", *means)
    Console(width=max(100, Console().width)).print(table)
    click.echo("The last four columns are means for one task, in us. Longest stalls:")
    for span in longest_stalls(trace, _STALLS):
        cause = "the ring" if 2 * span.stream_ready > span.start + span.inputs_ready else "its inputs"
        task = f"{trace.stage_names[span.stage]}, iteration {span.iteration}, {trace.sm_name(span.sm)}"
        click.echo(f"{(span.inputs_ready - span.start) / 1e3:8.2f} us  {task}, waiting for {cause}")
