"""Windowed and recurrent state: how much of it there is, what can be reused, and taking back drafts."""

import random
from dataclasses import replace

import pytest

from mpkc.measure.workload import Workload
from runtime_loader import MpkcError
from runtime_loader.errors import NonFiniteLogits
from tests.support.fake_backend import (
    PAGED,
    RECURRENT,
    VOCAB,
    WINDOWED,
    FakeBackend,
    Run,
    ask,
    ask_together,
    expected_answer,
    fake_engine,
    prompt,
    state,
)

ALL = (PAGED, WINDOWED, RECURRENT)
MIXES = pytest.mark.parametrize(
    "states",
    [(WINDOWED,), (RECURRENT,), (PAGED, WINDOWED), ALL],
    ids=lambda states: "+".join(each.kind for each in states),
)


@pytest.mark.parametrize("is_chat", [False, True])
def test_gemma_3_1b_takes_a_quarter_of_the_memory_of_whole_contexts(is_chat):
    paged, windowed = state("paged", unit_bytes=4 * 64 << 10), state("windowed", 512, unit_bytes=22 * 64 << 10)
    backend = FakeBackend(paged, windowed, page_tokens=64, max_spans=8, capacity=10**8)
    with fake_engine(backend, max_seq_len=32768, max_batch=1 if is_chat else None) as engine:
        if is_chat:
            engine.reserve_for_serving()
        assert list(engine.generate(prompt(32760))) == expected_answer(prompt(32760), 8)
    ((pages, window_pages),) = backend.sizes
    assert pages * paged.unit_bytes + window_pages * windowed.unit_bytes <= 26 * 32768 * 1024 / 4
    assert backend.runs == [Run([2048])] * 15 + [Run([2040]), Run([1], 7)]


def test_a_window_slides_over_an_answer_longer_than_its_pool():
    with fake_engine(FakeBackend(WINDOWED, rows=16), end_tokens=[VOCAB]) as engine:
        ask(engine, [1], 400)
        assert engine.backend.sizes == [(13,)] and len(engine.backend.runs) < 14


@MIXES
def test_the_next_turn_resumes_from_the_end_of_the_answer_or_of_the_prompt(states):
    with fake_engine(FakeBackend(*states, rows=16), kv_cache_tokens=4096, max_batch=1) as engine:
        first = prompt(70)
        ask(engine, first, 100)
        assert ask(engine, first + expected_answer(first, 100) + prompt(3, seed=1), 1) == 168
        assert ask(engine, first + prompt(3, seed=2), 1) == 68


@MIXES
def test_a_long_prompt_does_not_flush_the_end_of_another_conversation(states):
    with fake_engine(FakeBackend(*states, rows=16), kv_cache_tokens=4096, max_batch=1) as engine:
        assert [ask(engine, each, 1) for each in (prompt(41), prompt(1000, seed=1), prompt(42))] == [0, 0, 40]


@pytest.mark.parametrize("states", [(PAGED, WINDOWED), (PAGED, RECURRENT)], ids=["windowed", "recurrent"])
def test_pages_alone_are_no_prefix_but_show_where_to_keep_one(states):
    with fake_engine(FakeBackend(*states, rows=16), kv_cache_tokens=4096, max_batch=1) as engine:
        assert [ask(engine, prompt(42) + prompt(300, seed), 1) for seed in (1, 2, 3)] == [0, 0, 40]


def test_a_preempted_request_resumes_from_its_snapshot():
    with fake_engine(FakeBackend(*ALL), kv_cache_tokens=64) as engine:
        ask_together(engine, (prompt(29), 6), (prompt(26, seed=1), 10))
        assert engine.stats().preemptions_total == 1
        assert engine.backend.runs == [Run([29, 26]), Run([1, 1], 3), Run([1], 2), Run([2]), Run([1], 5)]


def test_windows_and_slots_grow_with_the_batch():
    with fake_engine(FakeBackend(*ALL, rows=32)) as engine:
        ask(engine, prompt(400), 1)
        ask_together(engine, *((prompt(90, seed), 5) for seed in range(1, 4)))
        assert engine.backend.sizes == [(100, 13, 4), (100, 23, 12)] and engine.stats().preemptions_total == 0


def test_short_memory_costs_sequences_before_it_refuses_a_request():
    with fake_engine(FakeBackend(PAGED, RECURRENT, capacity=24)) as engine:
        ask_together(engine, (prompt(70), 11), ([1], 5), ([2], 5))
        assert engine.backend.sizes == [(20, 4), (16, 8)]
        with pytest.raises(MpkcError, match=r"81 tokens.*free memory for 80"):
            engine.submit(prompt(70), max_new_tokens=12)


def test_a_model_without_state_needs_no_memory():
    with fake_engine(FakeBackend(None, capacity=0)) as engine:
        engine.reserve_for_serving()
        assert [ask(engine, prompt(20), 5) for _ in range(2)] == [0, 0]
        assert engine.backend.sizes == [] and engine.stats().pages_total == 0


@pytest.mark.parametrize("options", [{}, {"kv_cache_tokens": 400, "max_batch": 1}], ids=str)
def test_a_borrower_can_have_a_sequence_for_each_page(options):
    with fake_engine(FakeBackend(*ALL, rows=8), **options) as engine, engine.exclusive(398, sequences=100):
        assert engine.backend.sizes[-1][:2] == (100, 100)


@pytest.mark.parametrize("rows", [4, 16])
def test_logits_go_on_past_the_windowed_pool(rows):
    with fake_engine(FakeBackend(*ALL, rows=rows)) as engine:
        chosen = engine.logits(prompt(200), prefill=101).argmax(axis=1).tolist()
        assert chosen == [expected_answer(prompt(200)[:stop], 1)[0] for stop in range(102, 201)]
        assert len(engine.backend.runs) <= 10
        engine.backend.choose = lambda *_: None
        with pytest.raises(NonFiniteLogits, match="position 0"):
            engine.logits([1])


@pytest.mark.parametrize("batch", [1, 4])
def test_a_benchmark_has_room_for_whole_runs_of_a_windowed_model(batch):
    workload = Workload(context=100, new_tokens=60, batch=batch)
    with fake_engine(FakeBackend(*ALL, rows=16)) as engine, workload.borrow(engine) as loan:
        spans = workload.spans(loan, workload.prompts(engine))
        assert [(span.start, len(span.tables[1])) for span in spans] == [(99, 40)] * batch
        assert engine.backend.sizes == [(40 * batch, 20 * batch, 4 * batch)]


@pytest.mark.parametrize("seed", range(4))
def test_rejected_drafts_are_taken_back(seed):
    """After each run, a second sequence resumes from what the first has published, and must get the same token."""
    rng, backend = random.Random(seed), FakeBackend(*ALL, max_spans=8)
    whole, known, resumed = prompt(6, seed) + expected_answer(prompt(6, seed), 130), prompt(6, seed), 0
    with fake_engine(backend) as engine, engine.exclusive(400, sequences=4) as loan:
        sequence = loan.sequence()
        while len(known) < 120:
            drafts, right, steps = whole[len(known) :][: rng.randint(0, 6)], rng.randint(0, 6), rng.choice([1, 1, 3])
            drafts[right:] = [(token + 1) % VOCAB for token in drafts[right:]]
            span = sequence.span(known, len(known) - sequence.length + len(drafts), steps, drafts=drafts)
            outcomes = [outcome for (outcome,) in loan.run([span], steps)]
            assert len(outcomes[0].choices) == min(right, len(drafts)) + 1
            known += [choice.token for outcome in outcomes for choice in outcome.choices]
            sequence.advance(known, sum(outcome.fed for outcome in outcomes))
            assert known == whole[: sequence.length + 1]

            other = loan.sequence()
            resumed += other.reuse(known) > len(known) - 5
            ((outcome,),) = loan.run([other.span(known, len(known) - other.length)])
            assert outcome.choices[0].token == whole[len(known)]
            other.release()
        sequence.release()
        assert resumed > 10 and not any(pool.held for pool in engine._worker.cache.pools)


@pytest.mark.parametrize("index", range(3), ids=[each.kind for each in ALL])
def test_the_fake_backend_notices_wrong_and_shared_state(index):
    with fake_engine(FakeBackend(*ALL)) as engine, engine.exclusive(48, sequences=2) as loan:
        spans = []
        for token_ids in (prompt(22), [1, *prompt(22)[1:]]):
            sequence = loan.sequence()
            list(loan.prefill(sequence, token_ids, 21))
            spans.append(sequence.span(token_ids))
        tables = list(spans[0].tables)
        tables[index] = spans[1].tables[index]
        with pytest.raises(AssertionError, match="shared"):
            list(loan.run([replace(spans[0], tables=tables), spans[1]]))
        with pytest.raises(AssertionError, match="a wrong"):
            list(loan.run([replace(spans[0], tables=tables)]))
