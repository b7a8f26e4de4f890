"""What a build reads, what it refuses, and how it treats the output folder."""

import errno
import json
import os
import shutil
import signal

import pytest

import mpkc
from mpkc.pipeline import output
from mpkc.targets.target import presets
from tests.support.fake_hub import FakeHub
from tests.support.user import (
    SMALL,
    answer,
    assert_refused,
    build,
    cli,
    contents,
    cut,
    edit_json,
    edit_tensors,
    finish,
    read_json,
    run,
    start_python,
    succeeds,
    toy,
    toy_artifact,
)

WEIGHTS = "model.safetensors"
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
BAD_MODELS = {
    "There is no folder": shutil.rmtree,
    "no config.json": lambda model: (model / "config.json").unlink(),
    "not valid JSON": lambda model: cut(model / "config.json"),
    "mamba": lambda model: edit_json(model / "config.json", model_type="mamba"),
    "1024": lambda model: edit_json(model / "config.json", num_hidden_layers=10**6),
    "quantization_config": lambda model: edit_json(model / "config.json", quantization_config={"bits": 4}),
    "down_proj.weight' has shape [96, 160]": lambda model: edit_json(model / "config.json", intermediate_size=128),
    "'lm_head.weight'": lambda model: edit_tensors(model, lambda tensors: tensors.pop("lm_head.weight")),
    "cut short": lambda model: cut(model / WEIGHTS),
    "git lfs pull": lambda model: (model / WEIGHTS).write_text(LFS_POINTER),
    "pickled": lambda model: (model / WEIGHTS).rename(model / "pytorch_model.bin"),
    "GGUF": lambda model: (model / WEIGHTS).rename(model / "model.gguf"),
    "LoRA": lambda model: (model / WEIGHTS).rename(model / "adapter_config.json"),
    "'tokenizer.json' in folder": lambda model: (model / "tokenizer.json").write_text(LFS_POINTER),
    "'tokenizer_config.json' in folder": lambda model: cut(model / "tokenizer_config.json"),
    "do_sample": lambda model: edit_json(model / "generation_config.json", do_sample="false"),
    "eos_token_id": lambda model: edit_json(model / "generation_config.json", eos_token_id="</s>"),
}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with FakeHub(tmp_path / "hf") as hub:
        hub.activate(monkeypatch)
        yield hub


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("phrase", BAD_MODELS)
def test_a_bad_model_is_named_and_leaves_the_output_as_it_was(tmp_path, phrase):
    out = toy_artifact(tmp_path)
    before = contents(out)
    BAD_MODELS[phrase](tmp_path / "model")
    for folder in (out, tmp_path / "new"):
        assert_refused(cli("build", tmp_path / "model", "-o", folder, *SMALL), 1, phrase)
    assert contents(out) == before
    assert set(names(tmp_path)) <= {"model", "out"}


def test_a_bundle_with_a_false_tie_is_refused_before_it_is_shipped(tmp_path):
    edit_json(toy(tmp_path / "model") / "config.json", tie_word_embeddings=True)
    outcome = cli("build", tmp_path / "model", "-o", tmp_path / "out", "--bundle-weights", *SMALL)
    assert_refused(outcome, 1, "different values", "tie_word_embeddings")


def test_a_model_too_large_for_the_target_is_refused(tmp_path):
    outcome = cli("build", "llama-3.1-70b", "--config-only", "-o", tmp_path / "out", "--target", "h100")
    assert_refused(outcome, 1, "141 GB", "85 GB")


@pytest.mark.parametrize(
    ("flags", "rows"), [((), 64), (("--max-batch", 1), 1), (("--max-batch", 3), 3), (("--max-batch", 256), 256)]
)
def test_max_batch_sets_the_rows_and_changes_no_answer(tmp_path, quick_builds, flags, rows):
    succeeds("build", toy(tmp_path / "model"), "-o", tmp_path / "out", *SMALL, *flags)
    with mpkc.load(tmp_path / "out", "cpu") as engine:
        assert engine.max_batch == rows
        alone = [list(engine.generate([token], 3)) for token in range(4)]
        with engine.exclusive(0):
            together = [engine.generate([token], 3) for token in range(4)]
        assert list(map(list, together)) == alone
    with pytest.raises(mpkc.UsageError, match="max_batch"):
        mpkc.load(tmp_path / "out", "cpu", max_batch=rows + 1)


@pytest.mark.parametrize("rows", [0, 257])
def test_a_batch_that_no_kernel_takes_is_refused(tmp_path, rows):
    outcome = cli("build", toy(tmp_path / "model"), "-o", tmp_path / "out", "--max-batch", rows, *SMALL)
    assert_refused(outcome, 2, "--max-batch", "1 to 256")


@pytest.mark.parametrize("files", [{"notes.txt": "mine"}, {"manifest.json": '{"name": "a web app", "files": {}}'}])
def test_a_folder_that_is_no_artifact_is_left_alone(tmp_path, files):
    (out := tmp_path / "out").mkdir()
    for name, text in files.items():
        (out / name).write_text(text)
    before = contents(out)
    assert_refused(cli("build", toy(tmp_path / "model"), "-o", out, *SMALL), 1, "not an artifact")
    assert contents(out) == before


def test_nothing_of_the_users_is_ever_replaced(tmp_path, monkeypatch):
    out, model = toy_artifact(tmp_path), tmp_path / "model"
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    assert_refused(cli("build", out, "--config-only", "-o", out, *SMALL), 1, "delete the model")
    (out / "ir" / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    places = {out: "ir/notes.txt", model: "not an artifact", model / WEIGHTS: "is a file", ".": "current folder"}
    for place, phrase in (places | {model / WEIGHTS / "out": "Cannot write"}).items():
        assert_refused(cli("build", model, "-o", place, *SMALL), 1, phrase)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_rebuild_replaces_every_file(tmp_path, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(output, "_RENAME_EXCHANGE", -1)
    out = toy_artifact(tmp_path, bundle_weights=True)
    (tmp_path / "link").symlink_to(out)
    build(tmp_path / "model", tmp_path / "link", max_seq_len=32)
    assert contents(out) == contents(build(tmp_path / "model", tmp_path / "new" / "deep", max_seq_len=32))
    assert names(tmp_path) == ["link", "model", "new", "out"] and (tmp_path / "link").is_symlink()


def test_a_full_disk_leaves_the_output_as_it_was(tmp_path, monkeypatch):
    def fail(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    out = toy_artifact(tmp_path)
    before = contents(out)
    monkeypatch.setattr(shutil, "copyfile", fail)
    assert_refused(cli("build", tmp_path / "model", "-o", out, "--bundle-weights", *SMALL), 1, "No space left")
    assert contents(out) == before and names(tmp_path) == ["model", "out"]


@pytest.mark.parametrize(("moment", "positions"), [("output._swap_in", 64), ("staging.shutil.rmtree", 32)])
def test_a_killed_build_leaves_a_whole_artifact_and_the_next_clears_up(tmp_path, moment, positions):
    out = toy_artifact(tmp_path)
    script = f"""
import os
from mpkc.cli import main
from mpkc.pipeline import output, staging
{moment} = lambda *arguments, **options: os.kill(os.getpid(), {signal.SIGKILL})
main()
"""
    killed = start_python("-c", script, "build", tmp_path / "model", "-o", out, "--max-seq-len", 32, *SMALL)
    assert finish(killed).status == -signal.SIGKILL
    assert f"{positions} positions" in succeeds("inspect", out).out

    (leftover,) = tmp_path.glob(".*")
    os.utime(leftover, (0, 0))
    build(tmp_path / "model", out)
    assert names(tmp_path) == ["model", "out"]


@pytest.mark.parametrize("name", ["模型 é", "a\"b'c\n#error $(x) {}", "not UTF-8 \udcff"], ids=ascii)
def test_any_name_works_and_stays_out_of_the_kernel(tmp_path, name):
    plain, odd = toy_artifact(tmp_path), tmp_path / name
    edit_tensors(tmp_path / "model", lambda tensors: tensors.update({'"\n*/': tensors["model.norm.weight"]}))
    out = build(shutil.copytree(tmp_path / "model", odd / name), odd / f"{name} out")
    assert answer(out) == answer(plain)
    assert (out / "ir/kernel.cu").read_bytes() == (plain / "ir/kernel.cu").read_bytes()
    assert repr(name) in succeeds("inspect", out).out
    assert "matches" in succeeds("verify", out, "--device", "cpu", "--tokens", 16).out


def test_a_preset_runs_only_on_weights_that_are_given(tmp_path, monkeypatch):
    model = toy(tmp_path / "model")
    monkeypatch.setattr("mpkc.pipeline.job.presets", lambda: {"qwen3-8b": model / "config.json"})
    monkeypatch.chdir(tmp_path)
    for _ in range(2):  # The second build finds a folder with the preset's name.
        succeeds("build", "qwen3-8b", "--config-only", "-o", "qwen3-8b", *SMALL)
    assert_refused(run("qwen3-8b"), 1, "Tried:", "names no checkpoint", "--weights random")
    assert answer("qwen3-8b", "--weights", model) == answer(build(model, "out"))
    noise = answer("qwen3-8b", "--weights", "random")
    assert noise["text"] == "".join(f"<{token}>" for token in noise["token_ids"])
    assert "not compared" in succeeds("verify", "qwen3-8b").out


def test_a_model_without_a_tokenizer_builds_with_a_notice(tmp_path):
    built = succeeds("build", toy(tmp_path / "model", tokenizer=False), "-o", tmp_path / "out", *SMALL)
    assert "no tokenizer.json" in built.err
    assert_refused(run(tmp_path / "out"), 1, "no tokenizer.json", "--weights")


def test_a_hub_build_reads_only_headers_and_a_run_only_indexed_files(hub, tmp_path):
    model = toy(tmp_path / "model", shards=2)
    (model / "consolidated.safetensors").write_bytes(b"stray")
    hub.add("org/toy", model)
    out = build("org/toy", tmp_path / "out")
    for shard in model.glob("model-*"):
        assert hub.furthest_byte(shard.name) == 8 + int.from_bytes(shard.read_bytes()[:8], "little")
    assert answer(out) == answer(out, "--weights", model)
    assert "matches" in succeeds("verify", out, "--device", "cpu", "--tokens", 16).out
    assert not [request for request in hub.requests if request.file == "consolidated.safetensors"]


def test_config_only_does_not_look_at_the_weights(hub, tmp_path):
    hub.add("org/toy", toy(tmp_path / "model"))
    build("org/toy", tmp_path / "out", config_only=True)
    assert WEIGHTS not in {request.file for request in hub.requests}


def test_the_revision_is_pinned(hub, tmp_path, monkeypatch):
    first, second = toy(tmp_path / "first"), toy(tmp_path / "org" / "toy", seed=1)
    commit = hub.add("org/toy", first)
    out = build("org/toy", tmp_path / "out")
    hub.add("org/toy", second)
    assert read_json(out / "manifest.json")["source"] == {"kind": "hub", "location": "org/toy", "revision": commit}
    assert contents(build("org/toy", tmp_path / "again", revision=commit)) == contents(out)
    monkeypatch.chdir(tmp_path)  # Here, a folder has the Hub id's name.
    assert answer(out) == answer(out, "--weights", first) != answer(out, "--weights", second)


def test_a_hub_model_builds_and_runs_from_its_cache_with_no_network(hub, tmp_path):
    hub.add("org/toy", toy(tmp_path / "model"))
    out = build("org/toy", tmp_path / "out")
    expected = answer(out)
    hub.stop()
    assert answer(out) == expected
    assert contents(build("org/toy", tmp_path / "again")) == contents(out)


def test_a_bundle_is_real_files_that_need_no_hub(hub, tmp_path):
    hub.add("org/toy", toy(tmp_path / "model", shards=2))
    moved = build("org/toy", tmp_path / "out", bundle_weights=True).rename(tmp_path / "moved")
    assert all(not path.is_symlink() and (path.is_dir() or path.stat().st_nlink == 1) for path in moved.rglob("*"))
    assert contents(moved / "weights") == contents(tmp_path / "model")
    assert {*read_json(moved / "manifest.json")["files"], "manifest.json"} == contents(moved).keys()
    shutil.rmtree(hub.home)
    hub.requests.clear()
    assert answer(moved) == answer(moved, "--weights", tmp_path / "model")
    assert not hub.requests


def test_what_the_hub_refuses_is_explained(hub, tmp_path):
    def attempt(*arguments):
        return cli("build", *arguments, "-o", tmp_path / "out", *SMALL)

    hub.add("org/gated", toy(tmp_path / "model"), gated=True)
    assert_refused(attempt("org/gated"), 1, "gated", "HF_TOKEN")
    assert_refused(attempt("org/misspelt"), 1, "spelling")
    assert_refused(attempt("org/gated", "--revision", "v2"), 1, "no revision 'v2'")
    assert_refused(attempt("qwen3-8", "--config-only"), 1, *presets())
    hub.stop()
    assert_refused(attempt("org/other"), 1, "can't be reached")
    assert not (tmp_path / "out").exists()


@pytest.mark.hub
def test_the_main_job(tmp_path):
    succeeds("build", "HuggingFaceTB/SmolLM2-135M-Instruct", "-o", tmp_path / "out", "--target", "h100")
    outcome = run(tmp_path / "out", "--json", "--max-new-tokens", 6, prompt="What is the capital of France?")
    assert json.loads(outcome.out)["text"] == "The capital of France is Paris"
