"""A prompt far past the context is refused at a cost that the context bounds, and one that fits never is."""

import itertools
import random

import pytest
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers

from runtime_loader import MpkcError
from runtime_loader.text.prompts import Encoder, PromptTooLong
from tests.support.fake_backend import fake_engine
from tests.support.toy_tokenizers import KINDS, bpe, byte_level, load, save

CONTEXT = 2048
TEMPLATE = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"


@pytest.fixture
def tokenized(monkeypatch):
    """The length of each text that reaches the library."""
    lengths, run = [], Encoder._run
    monkeypatch.setattr(Encoder, "_run", lambda self, text, *rest: lengths.append(len(text)) or run(self, text, *rest))
    return lengths


@pytest.mark.parametrize("backend", KINDS)
@pytest.mark.parametrize("unit", ["a b ", "🙂 a ", "</s>"])
def test_the_work_does_not_grow_with_the_prompt(tmp_path, tokenized, backend, unit):
    tokenizer = load(save(tmp_path, backend(), chat_template=TEMPLATE)).for_prompts(CONTEXT, False)
    for encode in (tokenizer.encode_raw, lambda text: tokenizer.encode_chat([{"role": "user", "content": text}])):
        tokenized.clear()
        with pytest.raises(PromptTooLong, match=f"more than {CONTEXT} tokens.*max_seq_len"):
            encode(unit * (1 << 20))
        assert sum(tokenized) <= 16 * CONTEXT


def test_a_template_stops_once_it_has_multiplied_its_input(tmp_path):
    tokenizer = load(save(tmp_path, chat_template=TEMPLATE)).for_prompts(CONTEXT, False)
    with pytest.raises(PromptTooLong):
        tokenizer.render_chat([{"role": "user", "content": ""}] * 100, eos_token="a" * (1 << 20))


def stripping(**flags):
    backend = byte_level()
    backend.add_special_tokens([AddedToken("<x>", normalized=False, **flags)])
    return backend


def with_a_long_token():
    backend = byte_level()
    backend.add_tokens(["<" + "x" * 2999])
    return backend


def collapsing():
    backend = byte_level()
    backend.normalizer = normalizers.Replace(Regex(" +"), " ")
    return backend


def grouping_digits():
    """A chunk that starts out of step has up to three times the tokens."""
    backend = bpe(list("123"), [("1", "2"), ("12", "3")])
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"\d{1,3}"), "isolated")
    return backend


@pytest.mark.parametrize(
    ("backend", "text"),
    [
        (lambda: stripping(rstrip=True), "<x>" + " " * 100_000 + "a"),
        (lambda: stripping(lstrip=True), "a" + " " * 100_000 + "<x>"),
        (with_a_long_token, ("<" + "x" * 2999) * 30),
        (collapsing, "a" + " " * 100_000 + "a"),
        (grouping_digits, "123" * 30_000),
        *((kind, "".join(random.Random(0).choices(["a", " ", "🙂", "</s>", "12"], k=20_000))) for kind in KINDS),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_prompt_that_just_fits_is_never_refused(tmp_path, backend, text):
    tokenizer = load(save(tmp_path, backend()))
    ids = tokenizer.encode_raw(text)
    assert tokenizer.for_prompts(len(ids), False).encode_raw(text) == ids


def test_token_ids_are_read_no_further_than_the_context():
    with fake_engine(max_seq_len=64) as engine:
        with pytest.raises(MpkcError, match=r"more than 64 tokens.* max_seq_len\.$"):
            engine.generate(itertools.repeat(1))
        with pytest.raises(MpkcError, match="has 1000000000000 tokens"):
            engine.generate(range(10**12))
