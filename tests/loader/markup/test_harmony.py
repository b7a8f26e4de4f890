"""gpt-oss. openai-harmony takes only the o200k vocabulary, so the tests that need it skip where no folder has it."""

import base64
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import openai_harmony as harmony
import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from runtime_loader.markup.harmony import FOLDER_VARIABLE, RANKS, Headers
from runtime_loader.text.grammar import json_rule
from tests.loader.markup.families import GPT_OSS, TOOLS, Family, summary
from tests.loader.markup.test_grammars import SCHEMA, allows

NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Ask.{NEXT}"
BODY, CALLED = '<|message|>{"postcode":"29200"}', [("tide", {"postcode": "29200"})]
CALL = f"<|channel|>commentary to=functions.tide <|constrain|>json{BODY}"
ANSWERS = [
    (f"{THOUGHT}<|channel|>final<|message|> At six.\n", ("Ask.", " At six.\n", [])),
    (f"{THOUGHT}{THOUGHT}<|channel|>final <|constrain|>json<|message|>[6]", ("Ask.\nAsk.", "[6]", [])),
    (THOUGHT + CALL, ("Ask.", "", CALLED)),
    (f" to=functions.tide<|channel|>commentary json{BODY}", ("", "", CALLED)),
    (f"<|channel|>analysis to=functions.tide code{BODY}", ("", "", CALLED)),
    (f"<|channel|>commentary to=functions.tide<|constrain|>json{BODY}", ("", "", CALLED)),
    (f"<|channel|>commentary to=functions.tide<|channel|>commentary{BODY}", ("", "", CALLED)),
    (f"<|channel|>commentary<|message|>Looking.{NEXT}{CALL}", ("", "Looking.", CALLED)),
    ("<|channel|>commentary to=functions.now<|message|>", ("", "", [("now", {})])),
    ("<|channel|>analysis to=python code<|message|>print(6)", ("print(6)", "", [])),
    ("I can't say.", ("", "I can't say.", [])),
    (f"{THOUGHT}<|channel|>fin", ("Ask.", "", [])),
]


@pytest.mark.parametrize(("text", "expected"), ANSWERS)
def test_channels(text, expected):
    assert GPT_OSS.parse(text) == expected


def test_a_call_ends_the_answer_even_if_the_checkpoint_does_not_list_its_token():
    parser = GPT_OSS.markup.parser(GPT_OSS.prompt, TOOLS)
    parser.push(f"{CALL}<|call|>")
    assert parser.is_complete


def test_a_continued_message_keeps_its_channel():
    prompt = GPT_OSS.prompt + "<|channel|>final<|message|>At"
    assert GPT_OSS.parse(" six.", prompt=prompt) == ("", " six.", [])
    assert allows(GPT_OSS, '{"at": 6}', prompt=prompt, content=json_rule(SCHEMA))


def test_a_forced_call_may_name_its_recipient_after_the_channel():
    assert allows(GPT_OSS, THOUGHT + CALL, tools=TOOLS, tool_choice="required")


def test_the_library_is_given_the_checkpoints_vocabulary_and_so_downloads_none(monkeypatch):
    seen, load = [], harmony.load_harmony_encoding

    def load_from_the_folder(name):
        seen.append(Path(os.environ[FOLDER_VARIABLE], "o200k_base.tiktoken").read_bytes().splitlines())
        return load(name)

    class Numerals:
        token_bytes = staticmethod(lambda token: b"%d" % token)

    monkeypatch.setenv(FOLDER_VARIABLE, "theirs")
    monkeypatch.setattr(harmony, "load_harmony_encoding", load_from_the_folder)
    headers = Headers.of(Numerals())
    assert (len(seen[0]), seen[0][7]) == (RANKS, b"Nw== 7")
    assert os.environ[FOLDER_VARIABLE] == "theirs"
    assert headers.encoding is None
    assert headers.read("<|channel|>commentary to=functions.tide") == ("commentary", "functions.tide")


@dataclass(frozen=True)
class OverO200k(Family):
    def backend(self):
        lines = Path(os.environ[FOLDER_VARIABLE], "o200k_base.tiktoken").read_text().splitlines()
        letters = bytes_to_unicode()
        pieces = ("".join(map(letters.get, base64.b64decode(line.split()[0]))) for line in lines)
        backend = tokenizers.Tokenizer(models.BPE({piece: rank for rank, piece in enumerate(pieces)}, []))
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        return backend

    @cached_property
    def library(self):
        return harmony.load_harmony_encoding(harmony.HarmonyEncodingName.HARMONY_GPT_OSS)


@pytest.mark.slow
@pytest.mark.skipif(FOLDER_VARIABLE not in os.environ, reason=f"${FOLDER_VARIABLE} names no folder with o200k_base")
def test_with_the_library():
    family = OverO200k(GPT_OSS.template, GPT_OSS.ends, GPT_OSS.special)
    assert family.markup._headers.encoding is not None
    for text, _ in ANSWERS:
        assert summary(family.read([text])) == summary(GPT_OSS.read([text]))

    def said(text, channel):
        return harmony.Message.from_role_and_content(harmony.Role.ASSISTANT, text).with_channel(channel)

    call = said('{"days": 3}', "commentary").with_recipient("functions.tide").with_content_type("<|constrain|>json")
    conversation = harmony.Conversation.from_messages([said("Ask.", "analysis"), said("Looking.", "commentary"), call])
    text = family.library.decode(family.library.render_conversation(conversation)).removeprefix("<|start|>assistant")
    assert summary(family.read(text)) == ("Ask.", "Looking.", (("tide", '{"days": 3}'),))
