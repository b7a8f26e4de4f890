"""How the kernel chooses tokens. The model is one embedding and one product, so that thousands of steps are cheap."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import save_file

from mpkc.kernels.sampling.reference import choose
from runtime_loader.scheduling.sampling import MAX_TOP_LOGPROBS, Sampling
from tests.support.launches import (
    Row,
    decode,
    logits_of,
)
from tests.support.programs import build_graph, trace, write_weights

VOCABULARY = {"emulator": 1001, "host": 1001, "gpu": 40_003}
ROWS = 16
GAIN = 8
"""It spreads the logits by about 2."""
PROMPT = [5, 200, 17, 200]
SIGNIFICANCE = 1e-4

FILTERS = {
    "temperature": Sampling(temperature=0.7),
    "top-k": Sampling(temperature=1.5, top_k=12),
    "top-p": Sampling(temperature=0.8, top_p=0.6),
    "min-p": Sampling(temperature=1.2, min_p=0.15),
    "all": Sampling(temperature=1.3, top_k=40, top_p=0.8, min_p=0.05),
}
PENALTIES = {
    "repetition": Sampling(repetition_penalty=1.2),
    "reward for repetition": Sampling(repetition_penalty=0.5),
    "presence": Sampling(presence_penalty=1.5),
    "frequency": Sampling(frequency_penalty=0.4),
    "all": Sampling(repetition_penalty=1.1, presence_penalty=-0.5, frequency_penalty=0.6),
}
SETTINGS = [
    *FILTERS.values(),
    Sampling(),
    Sampling(temperature=100, top_k=900),
    Sampling(temperature=1e-4, top_p=0.5),
    Sampling(temperature=3, top_k=10**12, top_p=0.99),
    Sampling(temperature=1, min_p=1),
    Sampling(temperature=2, top_p=0.05, logprobs=2),
    Sampling(temperature=1, top_k=2, logprobs=0),
    PENALTIES["all"],
    replace(FILTERS["all"], repetition_penalty=1.5, presence_penalty=0.3, frequency_penalty=1),
    Sampling(temperature=0.5, frequency_penalty=-2, logprobs=MAX_TOP_LOGPROBS),
    Sampling(temperature=1, repetition_penalty=100),
]


def same_at_every_step(tensors):
    tensors["tokens.weight"][:] = tensors["tokens.weight"][0]


def mostly_negative(tensors):
    """Only the likeliest few logits stay above zero, where a repetition penalty changes its direction."""
    same_at_every_step(tensors)
    logits = tensors["head.weight"] @ tensors["tokens.weight"][0] * GAIN + tensors["head.bias"]
    tensors["head.bias"] -= np.sort(logits)[-3]


def seven_levels(tensors):
    """Tokens 6, 13, 20... tie for the top, tokens 5, 12, 19... for the second place, and so on."""
    tensors["head.weight"][:] = 0
    tensors["head.bias"][:] = np.arange(len(tensors["head.bias"])) % 7


def mostly_masked(tensors):
    """Only 30 tokens in the middle are left, so the shares of all SMs but one or two have nothing but -inf."""
    same_at_every_step(tensors)
    middle = len(tensors["head.bias"]) // 2
    tensors["head.bias"][:middle] = tensors["head.bias"][middle + 30 :] = -np.inf


def three_left(tensors):
    tensors["head.bias"][3:] = -np.inf


@pytest.fixture
def load(tmp_path, device):
    @contextmanager
    def load(edit=lambda tensors: None):
        size, folder = VOCABULARY[device.name], tmp_path / "weights"
        graph = trace(lambda m: {"logits": m.linear(m.embed("tokens", size, 16) * GAIN, "head", size, bias=True)})
        edit(tensors := write_weights(folder, graph))
        save_file(tensors, folder / "model.safetensors")
        with device.load(build_graph(device, folder, graph, max_batch=ROWS)) as engine:
            yield engine

    return load


def rows_with(settings, first_seed=0):
    """The seeds differ in both of their halves."""
    seeded = [replace(sampling, seed=(first_seed + n) * (2**33 + 1)) for n, sampling in enumerate(settings)]
    return [Row(token_ids=PROMPT, cached=len(PROMPT) - 1, pages=[], sampling=sampling) for sampling in seeded]


def choices_of(engine, rows, steps):
    """[row][step]"""
    with engine.exclusive(0):
        return list(zip(*decode(engine, rows, steps), strict=True))


def tokens_of(engine, rows, steps):
    return np.array([[choice.token for choice in row] for row in choices_of(engine, rows, steps)])


def steps_of(engine, rows, steps):
    """Yields each step's row, the output before it, its choice, and the logits that the device had."""
    choices = choices_of(engine, rows, steps)
    outputs = [[choice.token for choice in row] for row in choices]
    replayed = [
        Row(token_ids=[*row.token_ids, *output], cached=row.cached, pages=[])
        for row, output in zip(rows, outputs, strict=True)
    ]
    with engine.exclusive(0):
        logits = logits_of(engine, replayed, steps)
    for number, row in enumerate(rows):
        for step in range(steps):
            yield row, outputs[number][:step], choices[number][step], logits[step, number]


def probabilities_in_transformers(logits, sampling):
    warpers = [
        transformers.TemperatureLogitsWarper(sampling.temperature),
        transformers.TopKLogitsWarper(sampling.top_k or len(logits)),
        transformers.TopPLogitsWarper(sampling.top_p),
        transformers.MinPLogitsWarper(sampling.min_p),
    ]
    scores = transformers.LogitsProcessorList(warpers)(None, torch.tensor(logits[None], dtype=torch.float64))
    return scores.softmax(-1)[0].numpy()


def chi_square_p_value(tokens, probabilities):
    """Going down from the likeliest, tokens are pooled into bins that expect about 20 draws or more."""
    order = np.argsort(-probabilities)[: np.count_nonzero(probabilities)]
    expected = probabilities[order] * len(tokens)
    observed = np.bincount(tokens, minlength=len(probabilities))[order]
    starts = np.unique(np.minimum(np.cumsum(expected) - expected, len(tokens) - 20) // 20, return_index=True)[1]
    expected, observed = np.add.reduceat(expected, starts), np.add.reduceat(observed, starts)
    assert len(starts) > 1, "so peaked a distribution tests nothing"
    statistic = ((observed - expected) ** 2 / expected).sum()
    return torch.special.gammaincc(torch.tensor((len(starts) - 1) / 2), torch.tensor(statistic / 2)).item()


@pytest.mark.parametrize(
    ("weights", "name"), [*((same_at_every_step, name) for name in FILTERS), (mostly_masked, "wide top-p")]
)
def test_tokens_are_distributed_as_in_transformers(load, device, weights, name):
    sampling = (FILTERS | {"wide top-p": Sampling(temperature=1.0, top_p=0.9)})[name]
    steps = {"emulator": 150, "host": 20, "gpu": 500}[device.name]
    with load(weights) as engine:
        logits = engine.logits([0])[0]
        tokens = tokens_of(engine, rows_with([sampling] * ROWS), steps).ravel()
    probabilities = probabilities_in_transformers(logits, sampling)
    assert probabilities[tokens].all()
    assert chi_square_p_value(tokens, probabilities) > SIGNIFICANCE
    hotter = probabilities_in_transformers(logits, replace(sampling, temperature=2 * sampling.temperature))
    assert chi_square_p_value(tokens, hotter) < SIGNIFICANCE


@pytest.mark.parametrize("weights", [same_at_every_step, mostly_negative])
def test_penalties(load, weights):
    """Repetition as in transformers; presence and frequency as OpenAI defines them, over the output alone."""
    with load(weights) as engine:
        likeliest = np.argsort(-engine.logits([0])[0]).tolist()
        prompt = [likeliest[0], likeliest[4], likeliest[0]]
        rows = [Row(token_ids=prompt, cached=2, pages=[], sampling=sampling) for sampling in PENALTIES.values()]
        steps = list(steps_of(engine, rows, 16))
    for row, output, choice, logits in steps:
        penalize = transformers.RepetitionPenaltyLogitsProcessor(row.sampling.repetition_penalty)
        scores = penalize(torch.tensor([prompt + output]), torch.tensor(logits[None]))[0].numpy()
        counts = np.bincount(output, minlength=len(logits))
        scores = scores - row.sampling.presence_penalty * (counts > 0) - row.sampling.frequency_penalty * counts
        assert choice.token == scores.argmax(), (row.sampling, output)
    assert len({choice.token for _, _, choice, _ in steps}) > 2


def test_penalties_carry_over_to_the_next_launch(load):
    with load(same_at_every_step) as engine:
        rows = rows_with([*PENALTIES.values(), SETTINGS[-3]])
        whole = tokens_of(engine, rows, 10)
        resumed = [
            replace(row, token_ids=PROMPT + tokens[:5].tolist(), cached=row.cached + 2, generated=5)
            for row, tokens in zip(rows, whole, strict=True)
        ]
        for choices, tokens in zip(choices_of(engine, resumed, 8), whole, strict=True):
            assert [choice and choice.token for choice in choices] == [None] * 3 + tokens[5:].tolist()


@pytest.mark.parametrize(
    "weights", [lambda tensors: None, seven_levels, mostly_masked], ids=["lively", "ties", "masked"]
)
@pytest.mark.parametrize("together", [True, False], ids=["in one batch", "alone"])
def test_the_kernel_picks_what_sorting_picks(load, device, weights, together):
    rows, steps = rows_with(SETTINGS), 40 if device.name == "gpu" else 3
    with load(weights) as engine:
        for launch in [rows] if together else [[row] for row in rows]:
            for row, output, choice, logits in steps_of(engine, launch, steps):
                assert choice.token == choose(logits, row.sampling, PROMPT, output).token, (row.sampling, output)


def test_a_filter_keeps_all_tokens_that_tie_at_its_edge(load, device):
    top = VOCABULARY[device.name] // 7
    with load(seven_levels) as engine:
        for top_k, levels in ((1, {6}), (top, {6}), (top + 1, {5, 6})):
            tokens = tokens_of(engine, rows_with([Sampling(temperature=5, top_k=top_k)] * ROWS), 2)
            assert set(tokens.ravel() % 7) == levels and len(set(tokens.ravel())) > ROWS
        assert (tokens_of(engine, rows_with([Sampling()] * 2), 2) == 6).all()


def test_the_narrowest_filters_are_greedy(load):
    narrowest = [Sampling(temperature=50, **edge) for edge in ({"top_k": 1}, {"top_p": 0}, {"min_p": 1})]
    with load() as engine:
        for _, _, choice, logits in steps_of(engine, rows_with(narrowest), 6):
            assert choice.token == logits.argmax()


@pytest.mark.parametrize("weights", [lambda tensors: None, seven_levels, three_left], ids=["lively", "ties", "masked"])
def test_logprobs_are_those_of_the_raw_logits(load, weights):
    skewed = Sampling(temperature=2, top_k=50, repetition_penalty=3)
    rows = rows_with([replace(skewed, logprobs=count) for count in (None, 0, 1, 5, MAX_TOP_LOGPROBS)])
    with load(weights) as engine:
        steps = [*steps_of(engine, rows, 3), *steps_of(engine, rows[3:4], 3)]
    for row, _, choice, logits in steps:
        expected, count = torch.tensor(logits).double().log_softmax(-1).numpy(), row.sampling.logprobs
        assert choice.logprob == (None if count is None else pytest.approx(expected[choice.token], abs=1e-4))
        likeliest = np.argsort(-logits, kind="stable")[: min(count or 0, np.isfinite(logits).sum())].tolist()
        assert choice.top_logprobs == tuple((token, pytest.approx(expected[token], abs=1e-4)) for token in likeliest)


def test_a_seed_repeats_and_no_seed_does_not(load):
    with load() as engine:

        def start(seed):
            return engine.generate(PROMPT, 8, temperature=5, top_p=0.95, seed=seed)

        first = list(start(7))
        others = [list(start(seed)) for seed in (8, 7 + 2**32, -7, None, None)]
        assert len({tuple(tokens) for tokens in (first, *others)}) == 6
        with engine.exclusive(0):
            together = [start(seed) for seed in (8, 7, 7)]
        assert list(map(list, together)) == [others[0], first, first]
