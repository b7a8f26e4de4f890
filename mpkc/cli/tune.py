import click

from mpkc.cli.options import numbers
from runtime_loader.artifact.folder import Artifact, open_artifact
from runtime_loader.errors import MpkcError, UsageError
from runtime_loader.support.files import real_path
from runtime_loader.support.progress import time_progress

_USUAL_CONTEXT = 96


@click.command()
@click.argument("out")
@click.option("-o", "file", metavar="FILE", default="tuning.json", show_default=True, help="The tuning file to write.")
@click.option("--seconds", type=click.FloatRange(1, 1e6), default=300, show_default=True, help="The time budget.")
@click.option("--context", type=click.IntRange(min=1), help="The tokens in the KV cache.  [default: 96, if they fit]")
@click.option(
    "--new-tokens", type=click.IntRange(min=2), default=32, show_default=True, help="The steps of one timing."
)
@click.option("--predict", is_flag=True, help="Time nothing, and take the cost model's choice. Needs no GPU.")
@click.option("--target", metavar="NAME", help="With --predict, one of its targets.  [default: the first]")
@click.option("--device", type=click.Choice(["auto", "cuda", "cpu"]), default="auto", help="cpu times the emulator.")
@click.option("--devices", callback=numbers, metavar="N,...", help="A GPU for each rank.")
def tune(
    out: str,
    file: str,
    seconds: float,
    context: int | None,
    new_tokens: int,
    predict: bool,
    target: str | None,
    device: str,
    devices: tuple[int, ...] | None,
) -> None:
    """Search for a faster kernel than the one in OUT, for `mpkc build --tuning`. It uses random weights."""
    from mpkc.measure.workload import Workload
    from mpkc.pipeline.stored_graph import read_graph
    from mpkc.pipeline.tuning import check_replaceable
    from mpkc.tuner import Trials, predict_best, time_best

    if predict and (device != "auto" or devices):
        raise UsageError("--predict runs nothing, so --device and --devices have no effect. Drop one of them.")
    if target and not predict:
        raise UsageError("--target is for --predict. Without that, the GPU here decides.")
    artifact, path = open_artifact(out), real_path(file)
    if artifact.manifest.kernel.other_hosts:
        raise UsageError("A tuning is for one host, and this artifact was built with --hosts.")
    room = artifact.manifest.model.max_seq_len - new_tokens if artifact.manifest.model else _USUAL_CONTEXT
    workload = Workload(context := context or max(1, min(_USUAL_CONTEXT, room)), new_tokens)
    if path.is_relative_to(artifact.folder):
        raise UsageError(f"-o {file!r} is inside OUT, which the next build replaces. Put it elsewhere.")
    check_replaceable(path)
    if artifact.manifest.model:
        workload.check(artifact)
    chosen = artifact.for_target(target) if predict or device == "cpu" else _for_the_gpu(artifact, devices)
    graph, gpu_target = read_graph(chosen)
    with time_progress(seconds) as progress:
        if predict:
            progress("Searching")
            tuning = predict_best(graph, gpu_target, context, seconds)
        else:
            device = "cuda" if device == "auto" else device
            trials = Trials(graph, gpu_target, artifact.manifest.model, workload, device, devices)
            tuning = time_best(graph, gpu_target, context, seconds, trials, progress)
    tuning.save(path)
    click.echo(tuning)
    click.echo(f"Wrote {click.format_filename(file)}. Use it with `mpkc build --tuning`.", err=True)


def _for_the_gpu(artifact: Artifact, devices: tuple[int, ...] | None) -> Artifact:
    from runtime_loader.cuda.device_selection import choose_gpus, choose_kernel
    from runtime_loader.cuda.driver import find_gpus

    if not (present := find_gpus()):
        raise MpkcError("Timing needs a GPU, and there is none here. With --predict, the cost model chooses alone.")
    return choose_kernel(artifact, choose_gpus(artifact.manifest, present, devices))
