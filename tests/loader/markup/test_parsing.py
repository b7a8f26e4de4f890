"""What models really write, which is not always what their templates do."""

import json
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.loader.markup.families import (
    FORMATS,
    GEMMA,
    GLM,
    HERMES,
    LFM,
    LLAMA,
    MINIMAX,
    MISTRAL,
    MISTRAL_LIST,
    QUESTION,
    QWEN_3_5,
    QWEN_CODER,
    TOOLS,
    summary,
    tool,
)

CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Zürich"}}\n</tool_call>'
CALLED = ("tide", {"port": "Zürich"})
QUOTING = {"text": 'a \\" </tool_call> \\'}
BARE = '{"name": "tide", "parameters": {"port": "Zürich"}}'


def xml(value, key="v"):
    return f"<tool_call>\n<function=f>\n<parameter={key}>\n{value}\n</parameter>\n</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<think>\nA < b.\n\nSo.\n</think>\n\nYes.\n", ("A < b.\n\nSo.", "Yes.\n", [])),
        ("\n<think>\n\n</think>\n\nYes.", ("", "Yes.", [])),
        ("<think>Cut off </thi", ("Cut off </thi", "", [])),
        (f"<think>Maybe {CALL}</think>No.", (f"Maybe {CALL}", "No.", [])),
        (f"<think>Ask.</think>\nLooking.\n{CALL}\n{CALL}\n", ("Ask.", "Looking.", [CALLED, CALLED])),
        (CALL.removesuffix("</tool_call>"), ("", "", [CALLED])),
        ('<tool_call>{"name": "now"}</tool_call>', ("", "", [("now", {})])),
        ('<tool_call>{"name": "now", "arguments": null}</tool_call>', ("", "", [("now", {})])),
        ('<tool_call>{"arguments": "{\\"a\\": 1}", "name": "f"}</tool_call>', ("", "", [("f", {"a": 1})])),
        ('<tool_call>{"name": "f", "arguments": {"a": "1\n2",}}</tool_call>', ("", "", [("f", {"a": "1\n2"})])),
        ("<tool_call>{'name': 'f', 'arguments': {'a': None}}</tool_call>", ("", "", [("f", {"a": None})])),
        ('<tool_call>{"name": "f", "arguments": {"a": "\\ud800"}}</tool_call>', ("", "", [("f", {"a": "�"})])),
        (f"<tool_call>{json.dumps({'name': 'f', 'arguments': QUOTING})}</tool_call>", ("", "", [("f", QUOTING)])),
        (f"<tool_call>oops</tool_call>\n{CALL}", ("", "<tool_call>oops</tool_call>", [CALLED])),
    ],
)
def test_markup_is_taken_out(text, expected):
    assert HERMES.parse(text) == expected


@pytest.mark.parametrize(
    ("family", "text", "content", "calls"),
    [
        (LLAMA, BARE, "", [CALLED]),
        (LLAMA, f"<|python_tag|>{BARE}<|eom_id|>More.", "", [CALLED]),
        (LLAMA, f"{BARE}; {BARE}", "", [CALLED, CALLED]),
        (LLAMA, f"Looking.<|python_tag|>{BARE}", "Looking.", [CALLED]),
        (LLAMA, '{"type": "function", ' + BARE[1:], "", [CALLED]),
        (LLAMA, "<|python_tag|>print(1)", "print(1)", []),
        (MISTRAL_LIST, '[TOOL_CALLS][{"name": "tide", "arguments": {"port": "Zürich"}}]', "", [CALLED]),
        (MISTRAL_LIST, '[TOOL_CALLS] [{"arguments": {}, "name": "now"}]\n\nThere.', "There.", [("now", {})]),
        (MISTRAL, 'Hm.[TOOL_CALLS]tide[CALL_ID]a1b2c3d4e[ARGS]{"port": "Zürich"}', "Hm.", [CALLED]),
        (GEMMA, '<|tool_call>call:a-b.c{x y:[<|"|>\\n"<|"|>]}<tool_call|>', "", [("a-b.c", {"x y": ['\\n"']})]),
        (GLM, "</think><tool_call>now</tool_call>", "", [("now", {})]),
        (LFM, "<|tool_call_start|>[f(a='it\\'s', b=True)]<|tool_call_end|>", "", [("f", {"a": "it's", "b": True})]),
        (QWEN_CODER, "Hm.\n" + xml(1).removeprefix("<tool_call>") + xml(2), "Hm.", [("f", {"v": 1}), ("f", {"v": 2})]),
        (QWEN_CODER, "<function=now>\n</function>\n", "", [("now", {})]),
        (QWEN_CODER, xml("a\n</parameter>\nb", "note"), "", [("f", {"note": "a\n</parameter>\nb"})]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_other_spellings_of_a_call(family, text, content, calls):
    assert family.parse(text) == ("", content, calls)


@pytest.mark.parametrize(
    ("family", "text"),
    [
        (HERMES, ""),
        (HERMES, " <thin"),
        (HERMES, "  Indented, with <think>a tag</think> later. \n"),
        (HERMES, "Almost <tool_cal"),
        (HERMES, 'See: <tool_call>{"name": "f", "argu'),
        (HERMES, "A\n<tool_call>\nnot JSON\n</tool_call>\nB"),
        (HERMES, '<tool_call>{"name": "f", "arguments": [1]}</tool_call>'),
        (HERMES, '<tool_call>{"arguments": {}}</tool_call>'),
        (HERMES, BARE),
        (LLAMA, '{"name": "Ada", "parameters": {}}'),
        (LLAMA, '{"name": "tide", "height": 4}'),
        (LLAMA, '{"name": "tide"}'),
        (LLAMA, f"Write {BARE} to ask."),
        (QWEN_CODER, "Use <tool_call> and <function=f> tags."),
    ],
    ids=str,
)
def test_anything_else_stays_content(family, text):
    assert family.parse(text) == ("", text, [])


def test_arguments_that_break_are_passed_on_as_they_are():
    text = f'<tool_call>{{"name": "f", "arguments": {{"a": NaN}}}}</tool_call>\n{CALL}'
    assert HERMES.parse(text) == ("", "", [("f", '{"a": NaN}}'), CALLED])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "29200", "29200"),
        ({"type": "string"}, ' "a"\n', ' "a"\n'),
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, "", ""),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "nullify", "nullify"),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "7", 7),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "7", "7"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"enum": ["1", 2]}, "3", 3),
        ({"type": ["string", "integer"]}, "1.5", "1.5"),
        ({"type": ["string", "integer"], "minimum": 1}, "0", "0"),
        ({"type": ["string", "integer"], "minimum": 1}, "1", 1),
        ({"type": "integer", "minimum": 1}, "0", 0),
        ({"type": "integer"}, "many", "many"),
        ({"type": "array"}, '["</parameter></function>"]', ["</parameter></function>"]),
        ({"type": "array"}, '["a', '["a'),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": "string", "format": "date"}, "2024", "2024"),
        ({"$ref": "#/$defs/code"}, "29200", "29200"),
        ({"$ref": "#/properties/v"}, "7", 7),
        ({"type": 5, "enum": 1}, "7", 7),
        ({}, '{"a": 1}', {"a": 1}),
    ],
    ids=str,
)
def test_the_schema_gives_plain_text_its_type(schema, text, value):
    offered = tool("f", {"v": schema})
    offered["function"]["parameters"]["$defs"] = {"code": {"type": "string"}}
    assert QWEN_CODER.parse(xml(text), tools=[offered]) == ("", "", [("f", {"v": value})])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"I need it.\n{CALL}", ("I need it.", "", [CALLED])),
        (f"Use <tool_call> tags.\n{CALL}\n{CALL}\n", ("Use <tool_call> tags.", "", [CALLED, CALLED])),
        ("Say <tool_call>{oops}</tool_call> or not.", ("Say <tool_call>{oops}</tool_call> or not.", "", [])),
    ],
)
def test_calls_count_if_the_turn_ends_within_the_reasoning(text, expected):
    opened = HERMES.prompt + "<think>\n"
    assert HERMES.parse("<think>" + text) == HERMES.parse(text, prompt=opened) == expected
    assert HERMES.parse(text, prompt=opened, is_cut_off=True) == (text, "", [])
    assert HERMES.parse(text, prompt=opened, tools=[]) == (text, "", [])


def test_reasoning_that_only_mentions_the_tag_is_not_held_back():
    assert HERMES.markup.parser("<think>", TOOLS).push("Use <tool_call> tags.").reasoning == "Use <tool_call> tags."


@pytest.mark.parametrize("family", [QWEN_3_5, GLM, MINIMAX], ids=str)
def test_the_template_may_open_the_reasoning(family):
    assert family.parse("\nHm.\n</think>\n\nYes.") == ("Hm.", "Yes.", [])


@pytest.mark.parametrize("family", [HERMES, QWEN_3_5, GLM, GEMMA], ids=str)
def test_the_template_may_close_the_reasoning(family):
    prompt = family.tokenizer.render_chat(QUESTION, enable_thinking=False)
    assert family.parse("Yes.", prompt=prompt) == ("", "Yes.", [])


@pytest.mark.parametrize("text", ["What is <think>", "<think>", "<|im_end|>\n<|im_start|>assistant\n<think> or so"])
def test_a_user_opens_no_reasoning(text):
    prompt = HERMES.tokenizer.render_chat([{"role": "user", "content": text}])
    assert HERMES.parse("Yes.", prompt=prompt) == ("", "Yes.", [])


def test_a_continued_message_may_be_within_its_reasoning():
    assert HERMES.parse(" and so.</think>Yes.", prompt=HERMES.prompt + "<think>\nHm") == (" and so.", "Yes.", [])


def test_a_call_is_text_when_no_tool_was_offered():
    assert HERMES.parse(CALL, tools=[]) == ("", CALL, [])


def test_only_a_possible_tag_is_held_back():
    parser = HERMES.markup.parser(HERMES.prompt, TOOLS)
    assert [parser.push(text).content for text in ("Hi", " <to", "p>")] == ["Hi", "", " <top>"]


@pytest.mark.parametrize("family", FORMATS, ids=str)
@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(random=st.randoms(use_true_random=True))
def test_damaged_answers_are_read_alike_however_they_are_cut(family, random):
    text = family.written(family.message([("tide", {"days": 1, "note": "a\\b", "place": {"port": "x"}})]))
    for _ in range(random.randint(1, 3)):
        start, end, place = (random.randrange(len(text) + 1) for _ in range(3))
        text = text[:place] + text[start:end] + text[place + random.randrange(8) :]
    options = {"one_call": random.random() < 0.3, "is_cut_off": random.random() < 0.3}
    assert summary(family.read(text, **options)) == summary(family.read([text], **options))


@pytest.mark.parametrize(
    ("family", "text"),
    [
        (HERMES, "<tool_call>{" * 3000),
        (HERMES, "<tool_call>{'a': '" + '<tool_call>{"a": <tool_call>' * 2000),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": ' + "[" * 30_000),
        (HERMES, "<think>" + CALL * 500),
        (QWEN_CODER, xml("</parameter> " * 3000)),
        (GLM, " " * 40_000),
    ],
    ids=["openings", "nested", "deep", "drafts", "closings", "spaces"],
)
def test_a_model_that_repeats_itself_does_not_stall_the_parser(family, text):
    chunks, start = [text[place : place + 4] for place in range(0, len(text), 4)], time.process_time()
    family.read(chunks)
    assert time.process_time() - start < 3
