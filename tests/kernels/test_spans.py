"""One step takes decoding rows, chunks of prompts, scored rows and drafts, over every kind of state."""

import numpy as np
import pytest

from mpkc.kernels.sampling.reference import choose
from mpkc.oracle import Reference, run_reference
from runtime_loader.scheduling.sampling import Sampling
from tests.support.devices import ALL_ENTRY_POINTS, EARLY_SPLIT, on
from tests.support.hybrid import Hybrid
from tests.support.matching import Text
from tests.support.other_toys import write_other_toy
from tests.support.steps import assert_step_matches, generate_with_drafts, mixed_step, sequences_at
from tests.support.toys import toy_tokens
from tests.support.wide import USUAL


class Windowed:
    """Gemma 3, whose layers but one see fewer positions than a span of drafts has."""

    def write(self, folder):
        return write_other_toy(folder, "gemma3_text", sliding_window=4, num_attention_heads=2, num_key_value_heads=1)

    def build(self, device, folder):
        return device.build_model(folder, sms=2, **ALL_ENTRY_POINTS, **EARLY_SPLIT)


TOYS = {"paged": USUAL, "windowed": Windowed(), "recurrent": Hybrid()}
SAMPLED = Sampling(temperature=1.0, top_p=0.95, repetition_penalty=1.3, frequency_penalty=1.5, seed=5, logprobs=1)


@pytest.fixture
def folder(tmp_path, request):
    return TOYS[request.param].write(tmp_path / request.param)


@pytest.fixture
def engine(device, folder):
    with device.load(TOYS[folder.name].build(device, folder)) as engine:
        yield engine


def over(*names):
    return pytest.mark.parametrize("folder", names, indirect=True)


def texts_of(folder):
    return [Text(folder, toy_tokens(180, 301, seed)) for seed in (1, 2)]


@over(*TOYS)
@pytest.mark.parametrize("long_prompts", [True, False], ids=["prefill kernel", "batch kernel"])
def test_a_mixed_step_matches_in_every_row(engine, folder, long_prompts):
    parts = mixed_step(texts_of(folder), long_prompts)
    entry = engine.artifact.manifest.kernel.entry_point_for(sum(rows for _, _, rows, _, _ in parts))
    assert entry.kind == ("prefill" if long_prompts else "batch")
    assert_step_matches(engine, parts)


@over("paged", "recurrent")
@pytest.mark.parametrize("accepted", [0, 2, 4])
def test_the_kernel_advances_by_the_drafts_that_it_accepts(engine, folder, accepted):
    """The drafts cross a page, and the steps after them run in the same launch."""
    text, length = Text(folder, toy_tokens(62, 301)), 62
    plain = [outcome.choices[0].token for outcome in generate_with_drafts(engine, text, length, [], 7, SAMPLED)]
    drafts = [token if n < accepted else (token + 1) % 301 for n, token in enumerate(plain[:4])]
    outcomes = generate_with_drafts(engine, text, length, drafts, 3, SAMPLED)

    assert [outcome.fed for outcome in outcomes] == [accepted + 1, 1, 1]
    tokens = [choice.token for outcome in outcomes for choice in outcome.choices]
    assert tokens == plain[: accepted + 3]
    logits = np.concatenate([outcome.logits[: outcome.fed] for outcome in outcomes])
    assert tokens == [choose(row, SAMPLED, text.tokens, tokens[:n]).token for n, row in enumerate(logits)]
    whole = run_reference(folder, text.tokens + tokens[:-1])
    assert Reference(whole.logits[length - 1 :], whole.bf16_errors[length - 1 :]).compare(logits).matches


@over("paged")
def test_penalties_count_the_drafts_before_a_row(engine, folder):
    """A reward for repeating makes every row choose the draft before it, and only if it counts that draft."""
    text, sampling = Text(folder, toy_tokens(8, 301)), Sampling(presence_penalty=-2, frequency_penalty=-2)
    (outcome,) = generate_with_drafts(engine, text, 8, [], 1, sampling)
    token = outcome.choices[0].token
    outcomes = generate_with_drafts(engine, text, 8, [token] * 3, 2, sampling)
    assert [choice.token for outcome in outcomes for choice in outcome.choices] == [token] * 5
    assert any(row.argmax() != token for outcome in outcomes for row in outcome.logits)


@over("paged")
def test_an_end_token_among_the_drafts_ends_the_run(engine, folder):
    text = Text(folder, toy_tokens(8, 301))
    plain = [outcome.choices[0].token for outcome in generate_with_drafts(engine, text, 8, [], 4, SAMPLED)]
    with sequences_at(engine, [(text, 7)]) as (loan, (state,)):
        span = state.span(text.tokens, 4, 5, drafts=plain[:3], sampling=SAMPLED, end_tokens=[plain[1]])
        ((outcome,),) = loan.run([span], 5)
    assert [choice.token for choice in outcome.choices] == plain[:2]


@over("paged")
@pytest.mark.parametrize("rows", [6, 40], ids=["batch kernel", "prefill kernel"])
def test_scored_rows_give_the_log_probabilities_of_their_known_tokens(engine, folder, rows):
    text = Text(folder, toy_tokens(50, 301))
    with sequences_at(engine, [(text, 0)]) as (loan, (state,)):
        ((outcome,),) = loan.run([state.span(text.tokens, rows, outputs=5, sampling=Sampling(logprobs=0))], logits=True)
    assert not outcome.choices and [score.token for score in outcome.scores] == text.tokens[rows - 4 : rows + 1]
    for score, logits in zip(outcome.scores, outcome.logits.astype(np.float64), strict=True):
        assert score.logprob == pytest.approx(logits[score.token] - np.logaddexp.reduce(logits), abs=1e-4)


@over("paged")
@on("emulator", "gpu")
def test_eight_prompts_of_32_tokens_take_one_step(engine, folder, monkeypatch):
    steps, run = [], engine.backend.run
    monkeypatch.setattr(
        engine.backend, "run", lambda spans, *rest, **more: steps.append(spans) or run(spans, *rest, **more)
    )
    texts = [Text(folder, toy_tokens(32, 301, seed)) for seed in range(8)]
    with engine.exclusive(0):
        generations = [engine.generate(text.tokens, 1) for text in texts]
    for text, (token,) in zip(texts, map(list, generations), strict=True):
        assert text.reference.logits[-1, token] > text.reference.logits[-1].max() - 0.1
    assert [[span.rows for span in spans] for spans in steps] == [[32] * 8]
