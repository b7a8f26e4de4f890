"""A checkpoint's own `response_template`, against transformers' `parse_response`."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from transformers.utils.chat_parsing import parse_response

from runtime_loader.errors import MpkcError, UsageError
from runtime_loader.markup import Parts
from runtime_loader.text.grammar import json_rule
from tests.loader.markup.families import (
    ARGUMENTS,
    DEEPSEEK,
    GEMMA,
    GLM,
    HERMES,
    LFM,
    LLAMA,
    OLMO,
    QWEN_3_5,
    TOOLS,
    Family,
    from_trl,
    own_template,
)
from tests.loader.markup.test_grammars import SCHEMA, allows


def published_templates():
    """The stretch of trl's source that defines them needs none of its imports."""
    source, names = from_trl("chat_template_utils.py"), {"_SUPPORTS_PARSE_RESPONSE_TOOLS": True}
    exec(source[source.index("qwen3_template = ") : source.index("cohere_chat_template = ")], names)
    return SimpleNamespace(**names)


published = published_templates()
FUNCTION = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
END = {"close": "<|im_end|>"}
MINICPM = Family("minicpm5", "<|im_end|>", "<|im_start|>", "<think> </think>", reasons=True)
KNOWN = [
    replace(HERMES, response_template=published.qwen3_template),
    replace(QWEN_3_5, response_template=published.qwen3_5_template),
    replace(QWEN_3_5, template="nemotron_3_nano", response_template=published.nemotron_3_template),
    replace(GLM, response_template=published.glm4moe_template),
    replace(LLAMA, response_template=published.llama3_template),
    replace(GEMMA, response_template=published.gemma4_template),
    replace(LFM, response_template=published.lfm2_2_5_v3_template),
    replace(OLMO, response_template=published.olmo3_template),
    replace(DEEPSEEK, response_template=published.deepseekv3_v5_template),
]


def family_with(**fields):
    spec = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    return Family(own_template(""), "<|im_end|>", "<|im_start|> <|act|> <|done|>", response_template=spec)


def assert_as_in_transformers(family, text):
    whole = text + family.ends.split()[0]
    message = parse_response(whole, family.response_template, prefix=family.prompt, tools=TOOLS)
    calls = [call for each in message.get("tool_calls", []) for call in (each if isinstance(each, list) else [each])]
    reasoning = message.get("reasoning_content") or message.get("thinking") or ""
    functions = [(call["function"]["name"], call["function"]["arguments"]) for call in calls]
    assert family.parse(text) == (reasoning, message.get("content", ""), functions)
    return functions


@pytest.mark.parametrize("family", [*KNOWN, replace(MINICPM, response_template=published.minicpm5_template)], ids=str)
def test_published_templates(family):
    arguments = {key: ARGUMENTS[key] for key in ("days", "depths", "place")} | {"note": "Slack <water>"}
    calls = [("tide", arguments), ("now", {})][: family.calls_a_turn]
    assert assert_as_in_transformers(family, family.written(family.message(calls))) == calls
    assert_as_in_transformers(family, family.written(family.message(content="At six.")))


@pytest.mark.parametrize("family", KNOWN, ids=str)
def test_a_template_of_a_known_format_still_streams_arguments_and_has_grammars(family):
    text = family.written(family.message([("tide", {"postcode": "29200"})]))
    parts = family.markup.parser(family.prompt, TOOLS).push(text.partition("00")[0])
    assert [call.arguments for call in parts.calls] == ['{"postcode": "292']
    assert allows(family, text, tools=TOOLS, tool_choice="required")


@pytest.mark.parametrize(
    ("calls", "text"),
    [
        (
            {"open_pattern": r"<\|act\|>(?P<name>\w+)\n", "close": "<|done|>", "content": "kv-lines"},
            "Looking.<|act|>tide\ndays: 3\npostcode: 29200<|done|><|act|>now\n<|done|>",
        ),
        (
            {"open_pattern": r"@(?P<name>\w+)\(", "close_pattern": r"\)<\|im_end\|>", "content": "json"},
            '@tide({"days": "3", "note": "(a)", "postcode": "1"})',
        ),
        (
            {
                "open": ["<|act|>", "<|act|>!"],
                "close": "<|done|>",
                "content": "python-call-list",
                "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}},
                "transform_each": True,
            },
            "<|act|>![tide(days=3, place={'port': None}), now()]<|done|>",
        ),
        (
            {
                "open_pattern": r"<do (?P<name>\w+)>",
                "close": "</do>",
                "content": "xml-inline",
                "content_args": {
                    "tag_pattern": r"<(?P<key>\w+) (?P<kind>\w+)>(?P<value>.*?)</>",
                    "value_parser_by": {
                        "group": "kind",
                        "parsers": {"whole": {"name": "int"}, "flag": {"name": "bool"}},
                    },
                    "merge_duplicates": True,
                },
            },
            "<do tide><days text>3</><depths whole>1</><depths whole>2</><exact flag>True</></do>",
        ),
    ],
    ids=["lines", "up to the end token", "Python", "typed XML"],
)
def test_formats_that_only_the_template_describes(calls, text):
    thinking = {"open": "(hm)", "close_pattern": r"\(/hm\)\s*"}
    family = family_with(thinking=thinking, tool_calls={"repeats": True, "transform": FUNCTION} | calls, content=END)
    assert family.markup.reads_calls
    assert assert_as_in_transformers(family, f"(hm) Ask. (/hm)\n{text}")
    with pytest.raises(UsageError, match="no grammar for this model's calls"):
        family.markup.grammar(family.prompt, tools=TOOLS, tool_choice="required")
    assert allows(family, '(hm)Six.(/hm){"at": 6}', content=json_rule(SCHEMA))


def test_json_between_tags_of_its_own_can_be_forced():
    transform = {"type": "function", "function": {"name": "{content.tool}", "arguments": "{content.input}"}}
    calls = {"open": "<|act|>", "close": "<|done|>", "content": "json", "repeats": True, "transform": transform}
    family, text = family_with(tool_calls=calls, content=END), '<|act|>{"tool": "now", "input": {}}<|done|>'
    assert assert_as_in_transformers(family, text) == [("now", {})]
    assert allows(family, text, tools=TOOLS, tool_choice="required")


def test_content_between_tags_streams_and_takes_a_schema():
    family = family_with(thinking={"open": "<hm>", "close": "</hm>"}, content={"open": "<say>", "close": "</say>"})
    assert not family.markup.reads_calls
    assert_as_in_transformers(family, "<hm>Six.</hm>Ignored<say> At six. </say>")
    assert family.markup.parser(family.prompt).push("<say>At si") == Parts(content="At si")
    assert allows(family, '<hm>Six.</hm><say>{"at": 6}</say>', content=json_rule(SCHEMA))
    assert not allows(family, '{"at": 6}', content=json_rule(SCHEMA))
    assert family.parse("<hm>Never closed") == ("Never closed", "", [])


def test_a_call_that_the_template_cannot_read_stays_content():
    calls = {"open_pattern": r"@(?P<name>\w+)", "close": ";", "content": "json", "transform": FUNCTION}
    assert family_with(tool_calls=calls, content=END).parse("@tide{oops;") == ("", "@tide{oops;", [])


@pytest.mark.parametrize(
    ("spec", "phrase"),
    [
        ("text", "malformed"),
        ({"version": 2}, "version is 2"),
        ({"fields": {"content": END}}, "no start_anchor"),
        ({"start_anchor": "a", "fields": {"content": {"content": "yaml"}}}, "'yaml' is unknown"),
        ({"start_anchor": "a", "fields": {"content": {"open_pattern": "("}}}, "malformed"),
        ({"start_anchor": "a", "fields": {"tool_calls": {"content": "xml-inline"}}}, "needs a tag_pattern"),
        ({"start_anchor": "a", "fields": {"a": {"content_args": {"value_parser": {"name": "jsn"}}}}}, "'jsn'"),
        ({"start_anchor": "a", "fields": {"content": {"open": ""}}}, "`open` is empty"),
    ],
)
def test_a_broken_template_is_named(spec, phrase):
    with pytest.raises(MpkcError, match=rf"response_template in .*tokenizer_config\.json.*{phrase}"):
        _ = replace(HERMES, response_template=spec).markup
