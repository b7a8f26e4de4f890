"""Builds repeat to the byte, the cache hits only when it may, and `--print-key` covers the whole artifact."""

import os
import re
import shutil
import signal

import pytest

from mpkc.codegen import nvrtc
from mpkc.frontend import lower_model
from mpkc.pipeline import compiler
from mpkc.pipeline.cache import default_cache_dir
from mpkc.pipeline.staging import staging_folder
from mpkc.targets import target
from tests.support.fake_hub import FakeHub
from tests.support.sharing import compile_once
from tests.support.toys import toy_config
from tests.support.user import (
    ROOT,
    SMALL,
    build,
    contents,
    cut,
    edit_json,
    finish,
    read_json,
    start_python,
    succeeds,
    toy,
    toy_artifact,
)

HIT = "from the cache"
QUICK_MPKC = """
import os, zipfile
from mpkc.cli import main
from mpkc.pipeline import cache, compiler
compiler.compile_graph = lambda graph, target, _: cache.compile_cached(graph, target, cache.default_cache_dir())
{}
main()
"""
"""Its compiler takes the kernel from the session's cache."""


@pytest.fixture
def model(tmp_path):
    """A toy whose kernel is in the cache."""
    toy_artifact(tmp_path)
    return tmp_path / "model"


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """Empties the cache, and records the calls of a compiler that gives the toy's kernel at once."""
    graph = lower_model(toy_config("llama")).graph
    compiled, calls = compile_once(graph, target.load_target("h100").with_sms(3), default_cache_dir()), []
    monkeypatch.setattr(compiler, "compile_graph", lambda *arguments: calls.append(arguments) or compiled)
    monkeypatch.setenv("MPKC_CACHE_DIR", str(tmp_path / "own cache"))
    return calls


@pytest.fixture
def hits(compiles, model):
    def hits(**options):
        compiles.clear()
        build(model, model.with_name("out"), config_only=True, **options)
        return not compiles

    assert hits()
    return hits


def key(model, *flags):
    printed = succeeds("build", model, "--print-key", *SMALL, *flags).out
    assert re.fullmatch(r"[0-9a-f]{64}\n", printed)
    return printed.strip()


def copy_of_mpkc(folder):
    for name in ("mpkc", "runtime_loader", "configs"):
        shutil.copytree(ROOT / name, folder / name)
    return folder


@pytest.mark.slow
def test_the_same_inputs_give_the_same_bytes_from_any_folder(model, tmp_path):
    elsewhere = copy_of_mpkc(tmp_path / "else where")
    toy(elsewhere / "model")
    arguments = "-m", "mpkc", "build", "model", "-o", "out", "--no-cache", "--bundle-weights", *SMALL
    variables = {"PYTHONHASHSEED": "7", "LC_ALL": "C", "TZ": "Asia/Tokyo"}
    assert finish(start_python(*arguments, cwd=elsewhere, package_root=elsewhere, env=variables)).status == 0
    assert contents(elsewhere / "out") == contents(build(model, tmp_path / "out", bundle_weights=True))


def test_a_hit_imports_nothing_slow(model, tmp_path):
    outcome = finish(start_python("-X", "importtime", "-m", "mpkc", "build", model, "-o", tmp_path / "out", *SMALL))
    assert outcome.status == 0 and HIT in outcome.err
    assert not re.findall(r"\| +(mpkc\.passes|mpkc\.codegen\.source|ml_dtypes|torch|transformers|cupy)\b", outcome.err)


@pytest.mark.parametrize(
    "change",
    [
        {"model_type": "qwen2"},
        {"vocab_size": 302},
        {"hidden_size": 128},
        {"intermediate_size": 161},
        {"num_hidden_layers": 3},
        {"num_attention_heads": 2},
        {"num_key_value_heads": 1},
        {"head_dim": 32},
        {"hidden_act": "gelu"},
        {"rms_norm_eps": 1.00001e-6},
        {"rope_theta": 10001},
        {"rope_scaling": {"type": "linear", "factor": 2}},
        {"attention_bias": True},
        {"mlp_bias": True},
        {"tie_word_embeddings": True},
    ],
    ids=str,
)
def test_other_arithmetic_misses(hits, model, change):
    edit_json(model / "config.json", **change)
    assert not hits()


def test_what_leaves_the_kernel_the_same_hits(hits, model):
    edit_json(model / "config.json", dtype="float16", rope_parameters={"rope_theta": 10000}, my_note="hello")
    assert hits(max_seq_len=32)


def test_another_option_misses(hits):
    assert [hits(sms=4), hits(target="h200"), hits(max_batch=4), hits(no_cache=True)] == [False] * 4


def test_another_nvrtc_misses(hits, monkeypatch):
    monkeypatch.setattr(nvrtc, "identity", lambda: "12.9.1")
    assert not hits()


def test_an_edited_target_file_misses(hits, tmp_path, monkeypatch):
    monkeypatch.setattr(target, "CONFIGS", shutil.copytree(target.CONFIGS, tmp_path / "configs"))
    assert hits()
    file = target.CONFIGS / "targets" / "h100.toml"
    file.write_text(file.read_text().replace("copies_in_flight = [4", "copies_in_flight = [3"))
    assert not hits()


@pytest.mark.parametrize("file", ["passes/tiling.py", "kernels/matmul/matmul.cuh", "codegen/kernel.cu.j2"])
def test_an_edited_compiler_misses(hits, tmp_path, monkeypatch, file):
    package = copy_of_mpkc(tmp_path / "copy") / "mpkc"
    monkeypatch.setattr("mpkc.pipeline.cache.__file__", str(package / "pipeline" / "cache.py"))
    assert hits()
    with (package / file).open("a") as source:
        source.write("\n")
    assert not hits()


def test_the_folder_is_the_flag_then_the_variable_then_the_users_cache(tmp_path, monkeypatch, compiles):
    def entries_after(*flags):
        succeeds("build", toy(tmp_path / "model"), "-o", tmp_path / "out", *SMALL, *flags)
        return {entry.parent.relative_to(tmp_path).as_posix() for entry in tmp_path.rglob("*.zip")}

    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    monkeypatch.setenv("MPKC_CACHE_DIR", "~/variable")
    assert entries_after("--no-cache") == set()
    assert entries_after("--cache-dir", tmp_path / "flag") == {"flag"}
    assert entries_after() == {"flag", "variable"}
    monkeypatch.delenv("MPKC_CACHE_DIR")
    assert entries_after() == {"flag", "variable", "xdg/mpkc"}
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert entries_after() == {"flag", "variable", "xdg/mpkc", ".cache/mpkc"}


def test_a_damaged_or_unwritable_cache_only_costs_time(tmp_path, compiles):
    def flip(path):
        data = bytearray(path.read_bytes())
        data[len(data) // 4] ^= 1
        path.write_bytes(data)

    cache = tmp_path / "cache"
    expected = contents(toy_artifact(tmp_path, cache_dir=cache))
    (entry,) = cache.iterdir()
    for damage in (cut, flip, lambda path: path.write_bytes(b""), lambda path: None):
        damage(entry)
        assert contents(toy_artifact(tmp_path, cache_dir=cache)) == expected
    assert len(compiles) == 4

    outcome = succeeds("build", tmp_path / "model", "-o", tmp_path / "out", "--cache-dir", entry / "below", *SMALL)
    assert "not cached" in outcome.err and contents(tmp_path / "out") == expected


def test_parallel_builds_after_a_killed_one_share_a_cache_and_an_output(model, tmp_path):
    cache, out = tmp_path / "cache", tmp_path / "shared"
    arguments = "build", model, "-o", out, "--cache-dir", cache, *SMALL
    kill = f"zipfile.ZipFile._write_end_record = lambda archive: os.kill(os.getpid(), {signal.SIGKILL})"
    assert finish(start_python("-c", QUICK_MPKC.format(kill), *arguments)).status == -signal.SIGKILL
    (leftover,) = cache.iterdir()
    os.utime(leftover, (0, 0))

    processes = [start_python("-c", QUICK_MPKC.format(""), *arguments) for _ in range(2)]
    assert [finish(process).status for process in processes] == [0, 0]
    assert contents(out) == contents(tmp_path / "out")
    assert [path.suffix for path in cache.iterdir()] == [".zip"]
    assert HIT in succeeds(*arguments).err


def test_a_slow_build_keeps_its_staging_folder(tmp_path):
    with staging_folder(tmp_path) as slow:
        os.utime(slow, (0, 0))
        with staging_folder(tmp_path):
            assert slow.is_dir()


def test_the_key_is_the_manifests_and_printing_it_builds_nothing(model, tmp_path):
    assert key(model, "-o", tmp_path / "new") == read_json(tmp_path / "out" / "manifest.json")["key"]
    assert not (tmp_path / "new").exists()


def test_the_key_covers_options_and_small_files(model):
    options = (), ("--sms", 4), ("--max-seq-len", 32), ("--max-batch", 4), ("--bundle-weights",)
    keys = [key(model, *flags) for flags in options]
    for file in ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"):
        edit_json(model / file, my_note="hello")
        keys.append(key(model))
    (model / "chat_template.jinja").write_text("{{ messages[0].content }}")
    keys.append(key(model))
    assert len(set(keys)) == len(keys)


def test_two_fine_tunes_in_folders_share_a_kernel_but_no_key(compiles, model, tmp_path):
    tuned = toy(tmp_path / "tuned" / "model", seed=1)
    assert HIT in succeeds("build", tuned, "-o", tmp_path / "tuned" / "out", *SMALL).err
    assert key(model) != key(tuned)
    assert key(model, "--bundle-weights") != key(tuned, "--bundle-weights")
    assert key(model, "--bundle-weights") == key(toy(tuned), "--bundle-weights")


@pytest.mark.parametrize("flags", [(), ("--bundle-weights",)], ids=str)
def test_two_fine_tunes_on_the_hub_differ_in_key_without_a_download(tmp_path, monkeypatch, flags):
    with FakeHub(tmp_path / "hf") as hub:
        hub.activate(monkeypatch)
        commit = hub.add("org/toy", toy(tmp_path / "first"))
        first = key("org/toy", *flags)
        hub.add("org/toy", toy(tmp_path / "second", seed=1))
        assert key("org/toy", *flags) != first == key("org/toy", "--revision", commit, *flags)
        assert hub.furthest_byte("model.safetensors") < 4096
