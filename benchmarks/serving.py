"""Latency over HTTP for the artifact in OUT, on random weights: python -m benchmarks.serving OUT"""

import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path
from statistics import median

import click
import numpy as np

import mpkc
from benchmarks.loopback import Stream, starting_server
from runtime_loader.artifact.folder import open_artifact
from runtime_loader.engine import Engine

BATCH = 8
SHORT_PROMPT, ANSWER = 32, 256
CONTEXT, NEW_TURN, LONG_PROMPT = 8192, 64, 32768
STREAMING_REPEATS, TURNS = 2, 40


@dataclass(frozen=True)
class Latency:
    what: str
    samples: int
    p50_ms: float
    p99_ms: float

    @classmethod
    def of(cls, what: str, seconds: Sequence[float]) -> "Latency":
        p50, p99 = np.percentile(seconds, [50, 99]).tolist()
        return cls(what, len(seconds), 1e3 * p50, 1e3 * p99)


class Workloads:
    """Every prompt is fresh noise, so a prefix is reused only where a workload repeats it."""

    def __init__(self, port: int, vocab_size: int, scale: int) -> None:
        self._port, self._vocab_size, self._scale = port, vocab_size, scale
        self._rng = np.random.default_rng(0)

    def streaming_cost(self, engine: Engine) -> dict[str, float]:
        """The two sides take turns, so that a drifting clock favours neither."""
        answer, in_process, over_http = self._scaled(ANSWER), [], []
        list(engine.generate(self._prompt(SHORT_PROMPT), 4, ignore_eos=True))
        Stream(self._port, self._prompt(SHORT_PROMPT), 4).finish()
        for _ in range(STREAMING_REPEATS):
            prompt = self._prompt(SHORT_PROMPT)
            arrivals = [time.perf_counter() for _ in engine.generate(prompt, answer, ignore_eos=True)]
            in_process.append(_ms_per_token(arrivals))
            over_http.append(_ms_per_token(Stream(self._port, prompt, answer).finish().arrivals))
        base, served = median(in_process), median(over_http)
        return {"in_process_ms_per_token": base, "http_ms_per_token": served, "overhead": served / base - 1}

    def latencies(self) -> Iterator[Latency]:
        yield self._next_turn()
        yield from self._long_prompt_joins()
        yield self._full_batch()

    def _next_turn(self) -> Latency:
        history = self._prompt(CONTEXT)
        Stream(self._port, history + self._prompt(NEW_TURN), 1).finish()
        turns = [Stream(self._port, history + self._prompt(NEW_TURN), 1).finish() for _ in range(TURNS)]
        cached = min(turn.cached_tokens for turn in turns)
        what = f"First token, {cached} cached and {len(history) + self._scaled(NEW_TURN) - cached} new tokens"
        return Latency.of(what, [turn.arrivals[0] - turn.sent_at for turn in turns])

    def _long_prompt_joins(self) -> Iterator[Latency]:
        prompt = self._prompt(LONG_PROMPT)
        running = Stream(self._port, self._prompt(SHORT_PROMPT))
        running.await_tokens(4)
        joining = Stream(self._port, prompt, 1).finish()
        running.await_tokens(len(running.arrivals) + 1)
        running.abandon()
        gaps = _gaps(running.finish(), joining.sent_at, joining.arrivals[0])
        yield Latency.of(f"Token gap while a prompt of {len(prompt)} joins", gaps)
        yield Latency.of("First token of that prompt", [joining.arrivals[0] - joining.sent_at])

    def _full_batch(self) -> Latency:
        streams = [Stream(self._port, self._prompt(CONTEXT)) for _ in range(BATCH)]
        for stream in streams:
            stream.await_tokens(2)
        last = max(streams, key=lambda stream: stream.arrivals[0])
        steps = self._scaled(ANSWER)
        last.await_tokens(steps)
        for stream in streams:
            stream.abandon()
        start, end = last.arrivals[1], last.arrivals[steps - 1]
        gaps = [gap for stream in streams for gap in _gaps(stream.finish(), start, end)]
        return Latency.of(f"Token gap, batch {BATCH} at a context of {self._scaled(CONTEXT)}", gaps)

    def _scaled(self, length: int) -> int:
        return max(4, length // self._scale)

    def _prompt(self, length: int) -> list[int]:
        return [int(token) for token in self._rng.integers(self._vocab_size, size=self._scaled(length))]


def _ms_per_token(arrivals: Sequence[float]) -> float:
    return 1e3 * (arrivals[-1] - arrivals[0]) / (len(arrivals) - 1)


def _gaps(stream: Stream, start: float, end: float) -> list[float]:
    """Those that overlap the interval. Tokens that came in one write have gaps of zero between them."""
    return [after - before for before, after in pairwise(stream.arrivals) if after > start and before < end]


@click.command(help=__doc__)
@click.argument("out")
@click.option("--device", type=click.Choice(["cuda", "cpu"]), default="cuda", show_default=True)
@click.option("--scale", type=click.IntRange(min=1), default=1, help="Divide every length by this, for a trial.")
@click.option("--prefill-chunk", type=click.IntRange(min=1), help="For the server.")
@click.option("--json", "json_path", type=click.Path(path_type=Path), help="Also write the JSON to this file.")
def main(out: str, device: str, scale: int, prefill_chunk: int | None, json_path: Path | None) -> None:
    model = open_artifact(out).manifest.model
    if model is None or model.max_seq_len <= LONG_PROMPT // scale:
        raise click.UsageError(f"OUT must be a model with more than {LONG_PROMPT // scale} positions. Raise --scale.")
    # Room for the batch and its answers, and little enough to leave memory for the engine in this process.
    flags = [f"--kv-cache-tokens={BATCH * (CONTEXT // scale + 2048)}", f"--max-batch={BATCH}"]
    flags += [f"--prefill-chunk={prefill_chunk}"] if prefill_chunk else []
    with starting_server([out, f"--device={device}", "--weights=random", *flags]) as await_port:
        with mpkc.load(out, device, "random") as engine:
            workloads = Workloads(await_port(), model.vocab_size, scale)
            name, cost = engine.backend.name, workloads.streaming_cost(engine)
        click.echo(f"{model.name} on {name}\n\n| In process, ms/token | Over HTTP | Overhead |\n|---|---|---|")
        click.echo("| {in_process_ms_per_token:.4f} | {http_ms_per_token:.4f} | {overhead:+.2%} |".format(**cost))
        click.echo("\n| Over HTTP | Samples | p50 ms | p99 ms |\n|---|---|---|---|")
        latencies = []
        for latency in workloads.latencies():
            click.echo(f"| {latency.what} | {latency.samples} | {latency.p50_ms:.2f} | {latency.p99_ms:.2f} |")
            latencies.append(asdict(latency))
    report = json.dumps({"model": model.name, "device": name, "scale": scale, **cost, "latencies": latencies})
    click.echo(f"\n{report}")
    if json_path:
        json_path.write_text(report + "\n")


if __name__ == "__main__":
    main()
