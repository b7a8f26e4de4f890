import random

import numpy as np
import pytest
from tokenizers import Regex, normalizers, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from runtime_loader.checkpoint import open_checkpoint
from runtime_loader.errors import MpkcError, UsageError
from runtime_loader.text import collect_text_files, end_token_ids
from tests.support.fake_hub import FakeHub
from tests.support.toy_tokenizers import (
    SMOLLM2,
    TEMPLATE,
    byte_fallback,
    byte_level,
    load,
    metaspace,
    qwen,
    save,
    unigram,
    write_json,
)
from tests.support.user import build, toy

TEXTS = ["", "a 🙂 龘 é", " a  12\n\n3. ", "<s>a</s> b<s> <x>c", "a , b n't �", "ab " * 50]
CHAT = [
    {"role": "system", "content": " é< "},
    {"role": "user", "content": "a</think>b"},
    {"role": "assistant", "content": "b", "tool_calls": None, "reasoning_content": "c"},
    {"role": "user", "content": "a 🙂"},
]


def gpt2():
    backend = byte_level()
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return backend


def streamed(tokenizer, ids):
    stream = tokenizer.stream()
    return [*map(stream.push, ids), stream.flush()]


def assert_matches_transformers(model, oracle_class=AutoTokenizer, **template_kwargs):
    ours, oracle = load(model), oracle_class.from_pretrained(model)
    for text in TEXTS:
        ids = oracle(text).input_ids
        assert ours.encode_raw(text) == ids
        assert ours.decode(ids) == "".join(streamed(ours, ids)) == oracle.decode(ids, skip_special_tokens=True)
    assert ours.has_chat_template == (oracle.chat_template is not None)
    if ours.has_chat_template:
        expected = oracle.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False, **template_kwargs)
        assert ours.encode_chat(CHAT, **template_kwargs) == expected


class TestEncoding:
    @pytest.mark.parametrize(
        ("backend", "config"),
        [
            (byte_level, {}),
            (byte_level, {"add_bos_token": False, "add_eos_token": True}),
            (byte_level, {"clean_up_tokenization_spaces": True}),
            (byte_level, {"split_special_tokens": True}),
            (gpt2, {"tokenizer_class": "GPT2Tokenizer"}),
            (gpt2, {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}),
            (gpt2, {"tokenizer_class": None, "model_type": "gpt2", "add_prefix_space": True}),
            (byte_level, {"tokenizer_class": "GPT2Tokenizer", "model_type": "granite"}),
            (byte_level, {"tokenizer_class": "LlamaTokenizerFast"}),
            (qwen, {"tokenizer_class": "Qwen2Tokenizer", "model_type": "qwen3", "bos_token": None}),
            (byte_level, {"additional_special_tokens": ["<x>"]}),
            (byte_level, {"extra_special_tokens": {"image_token": "<x>"}}),
            (byte_level, {"pad_token": {"__type": "AddedToken", "content": "<x>", "lstrip": True}}),
            (byte_level, {"added_tokens_decoder": {"263": {"content": "<x>", "lstrip": True, "special": False}}}),
            (byte_fallback, {}),
            (byte_fallback, {"tokenizer_class": "LlamaTokenizer"}),
            (byte_fallback, {"tokenizer_class": "LlamaTokenizer", "legacy": True}),
            (byte_fallback, {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}),
            (byte_fallback, {"tokenizer_class": "LlamaTokenizer", "model_type": "mistral"}),
            (byte_fallback, {"tokenizer_class": "LlamaTokenizer", "model_type": "phi3"}),
        ],
        ids=lambda value: getattr(value, "__name__", None) or str(value),
    )
    def test_ids_match_transformers(self, tmp_path, backend, config):
        assert_matches_transformers(save(tmp_path, backend(), chat_template=TEMPLATE + "{{ image_token }}", **config))

    @pytest.mark.parametrize(
        ("backend", "tokenizer_class"),
        [(byte_level, "GPT2Tokenizer"), (byte_level, "GPT2TokenizerFast"), (metaspace, "LlamaTokenizer")],
    )
    @pytest.mark.parametrize("step", ["split", "normalizer"])
    def test_a_class_does_not_replace_the_files_own_steps(self, tmp_path, backend, tokenizer_class, step):
        backend = backend()
        if step == "split":
            split = pre_tokenizers.Split(Regex(r"\d| a"), "isolated")
            backend.pre_tokenizer = pre_tokenizers.Sequence(
                [backend.pre_tokenizer, split, pre_tokenizers.Split("a", "isolated")]
            )
        else:
            backend.normalizer = normalizers.NFD()
        save(tmp_path, backend, tokenizer_class=tokenizer_class, chat_template=TEMPLATE)
        assert_matches_transformers(tmp_path, PreTrainedTokenizerFast)
        assert any(
            load(tmp_path).encode_raw(text) != AutoTokenizer.from_pretrained(tmp_path)(text).input_ids for text in TEXTS
        )

    @pytest.mark.parametrize(
        "model_type", ["gpt2", "llama", "mistral", "phi3", "qwen2", "qwen3", "qwen3_moe", "gemma2", "gemma3_text"]
    )
    def test_with_no_class_the_model_type_gives_the_special_tokens(self, tmp_path, model_type):
        template = "{{ [bos_token, eos_token, unk_token, pad_token] | join(',') }}"
        write_json(save(tmp_path, gpt2(), model_type) / "tokenizer_config.json", {"chat_template": template})
        oracle = AutoTokenizer.from_pretrained(tmp_path)
        assert load(tmp_path).render_chat(CHAT) == oracle.apply_chat_template(CHAT, tokenize=False)
        if model_type == "gpt2":
            assert_matches_transformers(tmp_path)

    @pytest.mark.parametrize("config", [{}, {"added_tokens_decoder": {}}])
    def test_the_special_tokens_map(self, tmp_path, config):
        write_json(tmp_path / "special_tokens_map.json", {"eos_token": {"content": "<x>", "normalized": False}})
        assert_matches_transformers(save(tmp_path, chat_template=TEMPLATE, **config))

    def test_one_bos_in_either_mode(self, tmp_path):
        tokenizer = load(save(tmp_path, chat_template=TEMPLATE))
        chat = tokenizer.encode_chat([{"role": "user", "content": "a"}])
        assert tokenizer.encode_raw("a").count(1) == chat.count(1) == 1
        assert tokenizer.decode(chat) == "[user] a[assistant]"

    def test_stored_truncation_and_padding_are_ignored(self, tmp_path):
        backend = byte_level()
        backend.enable_truncation(4)
        backend.enable_padding(length=4, pad_token="<unk>")
        assert_matches_transformers(save(tmp_path, backend, chat_template=TEMPLATE))

    def test_a_lone_surrogate(self, tmp_path):
        tokenizer = load(save(tmp_path, chat_template=TEMPLATE))
        with pytest.raises(UsageError, match="lone surrogate"):
            tokenizer.encode_raw("a\udcff")
        with pytest.raises(UsageError, match="lone surrogate"):
            tokenizer.encode_chat([{"role": "user", "content": "a\udcff"}])

    @pytest.mark.hub
    def test_smollm2(self):
        assert_matches_transformers(SMOLLM2, PreTrainedTokenizerFast)
        assert end_token_ids(open_checkpoint(SMOLLM2)) == (2,)


class TestTemplates:
    @pytest.mark.parametrize("in_config", [None, TEMPLATE])
    @pytest.mark.parametrize("in_file", [None, "é\r\n" + TEMPLATE + "\r\n"])
    def test_where_the_template_is(self, tmp_path, in_config, in_file):
        if in_file:
            (tmp_path / "chat_template.jinja").write_bytes(in_file.encode())
        assert_matches_transformers(save(tmp_path, chat_template=in_config))

    def test_no_template(self, tmp_path):
        tokenizer = load(save(tmp_path))
        with pytest.raises(MpkcError, match="no chat template"):
            tokenizer.encode_chat(CHAT)

    @pytest.mark.parametrize("tools", [None, [{"name": "f"}]])
    def test_named_templates(self, tmp_path, tools):
        named = [{"name": "tool_use", "template": "{{ tools | tojson }}"}, {"name": "default", "template": TEMPLATE}]
        assert_matches_transformers(save(tmp_path, chat_template=named), tools=tools)

    @pytest.mark.parametrize("tools", [None, [{"name": "f"}]])
    def test_named_templates_in_their_folder(self, tmp_path, tools):
        oracle = AutoTokenizer.from_pretrained(save(tmp_path))
        oracle.chat_template = {"default": TEMPLATE, "tool_use": "{{ tools | tojson }}", "rag": "{% broken"}
        oracle.save_pretrained(tmp_path)
        (tmp_path / "additional_chat_templates/notes.txt").write_text("left behind")
        assert_matches_transformers(tmp_path, tools=tools)
        nested = {name for name in collect_text_files(open_checkpoint(tmp_path)) if "/" in name}
        assert nested == {"additional_chat_templates/rag.jinja", "additional_chat_templates/tool_use.jinja"}

    @pytest.mark.parametrize(
        "template",
        [
            "{% for m in messages[::-1] %}{{ m.content.split('</think>')[-1].strip().upper() }}{% endfor %}",
            "{% for m in messages %}{% if loop.first %}{% continue %}{% endif %}{{ m.role }}{% break %}{% endfor %}",
            "{{ messages[2].thinking }} {{ messages[2].reasoning_content }}",
            "{{ strftime_now('%Y') }}",
            "{{ messages | tojson }}{{ messages[0] | tojson(indent=2, sort_keys=true, ensure_ascii=true) }}",
            "  {% if true %}\n  a\n  {% endif %}\nb\n",
            "{% set x = 1 %}{% generation %}{% set x = 2 %}a{{ x }}{% endgeneration %}{{ x }}",
            "{% set ns = namespace(n=0) %}{% for m in messages %}{% set ns.n = ns.n + 1 %}{% endfor %}{{ ns.n }}",
            "{{ dict(a=1) }}{{ dict.fromkeys('ab') }}",
            "{{ tools }} {{ documents }} {{ enable_thinking }} {{ pad_token is defined }} {{ unheard_of }}",
        ],
    )
    def test_template_features(self, tmp_path, template):
        assert_matches_transformers(save(tmp_path, chat_template=template), enable_thinking=False)

    @pytest.mark.parametrize(
        ("template", "message"),
        [
            ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
            ("{% if %}", "not valid Jinja"),
            ("{% break %}", "not valid Jinja"),
            ("{{ 1 + messages }}", "unsupported operand"),
            ("{{ messages.__class__.__name__ }}", "unsafe"),
            ("{{ messages.pop() }}", "unsafe"),
            ("{{ dict.clear(messages[0]) }}", "clear"),
            ("{{ namespace(_private=1) }}", "_private"),
            ([{"name": "rag", "template": "a"}], "no 'default'"),
        ],
    )
    def test_a_failing_template_leaves_raw_prompts_working(self, tmp_path, template, message):
        tokenizer = load(save(tmp_path, chat_template=template))
        with pytest.raises(MpkcError, match=f"{message}.*--raw"):
            tokenizer.encode_chat(CHAT)
        assert tokenizer.encode_raw("a")

    @pytest.mark.parametrize("messages", [[], "hello", ["hello"]])
    def test_malformed_chats(self, tmp_path, messages):
        with pytest.raises(UsageError, match="one or more messages"):
            load(save(tmp_path, chat_template=TEMPLATE)).encode_chat(messages)


@pytest.mark.parametrize("backend", [byte_level, byte_fallback])
class TestStreaming:
    def test_chunks_arrive_early_and_whole(self, tmp_path, backend):
        tokenizer = load(save(tmp_path, backend()))
        *chunks, rest = streamed(tokenizer, np.array(tokenizer.encode_raw("a 🙂 龘 é b")))
        assert ("".join(chunks), rest) == ("a 🙂 龘 é b", "")

    def test_any_ids_join_to_the_one_shot_decode(self, tmp_path, backend):
        tokenizer, oracle = load(save(tmp_path, backend())), AutoTokenizer.from_pretrained(tmp_path)
        phrases = [tokenizer.encode_raw(text)[1:] for text in ("🙂", "龘", "éé", " ", "a", "�", "</s>")]
        generator = random.Random(0)
        for _ in range(1500):
            whole = [token for phrase in generator.choices(phrases, k=generator.randrange(8)) for token in phrase]
            ids = [token if generator.random() < 0.8 else generator.randrange(300) for token in whole]
            expected = oracle.decode(ids, skip_special_tokens=True)
            assert "".join(streamed(tokenizer, ids)) == tokenizer.decode(ids) == expected, ids

    def test_ids_beyond_the_vocabulary(self, tmp_path, backend):
        tokenizer = load(save(tmp_path, backend()))
        ids = [5000, *tokenizer.encode_raw("a"), -1, 2**40]
        assert tokenizer.decode(ids) == "".join(streamed(tokenizer, ids)) == "a"

    def test_the_work_is_linear(self, tmp_path, backend, monkeypatch):
        tokenizer = load(save(tmp_path, backend()))
        decode, lengths = tokenizer.decode, []
        monkeypatch.setattr(type(tokenizer), "decode", lambda self, ids: lengths.append(len(ids)) or decode(ids))
        for token_id in (2, 3 + 0x80, 3 + 0xE9, 259, 262, 5000):
            lengths.clear()
            assert "".join(streamed(tokenizer, [token_id] * 500)) == decode([token_id] * 500)
            assert sum(lengths) <= 10 * 500


class TestFiles:
    def test_the_collected_files_stand_alone(self, tmp_path):
        save(tmp_path)
        (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
        (tmp_path / "README.md").write_text("left behind")
        files = collect_text_files(open_checkpoint(tmp_path))
        assert files.keys() == {"config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}
        (copy := tmp_path / "out").mkdir()
        for name, data in files.items():
            (copy / name).write_bytes(b"\xef\xbb\xbf" + data)
        assert load(copy).encode_chat(CHAT) == load(tmp_path).encode_chat(CHAT)

    @pytest.mark.usefixtures("quick_builds")
    def test_named_templates_travel_from_the_hub_with_the_artifact(self, tmp_path, monkeypatch):
        oracle = AutoTokenizer.from_pretrained(model := toy(tmp_path / "model"))
        oracle.chat_template = {"default": TEMPLATE, "tool_use": "{{ tools | tojson }}"}
        oracle.save_pretrained(model)
        with FakeHub(tmp_path / "hf") as hub:
            hub.activate(monkeypatch)
            hub.add("org/toy", model)
            out = build("org/toy", tmp_path / "out")
        assert load(out).render_chat(CHAT, tools=[{"name": "f"}]) == '[{"name": "f"}]'

    @pytest.mark.parametrize(
        ("model", "generation", "expected"),
        [(0, None, (0,)), ([1, 2], None, (1, 2)), (2, [7, 2, 9], (7, 2, 9)), (2, 7, (7, 2)), (None, -1, ())],
    )
    def test_end_tokens(self, tmp_path, model, generation, expected):
        write_json(tmp_path / "config.json", {"eos_token_id": model})
        if generation is not None:
            write_json(tmp_path / "generation_config.json", {"eos_token_id": generation})
        assert end_token_ids(open_checkpoint(tmp_path)) == expected

    @pytest.mark.parametrize("backend", [byte_level, unigram])
    @pytest.mark.parametrize("named_in", ["config", "saved config", "map", "vocabulary"])
    def test_the_tokenizers_end_token_ends_answers_too(self, tmp_path, backend, named_in):
        (backend := backend()).add_special_tokens(["<turn_end>"])
        save(tmp_path, backend, eos_token={"map": "</s>", "vocabulary": "b"}.get(named_in, "<turn_end>"))
        write_json(tmp_path / "generation_config.json", {"eos_token_id": 1})
        if named_in == "map":
            write_json(tmp_path / "special_tokens_map.json", {"eos_token": {"content": "<turn_end>"}})
        if named_in == "saved config":
            added = {backend.token_to_id("<turn_end>"): {"content": "<turn_end>", "special": True}}
            save(tmp_path, backend, eos_token="<turn_end>", added_tokens_decoder=added)
        assert end_token_ids(open_checkpoint(tmp_path)) == (1, AutoTokenizer.from_pretrained(tmp_path).eos_token_id)

    @pytest.mark.parametrize("value", ["</s>", True, [1, [2]]])
    def test_malformed_end_tokens(self, tmp_path, value):
        write_json(tmp_path / "generation_config.json", {"eos_token_id": value})
        with pytest.raises(MpkcError, match=r"eos_token_id.*generation_config"):
            end_token_ids(open_checkpoint(tmp_path))

    def test_no_tokenizer(self, tmp_path):
        with pytest.raises(MpkcError, match=r"no tokenizer\.json"):
            load(tmp_path)

    @pytest.mark.parametrize(
        ("name", "data", "message"),
        [
            ("tokenizer.json", b"{", "not a valid tokenizer"),
            ("tokenizer.json", b"{}", "not a valid tokenizer"),
            ("tokenizer.json", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
            ("tokenizer_config.json", b"{", "not valid JSON"),
            ("tokenizer_config.json", b'{"bos_token": {}}', "special tokens"),
            ("tokenizer_config.json", b'{"added_tokens_decoder": [1]}', "special tokens"),
            ("tokenizer_config.json", b'{"chat_template": 1}', "chat_template"),
            ("chat_template.jinja", b"\xff", "UTF-8"),
        ],
    )
    def test_corrupt_files(self, tmp_path, name, data, message):
        (save(tmp_path) / name).write_bytes(data)
        with pytest.raises(MpkcError, match=message):
            load(tmp_path)
