"""Each official client streams two tool calls, and sends their results back. All four make the same prompts."""

import json
import re

import pytest

from runtime_loader.checkpoint import open_checkpoint
from tests.loader.markup.families import GEMMA, GLM, GPT_OSS, LLAMA, MISTRAL, MISTRAL_LIST, QWEN_3_5, THINKING
from tests.support.clients import strict_clients
from tests.support.fake_backend import fake_engine
from tests.support.scripted_engine import ScriptedBackend, said_call
from tests.support.scripted_server import scripted_server
from tests.support.toy_tokenizers import save

SCHEMA = {"type": "object", "required": ["city"], "properties": {"city": {"type": "string"}}}
FUNCTION = {"name": "weather", "description": "The sky", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
SYSTEM, USER = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Köln or Oslo?"}
SKIES = {"Köln": "rain", "Oslo": "sun"}


def chat_agent(clients):
    messages = [SYSTEM, USER]
    while True:
        with clients.openai.chat.completions.stream(model="fake", messages=messages, tools=TOOLS) as stream:
            (choice,) = stream.get_final_completion().choices
        message = choice.message
        calls = [(call.id, json.loads(call.function.arguments)) for call in message.tool_calls or ()]
        assert choice.finish_reason == ("tool_calls" if calls else "stop")
        yield getattr(message, "reasoning", ""), message.content, [arguments for _, arguments in calls]
        messages += [message, *({"role": "tool", "tool_call_id": id, "content": SKIES[x["city"]]} for id, x in calls)]


def responses_agent(clients):
    items, tools = [USER], [{"type": "function", **FUNCTION}]
    while True:
        asked = {"model": "fake", "instructions": SYSTEM["content"], "input": items, "tools": tools}
        with clients.openai.responses.stream(**asked) as stream:
            response = stream.get_final_response()
        reasoning = "".join(item.content[0].text for item in response.output if item.type == "reasoning")
        calls = [(x.call_id, json.loads(x.arguments)) for x in response.output if x.type == "function_call"]
        assert response.status == "completed"
        yield reasoning, response.output_text, [arguments for _, arguments in calls]
        items += response.output
        items += [{"type": "function_call_output", "call_id": id, "output": SKIES[x["city"]]} for id, x in calls]


def anthropic_agent(clients):
    messages, tools = [USER], [{"name": "weather", "description": "The sky", "input_schema": SCHEMA}]
    while True:
        asked = {"system": SYSTEM["content"], "messages": messages, "tools": tools, "thinking": {"type": "adaptive"}}
        with clients.anthropic.messages.stream(model="fake", max_tokens=500, **asked) as stream:
            message = stream.get_final_message()
        reasoning, text = ("".join(getattr(x, key, "") for x in message.content) for key in ("thinking", "text"))
        calls = [block for block in message.content if block.type == "tool_use"]
        assert message.stop_reason == ("tool_use" if calls else "end_turn")
        yield reasoning, text, [call.input for call in calls]
        results = [{"type": "tool_result", "tool_use_id": x.id, "content": SKIES[x.input["city"]]} for x in calls]
        messages += [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]


def ollama_agent(clients):
    messages = [SYSTEM, USER]
    while True:
        chunks = list(clients.ollama.chat("fake:latest", messages, tools=TOOLS, think=True, stream=True))
        assert [chunk.done_reason for chunk in chunks if chunk.done] == [chunks[-1].done_reason] == ["stop"]
        reasoning, text = (
            "".join(getattr(chunk.message, key) or "" for chunk in chunks) for key in ("thinking", "content")
        )
        calls = [call for chunk in chunks for call in chunk.message.tool_calls or ()]
        yield reasoning, text, [call.function.arguments for call in calls]
        messages.append({"role": "assistant", "content": text, "thinking": reasoning, "tool_calls": calls})
        for call in calls:
            messages.append({"role": "tool", "tool_name": "weather", "content": SKIES[call.function.arguments["city"]]})


AGENTS = [chat_agent, responses_agent, anthropic_agent, ollama_agent]


@pytest.mark.parametrize("agent", AGENTS)
def test_a_streamed_tool_round_trip(agent_server, clients, agent):
    turns = agent(clients)
    agent_server.will_say(f"<think>Both.</think>Looking.\n{said_call(city='Köln')}\n{said_call(city='Oslo')}")
    assert next(turns) == ("Both.", "Looking.", [{"city": "Köln"}, {"city": "Oslo"}])
    opening = f"{json.dumps(TOOLS[0])}\n<|turn|>system\nBe brief.<|end|><|turn|>user\nKöln or Oslo?<|end|>"
    assert agent_server.last_prompt() == f"{opening}<|turn|>assistant\n"

    agent_server.will_say("Oslo.")
    assert next(turns) == ("", "Oslo.", [])
    calls = "".join(f'{{"name": "weather", "arguments": {{"city": "{city}"}}}}' for city in SKIES)
    results = "".join(f"<|turn|>tool\n{sky}<|end|>" for sky in SKIES.values())
    history = f"<|turn|>assistant\n(Both.)Looking.{calls}<|end|>{results}"
    assert agent_server.last_prompt() == f"{opening}{history}<|turn|>assistant\n"


def family_engine(family, folder):
    backend, tokenizer = ScriptedBackend(), family.oracle.backend_tokenizer
    backend.vocab = tokenizer.get_vocab_size()
    save(folder, tokenizer, chat_template=family.source, eos_token=family.ends.split()[0])
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": family.end_tokens}))
    engine = fake_engine(backend, text=open_checkpoint(folder))
    engine.artifact.manifest.files["tokenizer.json"] = None
    return engine


def without_ids(prompt):
    """Mistral's templates write them."""
    return re.sub(r'(id": ")\w{9}"', r'\1"', prompt)


@pytest.mark.parametrize("family", [QWEN_3_5, LLAMA, MISTRAL_LIST, MISTRAL, GEMMA, GLM, GPT_OSS], ids=str)
def test_each_client_gets_the_prompts_of_transformers_from_a_published_template(family, tmp_path):
    def script(message):
        return [*family.encode(family.written(message)), family.end_tokens[0]]

    cities = [{"city": city} for city in SKIES][: family.calls_a_turn]
    called = family.message([("weather", city) for city in cities])
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": sky}
        for call, sky in zip(called["tool_calls"], SKIES.values(), strict=False)
    ]
    options = {"tokenize": False, "add_generation_prompt": True} | THINKING
    expected = family.oracle.apply_chat_template([SYSTEM, USER, called, *results], TOOLS, **options)
    engine = family_engine(family, tmp_path)
    with scripted_server(engine, chat_template_kwargs=THINKING) as server, strict_clients(server) as clients:
        for agent in AGENTS:
            turns = agent(clients)
            server.backend.script = script(called)
            reasoning, text, calls = next(turns)
            assert (reasoning, text or "", calls) == (family.thought, "", cities), agent
            server.backend.script = script(family.message(content="Oslo"))
            assert next(turns)[1].strip() == "Oslo"
            assert without_ids(server.last_prompt()) == without_ids(expected), agent
