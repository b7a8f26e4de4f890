"""The entry points of many rows, against transformers."""

from functools import cache

import pytest

from mpkc.ir.rows import PREFILL_BLOCK_ROWS
from tests.support.devices import first_split_position, on
from tests.support.launches import (
    Row,
    borrowed_pages,
    logits_of,
    prefill,
)
from tests.support.matching import (
    PROMPT_LENGTHS,
    Text,
    assert_batch_matches,
    assert_prefill_matches,
    assert_same_bits,
    prefilled,
)
from tests.support.toys import toy_tokens
from tests.support.wide import TOYS, USUAL, VOCABULARY

ROW_LENGTHS = (70, 0, 7, 63, 3, 130, 20, 1, 65, 9, 16, 17, 2, 64, 11, 5)
"""Split and unsplit rows are mixed, and some become split, or reach a new page, during the launch."""

every_toy = pytest.mark.parametrize("toy", TOYS.values(), ids=TOYS)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """A toy's folder and three texts, so that neighbouring rows, and rows 8 apart, have different caches."""

    @cache
    def write(toy):
        folder = toy.write(tmp_path_factory.mktemp("wide") / "toy")
        lengths = enumerate((700, 140, 140))
        return folder, [Text(folder, toy_tokens(length, VOCABULARY, seed)) for seed, length in lengths]

    return write


@pytest.fixture
def engine(device, toy, written):
    with device.load(toy.build(device, written(toy)[0])) as engine:
        yield engine


@pytest.fixture
def texts(toy, written):
    return written(toy)[1]


def prompts_of(texts, lengths):
    return [(texts[row % len(texts)], length) for row, length in enumerate(lengths)]


@every_toy
@on("emulator", "gpu")
@pytest.mark.parametrize("chunk", [None, 40], ids=["whole", "chunks that start and end inside pages"])
def test_a_prefill_matches(engine, texts, chunk):
    assert_prefill_matches(engine, texts[0], PROMPT_LENGTHS, chunk)


@every_toy
@on("emulator", "gpu")
@pytest.mark.parametrize("chunk", [None, PREFILL_BLOCK_ROWS + 77])
def test_chunks_of_several_blocks_match(engine, texts, chunk):
    assert engine.backend.max_rows(0) == 2 * PREFILL_BLOCK_ROWS
    assert_prefill_matches(engine, texts[0], [690], chunk, steps=10)


@every_toy
@on("emulator", "gpu")
def test_every_row_of_a_batch_matches(engine, texts):
    assert_batch_matches(engine, prompts_of(texts, ROW_LENGTHS))


@every_toy
@on("host")
def test_prefills_and_a_batch_match_in_the_harness(engine, texts):
    assert_batch_matches(engine, prompts_of(texts, [0, 0, 0, 0, 0, 0, 0, 7, 65]), steps=2)


@on("host")
@pytest.mark.parametrize("toy", [USUAL], ids=["usual"])
@pytest.mark.parametrize(("lengths", "chunk"), [([1, 17, 257], None), ([70], 40)], ids=["whole", "in chunks"])
def test_prefills_match_in_the_harness(engine, texts, lengths, chunk):
    assert_prefill_matches(engine, texts[0], lengths, chunk)


@on("host", "gpu")
@pytest.mark.parametrize("toy", [USUAL], ids=["usual"])
def test_short_blocks_give_the_bits_of_a_wide_one(engine, texts):
    tokens, logits = texts[0].tokens[:150], []
    for chunk in (None, 64, 128):
        with borrowed_pages(engine, len(tokens)) as pages:
            row = Row(token_ids=tokens, cached=len(tokens) - 1, pages=pages)
            prefill(engine, row, chunk)
            logits.append(logits_of(engine, [row], 1))
    for narrower in logits[1:]:
        assert_same_bits(narrower, logits[0])


@pytest.mark.parametrize("toy", [USUAL], ids=["usual"])
def test_a_row_has_the_same_bits_whatever_else_shares_its_batch(engine, texts, device):
    lengths = ROW_LENGTHS if device.name != "host" else (70, 0, 7, *[0] * 5, 64, *[0] * 7)
    assert min(lengths) < first_split_position(engine.artifact.folder, "batch") < max(lengths)
    with prefilled(engine, prompts_of(texts, lengths), steps=2) as rows:
        expected = logits_of(engine, rows, 2)
        for numbers in ([0, 1], [2, 1], [8, 2, 0], range(8), range(9), range(15, -1, -1)):
            logits = logits_of(engine, [rows[number] for number in numbers], 2)
            assert_same_bits(logits, expected[:, list(numbers)])


@on("emulator", "gpu")
@pytest.mark.parametrize("toy", [USUAL], ids=["usual"])
def test_requests_that_are_submitted_together_get_the_tokens_of_transformers(engine, texts):
    prompts = [text.tokens[:length] for text, length in prompts_of(texts, PROMPT_LENGTHS)]
    with engine.exclusive(0):
        generations = [engine.generate(prompt, 1) for prompt in prompts]
    for (token,), (text, length) in zip(generations, prompts_of(texts, PROMPT_LENGTHS), strict=True):
        logits = text.reference.logits[length - 1]
        # Rounding may swap two logits that are as close as a few of BF16's own errors.
        assert logits.max() - logits[token] <= 4 * text.reference.bf16_errors[length - 1] * logits.std(), length
