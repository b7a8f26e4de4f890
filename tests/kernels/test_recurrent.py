"""Recurrent state and loops of several bodies, through transformers' LFM2."""

from collections import Counter

import numpy as np
import pytest
from safetensors.numpy import save_file

from mpkc.ir import builder
from mpkc.ir.builder import Weight
from mpkc.ir.graph import telling_length
from mpkc.ir.schedule import Run
from mpkc.ir.tasks import Wait
from mpkc.ir.verify_graph import verify_graph
from mpkc.ir.verify_schedule import ScheduleError, verify_schedule
from mpkc.kernels.recurrent.tasks import causal_conv
from mpkc.passes import lower
from runtime_loader.artifact.folder import open_artifact
from runtime_loader.errors import MpkcError
from runtime_loader.scheduling.sampling import Sampling
from tests.support.damage import drop, find
from tests.support.devices import COUNTERS_ONLY, EMULATOR, on
from tests.support.graph_interpreter import read_tensors
from tests.support.hybrid import Hybrid
from tests.support.matching import Text, assert_matches
from tests.support.steps import assert_step_matches, mixed_step
from tests.support.toys import toy_tokens

HYBRID = Hybrid()
WITH_LOGPROBS = Sampling(logprobs=0)


def answer(engine, prompt, count):
    generation = engine.submit(prompt, max_new_tokens=count, sampling=WITH_LOGPROBS)
    return list(generation), generation.cached_tokens


def assert_follows_transformers(folder, prompt, choices):
    """BF16 moves these log-probabilities by about 0.02, and a wrong state by about 1."""
    text = Text(folder, prompt + [choice.token for choice in choices[:-1]])
    for logits, choice in zip(text.reference.logits[len(prompt) - 1 :], choices, strict=True):
        assert choice.logprob == pytest.approx(logits[choice.token] - np.logaddexp.reduce(logits), abs=0.1)


def test_one_row_matches(tmp_path, device):
    folder = HYBRID.write(tmp_path / "toy")
    with device.load(HYBRID.build(device, folder)) as engine:
        assert_matches(engine, folder, toy_tokens(12, 301))


@on("emulator", "gpu")
@pytest.mark.parametrize(
    ("model", "target"),
    [
        (Hybrid("acaaacccca", taps=4, hidden=320), COUNTERS_ONLY),
        (Hybrid("cc", taps=2), {}),
        (Hybrid("cac"), {"gpus": 2}),
        (Hybrid("c" * 64 + "acca", hidden=16), {}),
    ],
    ids=["events", "no attention", "two ranks", "more layers than a mask has bits"],
)
def test_any_pattern_of_layers_matches(tmp_path, device, model, target):
    folder = model.write(tmp_path / "toy")
    if len(model.pattern) > 64:  # So many lively layers are chaotic: BF16 is off by 40%, and anything matches.
        tensors = {name: x / 4 if "out_proj" in name or "w2" in name else x for name, x in read_tensors(folder).items()}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    with device.load(model.build(device, folder, **target)) as engine:
        assert_matches(engine, folder, toy_tokens(20, 301))
        assert_step_matches(engine, mixed_step([Text(folder, toy_tokens(180, 301, seed)) for seed in (1, 2)], True))


def test_a_next_turn_resumes_from_a_snapshot(tmp_path, device):
    """One snapshot comes from the middle of a prompt's step, and one from a step of decoding."""
    folder = HYBRID.write(tmp_path / "toy")
    with device.load(HYBRID.build(device, folder)) as engine:
        engine.reserve_for_serving()
        for length, seed in ((70, 1), (62, 2)):
            prompt = toy_tokens(length, 301, seed)
            choices, cached = answer(engine, prompt, 5)
            assert cached == 0
            prompt = [*prompt, *(choice.token for choice in choices)][:65]
            choices, cached = answer(engine, prompt, 3)
            assert cached == 64
            assert_follows_transformers(folder, prompt, choices)


@on("emulator", "gpu")
def test_a_preempted_request_goes_on_with_the_right_state(tmp_path, device):
    folder = HYBRID.write(tmp_path / "toy")
    with device.load(HYBRID.build(device, folder), kv_cache_tokens=4 * 64) as engine:
        prompts = [toy_tokens(120, 301, seed) for seed in (1, 2)]
        with engine.exclusive(0):
            generations = [engine.submit(prompt, max_new_tokens=20, sampling=WITH_LOGPROBS) for prompt in prompts]
        for prompt, generation in zip(prompts, generations, strict=True):
            assert_follows_transformers(folder, prompt, list(generation))
        assert engine.stats().preemptions_total > 0


def test_the_manifest_lists_each_state_with_its_layers(tmp_path):
    kernel = open_artifact(HYBRID.build(EMULATOR, HYBRID.write(tmp_path / "toy"))).manifest.kernel
    listed = [
        (state.kind, state.unit_bytes, part.shape, part.layers) for state in kernel.states for part in state.parts
    ]
    assert listed == [("recurrent", 3 * 2 * 48 * 4, (2, 48), (0, 2, 3)), ("paged", 2 * 64 * 4 * 32, (2, 1, 24), (1, 4))]


def test_each_body_is_tiled_once_whatever_the_pattern():
    def tasks(pattern):
        schedule = lower(Hybrid(pattern).graph(), EMULATOR.target()).schedule
        return Counter(schedule.graph.stages[schedule.lists[sm][n].stage].name for sm, n in find(schedule, Run))

    assert tasks("ca") == tasks("cacccaacaccccca") and tasks("ca")["conv"] == 1
    assert tasks("ca")["w1+w3"] == 2 * tasks("cc")["w1+w3"] > 0, "each body stacks its own gate and up"


@pytest.mark.parametrize(
    ("pattern", "length"), [("a", 1), ("aaaaaaa", 3), ("aaab" * 8, 8), ("ab" * 9, 4), ("aaaaaaab", 8), ("abaaaaa", 5)]
)
def test_the_proof_plays_a_start_of_the_loop_that_has_every_case(pattern, length):
    assert telling_length(list(map(ord, pattern))) == length


def test_the_proof_needs_the_waits_for_each_body_that_can_come_before():
    target = EMULATOR.target(**COUNTERS_ONLY)
    schedule = lower(Hybrid("cccccaac").graph(), target).schedule
    first_waits = {}
    for sm, n in find(schedule, Wait):
        if (wait := schedule.lists[sm][n]).instance == "previous":
            reader = next(command.stage for command in schedule.lists[sm][n:] if isinstance(command, Run))
            bodies = (schedule.graph.stages[stage].layers for stage in (reader, schedule.events[wait.event].stage))
            first_waits.setdefault(tuple(bodies), (sm, n))
    assert len(first_waits) == 4
    for sm, n in first_waits.values():
        with pytest.raises(ScheduleError, match="with nothing to order it"):
            verify_schedule(drop(schedule, sm, n), target.shared_bytes)


@pytest.mark.parametrize(("shape", "problem"), [((8, 1), "2 to 8 taps"), ((7, 3), "a row of taps for each")])
def test_a_convolution_of_the_wrong_shape_is_refused(shape, problem):
    x = builder.gather(Weight("table", (8, 8)), builder.token())
    with pytest.raises(MpkcError, match=problem):
        verify_graph(builder.decoder(causal_conv(x, builder.parameter(Weight("taps", shape)))))
