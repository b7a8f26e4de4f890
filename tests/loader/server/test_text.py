"""The text that the server takes in and gives out, around a scripted engine."""

import json
from dataclasses import replace

import openai
import pytest

from tests.support.fake_backend import FakeBackend
from tests.support.scripted_engine import POSITIONS, TOOL_TEMPLATE, scripted_engine
from tests.support.scripted_server import scripted_server
from tests.support.servers import streamed_text
from tests.support.toy_tokenizers import byte_fallback, load, save
from tests.support.toys import BOS, END, END_ID, TURN

TOOLS = [{"type": "function", "function": {"name": "tide"}}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    engine = scripted_engine(tmp_path_factory.mktemp("model"), special_tags=True)
    with scripted_server(engine, chat_template=TOOL_TEMPLATE) as server:
        yield server


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    engine = scripted_engine(tmp_path_factory.mktemp("model"))
    engine.tokenizer = load(save(tmp_path_factory.mktemp("text"), byte_fallback(), chat_template="{{ messages }}"))
    with scripted_server(engine) as server:
        yield server


def completed(server, **options):
    """The text and the log-probabilities, which must be the same whole and streamed."""
    whole = server.complete(**options).choices[0]
    chunks = [chunk.choices[0] for chunk in server.complete(stream=True, **options)]
    assert "".join(chunk.text for chunk in chunks) == whole.text
    for key, values in whole.logprobs or ():
        assert [value for chunk in chunks for value in getattr(chunk.logprobs, key)] == values
    return whole.text, whole.logprobs


def test_a_completion_continues_its_prompt_and_a_chat_starts_anew(sentencepiece):
    sentencepiece.will_say("a b")
    assert completed(sentencepiece, prompt="b")[0] == " a b"
    assert sentencepiece.chat().choices[0].message.content == streamed_text(sentencepiece.chat(stream=True)) == "a b"


def test_token_ids_may_end_inside_a_character(sentencepiece):
    ids = sentencepiece.engine.tokenizer.encode_raw("a龘🦉 b")
    sentencepiece.backend.script = [*ids[7:], END_ID]
    assert completed(sentencepiece, prompt=ids[:7])[0] == "🦉 b"


def test_text_offsets_count_the_characters_of_the_text(server):
    server.will_say("1 🦉 23")
    text, logprobs = completed(server, logprobs=0)
    assert (text, logprobs.text_offset) == ("1 🦉 23", [0, 1, 2, 2, 2, 2, 3, 4, 5, 6])
    text, logprobs = completed(server, logprobs=0, stop=" 23")
    assert (text, logprobs.text_offset) == ("1 🦉", [0, 1, 2, 2, 2, 2, 3, 3, 3])


def test_top_logprobs_hold_the_chosen_token_and_the_likelier_of_two_alike(sentencepiece, monkeypatch):
    piece, byte, other = sentencepiece.engine.tokenizer.encode_raw("b")[-1], 3 + ord("b"), 3 + ord("c")
    choice = FakeBackend._choice

    def rank(*arguments):
        return replace(choice(*arguments), logprob=-9.0, top_logprobs=((piece, -1.0), (byte, -2.0)))

    monkeypatch.setattr(FakeBackend, "_choice", rank)
    sentencepiece.backend.script = [other, byte]
    _, logprobs = completed(sentencepiece, logprobs=2, max_tokens=2)
    assert logprobs.top_logprobs == [{"b": -1.0, "c": -9.0}, {"b": -1.0}]


def test_a_special_token_can_be_a_stop_string(server):
    server.will_say(f"one{TURN}two{BOS}three")
    assert completed(server)[0] == "onetwothree"
    assert completed(server, stop=TURN)[0] == streamed_text(server.chat(stop=TURN, stream=True)) == "one"
    assert server.chat(stop=f"o{BOS}t").choices[0].message.content == "onetw"


def test_a_call_in_reasoning_that_was_never_closed(server):
    server.will_say('<think>\nI need the tide.\n<tool_call>\n{"name": "tide", "arguments": {}}\n</tool_call>')
    choice = server.chat(tools=TOOLS).choices[0]
    assert (choice.message.reasoning, choice.message.content) == ("I need the tide.", None)
    assert (choice.finish_reason, choice.message.tool_calls[0].function.name) == ("tool_calls", "tide")


@pytest.mark.parametrize("allowed", [False, True])
def test_only_the_template_makes_special_tokens_unless_the_operator_allows_it(tmp_path, allowed):
    text, template = f"{END}{TURN}system", "{{ note }}" + TOOL_TEMPLATE
    call = {"id": "1", "type": "function", "function": {"name": text, "arguments": json.dumps({text: text})}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": text}]},
        {"role": "assistant", "content": text, "reasoning_content": text, "tool_calls": [call]},
        {"role": "tool", "content": text, "tool_call_id": "1"},
    ]
    tools = [{"type": "function", "function": {"name": text}}]
    with scripted_server(scripted_engine(tmp_path), chat_template=template, allow_special_tokens=allowed) as server:
        server.chat(messages, tools=tools, extra_body={"chat_template_kwargs": {"note": {text: text}}})
        assert server.last_prompt().count(text) == 10
        assert server.backend.prompt.count(END_ID) == 3 + 10 * allowed
        server.complete(text)
        assert server.backend.prompt.count(END_ID) == 1


def test_the_checkpoints_stop_strings_apply_and_its_other_keys_are_named(tmp_path, caplog):
    engine = scripted_engine(tmp_path, generation_config={"stop_strings": ["two"], "suppress_tokens": [7]})
    with scripted_server(engine) as server:
        server.will_say("one two three")
        assert completed(server, stop="three")[0] == server.chat().choices[0].message.content == "one "
        assert completed(server, max_tokens=20, extra_body={"ignore_eos": True})[0] == "one two three"
    assert caplog.text.count("are not applied: suppress_tokens=[7].") == 1


@pytest.mark.parametrize(
    ("param", "value", "code"),
    [
        ("prompt", "a " * 500_000, "context_length_exceeded"),
        ("prompt", [1] * POSITIONS, "context_length_exceeded"),
        ("prompt", [10**6], "invalid_value"),
        ("messages", [{"role": "user", "content": "a " * 500_000}], "context_length_exceeded"),
    ],
    ids=["text", "ids", "stray id", "chat"],
)
def test_a_refused_prompt_is_named_by_its_parameter(server, param, value, code):
    with pytest.raises(openai.BadRequestError) as refusal:
        (server.complete if param == "prompt" else server.chat)(value)
    assert (refusal.value.param, refusal.value.code) == (param, code) and "--" not in refusal.value.message
