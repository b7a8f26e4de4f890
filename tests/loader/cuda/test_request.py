"""The words of a request."""

import numpy as np
import pytest

from runtime_loader import Sampling
from runtime_loader.cuda.request import encode_request
from runtime_loader.scheduling.backend import Span


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(frequency_penalty=1)], ids=["plain", "penalties"])
def test_a_request_with_its_last_tokens_renewed_is_the_one_that_they_would_have_given(sampling):
    """A decoding row, the end of a prompt, a chunk just before that end, and an early chunk."""
    spans = [
        Span(token_ids=[*range(1, 9), 0], start=start, rows=rows, outputs=outputs, tables=[[n]], sampling=sampling)
        for n, (start, rows, outputs) in enumerate([(8, 1, 1), (5, 4, 1), (4, 4, 0), (0, 3, 0)])
    ]
    early = encode_request(spans, 1, 300, picks_outputs=True)
    for number, span in enumerate(spans):
        span.token_ids[-1] = 200 + number
    late = encode_request(spans, 1, 300, picks_outputs=True)
    assert not np.array_equal(early.words, late.words)
    early.renew_last_tokens(spans)
    assert np.array_equal(early.words, late.words)
