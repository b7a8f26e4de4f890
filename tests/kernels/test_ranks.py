"""Models on several ranks. On a machine with too few GPUs, the ranks share the first."""

import time
from dataclasses import replace

import numpy as np
import pytest

from mpkc.kernels.sampling.reference import choose
from runtime_loader.errors import KernelError
from runtime_loader.scheduling.sampling import Sampling
from tests.support.devices import ALL_ENTRY_POINTS, EARLY_SPLIT, EMULATOR, HOST, first_split_position, needs_host, on
from tests.support.host_gpu import load_on_host
from tests.support.launches import (
    Row,
    borrowed_pages,
    decode,
    logits_of,
)
from tests.support.matching import (
    Text,
    assert_batch_matches,
    assert_matches,
    assert_prefill_matches,
    assert_same_bits,
    prefilled,
    reference_after,
)
from tests.support.ranks import UNEVEN, delay_rank
from tests.support.toys import toy_tokens, write_toy

TOKENS = toy_tokens(12, 301)


def assert_all_entry_points_match(engine, toy):
    text = Text(toy, TOKENS)
    assert_matches(engine, toy, TOKENS[:6])
    assert_prefill_matches(engine, text, [9], chunk=5)
    assert_batch_matches(engine, [(text, 0), (text, 7), (text, 2)])


def through_all_entry_points(engine, text):
    """[position, vocabulary], for `reference_after([(text, 5), (text, 0), (text, 5)], 2)`"""
    with prefilled(engine, [(text, 5), (text, 0)], steps=2) as rows:
        batch, alone = logits_of(engine, rows, 2), logits_of(engine, rows[:1], 2)
    return np.concatenate([*batch.swapaxes(0, 1), alone[:, 0]])


@pytest.fixture
def toy(tmp_path):
    return UNEVEN.write(tmp_path / "toy")


@on("emulator", "gpu")
@pytest.mark.parametrize(
    ("gpus", "family", "queries", "key_values", "changes"),
    [
        (2, "llama", 4, 2, {"attention_bias": True, "mlp_bias": True, "head_dim": 20, "intermediate_size": 77}),
        (2, "llama", 9, 3, {"hidden_size": 72}),
        (4, "llama", 9, 3, {"hidden_size": 144, "tie_word_embeddings": True}),
        (8, "llama", 9, 3, {"hidden_size": 288, "tie_word_embeddings": True}),
        (4, "qwen2", 14, 2, {"hidden_size": 112}),
        (4, "qwen3", 4, 1, {}),
        (5, "mistral", 8, 8, {}),
        (8, "qwen3", 1, 1, {"intermediate_size": 3, "rms_norm_eps": 0.0}),
    ],
    ids=str,
)
def test_any_count_of_heads_matches(tmp_path, device, gpus, family, queries, key_values, changes):
    toy = write_toy(tmp_path / "toy", family, num_attention_heads=queries, num_key_value_heads=key_values, **changes)
    with device.load(device.build_model(toy, sms=2, gpus=gpus, **ALL_ENTRY_POINTS)) as engine:
        assert_all_entry_points_match(engine, toy)


def test_a_model_that_no_rank_divides_matches(device, toy):
    with device.load(UNEVEN.build(device, toy)) as engine:
        assert_all_entry_points_match(engine, toy)


@on("emulator", "gpu")
def test_attention_still_splits_along_the_cache(tmp_path, device):
    toy = write_toy(tmp_path / "toy", "qwen3")
    with device.load(out := device.build_model(toy, sms=3, gpus=2, **EARLY_SPLIT)) as engine:
        assert_matches(engine, toy, toy_tokens(first_split_position(out) + 5, 301))


def test_random_weights_are_the_same_model_for_any_gpus(device, toy):
    with EMULATOR.load(EMULATOR.build_model(toy), "random") as engine:
        expected = engine.logits(TOKENS[:4])
    with device.load(UNEVEN.build(device, toy), "random") as engine:
        assert np.linalg.norm(engine.logits(TOKENS[:4]) - expected) < 0.005 * np.linalg.norm(expected)


def test_every_rank_follows_the_sampled_tokens_and_stops_with_them(device, toy):
    sampling = Sampling(temperature=1.5, top_k=30, top_p=0.9, frequency_penalty=0.5, seed=3, logprobs=2)
    with device.load(UNEVEN.build(device, toy)) as engine, borrowed_pages(engine, 64) as pages:
        row = Row(token_ids=TOKENS[:1], pages=pages, sampling=sampling)
        choices = [choice for (choice,) in decode(engine, [row], 6)]
        tokens = [choice.token for choice in choices]
        all_logits = logits_of(engine, [Row(token_ids=TOKENS[:1] + tokens, pages=pages)], 6)[:, 0]
        for step, (choice, logits) in enumerate(zip(choices, all_logits, strict=True)):
            expected = choose(logits, sampling, TOKENS[:1], tokens[:step])
            assert (choice.token, choice.logprob) == (expected.token, pytest.approx(expected.logprob, abs=1e-4))

        ending = replace(row, end_tokens=[tokens[2]])
        assert len(list(decode(engine, [ending], 60))) == tokens.index(tokens[2]) + 1
        interrupted = [choice.token for (choice,) in decode(engine, [row], 60, interrupted=lambda: True)]
        assert len(interrupted) < 60 and interrupted[:6] == tokens[: len(interrupted)]


@needs_host
def test_no_interleaving_and_no_late_rank_changes_a_bit(toy):
    out, text, runs = UNEVEN.build(HOST, toy), Text(toy, TOKENS), []
    for seed, late_rank in [(0, None), (1000, 0), (2000, 2)]:
        with load_on_host(out, seed=seed, late_rank=late_rank) as engine:
            runs.append(through_all_entry_points(engine, text))
            assert_same_bits(runs[-1], runs[0])
    assert reference_after([(text, 5), (text, 0), (text, 5)], 2).compare(runs[0]).matches


@on("gpu")
def test_a_delayed_rank_changes_no_bit(device, toy):
    text = Text(toy, TOKENS)
    with device.load(UNEVEN.build(device, toy)) as engine:
        on_time = through_all_entry_points(engine, text)
        delay_rank(engine, 1)
        assert_same_bits(through_all_entry_points(engine, text), on_time)


@needs_host
def test_the_harness_notices_a_missing_system_fence(toy):
    text = Text(toy, TOKENS)
    with load_on_host(UNEVEN.build(HOST, toy), edit=("events.cuh", "ptx::fence_system();", "")) as engine:
        logits = through_all_entry_points(engine, text)
    assert not reference_after([(text, 5), (text, 0), (text, 5)], 2).compare(logits).matches


@on("host", "gpu")
def test_one_rank_that_gives_up_ends_all(device, toy):
    with device.load(UNEVEN.build(device, toy)) as engine:
        expected = list(engine.generate(TOKENS[:1], 3))
        if device.name == "gpu":
            delay_rank(engine, 2)  # Otherwise no wait need last from one look of the watchdog to the next.
        patience, engine.backend.patience_us = engine.backend.patience_us, 30_000_000
        engine.backend.ranks[1].bound["patience_us"], received, start = 0, [], time.monotonic()
        with pytest.raises(KernelError, match=r"Rank \d, SM \d+, task .* gave up waiting"):
            received.extend(engine.generate(TOKENS[:1], 500, ignore_eos=True))
        assert time.monotonic() - start < 10 and received[:3] == expected[: len(received)]

        del engine.backend.ranks[1].bound["patience_us"]
        engine.backend.patience_us = patience
        assert list(engine.generate(TOKENS[:1], 3)) == expected


@on("host", "gpu")
def test_a_rank_that_never_starts_is_an_error_within_seconds(device, toy, monkeypatch):
    with device.load(UNEVEN.build(device, toy)) as engine:
        engine.backend.patience_us = min(engine.backend.patience_us, 200_000) // 10
        with monkeypatch.context() as patch:
            patch.setattr(engine.backend.ranks[-1].device, "launch", lambda *arguments: None)
            start = time.monotonic()
            with pytest.raises(KernelError, match=r"Rank 0, SM \d+, task 'all_reduce' \(iteration 0, position 0\)"):
                engine.logits(TOKENS)
            assert time.monotonic() - start < 10
        engine.backend.patience_us *= 10
        assert_matches(engine, toy, TOKENS[:4])
