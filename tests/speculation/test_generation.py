"""With any drafter, a request gets the tokens that the model would choose alone."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import transformers

from mpkc.kernels.drafting.reference import look_up
from mpkc.kernels.sampling.reference import choose
from mpkc.oracle import run_reference
from runtime_loader.scheduling.sampling import Sampling
from tests.frontend.families.test_qwen3_5 import DISTRIBUTIONS, HYBRID
from tests.support.devices import EMULATOR, on
from tests.support.lively import LivelyToy
from tests.support.other_toys import write_other_toy
from tests.support.rounds import build_with_drafter, run_rounds
from tests.support.toys import toy_config, toy_tokens, write_toy

SAMPLED = Sampling(
    temperature=0.8, top_k=40, top_p=0.9, repetition_penalty=1.2, frequency_penalty=0.7, seed=3, logprobs=2
)
MODELS = {
    "paged": lambda folder: write_toy(folder, "llama", num_key_value_heads=1),
    "windowed": lambda folder: write_other_toy(folder, "gemma3_text", sliding_window=4, eos_token_id=None),
    "recurrent": LivelyToy(toy_config("qwen3_5_text", **HYBRID, eos_token_id=None), DISTRIBUTIONS).write,
    "experts": lambda folder: write_other_toy(folder, "mixtral", eos_token_id=None),
    "learned positions": lambda folder: write_other_toy(folder, "gpt2", n_positions=80),
}


def answers(engine, requests):
    """The requests share their steps. Gives each one's choices, with its generation."""
    with engine.exclusive(0):
        generations = [engine.submit(prompt, max_new_tokens=count, sampling=how) for prompt, count, how in requests]
    return [(list(generation), generation) for generation in generations]


def assert_is_the_models_own(folder, prompt, choices, sampling):
    tokens = [choice.token for choice in choices]
    logits = run_reference(folder, prompt + tokens[:-1]).logits[len(prompt) - 1 :]
    for n, (choice, row) in enumerate(zip(choices, logits, strict=True)):
        expected = choose(row, sampling, prompt, tokens[:n])
        assert choice.token == expected.token and choice.logprob == pytest.approx(expected.logprob, abs=1e-3)


@pytest.fixture
def exact(tmp_path):
    """Loads a toy and its drafter in the emulator, whose tokens are then those of transformers."""
    engines = []

    def load(model, draft=None, tokens=3, **options):
        if not (folder := tmp_path / model).exists():
            MODELS[model](folder)
        engines.append(
            EMULATOR.load(
                build_with_drafter(EMULATOR, folder, draft or folder, tokens), **{"speculate": "always"} | options
            )
        )
        engines[-1].backend.exact = True
        return engines[-1], folder

    yield load
    for engine in engines:
        engine.close()


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("draft", [None, "ngram"], ids=["itself", "ngram"])
def test_a_batch_gets_the_models_own_tokens_up_to_each_limit(exact, model, draft):
    engine, folder = exact(model, draft)
    requests = [(toy_tokens(55, 301), 23, SAMPLED), ([5, 6, 7] * 3, 14, Sampling()), ([9], 3, SAMPLED)]
    for (prompt, count, sampling), (choices, generation) in zip(requests, answers(engine, requests), strict=True):
        assert len(choices) == count and generation.finish_reason == "length"
        assert_is_the_models_own(folder, prompt, choices, sampling)
        # A model that drafts for itself samples what it will choose, penalties and all.
        assert draft or generation.steps == 1 + -(-(count - 1) // 4)
    assert engine.stats().pages_used == 0 and not any(pool.held for pool in engine._worker.cache.pools)


@pytest.mark.parametrize("model", ["paged", "windowed", "recurrent"])
@pytest.mark.slow
def test_a_next_turn_reuses_what_rounds_have_left_in_both_states(exact, model):
    engine, folder = exact(model, kv_cache_tokens=512)
    caught_up, run = [], engine.backend.run
    engine.backend.run = lambda spans, *x, **y: (
        caught_up.extend(s.rows for s in spans if s.catches_up) or run(spans, *x, **y)
    )
    prompt = toy_tokens(56, 301)
    prompt += [*engine.generate(prompt, 22), 1, 2]
    choices = list(generation := engine.submit(prompt, max_new_tokens=9, sampling=SAMPLED))
    assert_is_the_models_own(folder, prompt, choices, SAMPLED)
    assert (generation.cached_tokens, generation.steps, caught_up) == (64, 3, [55, len(prompt) - 65])


def test_an_end_token_inside_a_round_ends_the_answer(exact):
    engine, _ = exact("paged")
    tokens = [choice.token for choice in engine.submit([1, 2], max_new_tokens=8, sampling=SAMPLED)]
    engine.end_tokens = (tokens[2],)
    generation = engine.submit([1, 2], max_new_tokens=8, sampling=SAMPLED)
    assert [choice.token for choice in generation] == tokens[:3] and generation.finish_reason == "stop"


def test_no_row_passes_the_end_of_the_context(exact):
    engine, folder = exact("learned positions", tokens=7)
    choices = list(engine.submit(prompt := toy_tokens(58, 301), ignore_eos=True))
    assert len(prompt) + len(choices) == 80
    assert_is_the_models_own(folder, prompt, choices, Sampling())


@pytest.mark.parametrize("model", ["paged", "recurrent"])
@pytest.mark.slow
def test_requests_that_preempt_each_other_in_small_pools_keep_their_tokens(exact, model):
    engine, folder = exact(model, kv_cache_tokens=192)
    requests = [(toy_tokens(58, 301, n), 14, replace(SAMPLED, seed=n)) for n in range(3)]
    for (prompt, _, sampling), (choices, _) in zip(requests, answers(engine, requests), strict=True):
        assert_is_the_models_own(folder, prompt, choices, sampling)
    assert engine.stats().preemptions_total and engine.stats().accepted_tokens_total


def test_more_sequences_get_fewer_drafts_and_a_crowd_none(exact):
    engine, _ = exact("paged", tokens=7)
    for sequences, drafts in ((2, 7), (3, 4), (8, 1), (9, 0)):
        found = answers(engine, [([n + 1], 2, Sampling()) for n in range(sequences)])
        assert {generation.drafted_tokens for _, generation in found} == {drafts}


def test_never_leaves_the_drafter_alone(exact):
    engine, folder = exact("paged", speculate="never")
    ((choices, generation),) = answers(engine, [([1, 2], 5, SAMPLED)])
    assert_is_the_models_own(folder, [1, 2], choices, SAMPLED)
    assert (generation.steps, generation.drafted_tokens) == (5, 0)


def test_auto_goes_from_plain_steps_to_rounds_and_back(exact):
    """By this clock a round takes six plain steps, and gives only four tokens."""
    engine, folder = exact("recurrent", speculate="auto")
    now, step_outcomes = SimpleNamespace(seconds=0), engine.backend._step_outcomes

    def timed(program, spans, logits):
        now.seconds += 6 if spans[0].drafts else 1
        return step_outcomes(program, spans, logits)

    engine.backend._step_outcomes, engine._worker._speculator._policy._clock = timed, lambda: now.seconds
    ((choices, generation),) = answers(engine, [([1, 2], 30, SAMPLED)])
    assert_is_the_models_own(folder, [1, 2], choices, SAMPLED)
    assert (generation.drafted_tokens, generation.accepted_tokens) == (6, 6)


@pytest.mark.parametrize("model", ["paged", "recurrent"])
@pytest.mark.slow
def test_the_kernel_samples_drafts_and_tokens_with_the_same_noise(device, tmp_path, model):
    folder, prompts = MODELS[model](tmp_path / model), [toy_tokens(57, 301), [4]]
    with device.load(build_with_drafter(device, folder, folder, 3)) as engine:
        found = run_rounds(engine, prompts, 3, runs=1, positions=12, sampling=SAMPLED)
    for rounds in found:
        prompt = rounds[0][0]
        for tokens, outcome in rounds:
            output, chosen = tokens[len(prompt) :], [choice.token for choice in outcome.choices]
            expected = [
                choose(row, SAMPLED, prompt, output + chosen[:n]) for n, row in enumerate(outcome.logits[: len(chosen)])
            ]
            assert chosen == [choice.token for choice in expected]
            assert [x.logprob for x in outcome.choices] == pytest.approx([x.logprob for x in expected], abs=1e-4)
            drafts = [
                choose(x, SAMPLED, prompt, output + chosen[:n]).token
                for n, x in enumerate(outcome.draft_logits[: len(chosen)])
            ]
            assert chosen[:-1] == drafts[: len(chosen) - 1] and chosen[-1:] != drafts[len(chosen) - 1 :]
    assert np.mean([outcome.fed for rounds in found for _, outcome in rounds]) > 3


@on("host", "gpu")
@pytest.mark.parametrize(("sequences", "drafts"), [(1, 15), (3, 4)])
def test_the_kernel_looks_up_what_the_reference_does(device, tmp_path, sequences, drafts):
    """The logits of a round's rows show its drafts, also those that it rejects."""
    folder = MODELS["paged"](tmp_path / "paged")
    prompts = [toy_tokens(length, 3, length) for length in (290, 1, 20)[:sequences]]
    sampling = Sampling(frequency_penalty=-2, presence_penalty=-2)  # It makes the answer repeat itself.
    with device.load(build_with_drafter(device, folder, "ngram", 15, sms=8)) as engine:
        found = run_rounds(engine, prompts, drafts, runs=2, positions=5, sampling=sampling)
    for tokens, outcome in (each for rounds in found for each in rounds):
        whole = run_reference(folder, tokens + look_up(tokens, drafts))
        assert (
            replace(whole, logits=whole.logits[-1 - drafts :], bf16_errors=whole.bf16_errors[-1 - drafts :])
            .compare(outcome.logits)
            .matches
        )
    assert any(outcome.fed > 1 for rounds in found for _, outcome in rounds)


@pytest.mark.parametrize(
    ("tokens", "drafts"),
    [
        ([1, 2, 3, 4, 9, 2, 7, 1, 2], [3, 4, 9]),
        ([2, 3, 2, 4, 5, 6, 2], [4, 5, 6]),
        ([7, 1, 2, 1], [2, 1, 2]),
        ([1, 2, 3], [3, 3, 3]),
        ([5], [5, 5, 5]),
    ],
    ids=["the longest match", "the latest", "a cycle", "no match", "one token"],
)
def test_lookup_proposes_what_followed(tokens, drafts):
    assert look_up(tokens, 3) == drafts


def test_lookup_agrees_with_transformers_where_one_match_is_longest():
    import torch

    generator = transformers.generation.PromptLookupCandidateGenerator(
        None, 5, max_matching_ngram_size=8, max_length=999
    )
    for seed in range(20):
        tokens = np.random.default_rng(seed).permutation(60).tolist()
        tokens += tokens[seed : seed + 1 + seed % 9]
        assert generator.get_candidates(torch.tensor([tokens]))[0][0, len(tokens) :].tolist() == look_up(tokens, 5)
