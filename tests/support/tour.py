"""A short way through all three entry points, for a process that runs under a memory checker. It needs no torch."""

from runtime_loader.scheduling.sampling import Sampling
from tests.support.launches import Row, borrowed_pages, decode, logits_of, run

_EVERY_OPTION = Sampling(
    temperature=1, top_k=50, top_p=0.9, min_p=0.01, repetition_penalty=1.2, frequency_penalty=0.1, seed=1, logprobs=20
)


def take_tour(engine, length):
    """Returns the tokens. The long row has `length` of them cached, and the pool has no page to spare."""
    tokens = [n * 7 % 300 for n in range(length + 1)]
    with borrowed_pages(engine, length + 2 + 2 * 64) as (first, second, *pages):
        rows = [
            Row(token_ids=[300], pages=[first], sampling=_EVERY_OPTION),
            Row(token_ids=tokens, cached=length, pages=pages),
            Row(token_ids=[1], pages=[second], end_tokens=[301]),
        ]
        chunks = [rows[1].span(engine, start=0, rows=5, outputs=0), rows[1].span(engine, start=5, rows=length - 5)]
        for spans in (chunks[:1], [rows[2].span(engine), chunks[1]]):
            list(run(engine, spans))
        launches = [decode(engine, some, 2) for some in (rows, rows[:1], rows[1:2])]
        logits_of(engine, rows, 1)
        return [choice.token for launch in launches for step in launch for choice in step]
