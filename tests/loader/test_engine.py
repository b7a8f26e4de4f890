"""The Python interface of a loaded artifact."""

import numpy as np
import pytest

import mpkc
from tests.support.toys import toy_tokens
from tests.support.user import POSITIONS, build, edit_json, toy, toy_artifact

A, B = [5, 6, 7], list(range(40, 60))


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return toy_artifact(tmp_path_factory.mktemp("engine"))


@pytest.fixture
def engine(out):
    with mpkc.load(out, device="cpu") as engine:
        yield engine


def test_generation_is_the_argmax_of_the_logits(engine):
    tokens = list(engine.generate(np.array(A), max_new_tokens=8, temperature=0, ignore_eos=True))
    logits = engine.logits(A + tokens[:-1])
    assert (logits.dtype, logits.shape) == (np.float32, (10, 301))
    assert tokens == logits[2:].argmax(axis=1).tolist() and {type(token) for token in tokens} == {int}


def test_logits_fill_the_context_in_any_number_of_launches(engine, monkeypatch):
    whole = engine.logits(range(POSITIONS))
    monkeypatch.setattr("runtime_loader.engine._LOGITS_BYTES_PER_LAUNCH", 5 * whole[0].nbytes)
    np.testing.assert_array_equal(engine.logits(range(POSITIONS)), whole)
    with pytest.raises(mpkc.MpkcError, match=r"65 tokens.*64 positions.*max_seq_len"):
        engine.logits(range(POSITIONS + 1))


def test_requests_leave_no_trace(engine, out):
    first, other, again = (list(engine.generate(prompt, 6)) for prompt in (A, B, A))
    engine.close()
    with mpkc.load(out, "cpu") as reloaded:
        assert first == again == list(reloaded.generate(A, 6)) != other


def test_ignore_eos_goes_past_an_end_token(out, tmp_path):
    edit_json(toy(tmp_path) / "generation_config.json", eos_token_id=list(range(301)))
    with mpkc.load(out, "cpu", weights=tmp_path) as engine:
        assert [len(list(engine.generate(A, 5, ignore_eos=ignore))) for ignore in (False, True)] == [1, 5]


@pytest.mark.parametrize(
    ("request_", "phrase"),
    [
        ({"prompt": []}, "no tokens"),
        ({"prompt": "hello"}, "token ids"),
        ({"prompt": b"hello"}, "token ids"),
        ({"prompt": [1.0]}, "token ids"),
        ({"prompt": [A]}, "token ids"),
        ({"prompt": [301]}, "vocabulary of 301"),
        ({"prompt": [-1]}, "vocabulary of 301"),
        ({"prompt": A, "max_new_tokens": 0}, "at least 1"),
        ({"prompt": A, "max_new_tokens": 2.5}, "whole number"),
        ({"prompt": A, "temperature": -1}, "temperature must be"),
        ({"prompt": A, "top_p": 0.9}, "greedy"),
    ],
    ids=str,
)
def test_a_wrong_request_fails_at_the_call_and_spares_the_running_one(engine, request_, phrase):
    expected, running = list(engine.generate(A, 3)), engine.generate(A, 3)
    first = next(running)
    with pytest.raises(mpkc.UsageError, match=phrase):
        engine.generate(**request_)
    assert [first, *running] == expected


def test_generations_that_share_a_batch_get_their_own_answers(engine):
    requests = [(A, {}), (B, {}), (B[:9], {"temperature": 1, "seed": 3}), (A, {"repetition_penalty": 2})]
    alone = [list(engine.generate(prompt, 6, **options)) for prompt, options in requests]
    with engine.exclusive(0):
        together = [engine.generate(prompt, 6, **options) for prompt, options in requests]
    assert list(map(list, together)) == alone


def test_reusing_and_recomputing_pages_changes_no_answer(tmp_path):
    out = build(toy(tmp_path / "model", max_position_embeddings=256), tmp_path / "out")
    prompts = [toy_tokens(70, 301) + toy_tokens(54, 301, seed) for seed in (1, 2)]
    with mpkc.load(out, "cpu", kv_cache_tokens=192, prefill_chunk=40) as engine:
        engine.backend.exact = True
        with engine.exclusive(0):
            generations = [engine.generate(prompt, 8, ignore_eos=True) for prompt in prompts]
        answers = list(map(list, generations))
        again = engine.submit(prompts[1], max_new_tokens=8, ignore_eos=True)
        assert [choice.token for choice in again] == answers[1] and again.cached_tokens == 64
        for prompt, tokens in zip(prompts, answers, strict=True):
            assert engine.logits(prompt + tokens[:-1], prefill=123).argmax(axis=1).tolist() == tokens
        assert engine.stats().pages_used == 0


def test_a_closed_engine_refuses(engine):
    engine.close()
    for use in (lambda: engine.logits(A), lambda: engine.generate(A)):
        with pytest.raises(mpkc.UsageError, match="closed"):
            use()


def test_a_fixed_pool_bounds_an_open_request_and_refuses_a_larger_one(out):
    with mpkc.load(out, "cpu", kv_cache_tokens=8) as engine:
        assert len(list(engine.generate(A, ignore_eos=True))) == 6
        for prompt, limit in ((A, 7), (B, None)):
            with pytest.raises(mpkc.MpkcError, match="kv_cache_tokens is 8"):
                engine.generate(prompt, limit)


def test_a_pool_beyond_the_memory_is_refused(out):
    with mpkc.load(out, "cpu", kv_cache_tokens=10**15) as engine, pytest.raises(mpkc.MpkcError, match="free memory"):
        engine.generate(A)


def test_an_unknown_device_is_refused(out):
    with pytest.raises(mpkc.UsageError, match="auto, cuda, cpu"):
        mpkc.load(out, device="gpu")
