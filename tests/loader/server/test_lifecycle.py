"""A server process from loading to its exit status."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import pytest

from tests.support.fake_backend import wait_until
from tests.support.servers import python_process, streamed_text

pytestmark = pytest.mark.slow


@pytest.fixture
def start(tmp_path):
    with ExitStack() as stack:

        def start(drain_seconds=30, load=True):
            if load:
                (tmp_path / "load").touch()
            arguments = "-m", "tests.support.scripted_engine", tmp_path, drain_seconds
            return stack.enter_context(python_process(tmp_path / "log", *arguments))

        yield start


def assert_exits(process, status):
    assert process.popen.wait(20) == status, process.log
    assert "Traceback" not in process.log


def assert_unavailable(server, state):
    wait_until(lambda: server.health() == (503, state))
    with pytest.raises(openai.InternalServerError) as refusal:
        server.chat()
    assert (refusal.value.status_code, refusal.value.code) == (503, state)


def test_it_is_unavailable_until_warm_and_drains_on_sigterm(start, tmp_path):
    process, hold = start(load=False), tmp_path / "hold"
    server = process.endpoint()
    assert_unavailable(server, "loading")
    hold.touch()
    (tmp_path / "load").touch()
    process.await_log("KV cache")
    assert_unavailable(server, "loading")
    hold.unlink()
    wait_until(lambda: server.health() == (200, "ready"))

    hold.touch()
    running_and_waiting = [server.chat(stream=True, max_tokens=20) for _ in range(3)]
    process.popen.terminate()
    assert_unavailable(server, "draining")
    hold.unlink()
    assert [streamed_text(stream) for stream in running_and_waiting] == ["x" * 20] * 3
    assert_exits(process, 0)


def test_sigterm_while_loading_ends_it(start):
    process = start(load=False)
    process.endpoint()
    process.popen.terminate()
    assert_exits(process, 0)


@pytest.mark.parametrize("second_signal", [False, True])
def test_draining_ends_at_its_deadline_or_a_second_signal(start, second_signal):
    process = start(drain_seconds=300 if second_signal else 0.1)
    endless = process.warm_endpoint().chat(stream=True)
    process.popen.terminate()
    if second_signal:
        process.await_log("Draining")
        process.popen.terminate()
    with pytest.raises(openai.APIError, match="shut down before the answer was complete"):
        list(endless)
    assert_exits(process, 0)


def test_a_fault_fails_the_requests_in_flight_and_exits_1(start, tmp_path):
    process = start()
    server = process.warm_endpoint()
    streams = [server.chat(stream=True) for _ in range(2)]
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(server.chat)
        wait_until(lambda: (server.metric("requests_running"), server.metric("requests_waiting")) == (2, 1))
        (tmp_path / "fault").touch()
        with pytest.raises(openai.InternalServerError, match="SM 3 gave up") as failure:
            waiting.result()
    assert failure.value.status_code == 500
    for stream in streams:
        with pytest.raises(openai.APIError, match="SM 3 gave up"):
            list(stream)
    assert_exits(process, 1)
    assert process.log.count("status=500") == 3 and "SM 3 gave up" in process.log


def test_a_fault_while_warming_up_exits_1(start, tmp_path):
    (tmp_path / "fault").touch()
    process = start()
    assert_exits(process, 1)
    assert "SM 3 gave up" in process.log and "Serving" not in process.log
