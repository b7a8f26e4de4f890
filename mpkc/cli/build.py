import time
from typing import Any

import click

from mpkc import api
from runtime_loader.artifact.manifest import CACHE_DTYPES
from runtime_loader.weights.formats import quantized_formats


@click.command()
@click.argument("model")
@click.option("-o", "--out", metavar="OUT", help="The folder to write. An artifact in it is replaced.")
@click.option("--gpus", type=int, default=1, show_default=True, help="Divide the model among up to 8 GPUs of a host.")
@click.option("--hosts", type=int, default=1, show_default=True, help="Give each of so many hosts a range of layers.")
@click.option(
    "--target",
    metavar="NAME|FILE",
    multiple=True,
    help="One of `mpkc targets`, or a target file. Repeat it for a mixed fleet.  [default: the GPU here, else h100]",
)
@click.option("--sms", type=int, help="Schedule each GPU for fewer SMs than the target has.")
@click.option("--max-seq-len", type=int, help="The most tokens in a sequence.  [default: the model's maximum]")
@click.option("--max-batch", type=int, default=64, show_default=True, help="The most sequences in a step, up to 256.")
@click.option(
    "--quantize", type=click.Choice([*quantized_formats()]), help="Quantize the layers' matrices as they are loaded."
)
@click.option(
    "--compress/--no-compress",
    default=None,
    help="Stream BF16 matrices at 12 bits a weight, with the same logits.  [default: where it is faster]",
)
@click.option(
    "--draft",
    metavar="ngram|mtp|MODEL",
    help="Guess tokens ahead: by lookup, or with an MTP head, a smaller model, DFlash or EAGLE-3.",
)
@click.option(
    "--draft-tokens", type=int, metavar="K", help="The drafts of a round, up to 15.  [default: by the drafter]"
)
@click.option(
    "--kv-cache-dtype",
    type=click.Choice([*CACHE_DTYPES]),
    default="bf16",
    show_default=True,
    help="How keys and values are kept. fp8 takes half the memory.",
)
@click.option(
    "--tuning",
    metavar="FILE|NAME",
    multiple=True,
    help="What `mpkc tune` wrote, or a shipped one. Repeat it for each target.",
)
@click.option("--plugin", "plugins", metavar="FILE", multiple=True, help="Run a Python file that registers a decoder.")
@click.option("--revision", metavar="REV", help="A branch, tag or commit on the Hub.  [default: main]")
@click.option("--config-only", is_flag=True, help="Do not look at the weights. MODEL may then be a preset.")
@click.option("--bundle-weights", is_flag=True, help="Copy the weights into OUT, for a machine with no network.")
@click.option("--cache-dir", metavar="DIR", help="[default: MPKC_CACHE_DIR, else ~/.cache/mpkc]")
@click.option("--no-cache", is_flag=True, help="Neither read nor write the cache of kernels.")
@click.option("--print-key", is_flag=True, help="Print a cache key for all of OUT, and build nothing.")
def build(
    model: str,
    out: str | None,
    plugins: tuple[str, ...],
    print_key: bool,
    cache_dir: str | None,
    no_cache: bool,
    **options: Any,
) -> None:
    """Compile MODEL, a Hub id or a folder. Needs no GPU."""
    if plugins:
        from mpkc.graph.decoders import run_plugins

        run_plugins(plugins)
    if print_key:
        from mpkc.pipeline.job import BuildJob, Options

        click.echo(BuildJob(model, Options(**options)).key())
        return
    if not out:
        raise click.UsageError("Missing option '-o' / '--out'.")
    start = time.perf_counter()
    api.build(model, out, cache_dir=cache_dir, no_cache=no_cache, **options)
    click.echo(f"Built {click.format_filename(out)} in {time.perf_counter() - start:.1f} s", err=True)
