"""A job that loses a process, or is told to stop."""

import os
import signal
import time
from contextlib import contextmanager
from http.client import IncompleteRead
from importlib.util import find_spec

import openai
import pytest

from tests.support.devices import GPU
from tests.support.hosts import build_for_hosts
from tests.support.mpi import job
from tests.support.user import toy

pytestmark = pytest.mark.slow

ENDLESS = {"max_tokens": 8000, "stream": True, "extra_body": {"ignore_eos": True}}
IMPATIENT = {"MPKC_SILENCE_SECONDS": "3"}


@contextmanager
def serving(out, folder, device=("--device", "cpu"), **options):
    program = 2, "-m", "mpkc", "serve", out, *device, "--host", "127.0.0.1", "--port", 0
    with job(folder, program, **options) as started:
        yield started, started.warm_endpoint()


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stalled"])
def test_a_lost_process_fails_the_requests_and_ends_the_job(chat_model, tmp_path, sent):
    with serving(chat_model, tmp_path, leaves_survivors=True, env=IMPATIENT) as (started, server):
        next(chunks := iter(server.complete(**ENDLESS)))
        os.kill(started.pids()[1], sent)
        deadline = time.monotonic() + 30
        with pytest.raises(openai.APIError, match=r"Process 1 on .* (died or stalled|can't be reached)"):
            list(chunks)
        outcome = started.finish(deadline - time.monotonic())
    assert (
        outcome.status != 0 and "Error: The engine failed, and the requests in flight with it. Process 1" in outcome.err
    )


@pytest.mark.gpu
@pytest.mark.skipif(not find_spec("nvshmem"), reason="needs the extra [cluster]")
def test_a_rank_that_is_killed_during_a_launch_is_named(tmp_path):
    out = build_for_hosts(GPU, toy(tmp_path / "model", max_position_embeddings=8192), 1, gpus=2)
    with serving(out, tmp_path, ("--devices", "0,0"), leaves_survivors=True) as (started, server):
        next(chunks := iter(server.complete(**ENDLESS)))
        os.kill(started.pids()[1], signal.SIGKILL)
        deadline = time.monotonic() + 30
        with pytest.raises(openai.APIError, match="Process 1 on "):
            list(chunks)
        assert started.finish(deadline - time.monotonic()).status != 0


def test_a_launcher_that_ends_the_job_itself_names_the_process(chat_model, tmp_path):
    with serving(chat_model, tmp_path) as (started, server):
        stream = server.send(
            "POST", "/v1/completions", {"prompt": "a", "stream": True, "ignore_eos": True}
        ).getresponse()
        assert stream.readline().startswith(b"data: ")
        os.kill(pid := started.pids()[1], signal.SIGKILL)
        with pytest.raises((IncompleteRead, ConnectionError)):
            stream.read()
        outcome = started.finish(30)
    assert outcome.status != 0 and f"PID {pid} " in outcome.out and f"1 is PID {pid} " in outcome.err


def test_the_others_name_process_0_if_it_is_lost(chat_model, tmp_path):
    with serving(chat_model, tmp_path, env=IMPATIENT) as (started, _):
        os.kill(started.pids()[0], signal.SIGSTOP)
        outcome = started.finish(30)
    assert outcome.status != 0 and "Error: Process 0 on " in outcome.err


def test_a_process_whose_work_hangs_counts_as_stalled(chat_model, tmp_path):
    program = """
import threading, mpkc.cli, mpkc.emulator
mpkc.emulator.Emulator.relay = lambda *arguments: threading.Event().wait()
mpkc.cli.main()
"""
    with job(
        tmp_path, (2, "-c", program, "run", chat_model, "--device", "cpu", "--prompt", "a"), env=IMPATIENT
    ) as started:
        outcome = started.finish()
    assert outcome.status != 0 and "Error: Process 1 on " in outcome.err and "died or stalled" in outcome.err


def test_sigterm_drains(chat_model, tmp_path):
    with serving(chat_model, tmp_path) as (started, server):
        next(chunks := iter(server.complete(**ENDLESS | {"max_tokens": 200})))
        started.popen.terminate()
        assert list(chunks)[-1].choices[0].finish_reason == "length"
        outcome = started.finish(30)
    assert outcome.status == 0 and "Draining 1 requests" in outcome.err and "Error" not in outcome.err
