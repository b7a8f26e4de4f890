import json
from dataclasses import asdict
from typing import Any

import click
from rich.console import Console
from rich.table import Table

from mpkc import api
from mpkc.cli.options import loading_options, numbers, speculate_option, without_fallback
from mpkc.measure.bench import Benchmark, DraftedResult, run_benchmark
from mpkc.measure.workload import Workload
from runtime_loader.artifact.folder import open_artifact
from runtime_loader.errors import UsageError
from runtime_loader.scheduling.sampling import Sampling


@click.command()
@loading_options
@click.option(
    "--context", "contexts", callback=numbers, default="32", show_default=True, metavar="N,...", help="Prompt lengths."
)
@click.option("--new-tokens", type=click.IntRange(min=2), default=128, show_default=True)
@click.option(
    "--batch", "batches", callback=numbers, default="1", show_default=True, metavar="N,...", help="Sequences."
)
@click.option("--temperature", type=float, default=0.0, show_default=True)
@click.option("--top-p", type=float, default=1.0, show_default=True)
@click.option("--repeats", type=click.IntRange(min=1), default=5, show_default=True, help="The median run is reported.")
@speculate_option
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead of a table.")
def bench(
    contexts: tuple[int, ...],
    new_tokens: int,
    batches: tuple[int, ...],
    temperature: float,
    top_p: float,
    repeats: int,
    as_json: bool,
    **loading: Any,
) -> None:
    """Time the artifact in OUT against the floor that this GPU's memory sets."""
    sampling, artifact = Sampling(temperature=temperature, top_p=top_p), open_artifact(loading["out"])
    if sampling.is_greedy and top_p != 1:
        raise UsageError("--top-p has no effect at --temperature 0. Give a temperature, or drop it.")
    workloads = [Workload(context, new_tokens, batch, sampling) for context in contexts for batch in batches]
    for workload in workloads:
        workload.check(artifact)
    with api.load(**without_fallback(loading)) as engine:
        benchmark = run_benchmark(engine, workloads, repeats)
    if as_json:
        click.echo(json.dumps(asdict(benchmark), indent=2))
    else:
        _print_table(benchmark)


def _print_table(benchmark: Benchmark) -> None:
    def cell(value: float | None, style: str) -> str:
        return "-" if value is None else format(value, style)

    bandwidth = f", reading {benchmark.bytes_per_second / 1e12:.3f} TB/s" if benchmark.bytes_per_second else ""
    click.echo(f"{benchmark.model!r} on {benchmark.device}{bandwidth}")
    table = Table(box=None, pad_edge=False)
    for heading in ("Tokens", "Batch", "First ms", "ms/token", "Tokens/s", "Floor ms", "Efficiency", "J/token"):
        table.add_column(heading, justify="right")
    for result in benchmark.results:
        table.add_row(
            f"{result.context}+{result.new_tokens}",
            str(result.batch),
            cell(result.first_token_ms, ".2f"),
            cell(result.ms_per_token, ".4f"),
            cell(1e3 * result.batch / result.ms_per_token, ".1f"),
            cell(result.floor_ms, ".4f"),
            cell(result.efficiency, ".1%"),
            cell(result.joules_per_token, ".3f"),
        )
    Console().print(table)
    for result in (result for result in benchmark.results if isinstance(result, DraftedResult) and result.ms_per_round):
        floor = f" (floor {result.round_floor_ms:.4f})" if result.round_floor_ms else ""
        click.echo(
            f"{result.context}+{result.new_tokens}, batch {result.batch}: {result.steps:g} steps, "
            f"{result.accepted_tokens:g} accepted tokens, {result.ms_per_round:.4f} ms{floor} a round of "
            f"{result.drafts} drafts"
        )
