"""On a GPU that drives a display, the driver kills a kernel that runs for seconds."""

import time
from types import SimpleNamespace

import numpy as np
import pytest

from runtime_loader.artifact.manifest import Kernel
from runtime_loader.cuda import time_limit
from runtime_loader.cuda.time_limit import LaunchPacer
from runtime_loader.scheduling.sampling import Sampling
from tests.support.devices import on
from tests.support.launches import (
    Row,
    borrowed_pages,
    decode,
    logits_of,
    prefill,
)
from tests.support.matching import assert_same_bits
from tests.support.toys import toy_tokens
from tests.support.wide import USUAL, VOCABULARY

DISPLAY = [SimpleNamespace(limits_launch_time=True)]
DRIVER_LIMIT_SECONDS = 2
LLAMA_8B = Kernel.model_construct(page_tokens=64, weight_bytes_per_step=15e9, cache_bytes_per_token={0: 131_072})


def seconds_on_a_slow_card(kind, position, units):
    """300 GB/s and 30 TFLOP/s, with four query heads for each KV head."""
    weights, cache = LLAMA_8B.weight_bytes_per_step, LLAMA_8B.cache_bytes(position + units / 2)
    if kind == "prefill":
        return 1e-4 + max(weights / 300e9, units * (weights + 4 * cache) / 30e12)
    return 1e-4 + units * (weights + cache) / 300e9


@pytest.mark.parametrize(("kind", "wanted"), [("single", 4096), ("prefill", 2048)])
def test_launches_stay_far_below_the_limit_when_the_context_leaps(monkeypatch, kind, wanted):
    clock, pacer, launches = [0.0], LaunchPacer(LLAMA_8B, DISPLAY), []
    monkeypatch.setattr(time_limit, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    for position in [0] * 8 + [128_000] * 3 + [0] * 8:
        units = pacer.units(kind, [position], wanted)
        with pacer.timed(kind, [position], range(units)):
            launches.append(seconds_on_a_slow_card(kind, position, units))
            clock[0] += launches[-1]
    assert max(launches) + 2 * time_limit.patience_us(DISPLAY) / 1e6 < DRIVER_LIMIT_SECONDS
    assert launches[-1] > pacer.budget_seconds / 3, "launches are needlessly short"
    assert seconds_on_a_slow_card(kind, 128_000, wanted) > DRIVER_LIMIT_SECONDS


def test_other_cards_are_not_paced():
    assert LaunchPacer(LLAMA_8B, [SimpleNamespace(limits_launch_time=False)]).units("single", [0], 4096) == 4096


def record_launches(engine, monkeypatch):
    names, (rank,) = [], engine.backend.ranks
    launch = rank.device.launch
    monkeypatch.setattr(rank.device, "launch", lambda name, *rest: (names.append(name), launch(name, *rest)))
    engine.backend.pacer = LaunchPacer(engine.artifact.manifest.kernel, DISPLAY)
    return names


@on("host", "gpu")
def test_many_short_launches_give_what_one_gives(tmp_path, device, monkeypatch):
    tokens = toy_tokens(90, VOCABULARY)
    sampling = Sampling(temperature=1, seed=3, frequency_penalty=1, logprobs=1)

    def run(end_tokens=()):
        with borrowed_pages(engine, 3 * 64) as pages:
            long = Row(token_ids=tokens, cached=88, pages=pages[:2], sampling=sampling)
            short = Row(token_ids=tokens[:1], pages=pages[2:], sampling=sampling, end_tokens=end_tokens)
            prefill(engine, long)
            return list(decode(engine, [long, short], 4)), logits_of(engine, [long], 2)

    with device.load(USUAL.build(device, USUAL.write(tmp_path / "toy"))) as engine:
        choices, logits = run()
        launches = record_launches(engine, monkeypatch)
        engine.backend.pacer.budget_seconds = 0
        paced_choices, paced_logits = run(end_tokens=[choices[2][1].token])
    assert launches == ["mpkc_prefill"] * 2 + ["mpkc_count", "mpkc_batch"] * 3 + ["mpkc_count", "mpkc_single"] * 2
    assert paced_choices == choices[:3]
    assert_same_bits(paced_logits, logits)


@on("gpu")
def test_paced_launches_follow_the_speed_of_the_card(tmp_path, device, monkeypatch):
    with device.load(USUAL.build(device, USUAL.write(tmp_path / "toy"))) as engine:
        expected = list(engine.generate([1], 1000, ignore_eos=True))
        launches, start = record_launches(engine, monkeypatch), time.monotonic()
        engine.backend.pacer.budget_seconds = 0.005
        assert np.array_equal(list(engine.generate([1], 1000, ignore_eos=True)), expected)
    assert 2 < len(launches) < 1000 and (time.monotonic() - start) / len(launches) < 0.1
