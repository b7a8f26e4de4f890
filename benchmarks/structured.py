"""What a JSON schema adds to the time of a token, through the scheduler, with random weights.

    python -m benchmarks.structured OUT 1 64

The cost of a mask depends on the vocabulary, so build OUT from a folder or a repository that has the model's tokenizer.
Random weights choose any allowed token, and so each schema keeps them in one kind of place for the whole answer.
"""

import time
from statistics import median
from typing import Any

import click
import numpy as np

import mpkc
from runtime_loader.engine import Engine
from runtime_loader.scheduling.guide import Grammar
from runtime_loader.scheduling.sampling import Sampling
from runtime_loader.text.grammar import json_rule

_PROMPT_TOKENS, _NEW_TOKENS, _SKIPPED_TOKENS = 32, 128, 16


def _records(**properties: dict[str, Any]) -> dict[str, Any]:
    record = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    return {"type": "array", "items": record, "minItems": 100}


_SCHEMAS = {
    "Numbers and enums": _records(
        id={"type": "integer", "minimum": 0, "maximum": 99999},
        day={"type": "string", "format": "date"},
        unit={"enum": ["celsius", "fahrenheit", "kelvin"]},
        checked={"type": "boolean"},
    ),
    "Free text": _records(title={"type": "string"}, body={"type": "string"}),
    "Bounded text": _records(name={"type": "string", "maxLength": 24}, note={"type": "string", "maxLength": 80}),
}


def _ms_a_step(engine: Engine, sequences: int, grammar: Grammar | None) -> float:
    """Of the last sequence, once all prompts have ended."""
    prompts = np.random.default_rng(0).integers(engine.model.vocab_size, size=(sequences, _PROMPT_TOKENS)).tolist()
    with engine.exclusive(0):
        *others, last = [
            engine.submit(prompt, max_new_tokens=_NEW_TOKENS, sampling=Sampling(), grammar=grammar, ignore_eos=True)
            for prompt in prompts
        ]
    arrivals = [time.perf_counter() for _ in last]
    assert {len(arrivals), *(len(list(other)) for other in others)} == {_NEW_TOKENS}
    return 1e3 * float(np.diff(arrivals[_SKIPPED_TOKENS:-_SKIPPED_TOKENS]).mean())


@click.command(help=__doc__)
@click.argument("out")
@click.argument("batches", type=click.IntRange(min=1), nargs=-1, required=True)
@click.option("--repeats", default=3, help="The median of this many runs is reported.")
def main(out: str, batches: tuple[int, ...], repeats: int) -> None:
    with mpkc.load(out, "cuda", "random", prefix_reuse=False) as engine:
        grammars = {name: engine.grammars.compile(f"start: {json_rule(schema)}") for name, schema in _SCHEMAS.items()}
        print("Sequences  Schema             ms a step  Added")
        for sequences in batches:
            _ms_a_step(engine, sequences, None)  # It sizes the pools.
            runs = [[_ms_a_step(engine, sequences, x) for x in (None, *grammars.values())] for _ in range(repeats)]
            times = list(map(median, zip(*runs, strict=True)))
            for name, ms in zip(["None", *grammars], times, strict=True):
                print(f"{sequences:>9}  {name:<17}  {ms:>9.3f}  {ms / times[0] - 1:>5.1%}", flush=True)


if __name__ == "__main__":
    main()
