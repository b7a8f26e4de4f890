"""Ollama's API."""

import json

import ollama
import pytest

from runtime_loader.scheduling.sampling import Sampling
from runtime_loader.server.ollama.parameters import OllamaChatParameters, _for_template
from tests.support.clients import events_of, strict_clients
from tests.support.scripted_engine import POSITIONS, said_call, scripted_engine
from tests.support.scripted_server import scripted_server
from tests.support.servers import HELLO

TOOLS = [{"type": "function", "function": {"name": "weather"}}]


def test_it_streams_unless_told_not_to(agent_server):
    said = agent_server.will_say("Grüße\n")
    reply = agent_server.post("/api/chat", {"model": "fake", "messages": HELLO, "keep_alive": "5m", "unknown": 1})
    *parts, last = events_of(reply.body)
    assert reply.headers["content-type"] == "application/x-ndjson" and not any(part["done"] for part in parts)
    assert "".join(part["message"]["content"] for part in parts) == "Grüße\n"
    assert (last["done"], last["eval_count"], last["prompt_eval_count"]) == (
        True,
        len(said),
        len(agent_server.backend.prompt),
    )
    assert 0 < last["eval_duration"] < last["total_duration"]


def test_generate(agent_server, clients):
    agent_server.will_say("<think>Hm.</think>Yes")
    reply = clients.ollama.generate("fake", "Hi", system="A", think="low")
    assert (reply.thinking, reply.response, reply.done_reason) == ("Hm.", "Yes", "stop")
    assert agent_server.last_prompt() == "<|turn|>system\nA<|end|><|turn|>user\nHi<|end|><|turn|>assistant\nlow"
    clients.ollama.generate("fake", "Hi", think=False)
    assert agent_server.last_prompt().endswith("[quiet]")
    agent_server.will_say("Yes")
    assert "".join(part.response for part in clients.ollama.generate("fake", "Hi", raw=True, stream=True)) == "Yes"
    assert agent_server.last_prompt() == "<|bos|>Hi"


def test_options(agent_server, clients):
    agent_server.will_say("12345")
    same = {"temperature": 0.5, "top_k": 3, "top_p": 0.9, "min_p": 0.1, "seed": 7}
    others = {"repeat_penalty": 1.1, "num_predict": 3, "num_ctx": 8192, "mirostat": 0}
    reply = clients.ollama.chat("fake", HELLO, options=same | others, logprobs=True, top_logprobs=2)
    assert agent_server.backend.sampling == Sampling(**same, repetition_penalty=1.1, logprobs=2)
    assert (reply.message.content, reply.done_reason) == ("123", "length")
    assert [(entry.token, len(entry.top_logprobs)) for entry in reply.logprobs] == [(digit, 2) for digit in "123"]
    assert clients.ollama.chat("fake", HELLO, options={"stop": ["4"], "num_predict": -1}).message.content == "123"


def test_formats(agent_server, clients):
    agent_server.will_say("!")
    assert clients.ollama.chat("fake", HELLO, format={"const": 42}).message.content == "42"
    assert clients.ollama.generate("fake", "Hi", format="json", options={"num_predict": 5}).response.startswith("{")
    assert clients.ollama.generate("fake", "Hi", format="").response == "!"


A, B = ({"type": "object", "properties": {key: {"const": 1}}, "required": [key]} for key in "ab")


@pytest.mark.parametrize(
    ("schema", "has_b"),
    [
        (A, False),
        ({"$defs": {"A": A}, "anyOf": [{"$ref": "#/$defs/A"}, {"type": "null"}]}, False),
        (A | {"additionalProperties": True}, True),
        (A | {"required": ["a", "b"]}, True),
        ({"allOf": [A, B]}, True),
        ({"$defs": {"B": B}} | A | {"anyOf": [{"$ref": "#/$defs/B"}]}, True),
    ],
)
def test_an_object_has_only_the_keys_that_its_schema_asks_for(agent_server, clients, schema, has_b):
    agent_server.will_say('{"a":1,"b":1}')
    content = clients.ollama.chat("fake", HELLO, format=schema, options={"num_predict": 30}).message.content
    assert json.loads(content) == {"a": 1} | ({"b": 1} if has_b else {})


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_that_is_cut_off_is_content(agent_server, clients, stream):
    said = agent_server.will_say(said_call(city="Oslo") + said_call(city="Rome").partition('me"}')[0], end=False)
    reply = clients.ollama.chat("fake", HELLO, tools=TOOLS, options={"num_predict": len(said)}, stream=stream)
    messages = [part.message for part in (reply if stream else [reply])]
    assert [call.function.arguments for x in messages for call in x.tool_calls or ()] == [{"city": "Oslo"}]
    assert "".join(x.content for x in messages).endswith('{"name": "weather", "arguments": {"city": "Ro')


def test_calls_without_ids_get_the_same_ones_in_each_request():
    calls = [{"function": {"name": name, "arguments": {}}} for name in ("now", "weather")]
    results = [{"role": "tool", "tool_name": name, "content": ""} for name in ("weather", "now")]
    body = json.dumps({"messages": [*HELLO, {"role": "assistant", "tool_calls": calls}, *results]}).encode()
    first, second = (list(_for_template(OllamaChatParameters.parse(body).messages)) for _ in range(2))
    now, weather = (call["id"] for call in first[1]["tool_calls"])
    assert first == second and now != weather and [x["tool_call_id"] for x in first[2:]] == [weather, now]


def test_a_request_that_only_loads_the_model(clients):
    (streamed,) = clients.ollama.generate("fake", stream=True)
    assert streamed.done_reason == clients.ollama.chat("fake").done_reason == "load"


def test_the_catalog(agent_server, clients):
    (model,) = clients.ollama.list().models
    shown = clients.ollama.show(model.model)
    assert (model.model, shown.capabilities) == ("fake:latest", ["completion", "tools", "thinking"])
    assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] == POSITIONS
    assert agent_server.post("/api/show", {"name": "other"}).status == 404
    assert [(x.model, x.context_length) for x in clients.ollama.ps().models] == [(model.model, POSITIONS)]


def test_the_listed_name_works_on_openais_routes(agent_server, clients):
    agent_server.will_say("Fine")
    assert agent_server.chat(model=clients.ollama.list().models[0].model).choices[0].message.content == "Fine"


def test_a_tool_needs_no_type(agent_server):
    agent_server.will_say(said_call())
    body = {"messages": HELLO, "tools": [{"function": {"name": "weather"}}], "stream": False}
    assert agent_server.post("/api/chat", body).json()["message"]["tool_calls"][0]["function"]["name"] == "weather"


def test_a_plain_model_with_a_tag_of_its_own(tmp_path):
    with (
        scripted_server(scripted_engine(tmp_path), served_model_name="toy:1b") as server,
        strict_clients(server) as clients,
    ):
        assert [model.model for model in clients.ollama.list().models] == ["toy:1b"]
        assert clients.ollama.show("toy:1b").capabilities == ["completion"]
        assert len(server.request("GET", "/api/version").json()["version"].split(".")) == 3
        with pytest.raises(ollama.ResponseError, match="This server has `toy:1b`"):
            clients.ollama.chat("toy", HELLO)


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        ("chat", {"messages": [{"role": "user", "images": ["aGk="]}]}, "an image"),
        ("chat", {"options": {"mirostat": 2}}, "options.mirostat"),
        ("chat", {"options": {"repeat_penalty": -1}}, "options.repeat_penalty"),
        ("chat", {"format": "yaml"}, "JSON schema"),
        ("generate", {"context": [1]}, "/api/chat"),
        ("generate", {"suffix": "a"}, "suffix"),
        ("generate", {"raw": True, "system": "a"}, "system"),
    ],
)
def test_refusals(agent_server, route, body, words):
    reply = agent_server.post(f"/api/{route}", {"messages": HELLO, "prompt": "Hi"} | body)
    assert reply.status == 400 and words in reply.json()["error"]
