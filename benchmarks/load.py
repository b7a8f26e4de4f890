"""Loads an OpenAI-compatible server on loopback with clients that each send a request as soon as their last has ended.

    python -m benchmarks.load PORT 1 16 64 256 > mpkc.jsonl

It prints a line of JSON for each number of clients. With several, lengths vary from half to one and a half times
those given. No two prompts share a prefix.
"""

import asyncio
import json
import random
import time
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import click
import numpy as np

from benchmarks.loopback import HOST


@dataclass(frozen=True)
class Answer:
    sent_at: float
    arrivals: list[float]
    """Of its events. A server that falls behind may put several tokens into one."""
    tokens: int


@click.command(help=__doc__)
@click.argument("port", type=int)
@click.argument("crowds", metavar="CLIENTS...", type=click.IntRange(1), nargs=-1, required=True)
@click.option("--prompt", default=1024, show_default=True)
@click.option("--new-tokens", default=256, show_default=True)
@click.option("--rounds", default=4, show_default=True, help="Requests for each client.")
@click.option("--model", help="The name that the server wants, if any.")
def main(port: int, crowds: tuple[int, ...], prompt: int, new_tokens: int, rounds: int, model: str | None) -> None:
    asyncio.run(measure(port, 4, min(prompt, 256), min(new_tokens, 16), 2, model, seed="warm-up"))
    for clients in crowds:
        click.echo(json.dumps(asyncio.run(measure(port, clients, prompt, new_tokens, rounds, model, str(clients)))))


async def measure(
    port: int, clients: int, prompt: int, new_tokens: int, rounds: int, model: str | None, seed: str, words: int = 30000
) -> dict[str, float]:
    rng = random.Random(seed)

    def body() -> dict[str, Any]:
        lengths = [n if clients == 1 else rng.randint(n // 2, n * 3 // 2) for n in (prompt, new_tokens)]
        fields = {"prompt": [rng.randrange(3, words) for _ in range(lengths[0])], "max_tokens": lengths[1]}
        options = {"temperature": 0, "ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        return fields | options | ({"model": model} if model else {})

    bodies, answers = [body() for _ in range(clients * rounds)], list[Answer]()

    async def client() -> None:
        while bodies:
            answers.append(await _ask(port, bodies.pop()))

    start = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(clients)))
    seconds = time.perf_counter() - start
    firsts = [answer.arrivals[0] - answer.sent_at for answer in answers]
    gaps = [later - earlier for answer in answers for earlier, later in pairwise(answer.arrivals)]
    speeds = [(answer.tokens - 1) / (answer.arrivals[-1] - answer.arrivals[0]) for answer in answers]
    figures = {
        "tokens_per_second": sum(answer.tokens for answer in answers) / seconds,
        "tokens_per_second_each": np.median(speeds),
    }
    for name, samples in (("first_token", firsts), ("gap", gaps)):
        figures |= {f"{name}_p{rank}_ms": 1e3 * np.percentile(samples, rank) for rank in (50, 99)}
    return {"clients": clients} | {name: round(float(figure), 2) for name, figure in figures.items()}


async def _ask(port: int, body: dict[str, Any]) -> Answer:
    """HTTP/1.0 has no chunks, so the events are just lines. A library's client would take more time than the server."""
    data, arrivals, tokens = json.dumps(body).encode(), [], 0
    sent_at = time.perf_counter()
    reader, writer = await asyncio.open_connection(HOST, port)
    head = f"POST /v1/completions HTTP/1.0\r\nContent-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n"
    writer.write(head.encode() + data)
    if b" 200 " not in (status := await reader.readline()):
        raise click.ClickException(f"The server answered {status + await reader.read()!r}.")
    while (line := await reader.readline()) and not line.startswith(b"data: [DONE]"):
        if line.startswith(b"data: {"):
            event = json.loads(line.removeprefix(b"data: "))
            arrivals += [time.perf_counter()] * bool(event.get("choices"))
            tokens = (event.get("usage") or {}).get("completion_tokens", tokens)
    writer.close()
    if tokens != body["max_tokens"]:
        raise click.ClickException(f"An answer has {tokens} tokens, and not {body['max_tokens']}.")
    return Answer(sent_at, arrivals, tokens)


if __name__ == "__main__":
    main()
