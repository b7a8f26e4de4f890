"""The text of an answer: how it continues a prompt, where it stops, and the bytes and places of its tokens."""

import random
from itertools import pairwise

import pytest
from transformers import AutoTokenizer

from runtime_loader import UsageError
from runtime_loader.text import AnswerText, StopStrings
from tests.support.toy_tokenizers import KINDS, TEMPLATE, byte_fallback, byte_level, load, metaspace, save

REPLACEMENT = "\N{REPLACEMENT CHARACTER}"


def test_text_ends_at_the_first_stop_however_it_is_cut():
    rng = random.Random(0)
    for _ in range(2000):
        text, *stops = (
            "".join(rng.choices("abc", k=rng.randint(low, high))) for low, high in ((0, 14), (1, 5), (3, 5))
        )
        end = next((end for end in range(len(text) + 1) if text[:end].endswith(tuple(stops))), None)
        expected = text if end is None else min((text[:end].removesuffix(stop) for stop in stops), key=len)
        cuts = [0, *sorted(rng.choices(range(len(text) + 1), k=4)), len(text)]
        matcher = StopStrings(stops)
        chunks = [matcher.push(text[start:stop]) for start, stop in pairwise(cuts)]
        assert ("".join(chunks) + matcher.finish(), matcher.hit) == (expected, end is not None)


def test_only_what_may_begin_a_stop_is_held_back():
    matcher = StopStrings(["END"])
    assert [*map(matcher.push, ["a E", "N", "x EN"]), matcher.finish()] == ["a ", "", "ENx ", "EN"]
    with pytest.raises(UsageError, match="empty"):
        StopStrings([""])


@pytest.mark.parametrize(("backend", "start"), [(byte_level, "<s>"), (byte_fallback, "<s> ")])
def test_the_bytes_of_tokens_join_to_the_text(tmp_path, backend, start):
    tokenizer, text = load(save(tmp_path, backend())), "a 🙂 龘 é\n\x00\xad"
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode_raw(text))) == (start + text).encode()
    assert tokenizer.token_bytes(100_000) == tokenizer.token_bytes(-1) == b""


def test_another_template_leaves_the_tokenizer_as_it_was(tmp_path):
    tokenizer, chat = load(save(tmp_path, chat_template=TEMPLATE)), [{"role": "user", "content": "a"}]
    other = tokenizer.with_chat_template("{{ eos_token }}{{ tools | tojson }}")
    assert other.render_chat(chat, tools=[{"name": "é"}]) == '</s>[{"name": "é"}]'
    assert tokenizer.render_chat(chat) == "<s>[user] a</s>[assistant]"


def read(tokenizer, ids, stops=(), end_tokens=(), **options):
    """The text, the offset of each token that was read, and whether a stop string ended it."""
    answer, chunks, offsets = AnswerText(tokenizer, stops, end_tokens, **options), [], []
    for token in ids:
        chunks.append(answer.push(token))
        offsets.append(answer.offset)
        if answer.has_stopped:
            break
    return "".join(chunks) + answer.finish(), offsets, answer.has_stopped


def random_ids(rng, phrases):
    chosen = rng.choices(phrases, k=rng.randrange(1, 9))
    return [token for phrase in chosen for token in phrase]


def phrases_of(oracle, *extras):
    texts = ("🙂", "龘", "éé", " ", "  ", "a", " a", "ab", " .", " n't", "</s>", *extras)
    phrases = [oracle(text, add_special_tokens=False).input_ids for text in texts]
    return phrases + [phrase[1:] for phrase in phrases]  # Without the space that SentencePiece adds.


@pytest.mark.parametrize("backend", KINDS)
def test_a_prompt_and_its_continuation_join_to_one_decode(tmp_path, backend):
    """Text is cut between any two tokens. A character that the cut splits belongs to the continuation."""
    tokenizer, oracle = load(save(tmp_path, backend())), AutoTokenizer.from_pretrained(tmp_path)
    rng, phrases = random.Random(0), phrases_of(oracle)
    phrases = [phrase for phrase in phrases if REPLACEMENT not in oracle.decode(phrase)]
    for _ in range(150):
        ids = random_ids(rng, phrases)
        whole, settled = oracle.decode(ids, skip_special_tokens=True), ""
        for cut in range(len(ids) + 1):
            prompt = oracle.decode(ids[:cut], skip_special_tokens=True)
            if whole.startswith(prompt.removesuffix(REPLACEMENT)):
                settled = max(settled, prompt.removesuffix(REPLACEMENT), key=len)
            assert settled + read(tokenizer, ids[cut:], after=ids[:cut])[0] == whole, (ids, cut)


@pytest.mark.parametrize("backend", KINDS)
def test_they_join_whatever_the_model_writes(tmp_path, backend):
    """Only invalid bytes can change the prompt's own text, and then the continuation does not repeat it."""
    tokenizer, oracle = load(save(tmp_path, backend())), AutoTokenizer.from_pretrained(tmp_path)
    rng, phrases = random.Random(1), phrases_of(oracle, REPLACEMENT)
    for _ in range(1000):
        ids = [token if rng.random() < 0.8 else rng.randrange(len(oracle)) for token in random_ids(rng, phrases)]
        cut = rng.randint(0, len(ids))
        prompt, whole = (oracle.decode(part, skip_special_tokens=True) for part in (ids[:cut], ids))
        text, offsets, _ = read(tokenizer, ids[cut:], after=ids[:cut])
        assert prompt + text == whole if whole.startswith(prompt) else whole.endswith(text), (ids, cut)
        assert offsets == sorted(offsets), (ids, cut)


@pytest.mark.parametrize("backend", [byte_level, byte_fallback])
def test_only_the_end_of_a_long_prompt_is_decoded(tmp_path, backend, monkeypatch):
    tokenizer = load(save(tmp_path, backend()))
    decode, lengths, ids = tokenizer.decode, [], tokenizer.encode_raw("龘" * 10_000 + "🦉 a")
    monkeypatch.setattr(type(tokenizer), "decode", lambda self, ids: lengths.append(len(ids)) or decode(ids))
    for cut in range(-5, -1):
        assert read(tokenizer, ids[cut:], after=ids[:cut])[0] == "🦉 a"
    assert max(lengths) < 300


@pytest.mark.parametrize("backend", [byte_fallback, metaspace])
def test_only_a_continuation_keeps_its_first_space(tmp_path, backend):
    tokenizer = load(save(tmp_path, backend()))
    bos, word = tokenizer.encode_raw("a")
    assert read(tokenizer, [word], after=[bos, word, bos])[0] == " a"
    assert read(tokenizer, [word])[0] == read(tokenizer, [word], after=[bos])[0] == "a"
    assert read(tokenizer, [word, bos, word], shown_tags=["<s>"])[0] == "a<s> a"


@pytest.mark.parametrize("backend", [byte_level, byte_fallback])
@pytest.mark.parametrize(
    ("written", "stops", "text", "has_stopped"),
    [
        ("é🙂</s>b", ["</s>"], "é🙂", True),
        ("ab</s>ba", ["b</s>b"], "a", True),
        ("ab<s></s>ba", ["<s></s>"], "ab", True),
        ("ab</s>a</s>", ["b</s>b"], "aba", False),
        ("ab</s>ba", ["s", "</", "<s>"], "abba", False),
        ("ab</s>ba", ["bb"], "a", True),
        ("ab</s>ba", ["</s>b", "ab"], "", True),
    ],
)
def test_a_stop_string_may_contain_special_tokens(tmp_path, backend, written, stops, text, has_stopped):
    save(tmp_path, backend(), tokenizer_class="LlamaTokenizer", add_prefix_space=False)
    tokenizer = load(tmp_path)
    assert read(tokenizer, tokenizer.encode_raw(written)[1:], stops)[::2] == (text, has_stopped)


def test_such_a_stop_string_also_matches_plain_text_and_end_tokens(tmp_path):
    tokenizer = load(save(tmp_path))
    plain = [token for character in "ab</s>b" for token in tokenizer.encode_raw(character)[1:]]
    assert read(tokenizer, plain, ["b</s>"])[::2] == ("a", True)
    assert read(tokenizer, tokenizer.encode_raw("ab</s>"), ["b</s>"], end_tokens=[2])[::2] == ("a", True)


@pytest.mark.parametrize("backend", [byte_level, byte_fallback])
def test_offsets_count_characters(tmp_path, backend):
    save(tmp_path, backend(), tokenizer_class="LlamaTokenizer", add_prefix_space=False)
    tokenizer = load(tmp_path)
    text, offsets, _ = read(tokenizer, tokenizer.encode_raw("ok 🦉龘x</s> b")[1:])
    assert (text, offsets) == ("ok 🦉龘x b", [0, 1, 2, 3, 3, 3, 3, 4, 4, 4, 5, 6, 6, 7])
    assert read(None, [7, 12, 2], end_tokens=[2])[:2] == ("<7><12>", [0, 3, 7])
