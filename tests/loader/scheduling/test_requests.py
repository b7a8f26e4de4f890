"""A request's life on the scheduler's thread: reading, cancelling, faults and closing."""

import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from runtime_loader import KernelError, Sampling, UsageError
from tests.support.fake_backend import Run, ask, at_step, expected_answer, fake_engine, prompt, tokens, wait_until
from tests.support.user import finish, start_python

ENDLESS = 1 << 20


@pytest.fixture
def engine():
    with fake_engine(max_seq_len=ENDLESS) as engine:
        yield engine


def scheduler_threads():
    return {thread for thread in threading.enumerate() if thread.name == "mpkc-scheduler"}


def fail():
    raise KernelError("a wait timed out")


def test_polling_follows_the_notifications(engine):
    changes = []
    with engine.exclusive(0):
        generation = engine.submit([1], max_new_tokens=3, notify=lambda: changes.append(threading.current_thread()))
        assert (generation.poll(), generation.done, generation.finish_reason) == ([], False, None)
        assert engine.stats().waiting == 1
    wait_until(lambda: len(changes) == 4)
    assert set(changes) <= scheduler_threads() and not generation.done
    assert tokens(generation.poll()) == expected_answer([1], 3)
    generation.cancel()
    assert (generation.poll(), generation.done, generation.finish_reason) == ([], True, "length")


def test_a_stalled_reader_blocks_nobody(engine):
    stalled = engine.generate([1], 500)
    first = next(stalled)
    ask(engine, [2], 600)
    assert engine.stats().running == 0
    assert [first, *stalled] == expected_answer([1], 500)


def test_threads_share_an_engine(engine):
    def use(n):
        if n % 8 == 0:
            return engine.logits(prompt(n + 1))[-1].argmax() == expected_answer(prompt(n + 1), 1)[0]
        return list(engine.generate(prompt(n), n)) == expected_answer(prompt(n), n)

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(use, range(64)))
    assert engine.stats().pages_used == 0


@pytest.mark.parametrize("started", [True, False])
def test_closing_or_dropping_a_generator_cancels_it(engine, started):
    closed, dropped = engine.generate([1]), engine.generate([2])
    if started:
        next(closed), next(dropped)
    closed.close()
    del dropped
    wait_until(lambda: (engine.stats().running, engine.stats().waiting, engine.stats().pages_used) == (0, 0, 0))


def test_a_waiting_request_is_cancelled_without_running():
    with fake_engine(max_seq_len=ENDLESS, max_batch=1) as engine:
        notified = threading.Event()
        running, waiting = engine.submit([1]), engine.submit([2], notify=notified.set)
        next(running)
        waiting.cancel()
        assert (list(waiting), waiting.done, waiting.finish_reason) == ([], True, "cancelled")
        assert notified.wait(20) and (engine.stats().running, engine.stats().waiting) == (1, 0)


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("notify", [fail, sys.exit, interrupt])
def test_a_failing_callback_cancels_only_its_own_request(engine, caplog, notify):
    broken = engine.submit([1], notify=notify)
    ask(engine, [2], 20)
    assert (len(list(broken)), broken.finish_reason, engine.fault) == (1, "cancelled", None)
    assert "notify" in caplog.text


@pytest.mark.parametrize(
    ("keyword", "number"),
    [
        *(("seed", seed) for seed in (np.int64(7), np.uint64(2**63), np.int8(-3))),
        ("logprobs", np.int8(20)),
        ("top_k", np.uint8(200)),
        ("temperature", np.float16(2**-16)),
    ],
)
def test_numpy_scalars_count_as_plain_numbers(keyword, number):
    assert Sampling(**{keyword: number}) == Sampling(**{keyword: number.item()})
    assert type(getattr(Sampling(**{keyword: number}), keyword)) is type(number.item())


def test_numpy_counts_do_not_overflow():
    with fake_engine(kv_cache_tokens=np.uint8(255), prefill_chunk=np.int8(100), max_batch=np.int8(2)) as engine:
        assert list(engine.generate(prompt(150), np.int8(100))) == expected_answer(prompt(150), 100)


@pytest.mark.parametrize("keywords", [{"max_new_tokens": 0}, {"notify": "later"}, {"sampling": {}}], ids=str)
def test_a_python_caller_is_told_the_keyword(engine, keywords):
    with pytest.raises(UsageError, match=f"^{next(iter(keywords))} must be"):
        engine.submit([1], **keywords)


def test_an_engine_works_in_a_forked_child_and_goes_on_in_its_parent():
    program = f"""
import os, signal, threading
from tests.support.fake_backend import expected_answer, fake_engine
engine = fake_engine(max_seq_len={ENDLESS})
running = engine.submit([1])
next(running)
if os.fork() == 0:
    signal.alarm(20)
    engine.backend._in_use = threading.Lock()
    try:
        list(running)
    except Exception as error:
        print(error)
    print(list(engine.generate([2], 5)) == expected_answer([2], 5))
    engine.close()
    raise SystemExit
print(os.wait()[1], running.finish_reason, list(engine.generate([3], 5)) == expected_answer([3], 5))
"""
    status, out, _ = finish(start_python("-c", program))
    assert status == 0 and out.endswith("was forked. Submit it again.\nTrue\n0 None True\n")


def test_a_seed_is_drawn_once_for_each_request():
    with fake_engine(kv_cache_tokens=64) as engine:
        seeds, choose = {}, engine.backend.choose

        def record(context, span, generated):
            seeds.setdefault(context[0], set()).add(span.sampling.seed)
            return choose(context, span, generated)

        engine.backend.choose = record
        with engine.exclusive(0):
            generators = [engine.generate([n], 60, temperature=1) for n in (1, 2)]
        assert [len(list(each)) for each in generators] == [60, 60] and engine.stats().preemptions_total
        assert len(seeds[1]) == len(seeds[2]) == 1 and seeds[1] != seeds[2]
        seeded = Sampling(temperature=1, seed=5)
        assert list(engine.generate([1], 9, 1, seed=5)) == expected_answer([1], 9, seeded)


def test_a_fault_fails_the_requests_in_flight_and_the_engine_goes_on():
    with fake_engine(max_batch=1) as engine:
        at_step(engine.backend, 4, fail)
        with engine.exclusive(0):
            running, waiting = (engine.submit(prompt(20), max_new_tokens=9) for _ in range(2))
        with pytest.raises(KernelError, match="timed out") as raised:
            next(waiting)
        assert engine.fault is raised.value and not running.done
        assert tokens(running.poll()) == expected_answer(prompt(20), 3) and not running.done
        with pytest.raises(KernelError):
            running.poll()
        assert running.done and running.finish_reason is None and engine.stats().pages_used == 0
        assert ask(engine, prompt(20), 9) == 0 and len(engine.backend.sizes) == 2


def test_a_pool_that_cannot_be_allocated_fails_the_request(engine, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KernelError):
        patch.setattr(engine.backend, "resize_states", lambda units: fail())
        ask(engine, [1], 3)
    ask(engine, [1], 3)


def test_a_borrower_may_overwrite_the_pool(engine):
    running = engine.generate(prompt(20))
    answer = [next(running)]
    with engine.exclusive(9) as loan:
        assert len(loan.sequence().span(prompt(9), 9).tables[0]) == 3 and engine.stats().running == 0
        engine.backend.pools[0][:] = [0] * len(engine.backend.pools[0])
        count = engine.stats().generated_tokens_total + 10
        with pytest.raises(UsageError, match="inside `exclusive`"):
            engine.logits([1])
    answer += [next(running) for _ in range(count - 1)]
    assert answer == expected_answer(prompt(20), count)


def test_logits_after_a_prefill():
    with fake_engine(prefill_chunk=8) as engine:
        assert (engine.logits(prompt(20), prefill=11) == engine.logits(prompt(20))[11:]).all()
        assert engine.backend.runs == [Run([8]), Run([3]), Run([1], 9), Run([1], 20)]
        for wrong in (-1, 20, 1.5):
            with pytest.raises(UsageError, match="from 0 to 19"):
                engine.logits(prompt(20), prefill=wrong)


def test_closing_ends_the_launch_and_the_thread():
    others, engine = scheduler_threads(), fake_engine(max_seq_len=ENDLESS)
    assert scheduler_threads() <= others
    generation = engine.submit([1])
    next(generation)
    engine.close()
    engine.close()
    assert engine.backend.closed and len(engine.backend.runs) == 1 and scheduler_threads() <= others
    with pytest.raises(UsageError, match="engine was closed"):
        list(generation)


def test_an_idle_engine_lets_its_thread_and_its_backend_go(monkeypatch):
    monkeypatch.setattr("runtime_loader.scheduling.worker._LINGER_SECONDS", 0.01)
    others, engine = scheduler_threads(), fake_engine()
    for _ in range(2):
        ask(engine, [1], 3)
        wait_until(lambda: scheduler_threads() <= others)
    backend = weakref.ref(engine.backend)
    del engine
    gc.collect()
    assert backend() is None


def test_a_process_that_exits_stops_its_launch():
    program = f"""
import atexit
atexit.register(lambda: print(len(engine.backend.runs)))
from tests.support.fake_backend import fake_engine
engine = fake_engine(max_seq_len={ENDLESS})
next(engine.submit([1]))
"""
    assert finish(start_python("-c", program)) == (0, "1\n", "")
