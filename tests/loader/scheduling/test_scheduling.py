"""What the scheduler runs, and who gets which pages."""

import random
import threading

import pytest

from runtime_loader import MpkcError, Sampling, UsageError
from runtime_loader.errors import NonFiniteLogits, as_flag
from runtime_loader.scheduling import scheduler
from tests.support.fake_backend import (
    PAGED,
    RECURRENT,
    WINDOWED,
    FakeBackend,
    Run,
    ask,
    ask_together,
    at_step,
    expected_answer,
    fake_engine,
    prompt,
    state,
    tokens,
    wait_until,
)


@pytest.mark.parametrize(
    ("length", "rows", "options", "runs"),
    [
        (1, 2048, {}, [Run([1], 300)]),
        (2, 2048, {}, [Run([2]), Run([1], 299)]),
        (3000, 2048, {}, [Run([2048]), Run([952]), Run([1], 299)]),
        (3000, 2048, {"prefill_chunk": 10**6}, [Run([2048]), Run([952]), Run([1], 299)]),
        (25, 2048, {"prefill_chunk": 10}, [Run([10]), Run([10]), Run([5]), Run([1], 299)]),
        (11, 2048, {"prefill_chunk": 5}, [Run([5]), Run([5]), Run([1], 300)]),
        (25, 2048, {"prefill_chunk": 1}, [Run([1], 324)]),
        (25, 4, {}, [Run([1], 324)]),
        (25, 1, {}, [Run([1], 324)]),
    ],
)
def test_a_lone_request_is_prefilled_in_chunks_and_decodes_in_one_run(length, rows, options, runs):
    with fake_engine(FakeBackend(rows=rows, max_spans=min(rows, 4)), **options) as engine:
        ask(engine, prompt(length), 300)
        assert engine.backend.runs == runs


def test_without_a_prefill_kernel_prompts_share_a_run_of_many_steps():
    with fake_engine(FakeBackend(rows=4)) as engine:
        ask_together(engine, (prompt(20), 5), (prompt(30), 5))
        assert engine.backend.runs == [Run([1, 1], 24), Run([1], 10)]


def test_a_run_has_a_bounded_number_of_steps():
    with fake_engine(FakeBackend(None), max_seq_len=5000) as engine:
        assert len(list(engine.generate([1], 4100))) == 4100
        assert engine.backend.runs == [Run([1], 4096), Run([1], 4)]


def test_eight_prompts_of_32_tokens_get_their_first_tokens_in_one_step():
    with fake_engine(FakeBackend(PAGED, WINDOWED, RECURRENT, page_tokens=64, max_spans=8)) as engine:
        ask_together(engine, *((prompt(32, seed), 1) for seed in range(8)))
        assert engine.backend.runs == [Run([32] * 8)]


@pytest.mark.parametrize(
    ("rows", "chunk", "sizes"), [(2048, None, [511, 511, 178]), (2048, 700, [700, 500]), (501, None, [500, 500, 200])]
)
def test_a_running_request_gets_a_token_in_every_step_of_a_long_prompt(rows, chunk, sizes):
    with fake_engine(FakeBackend(rows=rows), kv_cache_tokens=4096, prefill_chunk=chunk) as engine:
        joined = []
        at_step(engine.backend, 10, lambda: joined.append(engine.submit(prompt(1200), max_new_tokens=3)))
        ask(engine, [1], 50)
        assert tokens(joined[0]) == expected_answer(prompt(1200), 3)
        chunks = [Run([1, size]) for size in sizes]
        assert engine.backend.runs == [Run([1], 10), *chunks, Run([1, 1], 2), Run([1], 38 - len(sizes))]


def test_a_long_prompt_neither_holds_up_short_ones_nor_starves():
    with fake_engine(prefill_chunk=50) as engine:
        ask_together(engine, (prompt(100), 1), (prompt(90, 1), 1), *((prompt(20, seed), 1) for seed in range(2, 5)))
        rows = [run.rows for run in engine.backend.runs]
    assert rows == [[25, 20, 5], [25, 15, 10], [40, 10], [10, 40], [50]]


def test_an_arrival_that_cannot_join_does_not_end_the_run():
    with fake_engine(max_batch=1) as engine:
        at_step(engine.backend, 5, lambda: engine.submit([2], max_new_tokens=1))
        ask(engine, [1], 50)
        assert engine.backend.runs[0] == Run([1], 50)


def test_pages_reserved_ahead_do_not_keep_anybody_out():
    with fake_engine(kv_cache_tokens=64) as engine:
        seen = []
        at_step(engine.backend, 3, lambda: seen.extend([engine.stats(), engine.submit([2], max_new_tokens=2)]))
        ask(engine, [1], 64)
        assert engine.backend.runs[:2] == [Run([1], 3), Run([1, 1], 2)]
        assert (seen[0].running, seen[0].pages_used, seen[0].pages_total) == (1, 1, 16)


@pytest.mark.parametrize(("reuse", "cached"), [(True, 32), (False, 0)])
def test_the_next_turn_prefills_only_what_is_new(reuse, cached):
    with fake_engine(kv_cache_tokens=256, prefix_reuse=reuse) as engine:
        assert ask(engine, prompt(14), 20) == 0
        assert ask(engine, prompt(14) + expected_answer(prompt(14), 20) + prompt(10, seed=1), 2) == cached
        assert engine.backend.runs[2] == Run([44 - cached])
        stats = engine.stats()
    assert (stats.prompt_tokens_total, stats.cached_tokens_total, stats.generated_tokens_total) == (58, cached, 22)
    assert (stats.pages_used, stats.pages_cached) == (0, 11 * reuse)


def test_only_an_exact_prefix_is_reused_and_never_the_last_token():
    with fake_engine(kv_cache_tokens=256) as engine:
        first = prompt(16)
        assert [ask(engine, each, 1) for each in (first, first, [*first, 0])] == [0, 12, 16]
        assert ask(engine, [*first[:7], first[7] + 1, *first[8:]], 1) == 4
        assert ask(engine, first[4:], 1) == 0


def test_requests_that_start_together_fill_a_common_prefix_once():
    with fake_engine(prefill_chunk=40) as engine:
        ask_together(engine, *((prompt(200) + prompt(9, seed), 5) for seed in range(1, 5)))
        assert sum(sum(run.rows) * run.steps for run in engine.backend.runs) == 200 + 4 * (9 + 4)


def test_the_prefix_that_was_idle_longest_is_evicted_from_its_end():
    with fake_engine(kv_cache_tokens=32) as engine:
        a, b = prompt(13, seed=1), prompt(13, seed=2)
        assert [ask(engine, each, 1) for each in (a, b, a, prompt(9, seed=3))] == [0, 0, 12, 0]
        assert [ask(engine, each, 1) for each in (a, b)] == [12, 8]


def test_a_request_that_may_stop_early_does_not_evict_ahead():
    end = expected_answer([1], 3)[-1]
    with fake_engine(kv_cache_tokens=32, end_tokens=[end]) as engine:
        ask(engine, prompt(25), 1)
        assert list(engine.generate([1])) == expected_answer([1], 3)
        assert ask(engine, prompt(25), 1) == 24


@pytest.mark.parametrize("reuse", [True, False])
def test_the_newest_request_is_preempted_and_recomputed(reuse):
    with fake_engine(kv_cache_tokens=64, prefix_reuse=reuse) as engine:
        ask_together(engine, ([1], 60), ([2], 50))
        assert engine.stats().preemptions_total == 1
        assert engine.backend.runs[:2] == [Run([1, 1], 32), Run([1], 28)]


def test_the_pool_grows_to_what_requests_need(caplog):
    with fake_engine() as engine, caplog.at_level("INFO", "mpkc"):
        for count in (40, 10, 41, 42, 80):
            ask(engine, [1], count)
        ask_together(engine, *(([n], 80) for n in range(6)))
        assert engine.backend.sizes == [(10,), (20,), (80,)] and "KV cache: 320 tokens" in caplog.text
        assert engine.stats().preemptions_total == 0


def test_a_request_that_loses_its_memory_fails_alone():
    with fake_engine() as engine:
        engine.backend.capacity = 2
        with engine.exclusive(0):
            large, small = engine.submit([1], max_new_tokens=20), engine.submit([2], max_new_tokens=8)
        with pytest.raises(MpkcError, match="free memory for 8 tokens"):
            list(large)
        assert tokens(small) == expected_answer([2], 8) and engine.fault is None


@pytest.mark.parametrize(
    ("capacity", "options", "pages"),
    [(1000, {}, 64), (1000, {"max_batch": 2}, 32), (50, {}, 45), (1000, {"kv_cache_tokens": 401}, 101)],
)
def test_the_pool_for_serving_is_fixed(capacity, options, pages):
    with fake_engine(FakeBackend(capacity=capacity), max_seq_len=64, **options) as engine:
        engine.reserve_for_serving()
        ask_together(engine, *(([n], 63) for n in range(5)))
        assert engine.backend.sizes == [(pages,)] and engine.stats().pages_total == pages


def test_what_can_never_fit_is_refused_at_once():
    with fake_engine(FakeBackend(capacity=10)) as engine:
        with pytest.raises(MpkcError, match=r"41 tokens.*free memory for 40"):
            engine.submit([1], max_new_tokens=41)
        assert list(engine.generate([1])) == expected_answer([1], 40)


@pytest.mark.parametrize(
    ("built", "wanted", "advice"),
    [
        (4, 5, "Lower it, or rebuild with `mpkc build --max-batch 5`."),
        (4, 300, "No build takes more than 256. Lower it, or rebuild with `mpkc build --max-batch 256`."),
        (256, 300, "No build takes more than 256. Lower it."),
    ],
)
def test_too_large_a_batch_gets_advice_that_works(built, wanted, advice):
    with pytest.raises(UsageError) as raised:
        fake_engine(FakeBackend(max_spans=built), max_batch=wanted)
    assert str(raised.value) == f"max_batch is {wanted}, and the artifact is built for {built}. {advice}"
    assert raised.value.spelled(as_flag).startswith(f"--max-batch is {wanted}")


@pytest.mark.parametrize("crowd", [16, 2], ids=["few", "planned ahead"])
@pytest.mark.parametrize("needs_finite_state", [False, True])
def test_logits_that_are_not_finite_fail_one_request(needs_finite_state, crowd, monkeypatch):
    """A kernel that can't take stale pages gets new pools, and the other requests are computed again."""
    monkeypatch.setattr(scheduler, "CROWD", crowd)
    monkeypatch.setattr(scheduler, "CALM_STEPS", 100)
    backend = FakeBackend(PAGED, WINDOWED, RECURRENT)
    choose, backend.needs_finite_state = backend.choose, needs_finite_state
    backend.choose = lambda context, *rest: None if (context[0], len(context)) == (1, 5) else choose(context, *rest)
    with fake_engine(backend, kv_cache_tokens=256) as engine:
        with engine.exclusive(0):
            first, second, third = (engine.submit([n], max_new_tokens=9) for n in range(3))
        assert (tokens(first), tokens(third)) == (expected_answer([0], 9), expected_answer([2], 9))
        assert tokens(second.poll()) == expected_answer([1], 4)
        with pytest.raises(NonFiniteLogits, match="at position 4 are not finite"):
            second.poll()
        assert engine.fault is None and len(backend.sizes) == 1 + needs_finite_state


def test_nobody_resumes_from_the_state_of_a_request_that_failed():
    with fake_engine(prefill_chunk=8) as engine, pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine.backend, "choose", lambda *_: None)
        with pytest.raises(NonFiniteLogits):
            ask(engine, prompt(20), 1)
        patch.undo()
        assert ask(engine, prompt(20), 1) == 0


def test_a_sequence_that_outgrows_the_short_context_is_computed_again():
    with fake_engine(short_context=16, kv_cache_tokens=256) as engine:
        ask(engine, prompt(10), 12)
        assert engine.backend.runs == [Run([10]), Run([1], 6), Run([17]), Run([1], 4)]
        assert [ask(engine, prompt(9, 1) + prompt(more), 1) for more in (1, 9, 2, 10)] == [0, 0, 8, 16]


MIXES = [
    [PAGED],
    [WINDOWED],
    [RECURRENT],
    [PAGED, WINDOWED],
    [PAGED, RECURRENT],
    [RECURRENT, WINDOWED],
    [PAGED, WINDOWED, state("windowed", 1), state("windowed", 33), RECURRENT],
]


def test_a_crowd_gets_each_step_planned_during_the_one_before():
    """Requests end and join meanwhile. Once no prompt has come for a while, one run takes the remaining steps."""
    with fake_engine(FakeBackend(max_spans=24), kv_cache_tokens=8192, prefill_chunk=64) as engine:
        lengths = [60] * 20 + [2] * 12
        ask_together(engine, *((prompt(30, seed), count) for seed, count in enumerate(lengths)))
        runs = engine.backend.runs
        first_long = next(number for number, run in enumerate(runs) if run.steps > 1)
        assert all(set(run.rows) == {1} for run in runs[first_long - scheduler.CALM_STEPS : first_long])
        crowded = [run for run in runs[: first_long - 1] if len(run.rows) >= scheduler.CROWD]
        assert engine.backend.expected_runs == len(crowded) > scheduler.CALM_STEPS


def test_the_budget_for_prompts_grows_with_their_number():
    with fake_engine(kv_cache_tokens=8192) as engine:
        joined = []
        at_step(
            engine.backend, 5, lambda: joined.extend(engine.submit(prompt(900, n), max_new_tokens=1) for n in range(2))
        )
        ask(engine, [1], 20)
        assert list(map(tokens, joined)) == [expected_answer(prompt(900, n), 1) for n in range(2)]
        assert [sum(run.rows) for run in engine.backend.runs[1:4]] == [1024, 512, 267]


@pytest.mark.parametrize("crowd", [16, 2], ids=["few", "planned ahead"])
@pytest.mark.parametrize("seed", range(2 * len(MIXES)))
def test_ten_times_more_demand_than_pages(seed, crowd, monkeypatch):
    monkeypatch.setattr(scheduler, "CROWD", crowd)
    rng, pages, end_tokens, states = random.Random(seed), 40, (7, 8), MIXES[seed % len(MIXES)]
    backend = FakeBackend(*states, max_spans=8, rows=rng.choice([8, 20, 2048]), capacity=pages * len(states))
    options = {"prefix_reuse": seed % 10 != 1, "prefill_chunk": rng.choice([None, 7])}
    options |= {"kv_cache_tokens": 4 * pages} if seed % 3 else {}
    requests, lock = [], threading.Lock()

    def submit_one():
        ids = prompt(rng.choice([0, 8, 30]), rng.randrange(3)) + prompt(rng.randint(1, 40), rng.randrange(50))
        count = rng.randint(1, 90)
        sampling = rng.choice([Sampling(), Sampling(temperature=1, seed=count, presence_penalty=1)])
        generation = engine.submit(ids, max_new_tokens=count, sampling=sampling)
        requests.append((generation, expected_answer(ids, count, sampling, end_tokens), len(ids)))

    def churn():
        with lock:
            if len(requests) < 120 and rng.random() < 0.1:
                submit_one()
            if rng.random() < 0.03:
                rng.choice(requests)[0].cancel()

    with fake_engine(backend, end_tokens=end_tokens, **options) as engine:
        engine.backend.before_step = churn
        with engine.exclusive(0):
            for _ in range(80):
                submit_one()
        assert sum(length + len(expected) for _, expected, length in requests) > 10 * 4 * pages
        for generation, expected, _ in requests:
            answer = tokens(generation)
            if generation.finish_reason == "cancelled":
                assert answer == expected[: len(answer)]
            else:
                assert (answer, generation.finish_reason) == (
                    expected,
                    "stop" if answer[-1] in end_tokens else "length",
                )
        wait_until(lambda: engine.stats().running == engine.stats().waiting == 0)
        stats = engine.stats()
        assert not any(pool.held for pool in engine._worker.cache.pools) and engine.fault is None
        assert stats.preemptions_total > 0 or PAGED not in states
        assert (stats.cached_tokens_total > 0) == options["prefix_reuse"]
        assert {generation.finish_reason for generation, *_ in requests} == {"stop", "length", "cancelled"}
        assert (backend.expected_runs > 0) == (crowd <= backend.max_spans)
        engine.backend.before_step = lambda: None
        whole_pool = prompt(4 * pages, seed=99)
        assert list(engine.generate(whole_pool, 1)) == expected_answer(whole_pool, 1)


def test_a_large_request_is_not_starved_by_a_stream_of_small_ones():
    with fake_engine(kv_cache_tokens=64) as engine:
        large = []

        def arrive():
            engine.submit([3], max_new_tokens=8)
            if not large:
                large.append(engine.submit(prompt(60), max_new_tokens=4))

        engine.backend.before_step = lambda: (large and large[0].finish_reason) or arrive()
        ask(engine, [1], 8)
        assert tokens(large[0]) == expected_answer(prompt(60), 4)
        assert any(60 in run.rows for run in engine.backend.runs[:4])
