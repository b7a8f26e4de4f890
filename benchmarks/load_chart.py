"""Draws the lines of `benchmarks.load` for two servers, as each client's speed against that of all together.

    python -m benchmarks.load_chart mpkc.jsonl vLLM.jsonl --title "Qwen3-8B on an H100"

Each server is named after its file.
"""

import json
from collections.abc import Iterator
from math import ceil
from operator import itemgetter
from pathlib import Path

import click

from benchmarks.svg import BASELINE, GRID, MPKC, box, opening, text

Load = dict[str, float]

WIDTH, HEIGHT, LEFT, TOP, RIGHT, BOTTOM = 800, 420, 70, 70, 760, 360
TOTAL_TICK, EACH_TICK = 1000, 50


@click.command(help=__doc__)
@click.argument("paths", metavar="OURS THEIRS", nargs=2, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--title", required=True)
@click.option("-o", "--output", type=click.Path(path_type=Path), default="docs/images/load.svg")
def main(paths: tuple[Path, Path], title: str, output: Path) -> None:
    lines = {path.stem: path.read_bytes().splitlines() for path in paths}
    servers = {name: sorted(map(json.loads, own), key=itemgetter("clients")) for name, own in lines.items()}
    output.write_text("\n".join(_chart(title, servers)) + "\n", encoding="utf-8")


def _chart(title: str, servers: dict[str, list[Load]]) -> Iterator[str]:
    loads = [load for own in servers.values() for load in own]
    most_total = TOTAL_TICK * ceil(max(load["tokens_per_second"] for load in loads) / TOTAL_TICK)
    most_each = EACH_TICK * ceil(max(load["tokens_per_second_each"] for load in loads) / EACH_TICK)

    def place(total: float, each: float) -> tuple[int, int]:
        return round(LEFT + (RIGHT - LEFT) * total / most_total), round(BOTTOM - (BOTTOM - TOP) * each / most_each)

    yield opening(WIDTH, HEIGHT) + text(16, 22, title, size=15)
    yield text(16, 50, "Tokens a second for each client. The labels count the clients.")
    yield text((LEFT + RIGHT) / 2, BOTTOM + 40, "Tokens a second for all clients together", "middle")
    for total in range(0, most_total + 1, TOTAL_TICK):
        x, _ = place(total, 0)
        yield box(x, TOP, 1, BOTTOM - TOP, GRID) + text(x, BOTTOM + 16, f"{total:,}", "middle")
    for each in range(0, most_each + 1, EACH_TICK):
        _, y = place(0, each)
        yield box(LEFT, y, RIGHT - LEFT, 1, GRID) + text(LEFT - 10, y, str(each), "end")
    for number, ((name, own), colour) in enumerate(zip(servers.items(), (MPKC, BASELINE), strict=True)):
        yield box(RIGHT - 140 + 75 * number, 44, 12, 12, colour) + text(RIGHT - 123 + 75 * number, 50, name)
        points = [place(load["tokens_per_second"], load["tokens_per_second_each"]) for load in own]
        corners = " ".join(f"{x},{y}" for x, y in points)
        yield f'<polyline points="{corners}" fill="none" stroke="{colour}" stroke-width="2.5"/>'
        for (x, y), load in zip(points, own, strict=True):
            rivals = (other["tokens_per_second_each"] for other in loads if other["clients"] == load["clients"])
            side = 1 if load["tokens_per_second_each"] == max(rivals) else -1
            label = text(x + 8 * side, y - 12 * side, f"{load['clients']:g}", "middle")
            yield f'<circle cx="{x}" cy="{y}" r="4.5" fill="{colour}"/>{label}'
    yield "</svg>"


if __name__ == "__main__":
    main()
