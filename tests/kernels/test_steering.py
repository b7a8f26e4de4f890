"""Masks, biases and a minimum length, as the kernel applies them."""

import re
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from mpkc.kernels.sampling.reference import choose
from mpkc.oracle import run_reference
from runtime_loader.scheduling.guide import Guide
from runtime_loader.scheduling.sampling import MAX_BIASES, Sampling
from tests.kernels.test_sampling import PROMPT, SETTINGS, VOCABULARY, load, same_at_every_step  # noqa: F401
from tests.kernels.test_spans import TOYS
from tests.speculation.test_generation import MODELS
from tests.support.devices import on
from tests.support.grammars import END, PATTERN, allowed_after, regex_grammar, text_of
from tests.support.launches import Row, run
from tests.support.rounds import build_with_drafter, run_rounds
from tests.support.toys import toy_tokens

SAMPLED = Sampling(temperature=1.0, top_k=30, seed=4, logprobs=1)


def steered(engine, fields, steps):
    """For each span, of one row: its steps as the output before, the choice and the logits."""
    spans = [Row(token_ids=PROMPT, cached=len(PROMPT) - 1, pages=[]).span(engine, **own) for own in fields]
    with engine.exclusive(0):
        found = zip(*run(engine, spans, steps, logits=True), strict=True)
    return [
        [([x.choices[0].token for x in own[:n]], y.choices[0], y.logits[0]) for n, y in enumerate(own)] for own in found
    ]


def assert_follows(grammar, sampling, prompt, output, choice, logits):
    masked = np.where(allowed_after(grammar, output), logits, -np.inf) if grammar else logits
    assert choice.token == choose(masked, sampling, prompt, output).token, (sampling, output)
    if sampling.logprobs is not None:
        assert choice.logprob == pytest.approx(torch.tensor(logits).log_softmax(-1)[choice.token].item(), abs=1e-4)


@pytest.mark.parametrize("together", [True, False], ids=["in one batch", "alone"])
def test_a_mask_comes_before_every_filter_and_leaves_other_rows_alone(load, device, together):  # noqa: F811
    grammar = regex_grammar(VOCABULARY[device.name], r"([a-m][0-9]|[n-z]{2}:){40}")
    settings = [(None if n % 3 == 2 else grammar, replace(x, seed=n)) for n, x in enumerate(SETTINGS)]
    with load() as engine:
        for launch in [settings] if together else [[each] for each in settings[::3]]:
            fields = [{"sampling": y, "guide": x and Guide(x, len(PROMPT))} for x, y in launch]
            for each, steps in zip(launch, steered(engine, fields, 20 if device.name == "gpu" else 4), strict=True):
                for step in steps:
                    assert_follows(*each, PROMPT, *step)


def test_biases_and_a_minimum_length_are_as_in_transformers(load):  # noqa: F811
    with load(same_at_every_step) as engine:
        likeliest = np.argsort(-engine.logits([0])[0]).tolist()
        end, others = likeliest[30], dict.fromkeys(likeliest[40 : 37 + MAX_BIASES], -0.25)
        biases = others | {likeliest[0]: -100, likeliest[9]: 3.5, end: 20}
        fields = {"sampling": Sampling(logit_bias=biases, repetition_penalty=1.3), "end_tokens": [end], "min_tokens": 5}
        steps, _ = steered(engine, [fields, {}], 9)
    processors = transformers.LogitsProcessorList(
        [
            transformers.SequenceBiasLogitsProcessor({(token,): float(bias) for token, bias in biases.items()}),
            transformers.RepetitionPenaltyLogitsProcessor(1.3),
            transformers.MinNewTokensLengthLogitsProcessor(len(PROMPT), 5, end),
        ]
    )
    for output, choice, logits in steps:
        assert choice.token == processors(torch.tensor([PROMPT + output]), torch.tensor(logits[None])).argmax()
    assert [choice.token == end for _, choice, _ in steps] == [False] * 5 + [True]


def test_a_grammar_that_must_end_overrules_a_minimum_length(load, device):  # noqa: F811
    size = VOCABULARY[device.name]
    with load() as engine:
        generation = engine.submit(
            PROMPT, min_tokens=9, stop_token_ids=[END], sampling=SAMPLED, grammar=regex_grammar(size, "no")
        )
        assert text_of(size, [choice.token for choice in generation]) == "no" and generation.finish_reason == "stop"


def test_prompts_of_any_length_share_steps_with_grammars_and_scores(device, tmp_path):
    folder, grammar = TOYS["paged"].write(tmp_path / "paged"), regex_grammar(301)
    prompts = [toy_tokens(length, 301, length) for length in (70, 1, 5, 40)]
    with device.load(TOYS["paged"].build(device, folder), prefill_chunk=48) as engine:
        with engine.exclusive(0):
            guided = [engine.submit(x, sampling=SAMPLED, grammar=grammar, stop_token_ids=[END]) for x in prompts[:3]]
            scored = engine.submit(prompts[3], max_new_tokens=1, score_prompt=True)
        for generation in guided:
            assert re.fullmatch(PATTERN, text_of(301, [choice.token for choice in generation]))
        assert len(list(scored)) == 1
    expected = torch.tensor(run_reference(folder, prompts[3]).logits).log_softmax(-1)[range(39), prompts[3][1:]]
    assert [choice.token for choice in scored.prompt_scores] == prompts[3][1:]
    assert [choice.logprob for choice in scored.prompt_scores] == pytest.approx(expected.tolist(), abs=0.1)


@pytest.mark.parametrize(
    ("draft", "tokens", "target"), [("ngram", 15, {"sms": 8}), (None, 3, {})], ids=["ngram", "itself"]
)
@pytest.mark.slow
def test_each_row_of_a_round_gets_the_mask_for_its_drafts(device, tmp_path, draft, tokens, target):
    folder, grammar = MODELS["paged"](tmp_path / "paged"), regex_grammar(301, "([^a-h0-4][^i-p5-9]){99}")
    sampling, prompt = replace(SAMPLED, frequency_penalty=-2, presence_penalty=-2), toy_tokens(20, 301)
    with device.load(build_with_drafter(device, folder, draft or folder, tokens, **target)) as engine:
        fields = {"sampling": sampling, "guide": Guide(grammar, len(prompt))}
        (rounds,) = run_rounds(engine, [prompt], 3, runs=1, positions=18, **fields)
    *_, first = start = rounds[0][0]  # The rounds' penalties take the prefill's token for a part of the prompt.
    for known, outcome in rounds:
        output = known[len(start) :]
        for choice, logits in zip(outcome.choices, outcome.logits, strict=False):
            masked = np.where(allowed_after(grammar, [first, *output]), logits, -np.inf)
            assert choice.token == choose(masked, sampling, start, output).token
            output.append(choice.token)
    assert {outcome.fed > 1 for _, outcome in rounds} == {True, False}


@on("host", "gpu")
def test_a_host_that_is_held_up_loses_no_token(device, tmp_path, monkeypatch):
    folder, grammar = TOYS["recurrent"].write(tmp_path / "recurrent"), regex_grammar(301)
    with device.load(TOYS["recurrent"].build(device, folder)) as engine:

        def answer():
            return [x.token for x in engine.submit([7], sampling=SAMPLED, grammar=grammar, stop_token_ids=[END])]

        expected, (rank,) = answer(), engine.backend.ranks
        put_masks = rank.put_masks

        def late(offset, words, steps):
            while steps == 3 and not engine.stats().preemptions_total and not rank.device.is_idle():
                time.sleep(0.01)
            put_masks(offset, words, steps)

        monkeypatch.setattr(rank, "put_masks", late)
        assert answer() == expected and engine.stats().preemptions_total == 1 and engine.fault is None
