"""The grammars, as llguidance follows them: they allow what the template writes, and only what parses as demanded."""

import json
import re
from dataclasses import dataclass

import jsonschema
import numpy as np
import pytest
import tokenizers
from huggingface_hub import hf_hub_download

from runtime_loader.errors import UsageError
from runtime_loader.markup import Named
from runtime_loader.text.grammar import json_rule, regex_rule
from tests.loader.markup.families import (
    ARGUMENTS,
    FAMILIES,
    FORMATS,
    GEMMA,
    GLM,
    GPT_OSS,
    GRANITE,
    HERMES,
    LLAMA,
    QUESTION,
    QWEN_3_5,
    QWEN_CODER,
    TIDE,
    TOOLS,
    Family,
    tool,
)
from tests.support.toy_tokenizers import SMOLLM2

SCHEMA = tool("f", {"at": {"type": "integer"}}, required=["at"])["function"]["parameters"]
WEIGHTS = dict.fromkeys([b'"', b"'", b"]", b":"], 25) | dict.fromkeys([b"}", b")", b",", b"<", b"[", b"{"], 10)
STRICT = [{"type": "function", "function": each["function"] | {"strict": True}} for each in TOOLS]
ODD = tool(
    "odd-one.2",
    {
        "kind": {"enum": ["a b", "1", 1, None, True, "it's"]},
        "maybe": {"anyOf": [{"type": "string", "minLength": 1, "maxLength": 4}, {"type": "null"}]},
        "either": {"type": ["string", "integer"], "minimum": 1},
        "several": {"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}, "minItems": 1}]},
        "code": {"type": "string", "pattern": "^[0-9]{3}$"},
        "count": {"type": "integer", "minimum": 1, "maximum": 9},
        "pair": {"type": "array", "items": {"type": "string"}, "minItems": 2, "maxItems": 2},
        "tree": {"$ref": "#/$defs/tree"},
        "map": {"type": "object", "additionalProperties": {"type": "boolean"}},
        "any": {},
    },
    required=["kind", "maybe", "code"],
)
ODD["function"]["parameters"]["$defs"] = {
    "tree": {"type": "object", "properties": {"next": {"$ref": "#/$defs/tree"}}, "additionalProperties": False}
}


def grammar(family, prompt=None, **demand):
    return family.grammars.compile(family.markup.grammar(prompt or family.prompt, **demand))


def allows(family, text, **demand):
    matcher = grammar(family, **demand).matchers[0].deep_copy()
    return matcher.consume_tokens(family.encode(text)) and matcher.is_accepting()


def samples(family, count, **demand):
    """The parts of random answers that end. Tokens that close something are likely, so most do."""
    compiled, random = grammar(family, **demand), np.random.default_rng(0)
    texts = [family.tokenizer.token_bytes(token) for token in range(compiled.vocab_size)]
    weights = np.array([WEIGHTS[text] if text in WEIGHTS else 1 if len(text) == 1 else 0.002 for text in texts])
    weights[family.encode("".join([*family.special.split(), *family.added.split(), *family.ends.split()]))] = 25
    weights[family.end_tokens] = 100
    spelled = [family.encode(tag) for tag in (*family.markup.tags, "\n</parameter>")]
    found = []
    for _ in range(count):
        matcher, tokens = compiled.matchers[0].deep_copy(), []
        while len(tokens) < 800 and not (tokens and tokens[-1] in family.end_tokens):
            step = spelled[random.integers(len(spelled))]
            if random.random() < 0.7 or matcher.validate_tokens(step) < len(step):
                allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)[: len(weights)])
                totals = weights[allowed].cumsum()
                step = [int(allowed[totals.searchsorted(random.random() * totals[-1])])]
            assert step[0] in family.end_tokens or matcher.consume_tokens(step), matcher.get_error()
            tokens += step
        if tokens[-1] in family.end_tokens:
            tools, one_call = demand.get("tools", ()), demand.get("one_call", False)
            found.append((family.read(family.shown(tokens), tools, one_call=one_call), "".join(family.shown(tokens))))
    assert len(found) >= count // 2
    return found


def assert_valid(parts, text, tools):
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in tools}
    for call in parts.calls:
        errors = list(jsonschema.Draft202012Validator(schemas[call.name]).iter_errors(json.loads(call.arguments)))
        assert not errors, text


@pytest.mark.parametrize("family", FAMILIES, ids=str)
def test_a_forced_call_may_be_what_the_template_writes(family):
    calls = [("tide", ARGUMENTS), ("now", {})][: family.calls_a_turn]
    one, all_of_them = (family.written(family.message(each)) for each in (calls[:1], calls))
    assert allows(family, all_of_them, tools=TOOLS, tool_choice="required")
    assert allows(family, all_of_them, tools=STRICT)
    assert allows(family, one, tools=TOOLS, tool_choice=Named("tide"))
    assert not allows(family, one, tools=TOOLS, tool_choice=Named("now"))
    assert allows(family, all_of_them, tools=TOOLS, tool_choice="required", one_call=True) == (len(calls) == 1)


@pytest.mark.parametrize("family", FORMATS, ids=str)
def test_only_a_strict_tool_keeps_its_schema_when_the_model_chooses(family):
    reply, wrong = family.written(family.message(content="At six.")), family.written(family.message([("tide", {})]))
    assert family.markup.grammar(family.prompt, tools=TOOLS) is None
    assert allows(family, reply, tools=STRICT)
    assert not allows(family, reply, tools=TOOLS, tool_choice="required")
    assert not allows(family, wrong, tools=STRICT)
    assert allows(family, wrong, tools=[TIDE, STRICT[1]])


@pytest.mark.parametrize("family", FORMATS, ids=str)
def test_a_schema_applies_after_the_reasoning(family):
    texts = (family.written(family.message(content=text)) for text in ('{"at": 6}', '{"at": "six"}'))
    right, wrong = (text.removeprefix(" ") for text in texts)  # Mistral 7B's template writes SentencePiece's space.
    assert allows(family, right, content=json_rule(SCHEMA))
    assert not allows(family, wrong, content=json_rule(SCHEMA))
    for parts, text in samples(family, 6, content=json_rule(SCHEMA)):
        assert jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(parts.content)), text


@pytest.mark.parametrize("family", [*FORMATS, GRANITE], ids=str)
def test_random_forced_calls_are_valid(family):
    for parts, text in samples(family, 12, tools=[TIDE, ODD], tool_choice="required"):
        assert parts.calls and not parts.content, text
        assert_valid(parts, text, [TIDE, ODD])


@pytest.mark.parametrize("family", FORMATS, ids=str)
def test_random_answers_call_strict_tools_only_validly(family):
    for parts, text in samples(family, 12, tools=STRICT):
        assert_valid(parts, text, STRICT)


def test_a_call_that_lacks_its_first_tag_is_strict_too():
    right, wrong = (QWEN_CODER.written(QWEN_CODER.message([(name, {})] * 2)) for name in ("now", "tide"))
    assert allows(QWEN_CODER, "Looking." + right.lstrip().removeprefix("<tool_call>"), tools=STRICT)
    assert not allows(QWEN_CODER, "Looking." + wrong.replace("<tool_call>", ""), tools=STRICT)


@pytest.mark.parametrize("family", [HERMES, LLAMA, GPT_OSS], ids=str)
def test_with_a_schema_and_tools_the_answer_is_one_or_the_other(family):
    demand = {"content": json_rule(SCHEMA), "tools": TOOLS}
    assert allows(family, family.written(family.message(content='{"at": 6}')), **demand)
    assert allows(family, family.written(family.message([("now", {})])), **demand)
    assert not allows(family, family.written(family.message(content="At six.")), **demand)


def test_reasoning_is_needed_optional_or_over_as_the_prompt_says():
    def allowed(family, **variables):
        prompt = family.tokenizer.render_chat(QUESTION, **variables)
        texts = ("6", "<think>Hm.</think>\n\n6", "Hm.</think>6")
        return [allows(family, text, prompt=prompt, content=regex_rule(r"\d")) for text in texts]

    assert allowed(HERMES) == [True, True, False]
    assert allowed(QWEN_3_5) == [False, False, True]
    assert allowed(HERMES, enable_thinking=False) == allowed(GLM, enable_thinking=False) == [True, False, False]
    assert allowed(LLAMA) == [True, False, False]


@pytest.mark.parametrize("family", [HERMES, GEMMA, GPT_OSS, LLAMA], ids=str)
def test_the_content_keeps_the_white_space_that_its_pattern_demands(family):
    for parts, text in samples(family, 8, content=regex_rule(r" [ab]\n")):
        assert re.fullmatch(r" [ab]\n", parts.content), text


@pytest.mark.parametrize(
    ("family", "parameters", "phrase"),
    [
        (HERMES, {"type": "array"}, "not of type object"),
        (HERMES, {"properties": {"a": {"type": "tide"}}}, "tide"),
        (HERMES, "a", "must be a JSON schema"),
        (QWEN_CODER, {"properties": {"a>": {}}}, "can't write"),
        (QWEN_CODER, {"properties": {"a": {}}, "minProperties": 1}, "jointly"),
        (QWEN_CODER, {"properties": {"a": {"$ref": "#/nowhere"}}}, "nowhere"),
        (QWEN_CODER, {"properties": {"a": {"type": "array", "uniqueItems": True}}}, "uniqueItems"),
        (QWEN_CODER, {"properties": []}, "no object"),
        (GEMMA, {"properties": {"a": {"type": "string", "minLength": 3, "maxLength": 2}}}, "no value satisfies"),
        (GEMMA, {"properties": {"a": False}, "required": ["a"]}, "no value satisfies"),
        (GEMMA, {"properties": {"a": 5}}, "in place of a schema"),
    ],
    ids=str,
)
def test_a_schema_that_cannot_be_honoured_is_refused(family, parameters, phrase):
    offered = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    with pytest.raises(UsageError, match=phrase):
        grammar(family, tools=offered, tool_choice="required")


@dataclass(frozen=True)
class OverSmolLM2(Family):
    def backend(self):
        return tokenizers.Tokenizer.from_file(hf_hub_download(SMOLLM2, "tokenizer.json"))


@pytest.mark.hub
@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think"])
def test_tags_that_a_real_vocabulary_spells_in_pieces(template):
    family = OverSmolLM2(template, "<|im_end|>", "<|im_start|>", reasons=True)
    assert allows(family, family.written(family.message([("tide", ARGUMENTS)])), tools=TOOLS, tool_choice="required")
    assert allows(family, family.written(family.message([("tide", ARGUMENTS)], content="Look:")), tools=STRICT)
    assert allows(family, family.written(family.message(content='{"at": 6}')), content=json_rule(SCHEMA))
    for parts, text in samples(family, 8, tools=[TIDE, ODD], tool_choice="required"):
        assert parts.calls and not parts.content, text
        assert_valid(parts, text, [TIDE, ODD])
