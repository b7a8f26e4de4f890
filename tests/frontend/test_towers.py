"""The text model inside a multimodal checkpoint, from its config and its files to its prompts."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from mpkc.cli.prompt_files import read_prompts
from mpkc.frontend import lower_model
from mpkc.pipeline.model_source import read_text_files
from runtime_loader.artifact.settings import check_settings
from runtime_loader.checkpoint import open_checkpoint
from runtime_loader.errors import MpkcError
from runtime_loader.text import Tokenizer, end_token_ids
from runtime_loader.text.generation_config import GenerationConfig
from tests.frontend.families.contract import assert_folder_matches
from tests.frontend.families.test_mistral3 import wrapped
from tests.support.devices import read_model
from tests.support.fake_hub import FakeHub
from tests.support.scripted_engine import scripted_engine
from tests.support.scripted_server import scripted_server
from tests.support.toys import CHAT_TEMPLATE, toy_config
from tests.support.user import answer, assert_refused, build, cli, edit_json, succeeds, toy

TOY = wrapped(toy_config("mistral", head_dim=32))
WEIGHTS, HEAD, EMBEDDINGS = "model.safetensors", "language_model.lm_head.weight", "language_model.model.embed_tokens"
TEXT_SHARD, VISION_SHARD = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """With a tokenizer."""
    folder = toy(tmp_path_factory.mktemp("towers") / "model")
    return TOY.write(folder)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def rewrite(folder, change):
    save_file(change(load_file(folder / WEIGHTS)), folder / WEIGHTS, {"format": "pt"})


def with_own_head(tensors):
    return tensors | {HEAD: tensors[f"{EMBEDDINGS}.weight"].flip(0)}


def as_in_memory(tensors):
    renames = {"language_model.model.": "model.language_model.", "language_model.lm_head": "lm_head"}
    old = {name: next((old for old in renames if name.startswith(old)), None) for name in tensors}
    return {name.replace(old[name], renames[old[name]]): tensor for name, tensor in tensors.items() if old[name]}


class TestSettings:
    @pytest.mark.parametrize(
        ("changes", "message"),
        [
            ({"hidden_act": "mish"}, r'text_config\.hidden_act is "mish"'),
            ({"head_dim": 25}, r"text_config\.head_dim is 25"),
            ({"is_causal": False}, r"text_config\.is_causal"),
            ({"per_layer_config": {"0": {"head_dim": 8}}}, r"text_config\.per_layer_config"),
        ],
    )
    def test_a_refusal_names_the_whole_path(self, changes, message):
        with pytest.raises(MpkcError, match=message):
            lower_model(TOY.changed(**changes).config)

    @pytest.mark.parametrize("section", [None, "mistral", [1]])
    def test_the_section_is_an_object(self, section):
        with pytest.raises(MpkcError, match="text_config is"):
            lower_model(TOY.config | {"text_config": section})

    def test_other_weights_are_held_to_the_text_model_and_the_outer_tie(self):
        settings = lower_model(TOY.config).settings
        check_settings(settings, TOY.changed(tie_word_embeddings=False).config | {"vision_config": {}})
        with pytest.raises(MpkcError, match=r"text_config\.rms_norm_eps is 0\.01"):
            check_settings(settings, TOY.changed(rms_norm_eps=0.01).config)
        with pytest.raises(MpkcError, match=": tie_word_embeddings is false"):
            check_settings(settings, TOY.config | {"tie_word_embeddings": False})

    @pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
    def test_a_quantization_may_name_modules_by_either_prefix(self, prefix):
        kept = ["lm_head", *(f"{prefix}layers.{layer}.mlp.down_proj" for layer in (0, 1))]
        quantization = {"quant_method": "fp8", "modules_to_not_convert": kept}
        graph = lower_model(TOY.config | {"quantization_config": quantization, "tie_word_embeddings": False}).graph
        plain = {origin.name.split(".")[-2] for origin in graph.origins if len(origin.shape) > 1 and not origin.scheme}
        assert plain == {"down_proj", "lm_head", "embed_tokens"}


class TestWeights:
    def test_a_stored_head_wins_under_either_name(self, folder):
        assert read_model(folder).tied
        for change in (with_own_head, as_in_memory):
            rewrite(folder, change)
            assert not read_model(folder).tied
            assert_folder_matches(folder)

    @pytest.mark.slow
    def test_an_artifact_takes_other_prefixes_and_heads_or_says_why_not(self, original, folder, tmp_path, quick_builds):
        tied = build(original, tmp_path / "tied", max_batch=1)
        expected = answer(tied)["token_ids"]
        rewrite(folder, lambda tensors: as_in_memory(tensors | {HEAD: tensors[f"{EMBEDDINGS}.weight"].clone()}))
        assert answer(tied, "--weights", folder)["token_ids"] == expected
        rewrite(folder, lambda tensors: tensors | {"lm_head.weight": tensors["lm_head.weight"].flip(0)})
        assert_refused(cli("run", tied, "--device", "cpu", "--prompt", "a", "--weights", folder), 1, "different values")
        apart = build(folder, tmp_path / "apart", max_batch=1)
        assert answer(apart)["token_ids"] != expected == answer(apart, "--weights", original)["token_ids"]

    @pytest.mark.slow
    def test_a_vision_towers_own_shard_is_never_touched(self, folder, tmp_path, monkeypatch):
        tensors = load_file(folder / WEIGHTS)
        (folder / WEIGHTS).unlink()
        shards = {name: TEXT_SHARD if name.startswith("language_model") else VISION_SHARD for name in tensors}
        for file in (TEXT_SHARD, VISION_SHARD):
            save_file(
                {name: tensors[name] for name in tensors if shards[name] == file}, folder / file, {"format": "pt"}
            )
        (folder / f"{WEIGHTS}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
        with FakeHub(tmp_path / "hf") as hub:
            hub.activate(monkeypatch)
            hub.add("org/tower", folder)
            out = build("org/tower", tmp_path / "out", max_batch=1)
            assert ", matches" in succeeds("verify", out, "--device", "cpu", "--tokens", 8).out
            bundle = build("org/tower", tmp_path / "bundle", max_batch=1, bundle_weights=True)
            assert {request.file for request in hub.requests} & {TEXT_SHARD, VISION_SHARD} == {TEXT_SHARD}
        assert [path.name for path in bundle.rglob("*.safetensors")] == [TEXT_SHARD]
        assert answer(out)["token_ids"] == answer(bundle)["token_ids"]  # The Hub has stopped.


class TestText:
    @pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
    def test_the_processors_template_counts_if_the_tokenizer_has_none(self, folder, file):
        def rendered():
            tokenizer = Tokenizer.from_checkpoint(open_checkpoint(folder))
            return b"".join(map(tokenizer.token_bytes, tokenizer.encode_chat([{"role": "user", "content": "hi"}])))

        (folder / file).write_text(json.dumps({"chat_template": f"first {CHAT_TEMPLATE}"}))
        own = rendered()
        edit_json(folder / "tokenizer_config.json", chat_template=None)
        assert rendered() == b"first " + own
        assert file in read_text_files(open_checkpoint(folder))

    def test_generation_settings_may_be_in_the_text_config(self, folder):
        (folder / "generation_config.json").unlink()
        text = TOY.changed(eos_token_id=[7], do_sample=True, temperature=0.5, top_k=3).config["text_config"]
        edit_json(folder / "config.json", text_config=text, eos_token_id=9, top_k=4)
        assert end_token_ids(open_checkpoint(folder)) == (9, 7, 2)
        sampling = GenerationConfig(open_checkpoint(folder)).sampling()
        assert (sampling.temperature, sampling.top_k) == (0.5, 4)


MEDIA = [
    ({"content": [{"type": "text", "text": "?"}, {"type": "image_url", "image_url": {"url": "data:,"}}]}, "an image"),
    ({"content": [{"image": "cat.png"}]}, "an image"),
    ({"content": "?", "images": ["AAAA"]}, "an image"),
    ({"content": [{"type": "input_audio", "input_audio": {"data": "AAAA"}}]}, "audio"),
    ({"content": [{"type": "video", "video": "cat.mp4"}]}, "a video"),
]


def test_media_are_refused_by_name_in_the_server_and_the_library(tmp_path):
    with scripted_server(scripted_engine(tmp_path)) as server:
        for fields, medium in MEDIA:
            messages = [{"role": "user", **fields}]
            reply = server.request("POST", "/v1/chat/completions", {"messages": messages})
            assert reply.status == 400 and f"has {medium}" in reply.body.decode()
            with pytest.raises(MpkcError, match=f"has {medium}"):
                server.engine.tokenizer.encode_chat(messages)
        server.will_say("Yes")
        empty = [{"role": "user", "content": "?", "images": [], "audio": None}]
        assert server.request("POST", "/v1/chat/completions", {"messages": empty}).status == 200


@pytest.mark.parametrize(("fields", "medium"), MEDIA)
def test_media_are_refused_by_name_in_a_file_of_prompts(tmp_path, fields, medium):
    (path := tmp_path / "prompts.jsonl").write_text(json.dumps({"prompt": "?", **fields}))
    with pytest.raises(MpkcError, match=f"prompt 1, has {medium}"):
        read_prompts(path)
