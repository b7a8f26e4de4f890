"""OpenAI's Responses API."""

import json
from itertools import groupby

import openai
import pytest
from pydantic import BaseModel

from tests.support.clients import events_of
from tests.support.scripted_engine import said_call

WEATHER = {"type": "function", "name": "weather", "parameters": {"type": "object", "additionalProperties": False}}


@pytest.fixture
def create(clients):
    return lambda input="Hi", **options: clients.openai.responses.create(model="fake", input=input, **options)


def test_a_response(agent_server, create):
    reasoning = agent_server.will_say("<think>1234", end=False)
    said = agent_server.will_say("<think>1234</think>Yes")
    response = create(instructions="Be brief.", temperature=0.5, metadata={"a": "b"}, reasoning={"effort": "low"})
    assert agent_server.last_prompt().endswith("Be brief.<|end|><|turn|>user\nHi<|end|><|turn|>assistant\nlow")
    assert ([item.type for item in response.output], response.output_text) == (["reasoning", "message"], "Yes")
    assert (response.instructions, response.temperature, response.metadata) == ("Be brief.", 0.5, {"a": "b"})
    usage = response.usage
    assert (usage.input_tokens, usage.output_tokens) == (len(agent_server.backend.prompt), len(said))
    assert usage.output_tokens_details.reasoning_tokens == len(reasoning)


def test_the_events_come_in_order_and_add_up_to_the_response(agent_server):
    agent_server.will_say(f"<think>Hm.</think>Looking.{said_call(city='Oslo')}")
    events = events_of(agent_server.post("/v1/responses", {"input": "Hi", "tools": [WEATHER], "stream": True}).body)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    texts = [
        f"output_item.added content_part.added {stem}.delta {stem}.done content_part.done output_item.done"
        for stem in ("reasoning_text", "output_text")
    ]
    call = "output_item.added function_call_arguments.delta function_call_arguments.done output_item.done"
    kinds = [kind.removeprefix("response.") for kind, _ in groupby(event["type"] for event in events)]
    assert kinds == ["created", "in_progress", *" ".join([*texts, call]).split(), "completed"]
    output = events[-1]["response"]["output"]
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == output
    for index, item in enumerate(output):
        deltas = [
            x["delta"] for x in events if "delta" in x and (x["output_index"], x["item_id"]) == (index, item["id"])
        ]
        assert "".join(deltas) == (item.get("arguments") or item["content"][0]["text"])


def test_a_response_that_is_cut_off_is_incomplete(agent_server, create):
    agent_server.will_say("12345")
    *_, last = create(max_output_tokens=3, stream=True)
    assert last.type == "response.incomplete"
    for response in (create(max_output_tokens=3), last.response):
        assert (response.status, response.output[0].status, response.output_text) == ("incomplete", "incomplete", "123")
        assert response.incomplete_details.reason == "max_output_tokens"


def test_a_format_and_a_forced_call(agent_server, clients, create):
    class Verdict(BaseModel):
        ok: bool

    agent_server.will_say("No")
    assert isinstance(
        clients.openai.responses.parse(model="fake", input="Hi", text_format=Verdict).output_parsed, Verdict
    )
    (call,) = create(tools=[WEATHER], tool_choice={"type": "function", "name": "weather"}).output[-1:]
    assert (call.name, json.loads(call.arguments)) == ("weather", {})


def test_what_codex_sends(agent_server, create):
    patch = {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
    }
    space = {"type": "namespace", "name": "mcp__sky", "description": "", "tools": [WEATHER]}
    asked = {
        "instructions": "A",
        "tools": [patch, {"type": "web_search", "external_web_access": False}],
        "tool_choice": "auto",
        "reasoning": {"summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread",
        "text": {"verbosity": "low"},
        "extra_body": {"client_metadata": {"a": "b"}},
    }

    def message(role, text):
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}

    more_tools = {"type": "additional_tools", "role": "developer", "tools": [space, patch]}
    items = [more_tools, message("developer", "B"), message("user", "C"), message("developer", "D")]
    agent_server.will_say(said_call("patch", input='*** "a"\n') + said_call("mcp__sky__weather"))
    *_, last = create(items, stream=True, **asked)
    assert "system\nA\n\nB<|end|><|turn|>user\nC\n\nD<|end|>" in agent_server.last_prompt()
    assert agent_server.last_prompt().count("start: /.+/") == 1 and "web_search" not in agent_server.last_prompt()
    custom, function = last.response.output
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", '*** "a"\n')
    assert (function.type, function.namespace, function.name) == ("function_call", "mcp__sky", "weather")
    assert [tool.type for tool in last.response.tools] == ["custom"]

    results = [
        {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "Done"},
        {
            "type": "function_call_output",
            "call_id": function.call_id,
            "output": [{"type": "input_text", "text": "Sun"}],
        },
    ]
    agent_server.will_say("Fine")
    create([*items, custom, function, *results], **asked)
    calls = r'{"name": "patch", "arguments": {"input": "*** \"a\"\n"}}{"name": "mcp__sky__weather", "arguments": {}}'
    assert f"{calls}<|end|><|turn|>tool\nDone<|end|><|turn|>tool\nSun<|end|>" in agent_server.last_prompt()


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores nothing"),
        ({"conversation": "conv_1"}, "conversation", "stores nothing"),
        ({"background": True}, "background", "stores nothing"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input", "stores nothing"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content", "an image"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input[0].call_id", "required"),
        ({"input": "x" * 5000}, "input", "maximum context length"),
        ({"tools": [{"type": "file_search"}]}, "tools[0]", "file_search"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice", "name a function"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "nothing"}}}}, "text.format", "nothing"),
        ({"include": ["message.output_text.logprobs"]}, "include", "/v1/chat/completions"),
    ],
)
def test_refusals(create, body, param, words):
    with pytest.raises(openai.BadRequestError, match=words) as refusal:
        create(extra_body=body)
    assert refusal.value.param == param
