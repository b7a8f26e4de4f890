"""What `--kv-cache-dtype fp8` costs in accuracy: `python -m benchmarks.kv_cache`.

mpkc itself scores the text, on the GPU or in the emulator.
"""

import tempfile
from pathlib import Path

import click
import numpy as np

import mpkc
from benchmarks.quantization import MODEL, TEXT, TOKENS, print_accuracy
from runtime_loader.artifact.manifest import CACHE_DTYPES
from runtime_loader.engine import Engine
from runtime_loader.scheduling.backend import Floats

ROWS = 16


def logits_of(engine: Engine, tokens: list[int]) -> Floats:
    """Takes several positions in a step, which the emulator runs far faster than one by one."""
    parts = []
    with engine.exclusive(len(tokens)) as loan:
        state = loan.sequence()
        while rows := min(ROWS, len(tokens) - state.length):
            ((outcome,),) = loan.run([state.span(tokens, rows, outputs=rows)], logits=True)
            assert outcome.logits is not None
            parts.append(outcome.logits)
            state.advance(tokens, rows)
    return np.concatenate(parts)


@click.command()
@click.argument("model", default=MODEL)
@click.option("--device", type=click.Choice(["auto", "cuda", "cpu"]), default="auto")
@click.option("--tokens", "count", type=click.IntRange(min=1), default=TOKENS, show_default=True)
@click.option("--sms", type=int, help="The emulator is faster with few.")
def main(model: str, device: str, count: int, sms: int | None) -> None:
    logits = {}
    with tempfile.TemporaryDirectory() as folder:
        for dtype in CACHE_DTYPES:
            out = mpkc.build(model, Path(folder, dtype), sms=sms, max_batch=ROWS, kv_cache_dtype=dtype)
            with mpkc.load(out, device) as engine:
                tokens = engine.tokenizer.encode_raw(TEXT)[: count + 1]
                logits[dtype] = logits_of(engine, tokens[:-1])
    print_accuracy("KV cache", logits.items(), tokens[1:])


if __name__ == "__main__":
    main()
