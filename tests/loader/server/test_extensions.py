"""Several answers, echoes, structured output and vLLM's extensions, on OpenAI's two routes and the tokenizer's."""

import json
from unittest.mock import patch

import openai
import pytest
from transformers import AutoTokenizer

from tests.support.scripted_engine import POSITIONS, said_call, scripted_engine
from tests.support.scripted_server import scripted_server
from tests.support.servers import HELLO, streamed_text
from tests.support.toys import write_toy

SCHEMA = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("now", "weather")]


@pytest.fixture
def server(agent_server):
    return agent_server


def completed(server, prompt, **options):
    """The whole completion, which the stream must add up to."""
    whole = server.complete(prompt, **options)
    *chunks, last = server.complete(prompt, stream=True, stream_options={"include_usage": True}, **options)
    assert last.usage.total_tokens == whole.usage.total_tokens
    for index, choice in enumerate(whole.choices):
        parts = [part for chunk in chunks for part in chunk.choices if part.index == index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        for key, values in choice.logprobs or ():
            assert [value for part in parts for value in getattr(part.logprobs, key)] == values
    return whole


def test_each_prompt_has_n_answers_with_seeds_of_their_own(server):
    digits = server.will_say("0123456789")

    def choose(context, span, generated):
        """It repeats the prompt's last token, and then gives its seed."""
        return digits[span.sampling.seed] if generated else context[-1]

    with patch.object(server.backend, "choose", choose):
        answer = completed(server, ["1", "22"], n=2, seed=7, max_tokens=3, stop="88", logprobs=1)
    outcomes = [(choice.text, choice.finish_reason) for choice in answer.choices]
    assert outcomes == [("177", "length"), ("1", "stop"), ("277", "length"), ("2", "stop")]
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (2 + 3, 4 * 3)


def test_the_client_assembles_several_streamed_answers(server, clients):
    server.will_say(said_call(a=1))
    with clients.openai.chat.completions.stream(model="fake", messages=HELLO, tools=TOOLS, n=3) as stream:
        calls = [choice.message.tool_calls[0] for choice in stream.get_final_completion().choices]
    assert [json.loads(call.function.arguments) for call in calls] == [{"a": 1}] * 3 and len({x.id for x in calls}) == 3


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_an_echo_has_the_prompts_log_probabilities(server, max_tokens):
    server.will_say("78")
    prompt = "é<|turn|>" + "12" * 70
    answer = completed(server, prompt, echo=True, logprobs=2, max_tokens=max_tokens)
    (choice,), new = answer.choices, "78"[:max_tokens]
    assert (choice.text, choice.finish_reason, answer.usage.completion_tokens) == (prompt + new, "length", max_tokens)
    logprobs = choice.logprobs
    assert logprobs.tokens == ["<|bos|>", "\\xc3", "\\xa9", "<|turn|>", *"12" * 70, *new]
    assert logprobs.text_offset == [0, 0, 0, 1, *range(9, len(choice.text))]
    assert logprobs.token_logprobs[0] is logprobs.top_logprobs[0] is None
    scored = zip(logprobs.tokens[1:], logprobs.token_logprobs[1:], logprobs.top_logprobs[1:], strict=True)
    assert all(top[token] == logprob for token, logprob, top in scored)


def test_an_echo_of_token_ids(server):
    said, ids = server.will_say("!"), server.engine.tokenizer.encode_raw("Hi")
    (choice,) = completed(server, ids, echo=True, extra_body={"return_token_ids": True}).choices
    assert (choice.text, choice.token_ids, choice.logprobs) == ("Hi!", said, None)


def test_tokens_are_steered_stopped_and_shown(server):
    one, two, three, _ = server.will_say("123")
    assert server.complete(logit_bias={str(three): 100}, max_tokens=2).choices[0].text == "33"
    assert server.complete(extra_body={"stop_token_ids": [two]}).choices[0].text == "1"
    assert server.complete(extra_body={"min_tokens": 6}).usage.completion_tokens == 7
    server.will_say("1<|turn|>2")
    assert server.complete(extra_body={"skip_special_tokens": False}).choices[0].text == "1<|turn|>2"
    assert server.complete([one]).choices[0].text == "12"


@pytest.mark.parametrize(
    ("options", "ending"),
    [
        ({"reasoning_effort": "high"}, "So<|end|><|turn|>assistant\nhigh"),
        ({"continue_final_message": True}, "assistant\nSo"),
        ({"continue_final_message": True, "add_generation_prompt": False}, "assistant\nSo"),
    ],
)
def test_how_the_prompt_ends(server, options, ending):
    server.will_say("Fine")
    server.chat([*HELLO, {"role": "assistant", "content": "So"}], extra_body=options)
    assert server.last_prompt().endswith(ending)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}}, {"a": 1}),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, {"a": 1}),
        ({"structured_outputs": {"json": SCHEMA}}, {"a": 1}),
        ({"guided_json": json.dumps(SCHEMA)}, {"a": 1}),
        ({"structured_outputs": {"regex": "4{3}"}}, 444),
        ({"guided_regex": "4{3}"}, 444),
        ({"structured_outputs": {"choice": ["42"]}}, 42),
        ({"guided_choice": ["42"]}, 42),
    ],
)
def test_each_spelling_of_a_constraint(server, options, expected):
    server.will_say("!")
    assert json.loads(streamed_text(server.chat(stream=True, extra_body=options))) == expected
    assert json.loads(server.complete(extra_body=options).choices[0].text) == expected


def test_the_vocabulary_of_grammars_is_built_before_the_first_request(tmp_path):
    with scripted_server(scripted_engine(tmp_path)) as server, patch("runtime_loader.engine.Grammars", None):
        assert server.complete(extra_body={"guided_choice": ["42"]}).choices[0].text == "42"


def test_a_json_object_comes_after_the_reasoning(server):
    server.will_say('Hm.</think>{"a": [1]} and more')
    thinking = {"chat_template_kwargs": {"open_thinking": True}}
    message = server.chat(response_format={"type": "json_object"}, extra_body=thinking).choices[0].message
    assert (message.reasoning, json.loads(message.content)) == ("Hm.", {"a": [1]})


@pytest.mark.parametrize("schema", [{"type": "nothing"}, {"$ref": "#/absent"}, {"type": "array", "uniqueItems": True}])
def test_a_schema_that_cannot_be_honoured_is_refused(server, schema):
    strict = {
        "type": "function",
        "function": {"name": "f", "strict": True, "parameters": SCHEMA | {"properties": {"a": schema}}},
    }
    demanded = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    for param, value in (("response_format", demanded), ("tools", [strict])):
        with pytest.raises(openai.BadRequestError) as refusal:
            server.chat(stream=True, **{param: value})
        assert refusal.value.param == param


@pytest.mark.parametrize(
    ("choice", "name"),
    [
        ("required", "now"),
        ({"type": "function", "function": {"name": "weather"}}, "weather"),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}, "weather"),
    ],
)
def test_a_call_is_forced(server, choice, name):
    server.will_say(said_call("now"))
    (answer,) = server.chat(tools=TOOLS, tool_choice=choice, parallel_tool_calls=False).choices
    (call,) = answer.message.tool_calls
    assert (answer.finish_reason, call.function.name, json.loads(call.function.arguments)) == (
        "tool_calls",
        name,
        {"a": 1},
    )


def test_a_strict_tool_gets_valid_arguments(server):
    server.will_say(said_call("now", a=2))
    tools = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    assert json.loads(server.chat(tools=tools).choices[0].message.tool_calls[0].function.arguments) == {"a": 1}


def test_arguments_are_streamed_as_they_are_written(server):
    server.will_say(said_call(text="1234567890" * 14))  # They take more tokens than two pieces hold.
    chunks = server.chat(tools=TOOLS, stream=True)
    first, *rest = [call.to_dict() for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert first["id"] and first["function"]["name"] == "weather" and len(rest) > 1
    assert all(call == {"index": 0, "function": {"arguments": call["function"]["arguments"]}} for call in rest)
    assert json.loads("".join(call["function"]["arguments"] for call in (first, *rest))) == {"text": "1234567890" * 14}


@pytest.mark.slow
def test_the_tokenizers_routes_agree_with_transformers(server, tmp_path):
    write_toy(tmp_path, "llama", tokenizer=True)
    reference, text = AutoTokenizer.from_pretrained(tmp_path), "Grüße<|turn|> " * 200
    for special in (True, False):
        ids = reference.encode(text, add_special_tokens=special)
        reply = server.post("/tokenize", {"prompt": text, "add_special_tokens": special}).json()
        assert reply == {"count": len(ids), "max_model_len": POSITIONS, "tokens": ids, "token_strs": None}
        assert server.post("/detokenize", {"tokens": ids}).json() == {"prompt": reference.decode(ids)}

    server.will_say("Fine")
    server.chat(tools=TOOLS)
    reply = server.post("/tokenize", {"messages": HELLO, "tools": TOOLS, "return_token_strs": True}).json()
    assert (reply["tokens"], "".join(reply["token_strs"])) == (server.backend.prompt, server.last_prompt())
    for path, body in (
        ("/tokenize", {}),
        ("/tokenize", {"prompt": "a", "stream": True}),
        ("/detokenize", {"tokens": [-1]}),
    ):
        assert server.post(path, body).status == 400
