"""`mpkc bench` and the PyTorch baselines on the same GPU, one after the other: python -m benchmarks.compare"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import click

WORKLOADS = {
    "qwen3-0.6b": [(32, 128)],
    "llama-3.2-1b": [(32, 128), (8192, 128)],
    "qwen3-1.7b": [(32, 128)],
    "qwen3-8b": [(32, 128), (64, 1024), (8192, 128)],
    "llama-3.1-8b": [(32, 128)],
    "qwen3-32b": [(32, 128)],
}
PREFILLED = ("llama-3.2-1b", "qwen3-8b")
PROMPT_TOKENS = 2048


@click.command(help=__doc__)
@click.argument("shapes", nargs=-1, type=click.Choice(list(WORKLOADS)))
@click.option("--artifacts", type=click.Path(path_type=Path), default="out/benchmarks", help="Missing ones are built.")
@click.option("--json", "json_path", type=click.Path(path_type=Path), help="Also write the decode rows to this file.")
@click.option("--no-baseline", is_flag=True, help="Measure only mpkc's decoding.")
def main(shapes: tuple[str, ...], artifacts: Path, json_path: Path | None, no_baseline: bool) -> None:
    shapes, rows = shapes or tuple(WORKLOADS), []
    for shape in shapes:
        if not (artifacts / shape).exists():
            build = "build", shape, "--config-only", "--max-batch=16", "--no-compress", f"--out={artifacts / shape}"
            subprocess.run([sys.executable, "-m", "mpkc", *build], check=True)

    _print_row(
        "Shape", "Tokens", "Floor ms", "mpkc ms", "Efficiency", "Baseline ms", "J/token", "TB/s", "GPU", rule=True
    )
    for shape in shapes:
        lengths = [str(context + new_tokens // 2) for context, new_tokens in WORKLOADS[shape]]
        baseline = {} if no_baseline else _run_for_json("benchmarks.baseline", shape, *lengths)
        for (context, new_tokens), length in zip(WORKLOADS[shape], lengths, strict=True):
            row = _bench(artifacts / shape, context, new_tokens)
            row["baseline_ms"] = baseline.get(length)
            rows.append(row)
            _print_row(
                shape,
                f"{context}+{new_tokens}",
                f"{row['floor_ms']:.3f}",
                f"{row['ms_per_token']:.3f}",
                f"{row['efficiency']:.1%}",
                f"{min(row['baseline_ms'].values()):.3f}" if baseline else "-",
                f"{row['joules_per_token']:.2f}" if row["joules_per_token"] else "-",
                f"{row['bytes_per_second'] / 1e12:.3f}",
                row["device"],
            )
            if json_path:
                json_path.write_text(json.dumps(rows, indent=2) + "\n")

    if not no_baseline and (prefilled := [shape for shape in shapes if shape in PREFILLED]):
        click.echo()
        _print_row("Shape", "Prompt", "mpkc first token ms", "PyTorch ms", "Ratio", rule=True)
        for shape in prefilled:
            theirs = _run_for_json("benchmarks.prefill_baseline", shape, str(PROMPT_TOKENS))
            ours = _bench(artifacts / shape, PROMPT_TOKENS, 2)["first_token_ms"]
            _print_row(shape, str(PROMPT_TOKENS), f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}")


def _bench(out: Path, context: int, new_tokens: int) -> dict[str, Any]:
    sizes = f"--context={context}", f"--new-tokens={new_tokens}", f"--repeats={1 if new_tokens > 512 else 3}"
    report = _run_for_json("mpkc", "bench", str(out), "--weights=random", "--json", *sizes)
    return {**report.pop("results")[0], **report}


def _run_for_json(module: str, *arguments: str) -> Any:
    """A process of its own gives each side the whole GPU."""
    command = [sys.executable, "-m", module, *arguments]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def _print_row(*cells: str, rule: bool = False) -> None:
    click.echo(f"| {' | '.join(cells)} |" + ("\n" + "|---" * len(cells) + "|" if rule else ""))


if __name__ == "__main__":
    main()
