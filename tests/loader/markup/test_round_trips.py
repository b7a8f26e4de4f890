"""A call as each family's template writes it is parsed back, and returns to the prompt as transformers would put it."""

import json

import pytest

from runtime_loader.answering import Question, Refusal
from runtime_loader.answering.prompter import Prompter
from runtime_loader.checkpoint import open_checkpoint
from runtime_loader.markup import Parts
from tests.loader.markup.families import (
    ARGUMENTS,
    FAMILIES,
    FORMATS,
    GPT_OSS,
    GRANITE,
    HERMES,
    LLAMA,
    MISTRAL_LIST,
    OLD_LFM,
    QUESTION,
    SMOLLM3,
    THINKING,
    TOOLS,
    Family,
    own_template,
)
from tests.support.toy_tokenizers import save

CALLS = [("tide", ARGUMENTS), ("now", {})]
SHORT_CALLS = [("tide", {"postcode": "29200"}), ("now", {})]


def as_a_client_sends(parts):
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in parts.calls
    ]
    reasoning = parts.reasoning or None
    return {"role": "assistant", "content": parts.content, "reasoning_content": reasoning, "tool_calls": calls}


def results(ids):
    return [{"role": "tool", "tool_call_id": each, "content": f"Result {place}"} for place, each in enumerate(ids)]


def next_prompt(family, messages):
    return family.tokenizer.encode_chat(family.markup.for_template([*QUESTION, *messages]), tools=TOOLS, **THINKING)


def prompt_with(tools, family, folder):
    """As a request gets it."""
    prompter = Prompter(None, open_checkpoint(save(folder)), family.tokenizer)
    return prompter.encode(Question(messages=QUESTION, tools=tools)).chat


def expected_prompt(family, messages):
    return family.encode(family.render([*QUESTION, *messages], add_generation_prompt=True))


@pytest.mark.parametrize("family", FAMILIES, ids=str)
def test_a_round_trip(family):
    calls = CALLS[: family.calls_a_turn]
    text = family.written(family.message(calls))
    assert family.markup.reads_calls
    assert family.parse(text) == (family.thought, "", calls)

    parts = family.read(family.shown(family.encode(text)))
    ids = [call.id for call in parts.calls]
    assert len(set(ids)) == len(calls)
    expected = expected_prompt(family, [family.message(calls, ids=ids), *results(ids)])
    assert next_prompt(family, [as_a_client_sends(parts), *results(ids)]) == expected


@pytest.mark.parametrize("family", FAMILIES, ids=str)
def test_an_answer_with_no_call(family):
    reasoning, content, calls = family.parse(family.written(family.message(content="At <b>6</b> [or 7].")))
    assert (reasoning, content.strip(), calls) == (family.thought, "At <b>6</b> [or 7].", [])


@pytest.mark.parametrize("family", FORMATS, ids=str)
def test_arguments_stream(family):
    text = family.written(family.message([("tide", {"note": "Slack water, then the flood", "postcode": "1"})]))
    parser, parts = family.markup.parser(family.prompt, TOOLS), Parts()
    for chunk in family.shown(family.encode(text.partition(", then")[0])):
        deltas = parser.push(chunk)
        assert all((call.id is None) == (call.name is None) == bool(parts.calls) for call in deltas.calls)
        parts.extend(deltas)
    assert [(call.name, call.arguments) for call in parts.calls] == [("tide", '{"note": "Slack water')]


@pytest.mark.parametrize("family", FORMATS, ids=str)
def test_a_call_that_is_cut_off_never_looks_whole(family):
    arguments = {"days": 12, "exact": True, "postcode": "29200"}
    text = "".join(family.shown(family.encode(family.written(family.message([("tide", arguments)])))))
    for cut in range(len(text)):
        for call in family.read([text[:cut]], is_cut_off=True).calls:
            assert call.name == "tide"
            assert not call.arguments.endswith("}") or json.loads(call.arguments) == arguments, text[:cut]


@pytest.mark.parametrize("family", [family for family in FORMATS if family.calls_a_turn > 1], ids=str)
def test_one_call_can_be_the_limit(family):
    text = family.written(family.message(SHORT_CALLS))
    assert family.parse(text, one_call=True) == (family.thought, "", SHORT_CALLS[:1])
    parser = family.markup.parser(family.prompt, TOOLS, one_call=True)
    parser.push(text.partition("now")[0])
    assert parser.is_complete


@pytest.mark.parametrize(
    ("family", "text"),
    [
        (SMOLLM3, '<tool_call>\n{"name": "tide", "arguments": {"postcode": "29200"}}\n</tool_call>'),
        (GRANITE, '<|tool_call|>[{"name": "tide", "arguments": {"postcode": "29200"}}]'),
        (OLD_LFM, '<|tool_call_start|>[tide(postcode="29200")]<|tool_call_end|>'),
    ],
    ids=["smollm3", "granite3", "lfm2"],
)
def test_calls_go_into_the_content_for_a_template_that_leaves_them_out(family, text):
    assert family.parse(text) == ("", "", SHORT_CALLS[:1])
    sent = [as_a_client_sends(family.read([text])), *results(["a"])]
    assert next_prompt(family, sent) == expected_prompt(family, [{"role": "assistant", "content": text}, sent[1]])


@pytest.mark.parametrize("family", [LLAMA, GPT_OSS], ids=str)
def test_calls_get_a_turn_each_where_the_template_takes_only_one(family):
    first, second = results(["a", "b"])
    sent = [HERMES.message(SHORT_CALLS, ids=["a", "b"]), second, first]
    later = {"role": "assistant", "content": "", "tool_calls": family.message(SHORT_CALLS[1:])["tool_calls"]}
    assert next_prompt(family, sent) == expected_prompt(family, [family.message(SHORT_CALLS[:1]), first, later, second])


def test_ids_from_another_server_become_ids_that_mistral_takes():
    ids = ["call_" + "x" * 24, "toolu_01"]
    sent = [MISTRAL_LIST.message(SHORT_CALLS, ids=ids), *results(ids)]
    adapted = MISTRAL_LIST.markup.for_template(sent)
    short = [call["id"] for call in adapted[0]["tool_calls"]]
    assert len(set(short)) == 2
    expected = expected_prompt(MISTRAL_LIST, [MISTRAL_LIST.message(SHORT_CALLS, ids=short), *results(short)])
    assert next_prompt(MISTRAL_LIST, sent) == expected
    assert sent[0]["tool_calls"][0]["id"] == ids[0]


def test_results_with_no_id_answer_the_calls_in_order():
    sent = [MISTRAL_LIST.message(SHORT_CALLS, ids=[None, None]), *results([None, None])]
    message, *answers = MISTRAL_LIST.markup.for_template(sent)
    assert [call["id"] for call in message["tool_calls"]] == [answer["tool_call_id"] for answer in answers]
    assert answers[0]["tool_call_id"] != answers[1]["tool_call_id"]


def test_gpt_oss_takes_a_call_back_with_both_reasoning_and_content():
    sent = [GPT_OSS.message(SHORT_CALLS[:1], content="Looking."), *results(["a"])]
    del sent[0]["thinking"]
    prompt = GPT_OSS.tokenizer.decode(next_prompt(GPT_OSS, sent))
    assert f"{GPT_OSS.thought}\nLooking." in prompt


@pytest.mark.parametrize("family", [*FORMATS, SMOLLM3], ids=str)
def test_what_clients_send_back_is_taken(family):
    def call(arguments):
        return {"id": "a", "type": "function", "function": {"name": "tide", "arguments": arguments}}

    def prompt(**message):
        reply = results(["a"]) if message.get("tool_calls") else QUESTION
        return next_prompt(family, [{"role": "assistant", **message}, *reply])

    assert prompt(content=None, tool_calls=[call("")]) == prompt(content="", tool_calls=[call("{}")])
    assert prompt(content="Hi", tool_calls=[]) == prompt(content="Hi")
    assert "Cut of" in family.tokenizer.decode(prompt(tool_calls=[call('{"note": "Cut of')]))


@pytest.mark.parametrize("family", [family for family in FORMATS if not family.has_text_arguments], ids=str)
def test_a_tool_needs_only_a_name(family, tmp_path):
    schema = {"type": "object", "properties": {"port": {"type": "string"}}}
    tools = [{"type": "function", "function": each} for each in ({"name": "ebb"}, {"name": "f", "parameters": schema})]
    assert "ebb" in prompt_with(tools, family, tmp_path)
    assert (family.markup.tools_for_template(tools) == tools) == (family is not GPT_OSS)


def test_reasoning_returns_as_a_part_of_the_content_where_the_template_takes_only_that():
    template = (
        "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        "{{ part.text if part.type == 'text' else '[THINK]' + part.thinking + '[/THINK]' }}{% endfor %}{% endif %}"
        "{% endfor %}"
    )
    family = Family(template, "</s>", "[THINK] [/THINK]")
    sent = [{"role": "assistant", "content": "Six.", "reasoning_content": "Hm."}]
    assert family.tokenizer.render_chat(family.markup.for_template(sent)) == "[THINK]Hm.[/THINK]Six."
    assert family.parse("[THINK]Hm.[/THINK]Six.") == ("Hm.", "Six.", [])


@pytest.mark.parametrize("family", FORMATS, ids=str)
def test_arguments_and_results_spell_no_special_token(family):
    def count(text):
        message = family.message([("tide", {"postcode": text})])
        sent = [message, {"role": "tool", "tool_call_id": "abcdefgh0", "content": text}]
        return sum(token in family.tokenizer.special_names for token in next_prompt(family, sent))

    assert count(f"{family.ends} {family.special}") == count("a")


@pytest.mark.parametrize(
    "family",
    [
        Family("smollm2", "<|im_end|>"),
        Family("phi4_mini", "<|end|>", "<|user|> <|assistant|> <|tool|> <|/tool|>"),
        Family("minicpm5", "<|im_end|>", added="<tool_call> </tool_call>"),
        Family("muse_glimmer", "<|eot|>", "<|start|> <|message|> <|eom|>"),
        Family(own_template("<tool_call>{{ m.tool_calls[0].function.arguments | tojson }}</tool_call>"), "<|im_end|>"),
    ],
    ids=["no tools", "no calls", "other XML", "turns like Harmony's", "Hermes' tags"],
)
def test_tools_are_refused_where_we_do_not_know_the_format(family, tmp_path):
    assert not family.markup.reads_calls
    with pytest.raises(Refusal, match=r"ignores tools|can't parse this model's tool calls"):
        prompt_with(TOOLS, family, tmp_path)
