"""Tools and reasoning, with the tags spelled out over several tokens and as special tokens."""

import json

import openai
import pytest
from openai.types.chat import ChatCompletion

from runtime_loader.errors import MpkcError
from tests.support.scripted_engine import TOOL_TEMPLATE, scripted_engine
from tests.support.scripted_server import scripted_server
from tests.support.servers import HELLO

TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}, "strict": False}}]


def call(city):
    return f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'


def cities(message):
    assert {call.function.name for call in message.tool_calls} == {"weather"}
    return [json.loads(call.function.arguments)["city"] for call in message.tool_calls]


@pytest.fixture(scope="module", params=[False, True], ids=["plain tags", "special tags"])
def server(request, tmp_path_factory):
    engine = scripted_engine(tmp_path_factory.mktemp("model"), special_tags=request.param)
    with scripted_server(engine, chat_template=TOOL_TEMPLATE) as server:
        yield server


def test_a_tool_is_called_and_its_result_goes_back(server):
    server.will_say(f"<think>\nAsk.\n</think>\n\n{call('Köln')}")
    (choice,) = ChatCompletion.model_validate(server.chat(tools=TOOLS).to_dict()).choices
    assert server.last_prompt().startswith(json.dumps(TOOLS[0]))
    assert (choice.finish_reason, choice.message.content, cities(choice.message)) == ("tool_calls", None, ["Köln"])
    assert choice.message.reasoning_content == choice.message.reasoning == "Ask."

    server.will_say("It rains.")
    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "rain"}
    (choice,) = server.chat([*HELLO, choice.message.model_dump(), result], tools=TOOLS).choices
    assert (choice.finish_reason, choice.message.content, choice.message.tool_calls) == ("stop", "It rains.", None)
    history = '(Ask.){"name": "weather", "arguments": {"city": "Köln"}}<|end|><|turn|>tool\nrain<|end|>'
    assert history in server.last_prompt()


def test_the_client_assembles_streamed_calls(server):
    server.will_say(f"Both.</think>Looking.\n{call('Oslo')}\n{call('Rome')}")
    strict_tools = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    asked = {"messages": HELLO, "tools": strict_tools, "extra_body": {"chat_template_kwargs": {"open_thinking": True}}}
    with server.client.chat.completions.stream(model="fake", **asked) as stream:
        (choice,) = stream.get_final_completion().choices
    message = choice.message
    assert (choice.finish_reason, message.reasoning_content, message.content) == ("tool_calls", "Both.", "Looking.")
    assert cities(message) == ["Oslo", "Rome"] and len({call.id for call in message.tool_calls}) == 2


def test_without_parallel_calls_the_first_ends_the_answer(server):
    first = server.will_say(call("Oslo"), end=False)
    server.will_say(f"{call('Oslo')}\n{call('Rome')}")
    answer = server.chat(tools=TOOLS, parallel_tool_calls=False)
    assert (cities(answer.choices[0].message), answer.usage.completion_tokens) == (["Oslo"], len(first))


def test_tool_choice_none_offers_no_tool(server):
    server.will_say(call("Oslo"))
    (choice,) = server.chat(tools=TOOLS, tool_choice="none").choices
    assert (choice.message.content, choice.message.tool_calls) == (call("Oslo"), None)
    assert "weather" not in server.last_prompt()


def test_a_call_that_the_limit_cuts_off_is_content(server):
    said = server.will_say(call("Oslo")[:30], end=False)
    (choice,) = server.chat(tools=TOOLS, max_tokens=len(said)).choices
    assert (choice.finish_reason, choice.message.content) == ("length", call("Oslo")[:30])


def test_the_template_may_open_the_reasoning(server):
    server.will_say("Hm.\n</think>\n\nYes.")
    message = server.chat(extra_body={"chat_template_kwargs": {"open_thinking": True}}).choices[0].message
    assert (message.reasoning_content, message.content) == ("Hm.", "Yes.")


def test_a_request_overrides_the_servers_template_variables(tmp_path):
    template = "{{ a }}{{ b }}{% if messages | length > 1 %}{{ raise_exception('Only one') }}{% endif %}"
    settings = {"chat_template": template, "chat_template_kwargs": {"a": 1, "b": 2}}
    with scripted_server(scripted_engine(tmp_path), **settings) as server:
        server.chat(extra_body={"chat_template_kwargs": {"b": 3}})
        assert server.last_prompt() == "13"
        with pytest.raises(openai.BadRequestError, match="Only one"):
            server.chat(HELLO * 2)


def test_a_broken_template_stops_the_server_from_starting(tmp_path):
    starting = scripted_server(scripted_engine(tmp_path), chat_template="{% if %}")
    with pytest.raises(MpkcError, match="not valid Jinja"), starting:
        pass
