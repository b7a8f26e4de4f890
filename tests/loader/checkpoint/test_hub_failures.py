"""Whatever the Hub does, a build gives the whole artifact or an error, and a full cache is enough."""

import shutil
from collections import Counter

import huggingface_hub
import pytest

from runtime_loader.checkpoint import open_checkpoint
from runtime_loader.errors import MpkcError
from tests.support.fake_hub import FakeHub
from tests.support.user import SMALL, answer, assert_refused, build, cli, contents, run, succeeds, toy

pytestmark = pytest.mark.usefixtures("quick_builds")

MODEL, TEMPLATE = "org/toy", "chat_template.jinja"
MOST_TRIES, LONGEST_WAIT = 24, 60  # huggingface_hub tries a file six times, and mpkc starts it four times.


@pytest.fixture
def hub(tmp_path, monkeypatch):
    model = toy(tmp_path / "model")
    (model / TEMPLATE).write_text("{{ messages[0].content }}")
    with FakeHub(tmp_path / "hf") as hub:
        hub.activate(monkeypatch)
        hub.add(MODEL, model)
        yield hub


def attempt(out, *flags):
    return cli("build", MODEL, "-o", out, *SMALL, *flags)


def start_afresh(hub, out):
    for folder in (hub.home, out):
        shutil.rmtree(folder, ignore_errors=True)
    hub.requests.clear()
    hub.clock.waited = 0


def break_down(hub, outage, monkeypatch):
    if outage == "no network":
        hub.stop()
    elif outage == "offline":
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    else:
        hub.status = outage


def cache_all_but(tmp_path, *left_out):
    """As transformers fills the cache: file by file, with no list of the files."""
    for name in contents(tmp_path / "model").keys() - left_out:
        huggingface_hub.hf_hub_download(MODEL, name)


@pytest.mark.parametrize("fault", [503, "drop", "cut"])
def test_a_build_outlasts_one_failure_of_any_request(hub, tmp_path, fault):
    out = tmp_path / "out"
    expected = contents(build(MODEL, out, bundle_weights=True))
    assert TEMPLATE in expected
    for number in range(1, len(hub.requests) + 1):
        start_afresh(hub, out)
        hub.fault = lambda request, number=number: fault if len(hub.requests) == number else None
        assert contents(build(MODEL, out, bundle_weights=True)) == expected, hub.requests[number - 1]


@pytest.mark.parametrize("fault", [401, 403, 404, 429, 503, "drop"])
def test_a_request_that_keeps_failing_ends_the_build_with_no_artifact(hub, tmp_path, fault):
    out = tmp_path / "out"
    build(MODEL, out)
    for failing in dict.fromkeys((request.method, request.path) for request in hub.requests):
        start_afresh(hub, out)
        hub.fault = lambda request, failing=failing: fault if (request.method, request.path) == failing else None
        assert_refused(attempt(out), 1, MODEL)
        assert not out.exists()
        assert Counter((request.method, request.path) for request in hub.requests)[failing] <= MOST_TRIES
        assert hub.clock.waited <= LONGEST_WAIT


@pytest.mark.parametrize("outage", [401, 403, 429, 500, 503, "portal", "no network", "offline"])
def test_a_fully_cached_model_builds_and_runs_without_the_hub(hub, tmp_path, outage, monkeypatch):
    out = build(MODEL, tmp_path / "out")
    expected = answer(out)
    break_down(hub, outage, monkeypatch)
    built = succeeds("build", MODEL, "-o", tmp_path / "again", *SMALL)
    assert "is taken from the cache" in built.err
    assert contents(tmp_path / "again") == contents(out)
    assert answer(out) == answer(out, "--weights", MODEL) == expected
    assert hub.clock.waited == 0


@pytest.mark.parametrize("outage", [401, 429, "no network", "offline"])
def test_a_file_that_the_cache_lacks_is_not_taken_to_be_absent(hub, tmp_path, outage, monkeypatch):
    hub.fault = lambda request: 403 if request.path.endswith(TEMPLATE) else None
    assert_refused(attempt(tmp_path / "out"), 1, "HTTP 403")
    break_down(hub, outage, monkeypatch)
    assert_refused(attempt(tmp_path / "out", "--config-only"), 1, MODEL)


def test_a_cache_with_no_file_list_counts_as_whole_only_in_offline_mode(hub, tmp_path, monkeypatch):
    cache_all_but(tmp_path, TEMPLATE)
    hub.status = 429
    assert_refused(attempt(tmp_path / "out"), 1, "HTTP 429", "HF_HUB_OFFLINE=1")
    break_down(hub, "offline", monkeypatch)
    assert "count as all" in succeeds("build", MODEL, "-o", tmp_path / "out", *SMALL).err


def test_an_artifact_runs_from_a_cache_with_no_file_list(hub, tmp_path):
    out = build(MODEL, tmp_path / "out")
    shutil.rmtree(hub.home)
    cache_all_but(tmp_path)
    hub.stop()
    assert run(out, "--max-new-tokens", 1).status == 0


@pytest.mark.skipif(not hasattr(huggingface_hub, "get_cached_repo_tree"), reason="huggingface_hub keeps no file list")
def test_a_model_that_hf_download_cached_builds_without_the_hub(hub, tmp_path):
    huggingface_hub.snapshot_download(MODEL)
    hub.status = 401
    assert TEMPLATE in contents(build(MODEL, tmp_path / "out"))


def test_named_templates_travel_from_the_hub_and_are_replaced_with_the_artifact(hub, tmp_path):
    name, out = "additional_chat_templates/tool_use.jinja", tmp_path / "out"
    first = open_checkpoint(MODEL).source.revision
    (tmp_path / "model" / name).parent.mkdir()
    (tmp_path / "model" / name).write_text("tools")
    hub.add(MODEL, tmp_path / "model")
    hub.fault = lambda request: 429 if request.path.endswith(name) else None
    assert_refused(attempt(out), 1, "HTTP 429")
    hub.fault = lambda request: None
    files = contents(build(MODEL, out, bundle_weights=True))
    assert files[name] == files[f"weights/{name}"] == b"tools"
    (out / name).write_text("tolls")
    assert_refused(run(out), 1, name, "SHA-256")
    assert name not in contents(build(MODEL, out, revision=first))


def test_a_damaged_file_list_is_fetched_again(hub):
    commit = open_checkpoint(MODEL).source.revision
    (record,) = hub.home.rglob(f"{commit}.json")
    record.write_bytes(record.read_bytes()[:-20])
    assert open_checkpoint(MODEL, commit).read_bytes(TEMPLATE)
    hub.stop()
    assert open_checkpoint(MODEL, commit).read_bytes("absent.json") is None


def test_a_web_page_in_place_of_the_file_list_is_explained(hub):
    hub.status = "portal"
    with pytest.raises(MpkcError, match="can't be reached"):
        open_checkpoint(MODEL)


def test_huggingface_hub_finds_nothing_wrong_with_the_cache(hub):
    commit = open_checkpoint(MODEL).source.revision
    found = huggingface_hub.scan_cache_dir(hub.home / "hub")
    assert not found.warnings
    assert [repo.refs["main"].commit_hash for repo in found.repos] == [commit]
