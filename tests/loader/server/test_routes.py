"""What holds for every route. The routes are taken from the app, so a new one is covered or fails here."""

from contextlib import ExitStack, closing
from unittest.mock import patch

import anthropic
import ollama
import openai
import pytest

from runtime_loader.server import Settings
from runtime_loader.server.app import api_routes
from runtime_loader.server.service import Service
from tests.support.clients import events_of
from tests.support.fake_backend import wait_until
from tests.support.scripted_engine import scripted_engine
from tests.support.scripted_server import scripted_server
from tests.support.servers import HELLO

PAGE = {"Origin": "https://chat.example"}
KEY = {"Authorization": "Bearer sesame"}
CHAT = {"messages": HELLO}
BODIES = {
    "/v1/chat/completions": CHAT,
    "/v1/completions": {"prompt": "Hi"},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": CHAT | {"max_tokens": 9},
    "/v1/messages/count_tokens": CHAT,
    "/api/chat": CHAT,
    "/api/generate": {"prompt": "Hi"},
    "/api/show": {},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [5]},
}
ROUTES = [
    (method, route.path.replace("{name:path}", "fake"))
    for route in api_routes(Service(Settings())).routes
    for method in route.methods
]
POSTS = [path for method, path in ROUTES if method == "POST"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    settings = {"api_key": "sesame", "cors_origins": [PAGE["Origin"]], "max_body_bytes": 1000, "max_queue": 1}
    with scripted_server(scripted_engine(tmp_path_factory.mktemp("model")), **settings) as server:
        yield server


def assert_status(server, status, method, path, body=None, headers=KEY):
    """A page can read the reply, the metrics count it, and a refusal has its protocol's shape."""
    before = server.metric("requests_total", status=str(status))
    body = BODIES[path] if method == "POST" and body is None else body
    reply = server.request(method, path, body, headers | PAGE)
    assert (reply.status, reply.headers["access-control-allow-origin"]) == (status, PAGE["Origin"]), path
    if method == "POST" or status != 200:
        wait_until(lambda: server.metric("requests_total", status=str(status)) == before + 1)
    if status == 200 or method == "HEAD":
        return
    if path.startswith("/v1/messages"):
        anthropic.types.ErrorResponse.model_validate_json(reply.body, strict=True)
    elif path.startswith("/api/"):
        assert reply.json().keys() == {"error"} and isinstance(reply.json()["error"], str)
    else:
        openai.types.ErrorObject.model_validate(reply.json()["error"], strict=True)


def test_the_key_and_the_origin(server):
    assert set(POSTS) == set(BODIES)
    for method, path in ROUTES:
        for headers in (KEY, {"x-api-key": "sesame", "Authorization": "Bearer other"}):
            assert_status(server, 200, method, path, headers=headers)
        for headers in ({}, {"x-api-key": "sesam"}):
            assert_status(server, 401, method, path, headers=headers)
        asks = {"Access-Control-Request-Method": method, "Access-Control-Request-Headers": "x-api-key"}
        assert server.request("OPTIONS", path, headers=PAGE | asks).status == 200


def test_the_limits_on_a_request(server):
    for path in POSTS:
        assert_status(server, 413, "POST", path, b" " * 1001)
        assert_status(server, 400, "POST", path, b'{"metadata": %s}' % (b"[" * 65 + b"]" * 65))
        assert_status(server, 404, "POST", path, BODIES[path] | {"model": "other"})
        assert_status(server, 405, "GET", path)


def test_a_full_queue(server):
    with (
        server.held(),
        closing(server.send("POST", "/v1/completions", {"prompt": "Hi", "n": 3, "stream": True}, KEY)) as full,
    ):
        assert full.getresponse().status == 200
        for path in POSTS:
            assert_status(server, 429, "POST", path)
    server.await_idle()


def test_each_answer_takes_a_place(server):
    def send(stack, **body):
        return stack.enter_context(closing(server.send("POST", "/v1/completions", body | {"stream": True}, KEY)))

    with server.held(), ExitStack() as stack:
        assert send(stack, prompt=["a", "b"], n=2).getresponse().status == 400
        assert send(stack, prompt=["a", "b"]).getresponse().status == 200
        assert send(stack, prompt="a", n=2).getresponse().status == 429
        assert send(stack, prompt="a").getresponse().status == 200
    server.await_idle()


def test_draining(server):
    with patch.object(server.service, "_draining", True):
        for method, path in ROUTES:
            assert_status(server, 503, method, path)


def test_a_failure_in_mid_stream_is_raised_by_each_client(agent_server, clients):
    agent_server.will_say("12345")
    choose, asked = agent_server.backend.choose, {"model": "fake", "stream": True}
    with patch.object(agent_server.backend, "choose", lambda *step: None if step[-1] == 3 else choose(*step)):
        for error, stream in (
            (openai.APIError, clients.openai.chat.completions.create(messages=HELLO, **asked)),
            (openai.APIError, clients.openai.responses.create(input="Hi", **asked)),
            (anthropic.APIStatusError, clients.anthropic.messages.create(messages=HELLO, max_tokens=9, **asked)),
            (ollama.ResponseError, clients.ollama.chat(messages=HELLO, **asked)),
        ):
            assert next(stream)
            with pytest.raises(error, match="not finite"):
                list(stream)
        *_, failed, _ = events_of(agent_server.post("/v1/responses", {"input": "Hi", "stream": True}).body)
    assert (failed["type"], failed["response"]["status"]) == ("response.failed", "failed")
