"""What the server accepts, refuses and answers, through the official client."""

import json

import openai
import pytest
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from runtime_loader.scheduling.sampling import Sampling
from tests.support.scripted_engine import POSITIONS, scripted_engine
from tests.support.scripted_server import scripted_server
from tests.support.servers import HELLO, streamed_text

DEFAULTS = {"do_sample": True, "temperature": 0.5, "top_k": 7}
TEXT = "Grüße, 世界\u2028done."
TOOL = {"type": "function", "function": {"name": "now"}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with scripted_server(scripted_engine(tmp_path_factory.mktemp("model"), generation_config=DEFAULTS)) as server:
        yield server


def test_a_chat_completion(server):
    said = server.will_say(TEXT)
    answer = ChatCompletion.model_validate(server.chat().to_dict())
    assert server.last_prompt() == "<|bos|><|turn|>user\nHello<|end|><|turn|>assistant\n"
    assert (answer.model, answer.choices[0].message.content, answer.choices[0].finish_reason) == ("fake", TEXT, "stop")
    usage, asked = answer.usage, len(server.backend.prompt)
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (asked, len(said), asked + len(said))


def test_a_streamed_chat_completion(server):
    said = server.will_say(TEXT)
    reply = server.request(
        "POST", "/v1/chat/completions", {"messages": HELLO, "stream": True, "stream_options": {"include_usage": True}}
    )
    *events, done = reply.body.decode("ascii").removesuffix("\n\n").split("\n\n")
    assert reply.headers["content-type"].startswith("text/event-stream") and done == "data: [DONE]"
    *chunks, final, usage = [ChatCompletionChunk.model_validate_json(event.removeprefix("data: ")) for event in events]
    assert streamed_text(chunks) == TEXT
    assert [chunk.choices[0].delta.role for chunk in chunks] == ["assistant"] + [None] * (len(chunks) - 1)
    assert {(chunk.id, chunk.choices[0].finish_reason, chunk.usage) for chunk in chunks} == {(final.id, None, None)}
    assert (final.choices[0].finish_reason, usage.choices, usage.usage.completion_tokens) == ("stop", [], len(said))


@pytest.mark.parametrize("prompt", ["Hi", ["Hi"], [1, 42, 75], [[1, 42, 75]]])
def test_a_completion_takes_text_or_tokens_and_leaves_markup_alone(server, prompt):
    said = server.will_say("<think>a</think>b")
    choice = Completion.model_validate(
        server.complete(prompt, extra_body={"return_token_ids": True}).to_dict()
    ).choices[0]
    assert (server.last_prompt(), choice.text, choice.token_ids) == ("<|bos|>Hi", "<think>a</think>b", said)
    chunks = [chunk.choices[0] for chunk in server.complete(prompt, stream=True)]
    assert ("".join(chunk.text for chunk in chunks), chunks[-1].finish_reason) == (choice.text, "stop")


@pytest.mark.parametrize(
    ("options", "text", "reason", "tokens"),
    [
        ({"max_tokens": 3}, "123", "length", 3),
        ({"max_tokens": 5, "max_completion_tokens": 2}, "12", "length", 2),
        ({"stop": "34"}, "12", "stop", 4),
        ({"stop": ["", "9", "23"]}, "1", "stop", 3),
        ({"stop": "34", "max_tokens": 4}, "12", "stop", 4),
        ({"stop": "34", "max_tokens": 3}, "123", "length", 3),
        ({"stop": "56"}, "12345", "stop", 6),
        ({"max_tokens": 9, "extra_body": {"ignore_eos": True}}, "12345", "length", 9),
    ],
)
def test_limits_and_stop_strings(server, options, text, reason, tokens):
    server.will_say("12345")
    answer = server.chat(**options)
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == (text, reason)
    assert answer.usage.completion_tokens == tokens
    chunks = list(server.chat(stream=True, **options))
    assert (streamed_text(chunks), chunks[-1].choices[0].finish_reason) == (text, reason)


def test_an_answer_without_a_limit_ends_with_the_context(server):
    server.will_say("x", end=False)
    answer = server.complete([5] * (POSITIONS - 30))
    assert (answer.choices[0].finish_reason, answer.usage.total_tokens) == ("length", POSITIONS)


def test_sampling_is_the_checkpoints_unless_given(server):
    server.will_say("x")
    server.chat(seed=3, temperature=None)
    assert server.backend.sampling == Sampling(temperature=0.5, top_k=7, seed=3)
    standard = {"temperature": 0, "top_p": 0.9, "presence_penalty": 1, "frequency_penalty": -1, "seed": 0}
    extensions = {"min_p": 0.1, "repetition_penalty": 1.2}
    server.complete(**standard, extra_body=extensions | {"top_k": -1})
    assert server.backend.sampling == Sampling(**standard, **extensions)


def test_a_seed_of_minus_one_draws_a_seed(server):
    def seed_of(seed):
        server.chat(seed=seed, temperature=0.9, max_tokens=1)
        return server.backend.sampling.seed

    assert len({seed_of(-1) for _ in range(3)}) == 3 and seed_of(-2) == -2


@pytest.mark.parametrize("route", ["chat/completions", "completions"])
def test_a_long_whole_answer_is_its_stream_joined(server, route):
    """Its text spells the keys of the arrays that are filled in after it."""
    said = server.will_say('"content":[]é"tokens":[]"token_ids":[]' * 9)
    chat = {"messages": HELLO, "logprobs": True, "top_logprobs": 20}
    body = ({"prompt": "Hi", "logprobs": 20} if route == "completions" else chat) | {"return_token_ids": True}
    (whole,) = server.request("POST", f"/v1/{route}", body).json()["choices"]
    events = server.request("POST", f"/v1/{route}", body | {"stream": True}).body.split(b"\n\n")[:-2]
    chunks = [json.loads(event.removeprefix(b"data: "))["choices"][0] for event in events]
    assert whole["token_ids"] == said and whole["logprobs"].keys() == chunks[0]["logprobs"].keys()
    for name, entries in whole["logprobs"].items():
        assert len(entries) == len(said) and entries == [entry for chunk in chunks for entry in chunk["logprobs"][name]]


def test_logprobs(server):
    server.will_say("é!", end=False)
    asked = {"logprobs": True, "top_logprobs": 2, "max_tokens": 3}
    entries = ChatCompletion.model_validate(server.chat(**asked).to_dict()).choices[0].logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes) == "é!".encode()
    assert [(top.token, top.logprob) for top in entries[2].top_logprobs] == [("!", -0.5), ('"', -1.5)]
    assert [
        entry for chunk in server.chat(stream=True, **asked) for entry in chunk.choices[0].logprobs.content
    ] == entries

    server.will_say("ab!", end=False)
    legacy = Completion.model_validate(server.complete(logprobs=1, max_tokens=2).to_dict()).choices[0].logprobs
    assert (legacy.tokens, legacy.token_logprobs, legacy.text_offset) == (["ab", "!"], [-0.5, -0.5], [0, 2])
    assert legacy.top_logprobs == [{"ab": -0.5}, {"!": -0.5}]


def test_what_ordinary_clients_send_is_accepted(server):
    server.will_say("Fine")
    parts = [{"type": "text", "text": "A", "cache_control": {"type": "ephemeral"}}, {"type": "text", "text": "B"}]
    messages = [
        {"role": "developer", "content": parts},
        {"role": "assistant", "content": None, "refusal": None, "annotations": [], "tool_calls": None},
    ]
    neutral = {"n": 1, "logit_bias": {}, "response_format": {"type": "text"}, "store": False, "logprobs": False}
    nulls = dict.fromkeys(("stop", "stream_options", "max_tokens", "reasoning_effort", "top_logprobs", "seed"))
    answer = server.chat(messages, user="u", metadata={"a": "b"}, tools=[], tool_choice="auto", **neutral, **nulls)
    assert answer.choices[0].message.content == "Fine"
    assert server.last_prompt().startswith("<|bos|><|turn|>system\nA\nB<|end|><|turn|>assistant\n<|end|>")


@pytest.mark.parametrize(
    "options",
    [
        {"store": True},
        {"service_tier": "flex"},
        {"prompt_cache_retention": "24h"},
        {"prompt_cache_options": {"mode": "explicit", "ttl": "30m"}},
        {"prediction": {"type": "content", "content": "Other"}},
        {"function_call": "auto", "functions": []},
    ],
)
def test_what_cannot_change_the_answer_is_accepted(server, options):
    server.will_say("Fine")
    assert server.chat(extra_body=options).choices[0].message.content == "Fine"


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        *(
            ("chat/completions", {name: value}, name)
            for name, value in [
                ("n", 0),
                ("n", 129),
                ("best_of", 2),
                ("echo", True),
                ("logit_bias", {"5": 101}),
                ("logit_bias", {"x": 1}),
                ("logit_bias", {"9999": 1}),
                ("stop_token_ids", [9999]),
                ("min_tokens", -1),
                ("response_format", {"type": "json_schema"}),
                ("guided_regex", "("),
                ("guided_choice", []),
                ("guided_json", "{"),
                ("tool_choice", "always"),
                ("temprature", 1),
                ("temperature", -1),
                ("temperature", "1"),
                ("top_p", 1.5),
                ("seed", 2**70),
                ("max_tokens", 0),
                ("max_tokens", True),
                ("top_logprobs", 2),
                ("tool_choice", "required"),
                ("tool_choice", TOOL),
                ("tools", [TOOL]),
                ("chat_template_kwargs", {"messages": []}),
                ("messages", []),
                ("messages", None),
                ("stop", ["x"] * 33),
            ]
        ),
        ("chat/completions", {"stream_options": {"other": 1}}, "stream_options.other"),
        ("chat/completions", {"tools": [{"type": "function", "function": {}}]}, "tools[0].function"),
        ("chat/completions", {"messages": [{"role": "robot", "content": "x"}]}, "messages[0].role"),
        ("chat/completions", {"messages": [{"role": "user", "content": [{"type": "file"}]}]}, "messages[0].content"),
        ("chat/completions", {"min_tokens": 3, "max_tokens": 2}, "min_tokens"),
        ("chat/completions", {"structured_outputs": {"grammar": "a"}}, "structured_outputs.grammar"),
        ("chat/completions", {"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice"),
        ("completions", {"prompt": ["a", 5]}, "prompt"),
        ("completions", {"prompt": ["a", [9999]]}, "prompt"),
        ("completions", {"prompt": ["a"] * 129}, "prompt"),
        ("completions", {"max_tokens": 0}, "max_tokens"),
        ("completions", {"logprobs": 21}, "logprobs"),
        ("completions", {"prompt": []}, "prompt"),
        ("completions", {"prompt": [10**30]}, "prompt"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_anything_else_is_refused_in_openais_shape(server, route, body, param, stream):
    base = {"prompt": "Hi"} if route == "completions" else {"messages": HELLO}
    reply = server.request("POST", f"/v1/{route}", base | body | {"stream": stream})
    error = reply.json()["error"]
    assert (reply.status, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert error.keys() == {"message", "type", "param", "code"}


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff", b'{"prompt": "\\ud800"}', b'{"top_p": NaN}'],
)
def test_a_body_that_is_no_json_object_is_refused(server, body):
    reply = server.request("POST", "/v1/completions", body)
    assert (reply.status, reply.json()["error"]["code"]) == (400, "invalid_json")


def test_a_prompt_that_fills_the_context_is_refused(server):
    with pytest.raises(openai.BadRequestError, match=f"maximum context length is {POSITIONS}") as refusal:
        server.complete([5] * POSITIONS)
    assert refusal.value.code == "context_length_exceeded"


def test_models_and_unknown_routes(server):
    (model,) = server.client.models.list()
    assert Model.model_validate(model.to_dict()).id == "fake" and server.client.models.retrieve("fake") == model
    for call in (lambda: server.chat(model="org/other"), lambda: server.client.models.retrieve("org/other")):
        with pytest.raises(openai.NotFoundError, match="This server has `fake`"):
            call()
    for path, status in (("/v1/embeddings", 404), ("/v1/completions", 405)):
        reply = server.request("GET", path)
        assert reply.status == status and path in reply.json()["error"]["message"]
