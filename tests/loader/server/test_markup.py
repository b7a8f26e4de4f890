"""Reasoning and tool calls come out the same however the text is cut."""

import json

import pytest

from runtime_loader.server.markup import MarkupParser

WEATHER = '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich"}}\n</tool_call>'
CALLED = ("weather", {"city": "Zürich"})
QUOTING = {"text": 'a \\" </tool_call> \\'}


def parse(chunks, is_cut_off=False, **options):
    parser = MarkupParser(**{"in_reasoning": False, "tools": True} | options)
    parts = [*map(parser.push, chunks), parser.finish("", is_cut_off)]
    calls = [call for part in parts for call in part.tool_calls]
    assert [call.index for call in calls] == list(range(len(calls)))
    return (
        "".join(part.reasoning for part in parts),
        "".join(part.content for part in parts),
        [(call.name, json.loads(call.arguments)) for call in calls],
    )


def assert_parses(text, expected, **options):
    for chunks in (text, *([text[:cut], text[cut:]] for cut in range(len(text) + 1))):
        assert parse(chunks, **options) == expected, chunks


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<think>\nA < b.\n\nSo.\n</think>\n\nYes.\n", ("A < b.\n\nSo.", "Yes.\n", [])),
        ("\n<think>\n\n</think>\n\nYes.", ("", "Yes.", [])),
        ("<think>Cut off </thi", ("Cut off </thi", "", [])),
        (f"<think>Maybe {WEATHER}</think>No.", (f"Maybe {WEATHER}", "No.", [])),
        (f"<think>Ask.</think>\nLooking.\n{WEATHER}\n{WEATHER}\n", ("Ask.", "Looking.", [CALLED, CALLED])),
        (WEATHER.removesuffix("</tool_call>"), ("", "", [CALLED])),
        ('<tool_call>{"name": "now"}</tool_call>', ("", "", [("now", {})])),
        ('<tool_call>{"arguments": "{\\"a\\": 1}", "name": "f"}</tool_call>', ("", "", [("f", {"a": 1})])),
        ('<tool_call>{"name": "f", "arguments": {"a": "1\n2"}}</tool_call>', ("", "", [("f", {"a": "1\n2"})])),
        (f"<tool_call>{json.dumps({'name': 'f', 'arguments': QUOTING})}</tool_call>", ("", "", [("f", QUOTING)])),
        (f"<tool_call>oops</tool_call>\n{WEATHER}", ("", "<tool_call>oops</tool_call>", [CALLED])),
    ],
)
def test_markup_is_taken_out(text, expected):
    assert_parses(text, expected)


@pytest.mark.parametrize(
    "text",
    [
        "",
        " <thin",
        "  Indented, with <think>a tag</think> later. \n",
        "Almost <tool_cal",
        'See: <tool_call>{"name": "f", "arguments": {"cut',
        "A\n<tool_call>\nnot JSON\n</tool_call>\nB",
        '<tool_call>{"name": "f", "arguments": [1]}</tool_call>',
        '<tool_call>{"name": "f", "arguments": {"a": NaN}}</tool_call>',
        '<tool_call>{"name": "f", "arguments": {"a": "\\ud800"}}</tool_call>',
        '<tool_call>{"arguments": {}}</tool_call>',
    ],
)
def test_anything_else_stays_content(text):
    assert_parses(text, ("", text, []))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"I need it.\n{WEATHER}", ("I need it.", "", [CALLED])),
        (f"Use <tool_call> tags.\n{WEATHER}\n{WEATHER}\n", ("Use <tool_call> tags.", "", [CALLED, CALLED])),
        ("Say <tool_call>{oops}</tool_call> or not.", ("Say <tool_call>{oops}</tool_call> or not.", "", [])),
    ],
)
def test_calls_count_if_the_turn_ends_within_the_reasoning(text, expected):
    assert_parses("<think>" + text, expected)
    assert_parses(text, expected, in_reasoning=True)
    assert_parses(text, (text, "", []), in_reasoning=True, is_cut_off=True)
    assert_parses(text, (text, "", []), in_reasoning=True, tools=False)


def test_reasoning_that_only_mentions_the_tag_is_not_held_back():
    assert (
        MarkupParser(in_reasoning=True, tools=True).push("Use <tool_call> tags.").reasoning == "Use <tool_call> tags."
    )


def test_the_template_may_open_the_reasoning():
    assert_parses("\nHm.\n</think>\n\nYes.", ("Hm.", "Yes.", []), in_reasoning=True)


def test_a_call_is_text_when_no_tool_was_offered():
    assert_parses(WEATHER, ("", WEATHER, []), tools=False)


def test_one_call_can_be_the_limit():
    assert_parses(f"{WEATHER}\n{WEATHER} and more", ("", "", [CALLED]), one_call=True)


def test_only_a_possible_tag_is_held_back():
    parser = MarkupParser(in_reasoning=False, tools=True)
    assert [parser.push(text).content for text in ("Hi", " <to", "p>")] == ["Hi", "", " <top>"]
