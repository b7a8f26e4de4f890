"""The scheduler of several hosts, on a backend that fails at any wrong page or slot."""

import re
from collections import deque
from dataclasses import replace

import numpy as np
import pytest

from runtime_loader import Sampling
from runtime_loader.errors import NonFiniteLogits
from runtime_loader.scheduling.backend import Slots, StepLost
from tests.support.fake_backend import (
    PAGED,
    RECURRENT,
    VOCAB,
    WINDOWED,
    FakeBackend,
    ask,
    ask_together,
    at_step,
    expected_answer,
    fake_engine,
    prompt,
    tokens,
)
from tests.support.grammars import END, PATTERN, regex_grammar, text_of


class FakePipeline(FakeBackend):
    """An earlier host takes each step as it starts."""

    def __init__(self, *states, hosts=3, **options):
        super().__init__(*states, **options)
        self.hosts, self._earlier, self._started, self.in_flight = hosts, FakeBackend(*states, **options), deque(), []

    def resize_states(self, units):
        assert not self._started
        self._earlier.resize_states(units), super().resize_states(units)

    def start(self, spans):
        fixed = [replace(x, tables=[t if isinstance(t, Slots) else list(t) for t in x.tables]) for x in spans]
        list(self._earlier.run([replace(span, guide=None) for span in fixed]))
        self._started.append((spans, fixed))
        self.in_flight.append(len(self._started))

    def drop_started(self):
        self._started.clear()

    def run(self, spans, steps=1, **options):
        given, fixed = self._started.popleft()
        assert list(map(id, given)) == list(map(id, spans)) and steps == 1
        return super().run(fixed, **options)


def test_batches_keep_every_host_busy():
    with fake_engine(backend := FakePipeline(max_spans=12)) as engine:
        ask_together(engine, *((prompt(3, n), 40) for n in range(12)))
    assert backend.in_flight.count(3) > 100 and max(backend.in_flight) == 3
    assert [run.rows for run in backend.runs[20:-20]] == [[1] * 4] * (len(backend.runs) - 40)


def test_the_chunks_of_one_prompt_follow_each_other_and_leave_room_for_decoding():
    with fake_engine(backend := FakePipeline(PAGED, RECURRENT), prefill_chunk=8) as engine:
        ask(engine, prompt(80), 1)
        assert backend.in_flight == [1, 2, *[3] * 8]
        del backend.runs[:]
        ask_together(engine, (prompt(200, 1), 1), (prompt(2, 2), 5))
    assert [1] not in [run.rows for run in backend.runs[:-1]]


@pytest.mark.parametrize("states", [[PAGED], [WINDOWED, PAGED], [RECURRENT, PAGED], [RECURRENT]])
@pytest.mark.parametrize("seed", range(6))
def test_crowds_with_shared_prefixes_preemption_and_cancellation(states, seed):
    rng, sampling = np.random.default_rng(seed), Sampling(temperature=1.0, seed=3, presence_penalty=1)
    backend = FakePipeline(*states, hosts=2 + seed % 3, max_spans=8)
    prompts = [prompt(rng.integers(40), n % 2) + prompt(rng.integers(1, 30), n + 2) for n in range(24)]
    with fake_engine(backend, kv_cache_tokens=[None, 160][seed % 2], prefill_chunk=9) as engine:
        generations = [engine.submit(own, max_new_tokens=25, sampling=sampling) for own in prompts]
        for generation in generations[::5]:
            next(generation), generation.cancel()
        for number, (own, generation) in enumerate(zip(prompts, generations, strict=True)):
            assert number % 5 == 0 or tokens(generation) == expected_answer(own, 25, sampling)
        assert engine.stats().cached_tokens_total > 0 or states == [RECURRENT]
        with engine.exclusive(0):
            assert engine.stats().pages_used == 0 and engine.fault is None


def test_grammars_and_scores():
    with fake_engine(FakePipeline(), end_tokens=[END], prefill_chunk=7) as engine:
        options = {"grammar": regex_grammar(VOCAB), "score_prompt": True}
        for n, generation in enumerate([engine.submit(prompt(20, n), **options) for n in range(5)]):
            assert re.fullmatch(PATTERN, text_of(VOCAB, tokens(generation)))
            assert [choice.token for choice in generation.prompt_scores] == prompt(20, n)[1:]


@pytest.mark.parametrize("step", [1, 2, 9])
def test_a_lost_step_takes_the_later_ones_with_it(step):
    def lose():
        raise StepLost

    with fake_engine(backend := FakePipeline(PAGED, RECURRENT), prefill_chunk=8) as engine:
        at_step(backend, step, lose)
        ask_together(engine, *((prompt(20, n), 12) for n in range(4)))


def test_logits_that_are_not_finite_fail_their_request_alone():
    class Backend(FakePipeline):
        def choose(self, context, span, generated):
            return None if context[:2] == [0, 0] and generated == 3 else super().choose(context, span, generated)

    with fake_engine(Backend()) as engine:
        doomed = engine.submit([0, 0])
        ask_together(engine, *((prompt(9, n), 12) for n in range(3)))
        with pytest.raises(NonFiniteLogits):
            tokens(doomed)
