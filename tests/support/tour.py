"""A short way through all three entry points, for a process that runs under a memory checker. It needs no torch."""

from runtime_loader.scheduling.backend import Row
from runtime_loader.scheduling.sampling import Sampling

_EVERY_OPTION = Sampling(
    temperature=1, top_k=50, top_p=0.9, min_p=0.01, repetition_penalty=1.2, frequency_penalty=0.1, seed=1, logprobs=20
)


def take_tour(engine, length):
    """Returns the tokens. The long row has `length` of them cached, and the pool has no page to spare."""
    backend, tokens = engine.backend, [n * 7 % 300 for n in range(length + 1)]
    with engine.exclusive(length + 2 + 2 * 64) as (first, second, *pages):
        backend.resize_cache(2 + len(pages))
        backend.prefill(tokens[:5], 0, pages)
        backend.prefill(tokens[5:length], 5, pages)
        rows = [
            Row(token_ids=[300], pages=[first], sampling=_EVERY_OPTION),
            Row(token_ids=tokens, cached=length, pages=pages),
            Row(token_ids=[1], pages=[second], end_tokens=[301]),
        ]
        launches = [backend.decode(some, 2) for some in (rows, rows[:1], rows[1:2])]
        backend.logits(rows, 1)
        return [choice.token for launch in launches for step in launch for choice in step]
