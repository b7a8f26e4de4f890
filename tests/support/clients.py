"""The official clients of each protocol. Every reply that they get is checked against their own types, strictly."""

import json
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import anthropic
import ollama
import openai
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.servers import HOST

_TYPES = {
    "/v1/chat/completions": (ChatCompletion, ChatCompletionChunk),
    "/v1/completions": (Completion, None),
    "/v1/responses": (Response, ResponseStreamEvent),
    "/v1/messages": (anthropic.types.Message, anthropic.types.RawMessageStreamEvent),
    "/v1/messages/count_tokens": (anthropic.types.MessageTokensCount, None),
    "/api/chat": (ollama.ChatResponse, ollama.ChatResponse),
    "/api/generate": (ollama.GenerateResponse, ollama.GenerateResponse),
    "/api/show": (ollama.ShowResponse, None),
    "/api/ps": (ollama.ProcessResponse, None),
    "/api/tags": (ollama.ListResponse, None),
}
"""The type of each route's whole reply, and that of its events."""
_adapter = cache(TypeAdapter)


class Clients(NamedTuple):
    openai: openai.OpenAI
    anthropic: anthropic.Anthropic
    ollama: ollama.Client


@contextmanager
def strict_clients(server, api_key="none"):
    url, hooks = f"http://{HOST}:{server.port}", {"event_hooks": {"response": [_check]}, "trust_env": False}
    options = {"api_key": api_key, "max_retries": 0, "timeout": 60}
    with (
        openai.OpenAI(base_url=f"{url}/v1", http_client=openai.DefaultHttpxClient(**hooks), **options) as first,
        anthropic.Anthropic(base_url=url, http_client=anthropic.DefaultHttpxClient(**hooks), **options) as second,
        ollama.Client(url, headers={"Authorization": f"Bearer {api_key}"}, timeout=60, **hooks) as third,
    ):
        yield Clients(first, second, third)


def events_of(body):
    """The objects of a stream of either kind. An event's name must be its type."""
    events, name = [], None
    for line in filter(None, body.decode("ascii").splitlines()):
        if line.startswith("event: "):
            name = line.removeprefix("event: ")
        elif line != "data: [DONE]":
            events.append(json.loads(line.removeprefix("data: ")))
            assert name == events[-1].get("type")
    return events


def _check(response):
    body, path = response.read(), response.url.path
    whole, event = _TYPES.get(path, (None, None))
    if response.status_code != 200:
        kind, replies = path.startswith("/v1/messages") and anthropic.types.ErrorResponse, [body]
    elif response.headers["content-type"] == "application/json":
        kind, replies = whole, [body]
    else:  # The clients raise for an error, and those of the types that name it are checked too.
        events = (item for item in events_of(body) if "error" not in item or "sequence_number" in item)
        kind, replies = event, map(json.dumps, events)
    for reply in replies if kind else ():
        _adapter(kind).validate_json(reply, strict=True)
