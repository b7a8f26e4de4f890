"""Anthropic's Messages API."""

import json
from itertools import groupby

import anthropic
import pytest

from tests.support.clients import events_of
from tests.support.scripted_engine import POSITIONS, said_call
from tests.support.servers import HELLO

WEATHER = {"name": "weather", "input_schema": {"type": "object", "additionalProperties": False}}
THINKING = {"type": "enabled", "budget_tokens": 1024}


@pytest.fixture
def create(clients):
    def create(messages=HELLO, max_tokens=200, **options):
        """The whole message, which a stream must add up to."""
        asked = {"model": "fake", "messages": messages, "max_tokens": max_tokens} | options
        whole = clients.anthropic.messages.create(**asked)
        with clients.anthropic.messages.stream(**asked) as stream:
            streamed = stream.get_final_message()
        apart = {"id": True, "usage": True, "content": {"__all__": {"id", "parsed_output"}}}
        assert whole.model_dump(exclude=apart) == streamed.model_dump(exclude=apart)
        return whole

    return create


@pytest.mark.parametrize(
    ("options", "text", "reason", "sequence"),
    [
        ({}, "12345", "end_turn", None),
        ({"max_tokens": 3}, "123", "max_tokens", None),
        ({"stop_sequences": ["9", "34"]}, "12", "stop_sequence", "34"),
    ],
)
def test_why_a_message_ends(agent_server, create, options, text, reason, sequence):
    agent_server.will_say("12345")
    message = create(**options)
    assert ([x.text for x in message.content], message.stop_reason, message.stop_sequence) == ([text], reason, sequence)


def test_the_end_of_the_context_is_told_from_the_limit(agent_server, create):
    agent_server.will_say("1", end=False)
    message = create([{"role": "user", "content": "1" * (POSITIONS - 40)}], max_tokens=4000)
    assert message.stop_reason == "model_context_window_exceeded"


def test_the_events_come_in_order(agent_server):
    agent_server.will_say(f"<think>Hm.</think>Looking.{said_call(city='Oslo')}")
    body = {"messages": HELLO, "max_tokens": 200, "tools": [WEATHER], "thinking": THINKING, "stream": True}
    events = events_of(agent_server.post("/v1/messages", body).body)
    steps = groupby((x.get("index"), x.get("delta", {}).get("type", x["type"])) for x in events)
    deltas = ["thinking_delta", "signature_delta"], ["text_delta"], ["input_json_delta"]
    blocks = [(i, kind) for i, own in enumerate(deltas) for kind in ("content_block_start", *own, "content_block_stop")]
    ends = [(None, "message_delta"), (None, "message_stop")]
    assert [step for step, _ in steps] == [(None, "message_start"), *blocks, *ends]


def test_usage_and_the_count_agree_with_the_prompt(agent_server, clients, create):
    said = agent_server.will_say("Fine")
    asked = {"system": "Counting", "messages": HELLO, "tools": [WEATHER]}
    create(**asked)
    usage = create(**asked).usage
    counted = clients.anthropic.messages.count_tokens(model="fake", **asked).input_tokens
    assert usage.cache_read_input_tokens > 0 and usage.output_tokens == len(said)
    assert usage.input_tokens + usage.cache_read_input_tokens == counted == len(agent_server.backend.prompt)


def test_a_history_past_the_context_is_counted_and_refused(clients, create):
    messages = [{"role": "user", "content": "1" * 20 * POSITIONS}]
    assert clients.anthropic.messages.count_tokens(model="fake", messages=messages).input_tokens > 20 * POSITIONS
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        create(messages)


def test_thinking_is_off_unless_asked_for(agent_server, create):
    agent_server.will_say("Fine")
    for options, ending in (({}, "[quiet]"), ({"thinking": THINKING, "output_config": {"effort": "low"}}, "low")):
        create(**options)
        assert agent_server.last_prompt().endswith(f"assistant\n{ending}")


def test_a_last_message_of_the_assistants_is_continued(agent_server, create):
    agent_server.will_say(" is 4")
    assert create([*HELLO, {"role": "assistant", "content": "The sum"}]).content[0].text == " is 4"
    assert agent_server.last_prompt().endswith("<|turn|>assistant\nThe sum")


def test_forced_calls_and_a_format(agent_server, create):
    agent_server.will_say("!")
    for choice in ({"type": "any", "disable_parallel_tool_use": True}, {"type": "tool", "name": "weather"}):
        message = create(tools=[WEATHER], tool_choice=choice)
        assert (message.stop_reason, message.content[-1].name, message.content[-1].input) == ("tool_use", "weather", {})
    assert create(output_config={"format": {"type": "json_schema", "schema": {"const": 42}}}).content[0].text == "42"


def test_what_claude_code_sends(agent_server, clients):
    agent_server.will_say("Fine")
    cached = {"cache_control": {"type": "ephemeral"}}
    failed = {"type": "tool_result", "tool_use_id": "a", "is_error": True, "content": [{"type": "text", "text": "No"}]}
    past = [{"type": "redacted_thinking", "data": "x"}, {"type": "tool_use", "id": "a", "name": "weather", "input": {}}]
    message = clients.anthropic.beta.messages.create(
        model="fake",
        max_tokens=32000,
        betas=["claude-code-20250219"],
        system=[{"type": "text", "text": "x-anthropic-billing-header: cch=1;"}, {"type": "text", "text": "A"} | cached],
        messages=[
            *HELLO,
            {"role": "assistant", "content": past},
            {"role": "user", "content": [failed, {"type": "text", "text": "B"} | cached]},
            {"role": "system", "content": "C"},
        ],
        tools=[WEATHER | cached],
        thinking={"type": "adaptive"},
        metadata={"user_id": "u"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    )
    assert message.content[0].text == "Fine" and "<|turn|>system\nA<|end|>" in agent_server.last_prompt()
    assert "<|turn|>tool\nError: No<|end|><|turn|>user\nB\n\nC<|end|>" in agent_server.last_prompt()


def test_the_conversation_loads_adds_and_removes_tools(agent_server, create):
    def tool(name, is_deferred=True):
        return WEATHER | {"name": name, "defer_loading": is_deferred}

    def change(kind, name):
        return {"type": f"tool_{kind}", "tool": {"type": "tool_reference", "name": name}}

    tools = [tool("search", False), tool("removed", False), tool("hidden"), tool("found"), tool("added")]
    found = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "tool_reference", "tool_name": "found"}]}
    inline = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool("inline")}}
    messages = [
        *HELLO,
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "search", "input": {}}]},
        {"role": "user", "content": [found]},
        {"role": "system", "content": [change("addition", "added"), change("removal", "removed"), inline]},
    ]
    agent_server.will_say("Fine")
    create(messages, tools=tools)
    offered, _, turns = agent_server.last_prompt().partition("<|turn|>")
    names = [json.loads(line)["function"]["name"] for line in offered.splitlines()]
    assert names == ["search", "found", "added", "inline"]
    assert "<|turn|>tool\nThe tool found is now available.<|end|><|turn|>assistant" in turns


def test_the_models(clients):
    (model,) = clients.anthropic.models.list()
    assert anthropic.types.ModelInfo.model_validate_json(model.to_json(), strict=True).id == "fake"
    assert clients.anthropic.models.retrieve("fake").to_dict() == model.to_dict()
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        clients.anthropic.models.retrieve("other")


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"messages": [{"role": "user", "content": [{"type": "image", "source": {}}]}]}, "an image"),
        ({"messages": [{"role": "user", "content": []}]}, "no content"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "no built-in tools"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "other"}}, "not among the tools"),
        ({"mcp_servers": [{}]}, "mcp_servers"),
        ({"top_p": 2}, "top_p"),
    ],
)
def test_refusals(create, body, words):
    with pytest.raises(anthropic.BadRequestError, match=words):
        create(extra_body=body)
