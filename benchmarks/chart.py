"""Draws the rows of `benchmarks.compare --json` as bars of efficiency: python -m benchmarks.chart ROWS"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from benchmarks.svg import BASELINE, GRID, MPKC, box, opening, text

WIDTH, LEFT, TOP = 800, 130, 64
FLOOR_LENGTH, BAR, GROUP = 520, 17, 48


@click.command(help=__doc__)
@click.argument("rows_path", metavar="ROWS", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("-o", "--output", type=click.Path(path_type=Path), default="docs/images/efficiency.svg")
def main(rows_path: Path, output: Path) -> None:
    output.write_text("\n".join(_chart(json.loads(rows_path.read_bytes()))) + "\n", encoding="utf-8")


def _chart(rows: list[dict[str, Any]]) -> Iterator[str]:
    bottom = TOP + GROUP * len(rows)
    yield opening(WIDTH, bottom + 30)
    devices = ", ".join(sorted({row["device"] for row in rows}))
    yield text(16, 22, f"Efficiency (floor / time) and ms per token on {devices}", size=15)
    for x, colour, name in ((LEFT, MPKC, "mpkc"), (LEFT + 80, BASELINE, "torch.compile baseline")):
        yield box(x, 42, 12, 12, colour) + text(x + 17, 48, name)
    for percent in range(0, 101, 25):
        x = LEFT + FLOOR_LENGTH * percent // 100
        yield box(x, TOP, 1, bottom - TOP, GRID) + text(x, bottom + 12, f"{percent}%", "middle")
    for number, row in enumerate(rows):
        y = TOP + GROUP * number + 6
        yield text(LEFT - 10, y + BAR / 2, row["model"], "end", size=13)
        yield text(LEFT - 10, y + 3 * BAR / 2, f"{row['context']}+{row['new_tokens']}", "end")
        yield _bar(y, row["floor_ms"], row["ms_per_token"], MPKC)
        if row["baseline_ms"]:
            yield _bar(y + BAR, row["floor_ms"], min(row["baseline_ms"].values()), BASELINE)
    yield "</svg>"


def _bar(y: float, floor_ms: float, ms: float, colour: str) -> str:
    length = FLOOR_LENGTH * floor_ms / ms
    label = text(LEFT + length + 6, y + BAR / 2, f"{floor_ms / ms:.0%}, {ms:.2f} ms")
    return box(LEFT, y, length, BAR - 1, colour) + label


if __name__ == "__main__":
    main()
