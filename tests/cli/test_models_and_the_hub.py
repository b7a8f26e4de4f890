"""Commands that are given a model or a Hub id, `mpkc push`, and `mpkc cache`. The Hub is a mock on loopback."""

import json
import shutil
import zipfile

import pytest

import mpkc
import runtime_loader
from mpkc.pipeline.cache import default_cache_dir
from mpkc.pipeline.job import BuildJob
from runtime_loader.artifact.folder import open_artifact
from tests.support.fake_hub import FakeHub
from tests.support.user import answer, assert_refused, build, cli, contents, run, succeeds, toy, toy_artifact


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return toy_artifact(tmp_path_factory.mktemp("pushed"), bundle_weights=True)


@pytest.fixture(scope="module")
def expected(out):
    return answer(out)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with FakeHub(tmp_path / "hf") as hub:
        hub.activate(monkeypatch)
        monkeypatch.setenv("HF_TOKEN", hub.TOKEN)
        yield hub


@pytest.fixture
def cache(out, tmp_path, monkeypatch):
    """A cache with only the toy's kernel. The GPU here has the toy's 3 SMs, so nothing is compiled."""
    from mpkc.pipeline.job import choose_targets, kernel_key

    monkeypatch.setattr("mpkc.pipeline.job.choose_targets", lambda name, sms, *rest: choose_targets("h100", 3, *rest))
    job, folder = BuildJob(out.with_name("model"), mpkc.pipeline.job.Options()), tmp_path / "cache"
    folder.mkdir()
    shutil.copy(default_cache_dir() / f"{kernel_key(job._model.graph, job._targets[0])}.zip", folder)
    monkeypatch.setenv("MPKC_CACHE_DIR", str(folder))
    return folder


def test_a_checkpoint_is_built_into_the_cache_once(out, expected, cache):
    model, flags = out.with_name("model"), ("--json", "--max-new-tokens", 6)
    first, second = run(model, *flags), run(model, *flags)
    assert json.loads(first.out) == json.loads(second.out) == expected
    assert "Artifact: building" in first.err and "Artifact: from the cache" in second.err
    (built,) = (cache / "artifacts").iterdir()
    for damaged in ("kernel.cubin", "manifest.json"):
        (built / damaged).write_bytes(b"?")
        with mpkc.load(model, "cpu") as engine:
            assert engine.artifact.folder == built


def test_a_hub_model_answers_and_then_needs_no_network(out, expected, cache, hub):
    hub.add("org/toy", out.with_name("model"))
    with mpkc.load("org/toy", "cpu") as engine:
        reply = engine.chat([{"role": "user", "content": "hello"}], max_new_tokens=6)
    assert (reply.text, reply.token_ids) == (expected["text"], expected["token_ids"])
    hub.stop()
    assert answer("org/toy") == expected
    assert_refused(cli("inspect", "org/toy"), 1, "is not an artifact")


def test_only_a_name_with_an_owner_asks_the_hub(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("out", "./org/out", "out/"):
        assert_refused(run(name), 1, "is not an artifact")
    assert_refused(run("gpt2"), 1, "OWNER/NAME")
    assert not hub.requests
    assert_refused(run("org/out"), 1, "neither a folder nor a model on the Hub")


def test_a_pushed_artifact_loads_by_its_id(out, expected, hub, monkeypatch):
    assert succeeds("push", out, "org/built").out == f"{hub.endpoint}/org/built\n"
    assert hub.latest_files("org/built") == contents(out) | {".gitattributes": b""} and hub.repos["org/built"].private
    monkeypatch.setattr(BuildJob, "__init__", None)
    assert answer("org/built") == expected
    hub.stop()
    monkeypatch.setattr("runtime_loader.loading.load_on_gpu", lambda artifact, *rest, **keywords: artifact)
    assert runtime_loader.load("org/built").manifest == open_artifact(out).manifest


def test_a_second_push_replaces_the_artifact_and_nothing_else(out, hub, tmp_path):
    succeeds("push", out, "built")
    hub.commit("me/built", hub.latest_files("me/built") | {"README.md": b"Mine"})
    open_artifact("me/built")
    unbundled = build(out.with_name("model"), tmp_path / "unbundled")
    (unbundled / "notes.txt").write_text("Secret")
    assert "weights are not uploaded" in succeeds("push", unbundled, "me/built").err
    (unbundled / "notes.txt").unlink()
    assert hub.latest_files("me/built") == contents(unbundled) | {".gitattributes": b"", "README.md": b"Mine"}
    assert not open_artifact("me/built").manifest.bundles_weights


def test_a_push_that_fails_changes_nothing(out, hub, tmp_path, monkeypatch):
    commit = hub.add("org/toy", out.with_name("model"))
    assert_refused(cli("push", out, "org/toy"), 1, "'config.json'", "new repository")
    assert_refused(cli("push", out, "a/b/c"), 2, "not a Hub id")
    assert_refused(cli("push", toy(tmp_path / "model"), "org/new"), 1, "is not an artifact")
    monkeypatch.delenv("HF_TOKEN")
    assert_refused(cli("push", out, "org/new"), 1, "HTTP 401", "hf auth login")
    assert list(hub.repos) == ["org/toy"] and hub.repos["org/toy"].commits["main"] == commit


@pytest.mark.parametrize(("change", "phrase"), [("cut", "bytes"), ("drop", "is missing"), ("escape", "not a path")])
def test_a_damaged_repository_is_refused(out, hub, change, phrase):
    hub.add("org/built", out)
    files = hub.latest_files("org/built")
    if change == "escape":
        files["manifest.json"] = files["manifest.json"].replace(b'"program.json"', b'"../program.json"')
    elif change == "cut":
        files["program.json"] = files["program.json"][:-1]
    else:
        del files["program.json"]
    assert_refused(run("org/built"), 1, "program.json", phrase)


def test_the_cache_is_listed_and_only_its_own_files_are_cleared(out, cache):
    mpkc.api.locate_artifact(out.with_name("model"), None, None, None)
    (built,) = (cache / "artifacts").iterdir()
    shutil.copytree(out, cache / "artifacts" / "mine")
    (cache / "artifacts" / ("1" * 64)).symlink_to(cache / "artifacts" / "mine")
    zipfile.ZipFile(cache / f"{'0' * 64}.zip", "w").close()
    (built / "notes.txt").write_text("Mine")
    foreign = {name: data for name, data in contents(cache).items() if "mine" in name or "0" * 64 in name}

    kernel, artifact = succeeds("cache", "list").out.splitlines()
    assert kernel.startswith("kernel") and kernel.endswith("h100")
    assert artifact.startswith(f"artifact  {built.name[:12]}") and artifact.endswith("h100  'model'")
    assert "Removed 2 entries" in succeeds("cache", "clear").err
    assert contents(cache) == foreign | {f"artifacts/{built.name}/notes.txt": b"Mine"}
    assert succeeds("cache", "list").out == succeeds("cache", "clear", "--cache-dir", cache / "absent").out == ""
