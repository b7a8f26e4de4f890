"""Each limit at ten times its size and just below it, while another client's stream goes on. `-s` prints figures."""

import json
import resource
import select
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import pytest

from runtime_loader.server import Settings
from runtime_loader.server.app import MAX_HEADERS
from runtime_loader.server.bodies import FULL_BODIES, SMALL_BYTES
from runtime_loader.server.bounded_json import MAX_DEPTH, MAX_VALUES
from runtime_loader.server.connection import SPARE_CONNECTIONS
from runtime_loader.server.constraints import MAX_CHOICES
from runtime_loader.server.listener import MAX_HEAD_BYTES
from runtime_loader.server.protocol import MAX_ANSWERS, MAX_ITEMS, MAX_STOP_LENGTH
from tests.support.abused_server import CONTEXT, abused_server
from tests.support.fake_backend import wait_until
from tests.support.servers import HELLO, HOST

pytestmark = pytest.mark.slow

BODY = Settings.max_body_bytes
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
POST = b"POST /v1/completions HTTP/1.1\r\nHost: h\r\n"
HEALTH = b"GET /health HTTP/1.1\r\nHost: h\r\n\r\n"
LONG_ANSWER = {"messages": HELLO, "logprobs": True, "top_logprobs": 20}
TOOL = {"type": "function", "function": {"name": "f"}}
SMALL_LIMIT = 2 * SMALL_BYTES


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with abused_server(tmp_path_factory.mktemp("abused")) as server:
        yield server


@pytest.fixture(scope="module")
def strict_server(tmp_path_factory):
    """Its limits are lower, so that ten times as much takes little time."""
    with abused_server(
        tmp_path_factory.mktemp("strict"), "--idle-seconds", 2, "--max-body-bytes", SMALL_LIMIT
    ) as server:
        yield server


@pytest.fixture
def connect():
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with ExitStack() as stack:

        def connect(server, first_bytes=b""):
            client = stack.enter_context(socket.create_connection((HOST, server.endpoint.port), timeout=60))
            with suppress(ConnectionError):
                client.sendall(first_bytes)
            return client

        yield connect


def read_to_end(client):
    parts = []
    with suppress(ConnectionError):
        while part := client.recv(1 << 20):
            parts.append(part)
    return b"".join(parts)


def count_readable(clients):
    poll = select.poll()
    for client in clients:
        poll.register(client, select.POLLIN)
    return len(poll.poll(0))


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def chat(**given):
    return CHAT, {"messages": HELLO, "max_tokens": 1} | given


def completion(prompt):
    return COMPLETIONS, {"prompt": prompt, "max_tokens": 1}


def with_calls(*arguments):
    calls = [{"function": {"name": "f", "arguments": text}} for text in arguments]
    return chat(messages=[{"role": "assistant", "tool_calls": calls}])


def with_schema(schema):
    return chat(tools=[{"type": "function", "function": {"name": "f", "parameters": schema}}])


def keys(count):
    return dict.fromkeys(map("{:x}".format, range(count)), 0)


def post(server, path, body):
    encoded = body if isinstance(body, bytes) else json.dumps(body, separators=(",", ":")).encode()
    return lambda: server.endpoint.request("POST", path, encoded)


REFUSED = {
    "body": (lambda: completion("x" * 10 * BODY), "body_too_large"),
    "messages": (lambda: chat(messages=[{}] * 10 * MAX_ITEMS["messages"]), "array_above_max_length"),
    "a body of messages": (lambda: chat(messages=[{}] * (BODY // 3 - 99)), "json_too_complex"),
    "tools": (lambda: chat(tools=[TOOL] * 10 * MAX_ITEMS["tools"]), "array_above_max_length"),
    "stops": (lambda: chat(stop=["a"] * 10 * MAX_ITEMS["stop"]), "array_above_max_length"),
    "a long stop": (lambda: chat(stop="a" * 10 * MAX_STOP_LENGTH), "invalid_value"),
    "a text prompt": (lambda: completion("x" * 10 * CONTEXT), "context_length_exceeded"),
    "a message": (lambda: chat(messages=[{"role": "user", "content": "x" * 10 * CONTEXT}]), "context_length_exceeded"),
    "a repeated variable": (
        lambda: chat(messages=HELLO * 9999, chat_template_kwargs={"end": "x" * (BODY // 2)}),
        "context_length_exceeded",
    ),
    "a body of token ids": (lambda: completion([5] * (BODY // 2 - 99)), "context_length_exceeded"),
    "a body of arrays": (lambda: completion([nested(10)] * (BODY // 21 - 99)), "json_too_complex"),
    "a body of numbers": (lambda: with_schema([0] * (BODY // 2 - 99)), "json_too_complex"),
    "arrays in arguments": (lambda: with_calls(*["[" + "[]," * 9999 + "0]"] * 130), "json_too_complex"),
    "depth": (lambda: with_schema(nested(10 * MAX_DEPTH)), "json_too_complex"),
    "depth in arguments": (lambda: with_calls(json.dumps({"a": nested(10 * MAX_DEPTH)})), "json_too_complex"),
    "unknown keys": (lambda: chat(**keys(MAX_VALUES - 99)), "unsupported_parameter"),
    "unknown stream options": (lambda: chat(stream_options=keys(MAX_VALUES - 99)), "unsupported_parameter"),
    "invalid calls": (lambda: chat(messages=[{"role": "user", "tool_calls": [0] * 240_000}]), "invalid_value"),
    "a long key": (lambda: chat(**{"\n" * (BODY // 3): 0}), "unsupported_parameter"),
    "a long model name": (lambda: chat(model="x" * (BODY - 99)), "model_not_found"),
    "a long number": (lambda: (CHAT, b'{"seed": %s}' % (b"9" * (BODY - 99))), "invalid_json"),
    "a large number": (lambda: chat(seed=10**4000), "invalid_value"),
    "prompts": (lambda: completion(["x"] * 10 * MAX_ANSWERS), "array_above_max_length"),
    "a body of prompts": (lambda: completion([""] * (BODY // 3 - 99)), "array_above_max_length"),
    "answers": (lambda: chat(n=10**100), "too_many_answers"),
    "biases": (lambda: chat(logit_bias=keys(MAX_VALUES - 99)), "array_above_max_length"),
    "choices": (lambda: chat(guided_choice=["a"] * (MAX_VALUES - 99)), "invalid_value"),
    "items": (lambda: ("/v1/responses", {"input": [{}] * 10 * MAX_ITEMS["input"]}), "array_above_max_length"),
    "text to count": (lambda: ("/tokenize", {"prompt": "x" * 10 * CONTEXT}), "context_length_exceeded"),
    "ids to decode": (lambda: ("/detokenize", {"tokens": [5] * (BODY // 2 - 99)}), "array_above_max_length"),
    "a schema": (lambda: chat(guided_json={"properties": {key: {} for key in keys(99_999)}}), "invalid_value"),
    "a large token id": (lambda: completion([10**4000] * 1000), "invalid_value"),
}
SERVED = {
    "body": lambda: chat(user="x" * (BODY - 99)),
    "messages": lambda: chat(messages=[{"role": "user", "content": "x"}] * MAX_ITEMS["messages"]),
    "tools": lambda: chat(tools=[TOOL] * MAX_ITEMS["tools"]),
    "stops": lambda: chat(stop=["a" * MAX_STOP_LENGTH] * MAX_ITEMS["stop"]),
    "a text prompt": lambda: completion("x" * (CONTEXT - 2)),
    "token ids": lambda: completion([299] * (CONTEXT - 1)),
    "arrays": lambda: chat(metadata=[nested(9)] * (MAX_VALUES // 10 - 9)),
    "depth": lambda: with_schema(nested(MAX_DEPTH - 4)),
    "parts": lambda: chat(messages=[{"role": "user", "content": [{"type": "text", "text": ""}] * 80_000}]),
    "calls": lambda: with_calls(*["{}"] * 7000),
    "keys of a message": lambda: chat(messages=[HELLO[0] | keys(MAX_VALUES - 99)]),
    "brackets in text": lambda: chat(user='\\"[{,:' * (BODY // 9) + "\\", metadata={"a": "[" * 999}),
    "answers": lambda: chat(n=MAX_ANSWERS),
    "text to count": lambda: ("/tokenize", {"prompt": "x" * (CONTEXT - 2), "return_token_strs": True}),
    "ids to decode": lambda: ("/detokenize", {"tokens": [299] * CONTEXT}),
    "choices": lambda: chat(guided_choice=list(keys(MAX_CHOICES))),
    "large numbers": lambda: chat(top_k=10**4000, temperature=1),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_past_a_limit_gets_a_quick_and_short_refusal(server, name):
    request, code = REFUSED[name]
    send = post(server, *request())
    with server.unharmed():
        before = server.cpu_seconds()
        reply = send()
        assert server.cpu_seconds() - before < 3
    assert reply.json()["error"]["code"] == code and 400 <= reply.status < 500 and len(reply.body) < 3000


@pytest.mark.parametrize("name", SERVED)
def test_what_is_just_within_a_limit_is_served(server, name):
    send = post(server, *SERVED[name]())
    with server.unharmed():
        reply = send()
    assert reply.status == 200, reply.body


def test_costly_bodies_at_once_hold_up_no_short_chat(server):
    send = post(server, *SERVED["arrays"]())
    with server.unharmed(), ThreadPoolExecutor(16) as pool:
        replies = [pool.submit(send) for _ in range(16)]
        wait_until(lambda: any(reply.done() for reply in replies))
        server.endpoint.chat(max_tokens=1)
        assert not all(reply.done() for reply in replies)
    assert {reply.result().status for reply in replies} == {200}


def test_headers(server, connect):
    def status(headers):
        return read_to_end(connect(server, HEALTH[:-2] + b"Connection: close\r\n" + headers + b"\r\n"))[9:12]

    with server.unharmed():
        assert (
            status(b"a: b\r\n" * (MAX_HEADERS - 2)) == status(b"a: %s\r\n" % (b"b" * (MAX_HEAD_BYTES - 99))) == b"200"
        )
        assert status(b"a: b\r\n" * 10 * MAX_HEADERS) == b"431"
        assert status(b"a: %s\r\n" % (b"b" * 10 * MAX_HEAD_BYTES)) in (b"400", b"")  # A reset may overtake the answer.
    assert "refused status=400 code=invalid_http" in server.process.log


def test_bodies_in_chunks_of_one_byte(server, connect):
    body = b"".join(b"1\r\n%c\r\n" % byte for byte in b'{"prompt": [5], "max_tokens": 1}'.ljust(10_000)) + b"0\r\n\r\n"
    request = POST + b"Connection: close\r\nTransfer-Encoding: chunked\r\n\r\n" + body
    with server.unharmed():
        clients = [connect(server, request) for _ in range(32)]
        assert all(read_to_end(client).startswith(b"HTTP/1.1 200") for client in clients)


def test_pipelined_requests_on_many_connections(server, connect):
    scrape = HEALTH.replace(b"health", b"metrics")
    with server.unharmed():
        clients = [connect(server) for _ in range(500)]
        for client in clients:
            client.sendall(2 * scrape + scrape[:-2] + b"Connection: close\r\n\r\n")
        assert all(read_to_end(client).count(b"HTTP/1.1 200") == 3 for client in clients)


def test_idle_connections_lock_nobody_out(server, connect):
    limit = Settings.max_queue + SPARE_CONNECTIONS
    if resource.getrlimit(resource.RLIMIT_NOFILE)[0] < 11 * limit:
        pytest.skip("this process may not open enough files")
    openings = (b"", b"GET /he", POST + b"Content-Length: 9\r\n\r\n{")
    with server.unharmed():
        clients = [connect(server, openings[number % 3]) for number in range(limit - 9)]
        assert server.endpoint.health() == (200, "ready") and count_readable(clients) == 0
        clients += [connect(server, openings[number % 3]) for number in range(9 * limit + 9)]
        assert server.endpoint.health() == (200, "ready")
        wait_until(lambda: count_readable(clients) >= 9 * limit)


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_answer_with_logprobs_that_is_read_late(server, stream):
    tokens, generated = 8000, server.endpoint.metric("generated_tokens_total")
    body = LONG_ANSWER | {"max_tokens": tokens, "stream": stream}
    with server.unharmed(), closing(server.endpoint.send("POST", CHAT, body)) as client:
        wait_until(lambda: server.endpoint.metric("generated_tokens_total") > generated + 2 * tokens)
        answer = client.getresponse().read()
    assert answer.count(b'"top_logprobs"') == tokens


def test_stop_strings_that_nearly_match_all_the_time(server):
    stops = ["x" * 1023 + "!"] + [f"x{number}".ljust(MAX_STOP_LENGTH) for number in range(MAX_ITEMS["stop"] - 1)]
    with server.unharmed():
        answer = server.endpoint.complete(stop=stops, logprobs=1, max_tokens=1100)
    assert answer.choices[0].text == "x" * 1100


def test_unfinished_bodies_at_once(strict_server, connect):
    server, head = strict_server, POST + b"Content-Length: %d\r\n\r\n" % SMALL_LIMIT
    with server.unharmed():
        clients = [connect(server, head + b" " * (SMALL_LIMIT - 1)) for _ in range(10 * FULL_BODIES)]
        assert server.endpoint.chat(max_tokens=1).choices
        wait_until(lambda: count_readable(clients) == len(clients))
    assert server.endpoint.metric("requests_total", status="429") > 0
    assert post(server, *chat(user="x" * (SMALL_LIMIT - 99)))().status == 200


def test_a_trickle_gains_no_time(strict_server, connect):
    openings = {
        "head": b"GET /",
        "second head": HEALTH + b"GET /",
        "body": POST + b"Content-Length: 99999\r\n\r\n",
        "refused body": POST + b"Content-Length: 99999999\r\n\r\n",
    }
    with strict_server.unharmed():
        trickling = {name: connect(strict_server, opening) for name, opening in openings.items()}
        silent, open_clients, began = connect(strict_server), set(trickling.values()), time.monotonic()
        while open_clients:
            assert time.monotonic() - began < 20
            time.sleep(0.05)
            for client in list(open_clients):
                try:
                    client.send(b"x")
                except ConnectionError:
                    assert time.monotonic() - began > 1.5
                    open_clients.remove(client)
        assert read_to_end(silent) == b""
    assert "refused status=408 code=body_too_slow" in strict_server.process.log


def test_the_deadline_spares_a_connection_in_use_and_a_long_wait_for_an_answer(strict_server):
    with strict_server.unharmed(), ThreadPoolExecutor() as pool:
        slow = pool.submit(strict_server.endpoint.chat, max_tokens=300)
        with closing(strict_server.endpoint.send("GET", "/health")) as connection:
            while connection.getresponse().read() and not slow.done():
                time.sleep(0.5)
                connection.request("GET", "/health")
        assert slow.result().usage.completion_tokens == 300


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_never_reads_is_dropped(strict_server, stream):
    server, tokens = strict_server, 8000
    left = server.endpoint.metric("requests_total", status="499")
    body = LONG_ANSWER | {"max_tokens": tokens, "stream": stream}
    with server.unharmed(), closing(server.endpoint.send("POST", CHAT, body)) as client:
        wait_until(lambda: time.sleep(0.1) or server.endpoint.metric("requests_total", status="499") > left, 60)
        assert 0 < read_to_end(client.sock).count(b'"top_logprobs"') < tokens
