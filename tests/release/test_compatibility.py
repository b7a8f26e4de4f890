"""Stored artifacts of every format version still run. `python -m tests.artifacts.make` writes the current one."""

import zipfile

import numpy as np
import pytest

from mpkc.codegen import nvrtc
from mpkc.oracle import MEAN_ALLOWANCE, Reference
from runtime_loader import Sampling
from runtime_loader.artifact.folder import open_artifact
from runtime_loader.artifact.manifest import FORMAT_VERSION
from tests.artifacts.make import MODELS, checksums
from tests.support import functions, host_gpu
from tests.support.devices import MARKS, on
from tests.support.functions import error, noise
from tests.support.launches import (
    has_prefill_kernel,
)
from tests.support.matching import Text, assert_batch_matches, assert_prefill_matches
from tests.support.user import ROOT, build, read_json, succeeds

STORED = ROOT / "tests" / "artifacts"
FOLDERS = sorted(STORED.glob("v*/"))
WITHOUT_THEIR_HEADERS = {"v1/artifact", "v1/varied", "v1/function"}
SAMPLED = Sampling(temperature=0.8, top_k=3, top_p=0.9, repetition_penalty=1.001, seed=1, logprobs=2)
ROUNDING = 0.05
"""The most by which BF16 moves a logit of these models."""

pytestmark = pytest.mark.usefixtures("quick_builds")
every_version = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


def on_every_device(*names):
    paths = [f"{folder.name}/{name}" for folder in FOLDERS for name in names]
    cases = [
        pytest.param(device, path, marks=marks)
        for path in paths
        for device, marks in MARKS.items()
        if device != "host" or path not in WITHOUT_THEIR_HEADERS
    ]
    return pytest.mark.parametrize(("device", "out"), cases, indirect=True)


@pytest.fixture
def out(request, tmp_path_factory, monkeypatch):
    """The harness then compiles its source with the headers of its release, so today's loader meets the old structs."""
    out = STORED / request.param
    with zipfile.ZipFile(out.with_name("device.zip")) as archive:
        archive.extractall(sources := tmp_path_factory.mktemp("device"))
    compile_source = host_gpu._compile
    monkeypatch.setattr(nvrtc, "HEADER_FOLDERS", [sources])
    monkeypatch.setattr(host_gpu, "HERE", sources)
    # The harness knows what it has compiled by the source alone.
    monkeypatch.setattr(host_gpu, "_compile", lambda text, *rest: compile_source(f"// {out.parent}\n{text}", *rest))
    return out


class StoredText(Text):
    def __init__(self, out):
        stored = np.load(out.parent / "results" / f"{out.name}.npz")
        self.tokens, self.reference = stored["tokens"].tolist(), Reference(stored["logits"], stored["bf16_errors"])


def test_every_format_before_the_current_one_is_stored():
    assert all((STORED / f"v{n}").is_dir() for n in range(1, FORMAT_VERSION)), (
        "run `python -m tests.artifacts.make` and commit what it writes"
    )


def test_no_stored_byte_has_changed():
    assert {x for folder in FOLDERS for x in checksums(folder)} == set((STORED / "SHA256SUMS").read_text().splitlines())


@every_version
@pytest.mark.parametrize("name", [*MODELS, "function", "block"])
def test_the_commands_take_it(folder, name):
    assert f"v{open_artifact(folder / name).manifest.format_version}" == folder.name
    report = succeeds("verify", folder / name, "--device", "cpu", "--tokens", 8).out
    assert "agree with the manifest" in report and "no deadlock" in report
    assert ("emulator, matches" in report) == (name in MODELS)
    assert "Schedule" in succeeds("inspect", folder / name).out


@every_version
@pytest.mark.parametrize("name", ["artifact", "varied", "dense", "int4", "function"])
def test_it_can_be_tuned(folder, name, tmp_path):
    tune = ("tune", folder / name, "--predict", "--seconds", 1, "-o", tmp_path / "tuning.json")
    assert "as predicted" in succeeds(*tune).out


@on_every_device(*MODELS)
def test_each_entry_point_gives_the_stored_logits_of_transformers(device, out):
    text = StoredText(out)
    with device.load(out) as engine:
        assert_prefill_matches(engine, text, [0, 66], steps=6)
        assert_batch_matches(engine, [(text, 6), (text, 62)], steps=4)

        logits = text.reference.logits[11]
        choice = next(iter(engine.submit(text.tokens[:12], max_new_tokens=1, sampling=SAMPLED)))
        logprobs = logits - np.logaddexp.reduce(logits)
        assert logits[choice.token] > np.sort(logits)[-SAMPLED.top_k] - ROUNDING
        for token, logprob in [(choice.token, choice.logprob), *choice.top_logprobs]:
            assert logprob == pytest.approx(logprobs[token], abs=ROUNDING)


@every_version
@on("emulator", "gpu")
@pytest.mark.parametrize("together", [False, True], ids=["alone", "as a batch"])
@pytest.mark.parametrize("name", ["artifact", "dense"])
def test_it_generates_the_tokens_of_transformers(device, folder, name, together):
    cases = read_json(folder / "expected.json")
    with device.load(folder / name) as engine:
        assert engine.max_batch >= len(cases) == 2 and has_prefill_kernel(engine)
        for group in [cases] if together else [[case] for case in cases]:
            with engine.exclusive(0):
                generations = [engine.generate(case["prompt"], len(case["answer"])) for case in group]
            assert list(map(list, generations)) == [case["answer"] for case in group]


@on_every_device("function", "block")
def test_a_function_gives_the_stored_output_of_pytorch(device, out):
    stored = np.load(out.parent / "results" / "function.npz")
    with device.load(out) as function:
        for _ in range(3):  # Launches take turns in the two halves of their buffers.
            y = function(**{name: stored[name] for name in ("x", "keys", "values")})
            assert error(y, stored["y"]) <= MEAN_ALLOWANCE * stored["bf16_error"]


@every_version
def test_the_tuning_of_a_function_still_gives_its_kernel(folder, quick_builds):
    case = functions.lora(tuning=folder / "tuning.json")
    with case.graph.compile(device="cpu") as function:
        assert len(function.kernel.entry_points[0].stages) == 1
        case.assert_matches(function, x=noise(8, 256))


@every_version
def test_the_tuning_of_a_model_still_gives_its_kernel(folder, quick_builds, tmp_path):
    rebuilt = build(folder / "dense" / "weights", tmp_path / "out", sms=2, tuning=folder / "dense-tuning.json")

    def products_and_ring(out):
        report = succeeds("inspect", out).out.partition("mpkc_batch")[0]
        return [line.split()[1:] for line in report.splitlines() if "_proj" in line or line.startswith("Ring")]

    assert products_and_ring(rebuilt) == products_and_ring(folder / "dense") != []
