import json
import logging
import os
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from runtime_loader.checkpoint import Source, TensorInfo, open_checkpoint
from runtime_loader.errors import MpkcError, UsageError
from runtime_loader.support.files import checked_relative_path, parse_json
from tests.support.fake_hub import FakeHub
from tests.support.user import ROOT

CONFIG = {"model_type": "llama", "note": "é"}
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
TENSORS = {
    "a": np.arange(24).reshape(4, 6).astype(ml_dtypes.bfloat16),
    "b": np.arange(5, dtype=np.float16),
    "c": np.arange(6, dtype=np.float32).reshape(2, 3),
}
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:abc\nsize 100\n"


def safetensors_bytes(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(dtype="F32", shape=(1,), offsets=(0, 4)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def write_index(folder, **weight_map):
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))


def assert_has_the_tensors(checkpoint):
    assert checkpoint.tensor_infos().keys() == TENSORS.keys()
    for name, expected in TENSORS.items():
        np.testing.assert_array_equal(checkpoint.tensor(name), expected, strict=True)


def run_python(code, environment):
    done = subprocess.run([sys.executable, "-c", code], env=environment, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "my модель 模型"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return folder


@pytest.fixture
def sharded(folder):
    save_file({name: TENSORS[name] for name in "ab"}, folder / FIRST)
    save_file({"c": TENSORS["c"]}, folder / SECOND)
    (folder / "consolidated.safetensors").write_bytes(b"never read")
    write_index(folder, a=FIRST, b=FIRST, c=SECOND)
    return folder


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with FakeHub(tmp_path / "hf_home") as hub:
        hub.activate(monkeypatch)
        yield hub


@pytest.fixture(params=["folder", "hub"])
def open_anywhere(request):
    def open_folder(folder):
        if request.param == "folder":
            return open_checkpoint(folder)
        request.getfixturevalue("hub").add("org/toy", folder)
        return open_checkpoint("org/toy")

    return open_folder


class TestNames:
    def test_a_folder_beats_a_hub_id_and_is_recorded_absolutely(self, tmp_path, monkeypatch, hub):
        (tmp_path / "org/toy").mkdir(parents=True)
        monkeypatch.chdir(tmp_path)
        assert open_checkpoint("org/toy").source == Source(kind="folder", location=str(tmp_path / "org/toy"))
        assert not hub.requests

    @pytest.mark.parametrize(
        "name", ["./x", "/no/such", "~/no such", "~nobody7/x", "a/b/c", "x/", "a\\b", "a\nb", Path("x")]
    )
    def test_an_absent_path_is_not_sent_to_the_hub(self, name, hub):
        with pytest.raises(MpkcError, match="no folder") as caught:
            open_checkpoint(name)
        assert "\n" not in str(caught.value)
        assert not hub.requests

    def test_a_file_is_refused(self, folder):
        with pytest.raises(MpkcError, match="is a file"):
            open_checkpoint(folder / "config.json")

    def test_wrong_calls(self, folder, hub):
        for arguments in [(folder, "main"), ("",), ("org/toy", "../x"), ("org/toy", "")]:
            with pytest.raises(UsageError):
                open_checkpoint(*arguments)

    @pytest.mark.parametrize("name", ["", ".", "/x", "../x", "a/../../x", "a\\b", "C:x", "a\0", "\ud800"])
    def test_paths_that_leave_their_folder(self, name):
        with pytest.raises(MpkcError, match="The manifest names"):
            checked_relative_path(name, "The manifest")

    @pytest.mark.parametrize("name", ["x", "a/b c/é..bin"])
    def test_paths_that_stay_inside(self, name):
        assert checked_relative_path(name, "The manifest") == name


class TestConfig:
    @pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
    def test_encodings_and_crlf(self, encoding):
        text = json.dumps(CONFIG, indent=1, ensure_ascii=False).replace("\n", "\r\n")
        assert parse_json(text.encode(encoding), "config.json") == CONFIG

    @pytest.mark.parametrize(
        ("data", "message"),
        [
            (b"", "not valid JSON"),
            (b'{"a": "\xff"}', "not valid JSON"),
            (b"[" * 100_000, "nests deeper"),
            (b"[]", "JSON object"),
            (LFS_POINTER, "git lfs pull"),
            (b" " * (2**24 + 1), "the limit is"),
        ],
        ids=["empty", "not-utf8", "deep", "list", "lfs", "huge"],
    )
    def test_bad_config(self, folder, data, message):
        (folder / "config.json").write_bytes(data)
        with pytest.raises(MpkcError, match=f"config.json.*{message}"):
            open_checkpoint(folder).config()

    @pytest.mark.parametrize(
        ("name", "message"), [("README.md", "no config.json"), ("adapter_config.json", "LoRA"), ("m.gguf", "GGUF")]
    )
    def test_no_config(self, folder, open_anywhere, name, message):
        (folder / "config.json").rename(folder / name)
        with pytest.raises(MpkcError, match=message):
            open_anywhere(folder).config()

    def test_small_files(self, folder, open_anywhere):
        checkpoint = open_anywhere(folder)
        assert checkpoint.config() == json.loads(checkpoint.read_bytes("config.json")) == CONFIG
        assert checkpoint.read_bytes("tokenizer.json") is None

    def test_a_subfolder(self, folder, open_anywhere):
        for name in ("more/b.jinja", "more/a.jinja", "more/deeper/c.jinja", "more_still/d.jinja"):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(name)
        checkpoint = open_anywhere(folder)
        assert checkpoint.list_folder("more") == ["more/a.jinja", "more/b.jinja"]
        assert checkpoint.read_bytes("more/a.jinja") == b"more/a.jinja"
        assert checkpoint.list_folder("none") == checkpoint.list_folder("config.json") == []


class TestWeights:
    def test_a_single_file_beats_a_stale_index(self, folder, open_anywhere):
        save_file(TENSORS, folder / SINGLE, metadata={"format": "pt"})
        write_index(folder, a=FIRST)
        checkpoint = open_anywhere(folder)
        assert checkpoint.tensor_infos()["a"] == TensorInfo("BF16", (4, 6), SINGLE)
        assert list(checkpoint.weight_files()) == [SINGLE]
        assert_has_the_tensors(checkpoint)

    def test_only_indexed_shards_count(self, sharded, open_anywhere):
        checkpoint = open_anywhere(sharded)
        files = {name: path.read_bytes() for name, path in checkpoint.weight_files().items()}
        assert files == {name: (sharded / name).read_bytes() for name in (INDEX, FIRST, SECOND)}
        assert_has_the_tensors(checkpoint)

    def test_tensors_are_read_only_views_that_outlive_close(self, sharded):
        with open_checkpoint(sharded) as checkpoint:
            tensor = checkpoint.tensor("a")
            assert np.shares_memory(tensor, checkpoint.tensor("a"))
        assert not tensor.flags.writeable
        np.testing.assert_array_equal(tensor, TENSORS["a"])

    def test_unaligned_scalar_and_empty_tensors(self, folder):
        header = {"byte": entry("I8", [1], [0, 1]), "x": entry("F32", [], [1, 5]), "none": entry("F16", [0, 3], [5, 5])}
        text = json.dumps(header).encode().ljust(256)
        (folder / SINGLE).write_bytes(safetensors_bytes(text, b"\0" + np.float32(1.5).tobytes()))
        checkpoint = open_checkpoint(folder)
        assert checkpoint.tensor("x") == 1.5
        assert not checkpoint.tensor("x").flags.aligned
        assert checkpoint.tensor("none").shape == (0, 3)
        with pytest.raises(MpkcError, match=r"'byte'.*'I8'"):
            checkpoint.tensor("byte")
        with pytest.raises(MpkcError, match="no tensor 'y'"):
            checkpoint.tensor("y")

    @pytest.mark.parametrize(
        ("damage", "message"),
        [
            (lambda data: None, "is missing"),
            (lambda data: b"", "is cut short"),
            (lambda data: data[:30], "is cut short"),
            (lambda data: data[:-1], "is cut short"),
            (lambda data: LFS_POINTER, "is a Git LFS pointer"),
            (lambda data: b"<!DOCTYPE html>", "is not a safetensors file"),
        ],
    )
    def test_a_damaged_shard_is_named(self, sharded, open_anywhere, damage, message):
        data = damage((sharded / SECOND).read_bytes())
        (sharded / SECOND).unlink()
        if data is not None:
            (sharded / SECOND).write_bytes(data)
        with pytest.raises(MpkcError, match=f"{SECOND}.*{message}"):
            open_anywhere(sharded).tensor_infos()

    @pytest.mark.parametrize(
        "header",
        [
            b"{",
            [],
            {"x": 1},
            {"x": entry(dtype=1)},
            {"x": entry(shape=[-1, -1])},
            {"x": entry(shape=[True])},
            {"x": entry(shape=[2])},
            {"x": entry(offsets=[-4, 0])},
            {"x": entry(offsets=[4])},
            {"x": entry(), "y": entry()},
            {'"hostile"\nname': 1},
        ],
    )
    def test_malformed_headers(self, folder, header):
        (folder / SINGLE).write_bytes(safetensors_bytes(header, bytes(8)))
        with pytest.raises(MpkcError, match=f"header of '{SINGLE}'") as caught:
            open_checkpoint(folder).tensor_infos()
        assert "\n" not in str(caught.value)

    @pytest.mark.parametrize(
        ("weight_map", "message"),
        [
            ({"a": SECOND}, f"'a' in '{SECOND}'"),
            ({"a": "../x"}, "'../x'"),
            ({"a": 1}, "weight_map"),
            ({}, "weight_map"),
        ],
    )
    def test_bad_index(self, sharded, open_anywhere, weight_map, message):
        write_index(sharded, **weight_map)
        with pytest.raises(MpkcError, match=message):
            open_anywhere(sharded).weight_files()

    @pytest.mark.parametrize(
        ("name", "message"),
        [
            ("pytorch_model.bin", "Convert them"),
            ("q4.gguf", "GGUF"),
            ("adapter_config.json", "LoRA"),
            (FIRST, "Fetch the index"),
            ("README.md", "config_only=True"),
        ],
    )
    def test_other_formats(self, folder, open_anywhere, name, message):
        (folder / name).write_bytes(b"never read")
        with pytest.raises(MpkcError, match=message):
            open_anywhere(folder).tensor_infos()

    def test_a_broken_link_is_not_taken_for_an_absent_file(self, folder):
        (folder / "chat_template.jinja").symlink_to("../blobs/gone")
        with pytest.raises(MpkcError, match="broken symbolic link"):
            open_checkpoint(folder).read_bytes("chat_template.jinja")


class TestHub:
    def test_headers_are_read_without_a_byte_of_weights(self, hub, sharded):
        hub.add("org/toy", sharded)
        checkpoint = open_checkpoint("org/toy")
        checkpoint.tensor_infos()
        for shard in (FIRST, SECOND):
            assert hub.furthest_byte(shard) == 8 + int.from_bytes((sharded / shard).read_bytes()[:8], "little")
        checkpoint.weight_files()
        assert {request.file for request in hub.requests} == {None, "config.json", INDEX, FIRST, SECOND}

    def test_a_server_that_ignores_ranges(self, hub, sharded):
        hub.add("org/toy", sharded)
        hub.honours_ranges = False
        assert_has_the_tensors(open_checkpoint("org/toy"))

    def test_the_commit_is_pinned(self, hub, folder):
        commit = hub.add("org/toy", folder, revision="release/1")
        checkpoint = open_checkpoint("org/toy", "release/1")
        (folder / "config.json").write_text("{}")
        hub.add("org/toy", folder, revision="release/1")
        assert checkpoint.source == Source(kind="hub", location="org/toy", revision=commit)
        assert checkpoint.config() == open_checkpoint("org/toy", commit).config() == CONFIG
        assert open_checkpoint("org/toy", "release/1").config() == {}

    def test_a_cached_commit_needs_no_network(self, hub, sharded):
        commit = hub.add("org/toy", sharded)
        for revision in ("main", commit):
            hub.requests.clear()
            checkpoint = open_checkpoint("org/toy", revision)
            assert checkpoint.config() == CONFIG
            assert checkpoint.read_bytes("chat_template.jinja") is None
            assert_has_the_tensors(checkpoint)
        assert not hub.requests

    def test_the_caches_snapshot_opens_as_a_folder(self, hub, sharded):
        hub.add("org/toy", sharded)
        index = open_checkpoint("org/toy").weight_files()[INDEX]
        assert index.is_symlink()
        assert_has_the_tensors(open_checkpoint(index.parent))

    @pytest.mark.parametrize("outage", ["refused", "down", "offline"])
    def test_without_the_hub_the_cache_stands_in(self, hub, sharded, outage, monkeypatch, caplog):
        commit = hub.add("org/toy", sharded)
        open_checkpoint("org/toy").tensor("a")
        if outage == "refused":
            hub.stop()
        elif outage == "down":
            hub.status = 503
        else:
            monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        cause = {"refused": "can't be reached", "down": "HTTP 503", "offline": "HF_HUB_OFFLINE is set"}[outage]

        with caplog.at_level(logging.INFO, "mpkc"):
            checkpoint = open_checkpoint("org/toy")
        assert checkpoint.source.revision == commit
        assert "from the cache" in caplog.text
        assert FIRST.encode() in checkpoint.read_bytes(INDEX)
        for needs_the_hub in (checkpoint.tensor_infos, lambda: open_checkpoint("org/other")):
            with pytest.raises(MpkcError, match=cause):
                needs_the_hub()

    def test_each_refusal_has_its_own_message(self, hub, folder):
        hub.add("org/toy", folder)
        with pytest.raises(MpkcError, match="neither a folder nor a model"):
            open_checkpoint("org/tyo")
        with pytest.raises(MpkcError, match="no revision 'v9'"):
            open_checkpoint("org/toy", "v9")
        hub.status = 403
        with pytest.raises(MpkcError, match="HTTP 403"):
            open_checkpoint("org/toy")

    def test_a_gated_model_needs_a_token(self, hub, folder, monkeypatch):
        save_file(TENSORS, folder / SINGLE)
        checkpoint = open_checkpoint("org/toy", hub.add("org/toy", folder, gated=True))
        for read in (checkpoint.config, checkpoint.tensor_infos):
            with pytest.raises(MpkcError, match=r"gated.*HF_TOKEN"):
                read()
        monkeypatch.setenv("HF_TOKEN", hub.TOKEN)
        assert_has_the_tensors(checkpoint)

    def test_from_another_process(self, hub, sharded):
        commit = hub.add("org/toy", sharded)
        code = (
            "from runtime_loader.checkpoint import open_checkpoint\n"
            "checkpoint = open_checkpoint('org/toy')\n"
            "print(checkpoint.source.revision, len(checkpoint.weight_files()))"
        )
        assert run_python(code, hub.environment()) == f"{commit} 3"
        hub.requests.clear()
        assert run_python(code, hub.environment() | {"HF_HUB_OFFLINE": "1"}) == f"{commit} 3"
        assert not hub.requests

    @pytest.mark.hub
    def test_smollm2_headers_with_an_empty_cache(self, tmp_path):
        code = (
            "from runtime_loader.checkpoint import open_checkpoint\n"
            "print(open_checkpoint('HuggingFaceTB/SmolLM2-135M-Instruct').tensor_infos()['model.norm.weight'])"
        )
        printed = run_python(code, os.environ | {"HF_HUB_CACHE": str(tmp_path)})
        assert printed == str(TensorInfo("BF16", (576,), SINGLE))
        assert not list(tmp_path.rglob("*.safetensors"))


def test_importing_loads_no_heavy_library():
    code = (
        "import sys, runtime_loader.checkpoint, runtime_loader.text\n"
        "print({'huggingface_hub', 'tokenizers', 'jinja2', 'torch', 'transformers', 'mpkc'} & set(sys.modules))"
    )
    assert run_python(code, os.environ) == "set()"
