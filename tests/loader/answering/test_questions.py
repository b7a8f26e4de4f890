"""The shared request: its prompts against transformers', its refusals, and where its answers end."""

import jsonschema
import pytest
from transformers import PreTrainedTokenizerFast

from runtime_loader import Sampling
from runtime_loader.answering import Answerer, Piece, Question, Refusal
from runtime_loader.answering.constraints import content_rule
from runtime_loader.markup import Named
from tests.loader.answering.conftest import CONTEXT, TEMPLATE
from tests.support.toys import CHAT_TEMPLATE, END, END_ID, TURN

HELLO = [{"role": "user", "content": "Hello"}]
TIDE = {"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}
TRIMMING = CHAT_TEMPLATE.replace("message.content", "message.content | trim")
WITH_PARTS = CHAT_TEMPLATE.replace("message.content", "message.content | map(attribute='text') | join")


def answerer(engine, template=TEMPLATE):
    return Answerer(engine, engine.tokenizer.with_chat_template(template))


def answer(engine, **fields):
    prepared = answerer(engine).prepare(Question(**{"messages": HELLO, "max_new_tokens": 40} | fields))
    generation, reader, piece = prepared.submit(), prepared.reader(), Piece()
    reader.read(generation, piece)
    reader.finish(piece, generation.finish_reason)
    generation.cancel()
    return piece.content, piece.finish_reason, reader.stop_string


@pytest.mark.parametrize("template", [CHAT_TEMPLATE, TRIMMING, WITH_PARTS], ids=["plain", "trimming", "parts"])
@pytest.mark.parametrize("text", ["The tide", " The tide \n", "Hello", ""])
def test_a_final_message_is_continued_as_in_transformers(engine, model, template, text):
    messages = [*HELLO, {"role": "assistant", "content": text}]
    if template is WITH_PARTS:
        messages = [{**each, "content": [{"type": "text", "text": each["content"]}] * 2} for each in messages]
    expected = PreTrainedTokenizerFast.from_pretrained(model).apply_chat_template(
        messages, chat_template=template, continue_final_message=True, return_dict=False
    )
    assert answerer(engine, template).encode(Question(messages=messages, continue_final_message=True)) == expected


def test_a_continued_message_spells_no_special_token(engine):
    messages = [*HELLO, {"role": "assistant", "content": f"a{END}"}]
    assert answerer(engine).encode(Question(messages=messages, continue_final_message=True)).count(END_ID) == 1


@pytest.mark.parametrize(
    ("effort", "variables", "start"),
    [("high", {}, "high True"), ("none", {}, "none False"), ("low", {"enable_thinking": False}, "low False")],
)
def test_the_reasoning_effort_reaches_the_template(engine, effort, variables, start):
    question = Question(messages=HELLO, reasoning_effort=effort, template_kwargs=variables)
    assert engine.tokenizer.decode(answerer(engine).encode(question)).startswith(start)


@pytest.mark.parametrize(
    ("template", "fields", "field", "code", "phrase"),
    [
        (CHAT_TEMPLATE, {"tools": [TIDE]}, "tools", "unsupported_value", "ignores tools"),
        ("{{ tools }}", {"tools": [TIDE]}, "tools", "unsupported_value", "can't parse"),
        ("{{ raise_exception('No') }}", {}, "messages", "invalid_value", "^The chat template failed.*No$"),
        ("a", {"continue_final_message": True}, "messages", "invalid_value", "can't be continued"),
        (TEMPLATE, {"tool_choice": "required"}, "tool_choice", "invalid_value", "no tools"),
        (TEMPLATE, {"tools": [TIDE], "tool_choice": Named("ebb")}, "tool_choice", "invalid_value", "'ebb'"),
        (TEMPLATE, {"regex": "a", "choices": ["a"]}, "choices", "invalid_value", "contradict"),
        (TEMPLATE, {"regex": "("}, "regex", "invalid_value", "honoured"),
        (TEMPLATE, {"json_schema": {"type": "tide"}, "tools": [TIDE]}, "json_schema", "invalid_value", "tide"),
        (TEMPLATE, {"json_schema": {"port": "Cork"}}, "json_schema", "invalid_value", "no keyword.*'port'"),
        (TEMPLATE, {"json_schema": {"description": "", "schema": {}}}, "json_schema", "invalid_value", "no keyword"),
        (TEMPLATE, {"min_tokens": 3, "max_new_tokens": 2}, "min_tokens", "invalid_value", "more than"),
        (TEMPLATE, {"stop_token_ids": [999]}, "stop_token_ids", "invalid_value", "999"),
        (TEMPLATE, {"stop": [""]}, "stop", "invalid_value", "empty"),
        (TEMPLATE, {"sampling": Sampling(logit_bias={999: 1})}, "sampling", "invalid_value", "999"),
        (TEMPLATE, {"messages": None, "prompt": [5] * CONTEXT}, "prompt", "context_length_exceeded", "has 1024"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_a_refusal_names_its_field(engine, template, fields, field, code, phrase):
    with pytest.raises(Refusal, match=phrase) as refusal:
        answerer(engine, template).prepare(Question(**{"messages": HELLO} | fields))
    assert (refusal.value.field, refusal.value.code) == (field, code)


def test_every_keyword_of_json_schema_makes_a_schema():
    for draft in (jsonschema.Draft7Validator, jsonschema.Draft202012Validator):
        assert all(content_rule(Question(json_schema={keyword: {}, "x-own": 1})) for keyword in draft.VALIDATORS)
    assert content_rule(Question(json_schema={})) and content_rule(Question(json_schema={"title": "Any"}))


def test_a_prompt_past_the_context_can_be_counted(engine):
    assert len(answerer(engine).encode(Question(prompt="7" * CONTEXT))) == CONTEXT + 1


def test_each_way_to_end_is_a_stop(engine, say):
    script = say(f"1234{TURN}5{END}")
    assert answer(engine) == ("12345", "stop", None)
    assert answer(engine, stop_token_ids=[script[2]]) == ("12", "stop", None)
    assert answer(engine, stop=["9", "34"]) == ("12", "stop", "34")
    assert answer(engine, stop=[f"4{TURN}"]) == ("123", "stop", f"4{TURN}")
    assert answer(engine, regex=r"\d\d") == answer(engine, regex=r"\d\d", ignore_eos=True) == ("12", "stop", None)
    assert answer(engine, max_new_tokens=2) == ("12", "length", None)


@pytest.mark.parametrize(("least", "text"), [(2, "1"), (3, "1231"), (5, "1231"), (6, "1231231")])
def test_no_stop_string_ends_within_the_minimum(engine, say, least, text):
    say("123")
    assert answer(engine, stop=["23", "1239"], min_tokens=least) == (text, "stop", "23")


def test_special_tokens_are_shown_on_request(engine, say):
    say(f"1{TURN}2{END}")
    assert answer(engine, skip_special_tokens=False)[0] == f"1{TURN}2"
    assert answer(engine, skip_special_tokens=False, ignore_eos=True, max_new_tokens=5)[0] == f"1{TURN}2{END}1"
