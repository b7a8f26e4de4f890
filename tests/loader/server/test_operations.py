"""Keys, limits, disconnects, slow readers, metrics and the log."""

import logging
import os
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import pairwise

import openai
import pytest

from tests.support.fake_backend import wait_until
from tests.support.scripted_engine import scripted_engine
from tests.support.scripted_server import scripted_server
from tests.support.servers import HELLO, HOST, streamed_text


@pytest.fixture
def start(tmp_path):
    with ExitStack() as stack:
        yield lambda positions=1024, **settings: stack.enter_context(
            scripted_server(scripted_engine(tmp_path, max_seq_len=positions), **settings)
        )


def test_the_key_guards_the_api_only(start):
    server = start(api_key="sesame", served_model_name="org/name")
    assert server.chat(model="org/name").model == server.client.models.retrieve("org/name").id == "org/name"
    for headers in ({}, {"Authorization": "Bearer sesam"}, {"Authorization": "sesame"}, {"Authorization": "Bearer é"}):
        for method, path in (("GET", "/v1/models"), ("POST", "/v1/completions"), ("POST", "/v1/chat/completions")):
            reply = server.request(method, path, headers=headers)
            assert (reply.status, reply.json()["error"]["code"]) == (401, "invalid_api_key")
    assert server.health() == (200, "ready")
    assert server.metric("requests_total", status="401") == 12


def test_the_body_is_limited_whether_or_not_it_declares_its_length(start):
    server = start(max_body_bytes=100)
    body = b'{"prompt": "Hi"}'.ljust(100)
    assert server.request("POST", "/v1/completions", body).status == 200
    for too_large in (body + b" ", iter([body, b" "])):
        reply = server.request("POST", "/v1/completions", too_large)
        assert (reply.status, reply.json()["error"]["code"]) == (413, "body_too_large")


def test_a_full_queue_answers_429_until_there_is_room(start):
    server = start(max_queue=1)
    server.will_say("Fine")
    with server.held():
        streams = [server.chat(stream=True) for _ in range(server.engine.max_batch + 1)]
        with pytest.raises(openai.RateLimitError) as refusal:
            server.chat()
        large = {"prompt": "Hi", "user": "x" * 4_000_000}
        assert server.request("POST", "/v1/completions", large, {"Connection": "close"}).status == 429
    assert refusal.value.response.headers["Retry-After"] == "1"
    assert [streamed_text(stream) for stream in streams] == ["Fine"] * 3
    assert server.chat().choices[0].message.content == "Fine"


@pytest.mark.parametrize("stream", [False, True])
def test_clients_that_disconnect_free_their_places_whether_running_or_waiting(start, stream):
    server = start(positions=100_000)
    server.will_say("x", end=False)
    server.backend.before_step = lambda: time.sleep(0.002)
    clients = [server.send("POST", "/v1/chat/completions", {"messages": HELLO, "stream": stream}) for _ in range(3)]
    wait_until(lambda: (server.metric("requests_running"), server.metric("requests_waiting")) == (2, 1))
    assert server.metric("kv_pages_used") > 0
    for client in reversed(clients):
        client.close()
    server.await_idle()
    wait_until(lambda: server.metric("requests_total", status="499") == 3)


def test_a_stop_string_ends_the_generation_too(start):
    server = start(positions=100_000)
    server.will_say("12", end=False)
    server.backend.before_step = lambda: time.sleep(0.002)
    assert server.complete(stop="2").choices[0].text == "1"
    server.await_idle()


def test_stalled_readers_block_nobody_and_lose_nothing(start):
    """Each answer is some megabytes, which is more than the sockets hold."""
    server, tokens = start(positions=4096, max_queue=0), 3000
    server.will_say("x", end=False)
    body = {"messages": HELLO, "stream": True, "max_tokens": tokens, "logprobs": True, "top_logprobs": 20}
    with ExitStack() as stack:
        stalled = [stack.enter_context(closing(server.send("POST", "/v1/chat/completions", body))) for _ in range(2)]
        for client in stalled:
            client.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        wait_until(lambda: server.engine.stats().generated_tokens_total > 2 * tokens)
        server.await_idle()
        assert server.chat(max_tokens=2).choices[0].message.content == "xx"
        for client in stalled:
            assert client.getresponse().read().count(b'"top_logprobs"') == tokens


def test_tokens_that_wait_go_out_together(start, monkeypatch):
    server = start()
    server.will_say("x", end=False)
    submit = server.engine.submit

    def submit_and_wait(*arguments, **options):
        generation = submit(*arguments, **options)
        wait_until(lambda: generation.finish_reason)
        return generation

    monkeypatch.setattr(server.engine, "submit", submit_and_wait)
    assert [chunk.choices[0].text for chunk in server.complete(stream=True, max_tokens=50)] == ["x" * 50, ""]


def test_others_are_served_while_a_prompt_is_tokenized(start, monkeypatch):
    server, began, may_end = start(), threading.Event(), threading.Event()
    monkeypatch.setattr(type(server.engine.tokenizer), "encode_raw", lambda *_: began.set() or [5] * may_end.wait(20))
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(server.complete, "long")
        assert began.wait(20) and server.chat().choices[0].finish_reason == "stop"
        may_end.set()
        assert slow.result().usage.prompt_tokens == 1


def test_tokenizing_a_long_prompt_leaves_the_interpreter_to_others(start):
    """A busy machine stalls some tries. A tokenizer that held the interpreter would stall all."""

    def share_of_the_longest_stall():
        moments = [time.monotonic()]
        with ThreadPoolExecutor() as pool:
            refused = pool.submit(server.request, "POST", "/v1/completions", {"prompt": "long text " * 100_000})
            wait_until(lambda: server.health() and (moments.append(time.monotonic()) or refused.done()))
        assert refused.result().status == 400
        return max(after - before for before, after in pairwise(moments)) / (moments[-1] - moments[0])

    server = start()
    assert any(share_of_the_longest_stall() < 0.5 for _ in range(3))


def test_metrics_and_the_log_count_a_request_and_never_quote_it(start, caplog):
    server = start()
    said = server.will_say("Classified")
    messages = [{"role": "user", "content": "Secret " * 10}]
    before = server.metric("generated_tokens_total")
    with caplog.at_level(logging.DEBUG, "mpkc"):
        first, second = server.chat(messages), server.chat(messages)
        with pytest.raises(openai.BadRequestError):
            server.chat(messages, extra_body={"unknown": "Secret"})
        wait_until(lambda: "refused status=400" in caplog.text)  # The line follows the reply.
    cached = second.usage.prompt_tokens_details.cached_tokens
    assert first.usage.prompt_tokens_details.cached_tokens == 0 < cached == server.metric("cached_tokens_total")
    assert server.metric("generated_tokens_total") - before == 2 * len(said)
    assert (server.metric("requests_total", status="200"), server.metric("requests_total", status="400")) == (2, 1)
    for histogram in ("time_to_first_token", "time_per_output_token", "request_duration"):
        assert server.metric(f"{histogram}_seconds_count") == 2

    (line,) = [message for message in caplog.messages if message.startswith(second.id)]
    assert f"status=200 finish=stop prompt_tokens={second.usage.prompt_tokens} cached_tokens={cached} " in line
    assert all(f" {timing}_ms=" in line for timing in ("first_token", "per_token", "total"))
    assert "Secret" not in caplog.text and "Classified" not in caplog.text


def test_each_refusal_is_one_line_that_a_client_can_neither_forge_nor_flood(start, caplog):
    server, chat = start(), "/v1/chat/completions"
    forged = "x status=200\n\x1b[2J\u2028"
    expected = [
        (("POST", chat, {"messages": HELLO, "best_of": 2}), "400 code=unsupported_value param=best_of"),
        (("POST", chat, {"messages": HELLO, "top_p": 2}), "400 code=invalid_value param=top_p"),
        (("POST", chat, {"messages": [{"role": "Secret"}]}), "400 code=invalid_value param=messages[0].role"),
        (("POST", chat, {"messages": HELLO, "model": "Secret"}), "404 code=model_not_found param=model"),
        (("POST", "/v1/completions", {"prompt": [5] * 2000}), "400 code=context_length_exceeded param=prompt"),
        (("POST", "/v1/completions", {"prompt": [9999]}), "400 code=invalid_value param=prompt"),
        (("POST", chat, {forged: 1}), "400 code=unsupported_parameter param=x%20status%3D200%0A%1B[2J%E2%80%A8"),
        (("POST", chat, {"k" * 9999: 1}), f"400 code=unsupported_parameter param={'k' * 37}...{'k' * 40}"),
        (("GET", "/a%0Ab?key=Secret"), "404 code=not_found param=- method=GET path=/a%0Ab"),
        (("PUT", chat), f"405 code=method_not_allowed param=- method=PUT path={chat}"),
        (("GET", "/health", None, {"Content-Length": "x"}), "400 code=invalid_http param=-"),
    ]
    with caplog.at_level(logging.INFO, "mpkc"):
        for request, line in expected:
            caplog.clear()
            reply = server.request(*request)
            assert reply.status == int(line[:3]) and reply.json()["error"]["message"]
            wait_until(lambda: caplog.messages)
            assert caplog.messages == [f"refused status={line}"]


def test_broken_http_and_an_upgrade_leave_no_noise_in_the_log(start, caplog):
    server = start()
    assert server.request("GET", "/health", headers={"Connection": "Upgrade", "Upgrade": "h2c"}).status == 200
    with socket.create_connection((HOST, server.port), timeout=20) as client:
        client.sendall(b"POST /nowhere HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: chunked\r\n\r\n")
        assert client.recv(12) == b"HTTP/1.1 404"
        client.sendall(b"no chunk\r\n")
        assert b"HTTP/1.1" not in client.makefile("rb").read()
    assert server.health() == (200, "ready")
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("limit", ["max_tokens", "max_completion_tokens"])
def test_the_engines_refusal_names_the_parameter_and_no_flag(tmp_path, limit):
    engine = scripted_engine(tmp_path)
    engine.backend.capacity = 10
    with scripted_server(engine) as server, pytest.raises(openai.BadRequestError, match="KV cache") as refusal:
        server.chat(**{limit: 500})
    message = refusal.value.body["message"]
    assert refusal.value.param == limit and f"`{limit}`" in message and "--" not in message and "max_new" not in message


@pytest.mark.parametrize("stream", [False, True])
def test_logits_that_are_not_finite_fail_that_request_alone(start, stream):
    server = start(positions=100_000)
    server.will_say("x", end=False)
    server.backend.before_step = lambda: time.sleep(0.002)
    choose = server.backend.choose
    server.backend.choose = lambda context, span, n: None if span.sampling.seed == 13 else choose(context, span, n)
    other = server.chat(stream=True, max_tokens=200)
    with pytest.raises(openai.APIError, match="not finite") as failure:
        list(server.chat(seed=13, stream=stream))
    assert failure.value.code == "non_finite_logits" and (stream or failure.value.status_code == 500)
    assert streamed_text(other) == "x" * 200 and server.health() == (200, "ready")
    assert server.metric("requests_total", status="500") == 1


def test_a_name_and_text_that_are_not_utf8(start):
    template = "{% for call in messages[0].tool_calls %}{{ raise_exception(call.function.arguments) }}{% endfor %}Hi"
    server = start(served_model_name=os.fsdecode(b"caf\xe9"), chat_template=template)
    assert [model.id for model in server.client.models.list()] == [server.chat(model="caf?").model] == ["caf?"]
    assert server.request("GET", "/v1/models/%ED%A0%80%FF").status == 404
    call = {"function": {"name": "f", "arguments": '{"a": "\\ud800"}'}}
    for body in (
        {"messages": [{"role": "assistant", "tool_calls": [call]}]},
        {"messages": [{"role": "user", "content": "\ud800"}]},
        {"messages": HELLO, "\udfff": 1},
    ):
        assert server.request("POST", "/v1/chat/completions", body).status == 400


def test_a_page_of_an_allowed_origin_can_read_every_answer(start, monkeypatch, caplog):
    page, key = {"Origin": "https://chat.example"}, {"Authorization": "Bearer sesame"}
    server = start(api_key="sesame", cors_origins=["http://localhost:3000", page["Origin"]])
    asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-stainless-os"}

    def allowed(server, method, body, headers):
        reply = server.request(method, "/v1/chat/completions", body, headers)
        return reply.status, reply.headers.get("access-control-allow-origin")

    preflight = server.request("OPTIONS", "/v1/chat/completions", headers=page | asks)
    assert preflight.headers["access-control-allow-headers"] == asks["Access-Control-Request-Headers"]
    for status, *request in (
        (200, "OPTIONS", None, page | asks),
        (200, "POST", {"messages": HELLO}, page | key),
        (200, "POST", {"messages": HELLO, "stream": True}, page | key),
        (400, "POST", {}, page | key),
        (401, "POST", {}, page),
        (405, "GET", None, page),
    ):
        assert allowed(server, *request) == (status, page["Origin"])

    other = {"Origin": "https://other.example"}
    with caplog.at_level(logging.INFO, "mpkc"):
        assert allowed(server, "OPTIONS", None, other | asks) == (400, None)
    assert "code=preflight_refused param=- origin=https%3A//other.example" in caplog.text
    assert allowed(server, "POST", {"messages": HELLO}, other | key) == (200, None)
    assert allowed(start(), "OPTIONS", None, page | asks) == (405, None)

    monkeypatch.setattr(server.engine, "submit", lambda *arguments, **options: 1 / 0)
    assert allowed(server, "POST", {"messages": HELLO}, page | key) == (500, page["Origin"])
