"""A kernel that cannot go on says why, soon, and leaves the device usable."""

import time

import numpy as np
import pytest
from safetensors.numpy import save_file

from mpkc.oracle import run_reference
from runtime_loader.errors import KernelError, NonFiniteLogits
from tests.support.damage import build_damaged, drop_a_signal, drop_a_task, drop_an_early_signal
from tests.support.devices import ALL_ENTRY_POINTS, COUNTERS_ONLY
from tests.support.graph_interpreter import read_tensors
from tests.support.launches import (
    Row,
    borrowed_pages,
    decode,
    logits_of,
    prefill,
    prefill_tokens,
)
from tests.support.matching import Text, assert_matches, reference_after
from tests.support.toys import toy_tokens, write_toy
from tests.support.wide import USUAL

PROMPT = toy_tokens(4, 301)


@pytest.fixture
def toy(tmp_path):
    return write_toy(tmp_path / "toy", "qwen3")


def assert_still_usable(device, toy):
    with device.load(device.build_model(toy)) as engine:
        logits = assert_matches(engine, toy, PROMPT)
        assert list(engine.generate(PROMPT, 1)) == [logits[-1].argmax()]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (drop_a_signal, r"Rank 0, SM \d+, task 'advance' .*position 0\) gave up waiting for the event at counter \d+"),
        (drop_a_task, r"Rank 0, SM \d+, task 'gate_proj\+up_proj' \(iteration 0, position 0\) .* the tags"),
    ],
    ids=["event", "tags"],
)
def test_a_wait_that_never_ends_is_named(device, toy, damage, message):
    with device.load(build_damaged(device, toy, damage)) as engine:
        if device.name == "gpu":
            # Time that other tests have the GPU does not count, and would stretch the default past the limit below.
            engine.backend.patience_us = 200_000
        for request in (engine.logits, lambda prompt: list(engine.generate(prompt, 400))):
            start = time.monotonic()
            with pytest.raises(KernelError, match=message):
                request(PROMPT)
            assert time.monotonic() - start < 10
    assert_still_usable(device, toy)


def test_an_event_that_never_fires_in_a_batch_or_a_prefill_is_named(tmp_path, device):
    toy = write_toy(tmp_path / "toy", "llama")
    message = r"Rank 0, SM \d+, task .* \(iteration 0, position 0\) gave up waiting for the event at counter \d+"
    out = build_damaged(device, toy, drop_an_early_signal, ("batch", "prefill"), **ALL_ENTRY_POINTS | COUNTERS_ONLY)
    with device.load(out) as engine:
        if device.name == "gpu":
            engine.backend.patience_us = 200_000
        with borrowed_pages(engine, 128) as pages:
            rows = [Row(token_ids=PROMPT, pages=[page]) for page in pages]
            with pytest.raises(KernelError, match=message):
                list(decode(engine, rows, 60))
            with pytest.raises(KernelError, match=message):
                prefill_tokens(engine, PROMPT, pages)
        assert_matches(engine, toy, PROMPT)


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.self_attn.k_proj.weight",
        "model.layers.0.self_attn.q_norm.weight",
        "model.layers.1.mlp.gate_proj.weight",
        "lm_head.weight",
    ],
)
def test_a_nan_weight_is_an_error(tmp_path, device, toy, name):
    poisoned = write_toy(tmp_path / "poisoned", "qwen3")
    tensors = {name: tensor.copy() for name, tensor in read_tensors(toy).items()}
    tensors[name].flat[-1] = np.nan
    save_file(tensors, poisoned / "model.safetensors")
    with device.load(device.build_model(poisoned)) as engine:
        with pytest.raises(KernelError, match=r"logits at position [01] are not finite"):
            next(engine.generate(PROMPT, 400))
        with pytest.raises(KernelError, match="not finite"):
            engine.logits(PROMPT)
    assert_still_usable(device, toy)


def test_a_nan_left_in_the_cache_does_not_reach_the_next_request(tmp_path, device, toy):
    poisoned = write_toy(tmp_path / "poisoned", "qwen3")
    tensors = {name: tensor.copy() for name, tensor in read_tensors(toy).items()}
    tensors["model.embed_tokens.weight"][300] = np.nan
    save_file(tensors, poisoned / "model.safetensors")
    with device.load(device.build_model(poisoned)) as engine:
        with pytest.raises(KernelError, match="position 5 are not finite"):
            engine.logits([*PROMPT, 1, 300])
        assert_matches(engine, toy, PROMPT)


@pytest.mark.parametrize("prefilled", [0, 5])
def test_a_nan_in_one_row_is_an_error_and_does_not_reach_the_next_batch(tmp_path, device, with_a_nan_token, prefilled):
    toy, poisoned = USUAL.write(tmp_path / "toy"), with_a_nan_token
    healthy, sick = [*PROMPT, 1, 2, 3], [*PROMPT, 300, 2, 3]
    with device.load(USUAL.build(device, poisoned)) as engine, borrowed_pages(engine, 3 * 64) as pages:
        rows = [Row(token_ids=healthy, pages=[page]) for page in pages]
        rows[1] = Row(token_ids=sick, cached=prefilled, pages=[pages[1]])
        prefill(engine, rows[1])
        with pytest.raises(KernelError, match=f"position {max(4, prefilled)} are not finite"):
            list(decode(engine, rows, 40))
        after = [Row(token_ids=healthy, pages=[page]) for page in pages]
        logits = logits_of(engine, after, len(healthy))
    reference = run_reference(toy, healthy)
    assert all(reference.compare(row).matches for row in logits.swapaxes(0, 1))


@pytest.fixture
def with_a_nan_token(tmp_path):
    """Token 300 has NaN for its embedding."""
    toy = USUAL.write(tmp_path / "poisoned")
    tensors = {name: tensor.copy() for name, tensor in read_tensors(toy).items()}
    tensors["model.embed_tokens.weight"][300] = np.nan
    save_file(tensors, toy / "model.safetensors")
    return toy


def test_a_nan_in_one_row_fails_that_request_alone(device, with_a_nan_token):
    prompts = [[1, 2], [3, 4, 300, 5], [6], [300] * 7]
    with device.load(USUAL.build(device, with_a_nan_token)) as engine:

        def together(prompts):
            with engine.exclusive(0):
                return [engine.generate(prompt, 4, temperature=1, seed=1, ignore_eos=True) for prompt in prompts]

        first, fed, second, prefilled = together(prompts)
        with pytest.raises(NonFiniteLogits, match="position 3 are not finite"):
            next(fed)
        with pytest.raises(NonFiniteLogits, match="position 6 are not finite"):
            next(prefilled)
        assert [list(first), list(second)] == list(map(list, together(prompts[::2])))
        assert engine.fault is None and engine.stats().preemptions_total == engine.stats().pages_used == 0


def test_a_nan_left_in_a_page_does_not_reach_the_next_prefill(tmp_path, device, with_a_nan_token):
    """The request that left it may have been cancelled before anybody saw its logits."""
    healthy = toy_tokens(11, 300)
    with device.load(USUAL.build(device, with_a_nan_token)) as engine, borrowed_pages(engine, 64) as pages:
        prefill_tokens(engine, [300] * 64, pages)
        row = Row(token_ids=healthy, cached=5, pages=pages)
        prefill(engine, row)
        logits = logits_of(engine, [row], 6)[:, 0]
    assert reference_after([(Text(USUAL.write(tmp_path / "toy"), healthy), 5)], 6).compare(logits).matches


def test_a_nan_does_not_reach_the_page_before_it(tmp_path, device, with_a_nan_token):
    """Others may share that page."""
    healthy = toy_tokens(66, 300)
    with device.load(USUAL.build(device, with_a_nan_token)) as engine, borrowed_pages(engine, 128) as pages:
        prefill_tokens(engine, [*healthy[:64], *[300] * 8], pages)
        logits = logits_of(engine, [Row(token_ids=healthy, cached=64, pages=pages)], 2)[:, 0]
    assert reference_after([(Text(USUAL.write(tmp_path / "toy"), healthy), 64)], 2).compare(logits).matches
