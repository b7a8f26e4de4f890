"""What the processes of a test's job run: `python -m tests.support.cluster_program DEVICE RESULTS OUT...`."""

import json
import sys
from pathlib import Path

import numpy as np

import mpkc
from mpkc.emulator import Emulator
from runtime_loader import Sampling
from tests.support.grammars import END, regex_grammar

OPTIONS = {"prefill_chunk": 40, "kv_cache_tokens": 1024}


def answers(engine):
    """A crowd with long and short prompts, sampling, penalties, a grammar and scores, and then a reused prefix."""
    vocabulary = engine.model.vocab_size
    prompts = [np.random.default_rng(n).integers(vocabulary, size=n).tolist() for n in (90, 3, 1, 20)]
    requests = [
        {},
        {"sampling": Sampling(temperature=1.0, top_p=0.9, frequency_penalty=0.5, seed=1)},
        {"sampling": Sampling(temperature=1.0, seed=2), "grammar": regex_grammar(vocabulary), "stop_token_ids": [END]},
        {"score_prompt": True},
    ]
    with engine.exclusive(0):
        crowd = [
            engine.submit(x, max_new_tokens=5, ignore_eos=True, **y) for x, y in zip(prompts, requests, strict=True)
        ]
    tokens = [[choice.token for choice in generation] for generation in crowd]
    next_turn = engine.submit(prompts[0] + tokens[0], max_new_tokens=2, ignore_eos=True)
    tokens.append([choice.token for choice in next_turn])
    return {"tokens": tokens, "cached": next_turn.cached_tokens, "scores": [x.logprob for x in crowd[3].prompt_scores]}


def main(device, results, *artifacts):
    from mpi4py.MPI import COMM_WORLD as comm

    Emulator.exact, found = True, []  # Batches differ from those of one process, and so would their rounding.
    for out in artifacts:
        with mpkc.load(
            out, device, devices=[0] * comm.size if device == "cuda" else None, comm=comm, **OPTIONS
        ) as engine:
            if comm.rank == 0:
                found.append(answers(engine))
    if comm.rank == 0:
        Path(results).write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
