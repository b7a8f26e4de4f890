"""Each drafter against its reference. Any drafter gives the right text, so these compare its logits."""

import time

import numpy as np
import pytest
import torch

from mpkc.emulator import Emulator
from mpkc.oracle import Reference, run_reference
from tests.frontend.families.test_qwen3_5 import DISTRIBUTIONS, EXPERTS, HYBRID
from tests.support.devices import EMULATOR, on
from tests.support.drafters import ANSWER_TOKENS, PROMPT, DFlash, Eagle3, Mtp, SmallerModel
from tests.support.hybrid import Hybrid
from tests.support.lively import LivelyToy
from tests.support.matching import EXACT_ERROR
from tests.support.other_toys import write_other_toy
from tests.support.rounds import build_with_drafter, run_rounds
from tests.support.toys import toy_config, toy_tokens, write_toy

ROUNDING_ERROR = 0.03
"""What BF16 activations may cost a drafter's logits in the mean. A wrong position or tap costs ten times that."""


def with_own_checkpoint(kind, *arguments, layers=5, tied=False, **options):
    def write(folder):
        target = write_toy(
            folder / "target", "qwen3", num_hidden_layers=layers, eos_token_id=None, tie_word_embeddings=tied
        )
        reference = kind(target, *arguments, **options)
        return target, reference.write(folder / "drafter"), reference

    return write


def with_mtp(model_type, **changes):
    def write(folder):
        config = toy_config(model_type, **HYBRID | changes, eos_token_id=None)
        reference = Mtp(target := LivelyToy(config, DISTRIBUTIONS).write(folder / "target"))
        reference.add_to(target)
        return target, "mtp", reference

    return write


def with_model(write_drafter):
    def write(folder):
        return write_toy(folder / "target", "qwen3"), (own := write_drafter(folder / "drafter")), SmallerModel(own)

    return write


def drafting_itself(write_model):
    def write(folder):
        return (target := write_model(folder / "target")), target, SmallerModel(target)

    return write


USUAL = {
    "dflash": with_own_checkpoint(DFlash),
    "eagle3": with_own_checkpoint(Eagle3, layers=7, as_published=True),
    "mtp": with_mtp("qwen3_5_text"),
    "a recurrent model itself": drafting_itself(Hybrid().write),
}
VARIANTS = {
    "dflash of the last layer, scaled and capped": with_own_checkpoint(
        DFlash,
        tied=True,
        target_layer_ids=[4, 1],
        input_embedding_scale=3.0,
        output_multiplier=2.0,
        final_logit_softcapping=9.0,
    ),
    "eagle3 of speculators": with_own_checkpoint(Eagle3, "qwen3", norm_before_residual=True, norm_before_fc=True),
    "eagle3.1": with_own_checkpoint(
        Eagle3, draft_vocab_size=301, eagle_aux_hidden_state_layer_ids=[0, 3], fc_norm=True, norm_output=True
    ),
    "eagle3 of a tied model": with_own_checkpoint(Eagle3, tied=True, as_published=True),
    "mtp with experts": with_mtp("qwen3_5_moe_text", **EXPERTS),
    "more tokens": with_model(lambda folder: write_toy(folder, "llama", vocab_size=320)),
    "fewer tokens": with_model(lambda folder: write_toy(folder, "llama", vocab_size=270)),
    "a windowed model itself": drafting_itself(lambda folder: write_other_toy(folder, "gemma3_text", sliding_window=3)),
}


def assert_rounds_match(engine, target, reference, prompts, drafts):
    """Gives each round's number of tokens, for the first prompt. Two runs show what the first leaves in the state."""
    is_exact, errors = isinstance(engine.backend, Emulator), []
    engine.backend.exact = True
    found = run_rounds(engine, prompts, drafts, runs=2, positions=11)
    for rounds in found:
        for tokens, outcome in rounds:
            guesses = [reference.token_of(logit) for logit in outcome.draft_logits.argmax(axis=1).tolist()]
            expected = reference.logits(tokens, guesses)
            errors.append(Reference(expected, np.zeros(drafts)).compare(outcome.draft_logits).mean_error)
            chosen = [choice.token for choice in outcome.choices]
            assert chosen[:-1] == guesses[: len(chosen) - 1] and chosen[-1:] != guesses[len(chosen) - 1 :][:1]
            assert chosen == outcome.logits[: len(chosen)].argmax(axis=1).tolist()
        whole, first = run_reference(target, tokens + chosen[:-1]), len(rounds[0][0]) - 1
        logits = np.concatenate([outcome.logits[: outcome.fed] for _, outcome in rounds])
        assert Reference(whole.logits[first:], whole.bf16_errors[first:]).compare(logits).matches
    assert max(errors) <= (EXACT_ERROR if is_exact else 2 * ROUNDING_ERROR) and np.mean(errors) <= ROUNDING_ERROR
    return [outcome.fed for _, outcome in found[0]]


@pytest.mark.parametrize("name", USUAL)
def test_drafts_match_the_reference_alone_and_in_a_batch(device, tmp_path, name):
    """The rounds cross the end of a page, and with it the length at which attention splits."""
    if device.name == "host" and name != "mtp":
        pytest.skip("its steps are those of the others but DFlash, which the harness runs on two ranks")
    target, draft, reference = USUAL[name](tmp_path)
    with device.load(build_with_drafter(device, target, draft, 5, sms=8)) as engine:
        lengths = assert_rounds_match(engine, target, reference, [PROMPT], 5)
        assert max(lengths) > 2 and (draft == target or len(set(lengths)) > 1)
        longest = 58 if device.name == "host" else 250
        assert_rounds_match(engine, target, reference, [toy_tokens(n, 301, n) for n in (1, longest, 9)], 3)


@pytest.mark.parametrize("name", VARIANTS)
@on("emulator", "gpu")
@pytest.mark.slow
def test_variants_match_the_reference(device, tmp_path, name):
    target, draft, reference = VARIANTS[name](tmp_path)
    with device.load(build_with_drafter(device, target, draft, 3, compress="tied" in name)) as engine:
        assert_rounds_match(engine, target, reference, [PROMPT, PROMPT[:7]], 3)


@pytest.mark.parametrize("name", USUAL)
@pytest.mark.slow
def test_drafts_match_on_two_ranks(device, tmp_path, name):
    if device.name == "host" and name != "dflash":
        pytest.skip("one drafter shows the order of the ranks' steps")
    target, draft, reference = USUAL[name](tmp_path)
    with device.load(build_with_drafter(device, target, draft, 2, gpus=2, sms=2)) as engine:
        assert_rounds_match(engine, target, reference, [PROMPT], 2)


def generated_in_exact_rounds(target, draft, tokens=None):
    with EMULATOR.load(build_with_drafter(EMULATOR, target, draft, tokens), speculate="always") as engine:
        engine.backend.exact = True
        generation = engine.submit(PROMPT, max_new_tokens=ANSWER_TOKENS)
        return [choice.token for choice in generation], generation


@pytest.mark.slow
def test_dflash_takes_as_many_steps_as_dflash_generate(tmp_path, monkeypatch):
    from dflash.model import dflash_generate

    monkeypatch.setattr("dflash.model._cuda_time", time.perf_counter)
    target, draft, reference = USUAL["dflash"](tmp_path)
    prompt, more = torch.tensor([PROMPT]), ANSWER_TOKENS + DFlash.block  # It would shorten its last block.
    expected = dflash_generate(reference.module, reference.target, prompt, more, None, return_stats=True)
    tokens, generation = generated_in_exact_rounds(target, draft)
    assert tokens == expected.output_ids[0, len(PROMPT) :].tolist()[:ANSWER_TOKENS]
    rounds = np.searchsorted(np.cumsum(expected.acceptance_lengths), ANSWER_TOKENS - 1) + 1
    assert generation.steps == 1 + rounds < ANSWER_TOKENS * 0.7
    assert (generation.drafted_tokens, generation.accepted_tokens) == (5 * rounds, ANSWER_TOKENS - generation.steps)


@pytest.mark.slow
def test_eagle3_takes_as_many_steps_as_its_reference(tmp_path):
    target, draft, reference = USUAL["eagle3"](tmp_path)
    tokens, generation = generated_in_exact_rounds(target, draft, 3)
    answer = reference.target.generate(torch.tensor([PROMPT]), max_new_tokens=ANSWER_TOKENS + 3, do_sample=False)
    text, known, steps = answer[0].tolist(), len(PROMPT) + 1, 1
    while known < len(PROMPT) + ANSWER_TOKENS:
        # Up to the first wrong draft, feeding the right tokens is the same as feeding the drafts.
        guesses = map(reference.token_of, reference.logits(text[:known], text[known:][:3]).argmax(axis=1))
        known += 1 + [*map(int.__eq__, guesses, text[known:]), False].index(False)
        steps += 1
    assert tokens == text[len(PROMPT) : -3] and generation.steps == steps < ANSWER_TOKENS * 0.7
