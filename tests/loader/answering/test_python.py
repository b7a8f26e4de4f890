"""`engine.tokenizer`, `chat` and `complete`."""

import gc
import json
import re
import runpy

import numpy as np
import pydantic
import pytest
from transformers import PreTrainedTokenizerFast

from runtime_loader import MpkcError, Sampling, UsageError
from tests.loader.answering.conftest import CONTEXT
from tests.support.fake_backend import expected_answer, wait_until
from tests.support.toys import END, END_ID, TURN
from tests.support.user import ROOT

HELLO = [{"role": "user", "content": "Hello"}]
PORT = {"type": "object", "properties": {"port": {"enum": ["Brest", "Cork"]}}, "required": ["port"]}
TIDE = {"type": "function", "function": {"name": "tide", "parameters": PORT | {"additionalProperties": False}}}
BRIEF_REASONING = "<think>Hm.</think>"
"""A grammar leaves reasoning free, so a model that picks tokens at random might never end it."""


@pytest.fixture(scope="module")
def oracle(model):
    return PreTrainedTokenizerFast.from_pretrained(model)


def test_the_tokenizer_agrees_with_transformers(engine, oracle):
    text = f"a 🦉{TURN} é"
    for flag in (True, False):
        ids = engine.tokenizer.encode(text, add_special_tokens=flag)
        assert ids == oracle.encode(text, add_special_tokens=flag)
        decoded = engine.tokenizer.decode(np.array(ids), skip_special_tokens=flag)
        assert decoded == oracle.decode(ids, skip_special_tokens=flag)


def test_a_chat_whole_and_streamed(engine, oracle):
    keywords = {"temperature": 0.7, "top_k": 5, "seed": 3, "logprobs": 2}
    reply = engine.chat(HELLO, max_new_tokens=9, json_schema=None, **keywords)
    assert reply.prompt_token_ids == oracle.apply_chat_template(HELLO, add_generation_prompt=True, return_dict=False)
    assert reply.token_ids == expected_answer(reply.prompt_token_ids, 9, Sampling(**keywords), [END_ID])
    assert (reply.text, reply.finish_reason) == (oracle.decode(reply.token_ids, skip_special_tokens=True), "length")
    assert [choice.top_logprobs[0][0] for choice in reply.logprobs] == reply.token_ids
    stream = engine.chat(HELLO, max_new_tokens=9, stream=True, **keywords)
    assert "".join(stream) == reply.text and stream.reply == reply


def test_messages_may_have_the_forms_of_openais_api(engine, oracle):
    parts = [{"type": "text", "text": text} for text in "ab"]
    given = [("developer", parts), ("user", "c"), ("assistant", None)]
    meant = [("system", "a\nb"), ("user", "c"), ("assistant", "")]
    given, meant = ([{"role": role, "content": content} for role, content in turns] for turns in (given, meant))
    expected = oracle.apply_chat_template(meant, add_generation_prompt=True, return_dict=False)
    assert engine.chat(given, max_new_tokens=1).prompt_token_ids == expected


def test_a_list_is_one_batch(engine):
    prompts = ["Once upon", "Twice upon", [5, 6]]
    replies = engine.complete(prompts, max_new_tokens=8)
    assert len(engine.backend.runs[0].rows) == 3
    assert replies == [engine.complete(prompt, max_new_tokens=8) for prompt in prompts]
    assert replies[0].token_ids == expected_answer(engine.tokenizer.encode(prompts[0]), 8, end_tokens=[END_ID])
    assert engine.chat([HELLO, HELLO], max_new_tokens=2) == [engine.chat(HELLO, max_new_tokens=2)] * 2
    assert engine.complete([]) == []


def test_a_tool_round_trip(engine, say, oracle):
    say(f'<think>Ask.</think><tool_call>\n{{"name": "tide", "arguments": {{"port": "Cork"}}}}\n</tool_call>{END}')
    reply = engine.chat(HELLO, tools=[TIDE])
    (call,) = reply.tool_calls
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("Ask.", "", "tool_calls")
    assert (call.name, call.arguments) == ("tide", {"port": "Cork"})
    assert engine.chat(HELLO, tools=[TIDE], max_new_tokens=len(reply.token_ids) - 18).tool_calls == []

    say(f"High{END}")
    messages = [*HELLO, reply.message, {"role": "tool", "tool_call_id": call.id, "content": "4 m"}]
    second = engine.chat(messages, tools=[TIDE["function"]])
    expected = oracle.apply_chat_template(messages, tools=[TIDE], add_generation_prompt=True, return_dict=False)
    assert (second.prompt_token_ids, second.message) == (expected, {"role": "assistant", "content": "High"})


@pytest.mark.parametrize("choice", ["required", "tide", {"type": "function", "function": {"name": "tide"}}])
def test_a_call_can_be_demanded(engine, say, choice):
    say(BRIEF_REASONING)
    (call,) = engine.chat(HELLO, tools=[TIDE], tool_choice=choice, parallel_tool_calls=False).tool_calls
    assert call.name == "tide" and call.arguments["port"] in ("Brest", "Cork")


def test_structured_output(engine, say):
    say(BRIEF_REASONING)

    class Tide(pydantic.BaseModel, extra="forbid"):
        is_high: bool

    Tide.model_validate_json(engine.chat(HELLO, json_schema=Tide).text)
    assert json.loads(engine.complete("a", json_schema={"enum": [1, "b"]}).text) in (1, "b")
    assert re.fullmatch(r"\d{3}/[a-c]", engine.chat(HELLO, regex=r"\d{3}/[a-c]").text)
    assert {x.text for x in engine.complete(list("abcdefgh"), choices=['y"', "no"])} <= {'y"', "no"}


def test_the_example_runs(engine, say, monkeypatch, capsys):
    say(f"{BRIEF_REASONING}plant{END}")
    monkeypatch.setattr("mpkc.load", lambda model: engine)
    runpy.run_path(str(ROOT / "examples/structured_output.py"))
    assert capsys.readouterr().out.startswith("plant\nsalmon: plant\ntulip: plant\nOrder(drink=")


def test_a_constraint_applies_after_the_reasoning(engine, say):
    say(f"Hm.</think>no{END}")
    reply = engine.chat(HELLO, choices=["yes", "no"], chat_template_kwargs={"opening": "<think>"})
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("Hm.", "no", "stop")


@pytest.mark.parametrize("way", ["close", "drop"])
def test_a_stream_that_is_given_up_is_cancelled(engine, say, way):
    say("1")
    with engine.exclusive(0):  # Nothing runs meanwhile, so only a cancellation can end it.
        stream = engine.complete("a", stream=True)
        generation = stream._answer.generation
        if way == "close":
            stream.close()
            assert stream.reply.finish_reason == "cancelled"
        else:
            del stream
            gc.collect()
        assert generation.finish_reason == "cancelled"
    wait_until(lambda: not engine.stats().waiting)


@pytest.mark.parametrize(
    ("call", "phrase"),
    [
        (lambda x: x.chat("Hello"), "must be a list"),
        (lambda x: x.chat([]), "one or more messages"),
        (lambda x: x.chat([{"content": "Hello"}]), "has no role"),
        (lambda x: x.chat([{"role": "user", "content": [{"type": "image_url"}]}]), "has an image"),
        (lambda x: x.chat(HELLO, max_tokens=3), "max_tokens is no keyword"),
        (lambda x: x.chat(HELLO, top_p=0.5), "temperature"),
        (lambda x: x.chat(HELLO, tools=[{}]), "names no function"),
        (lambda x: x.chat(HELLO, tools=TIDE), "list of dicts"),
        (lambda x: x.chat(HELLO, choices="ab"), "list of strings"),
        (lambda x: x.chat(HELLO, json_schema="{}"), "object"),
        (lambda x: x.chat(HELLO, chat_template_kwargs={"tools": []}), "may not set tools"),
        (lambda x: x.complete("a", tools=[TIDE]), "tools is no keyword"),
        (lambda x: x.complete(b"a"), "text or a list"),
        (lambda x: x.complete(["a", b"b"]), "index 1"),
        (lambda x: x.complete(["a", None]), "token ids"),
        (lambda x: x.complete(["a", "b"], stream=True), "one prompt"),
        (lambda x: x.tokenizer.encode(["a"]), "string"),
        (lambda x: x.tokenizer.decode("a"), "token ids"),
    ],
)
def test_a_wrong_call_is_refused(engine, call, phrase):
    with pytest.raises(UsageError, match=phrase):
        call(engine)


def test_one_long_prompt_refuses_the_batch_before_any_of_it_runs(engine):
    with pytest.raises(MpkcError, match=r"At index 1: .*max_seq_len"):
        engine.complete(["a", "7" * CONTEXT])
    assert engine.stats().waiting == 0 and not engine.backend.runs
