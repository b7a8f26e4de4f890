"""The code for other generations of GPU, users' own target files, and artifacts for a mixed fleet."""

import json
import re
import sys
from dataclasses import replace

import pytest

import mpkc
from mpkc.cost import predict_step_seconds
from mpkc.frontend import lower_model
from mpkc.passes import lower_to_stages
from mpkc.targets.target import load_target, presets, target_names
from runtime_loader.artifact.folder import open_artifact
from runtime_loader.cuda.device_selection import choose_kernel
from tests.support.devices import ALL_ENTRY_POINTS, EARLY_SPLIT, HOST, needs_host, on, read_model, write_model_artifact
from tests.support.host_gpu import HostMachine, compile_for_host, load_on_host
from tests.support.machines import A100, H100, plug_in
from tests.support.matching import Text, assert_batch_matches, assert_matches, assert_prefill_matches, assert_same_bits
from tests.support.toys import toy_tokens, write_toy
from tests.support.user import ROOT, answer, assert_refused, build, cli, cut, succeeds, toy

EXAMPLE = ROOT / "examples/a100-on-h100.toml"
FLEET = ["h100", "a100", "h200", "l4", "l40s"]


def build_as_if(device, folder, name, **changes):
    """With the instructions and the limits of another card, for the device at hand."""
    card, own = load_target(name), device.target(sms=2, **ALL_ENTRY_POINTS, **EARLY_SPLIT, **changes)
    if card.bulk_copies and not own.bulk_copies:
        pytest.skip("this GPU has no bulk copies")
    fields = card.model_dump(include={"bulk_copies", "copies_in_flight"}) | {
        "architecture": own.architecture if card.movable_registers else own.architecture.removesuffix("a"),
        "wgmma": card.wgmma and own.wgmma,
        "shared_bytes": min(card.shared_bytes, own.shared_bytes),
        "sms": min(card.sms, own.sms),
    }
    model = read_model(folder)
    return write_model_artifact(folder, model, device.compile(model.graph, own.model_copy(update=fields)))


def write_narrow_toy(folder, head_size):
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": head_size}
    return write_toy(folder, "qwen3", hidden_size=136, intermediate_size=77, **heads)


def assert_card_matches(device, folder, name, head_size, **changes):
    model = write_narrow_toy(folder, head_size)
    text = Text(model, toy_tokens(140, 301))
    with device.load(build_as_if(device, model, name, **changes)) as engine:
        assert_matches(engine, model, text.tokens[:4])
        assert_prefill_matches(engine, text, [135])
        assert_batch_matches(engine, [(text, 0), (text, 40)])


@on("host", "gpu")
@pytest.mark.parametrize(("name", "head_size"), [("a100", 128), ("l4", 256), ("rtx5090", 20)])
def test_the_code_of_another_card_matches(tmp_path, device, name, head_size):
    assert_card_matches(device, tmp_path / "toy", name, head_size)


@on("emulator", "gpu")
@pytest.mark.parametrize("name", [name for name in target_names() if not load_target(name).has_run])
def test_the_limits_of_every_card_match_on_two_ranks(tmp_path, device, name):
    assert_card_matches(device, tmp_path / "toy", name, 64, gpus=2)


@needs_host
def test_threads_that_copy_out_of_step_change_no_bit_and_leave_no_copy_behind(tmp_path):
    out, runs = build_as_if(HOST, write_narrow_toy(tmp_path / "toy", 128), "a100"), []
    for seed in (0, 1000):
        with load_on_host(out, seed=seed) as engine:
            runs.append(engine.logits([5, 6, 7]))
            tokens = engine.generate([5], 400, ignore_eos=True)
            assert next(tokens) == runs[0][0].argmax()
            tokens.close()
            assert_same_bits(engine.logits([5, 6, 7]), runs[0])
            assert engine.fault is None


def test_the_list_has_every_target_and_says_which_have_run():
    rows = {line.split()[0]: line.split() for line in succeeds("targets").out.splitlines()[1:-1]}
    assert sorted(rows) == target_names() and len(rows) == 10
    assert {name for name, row in rows.items() if row[-1] == "yes"} == {"h100", "h200"}
    assert rows["a100"][-3:-1] == ["cp.async", "mma.sync"] and rows["b200"][-3:-1] == ["bulk", "mma.sync"]
    assert_refused(cli("targets", "v100"), 2, "h100")


def test_a_printed_target_is_a_target_file(tmp_path, quick_builds):
    (file := tmp_path / "My Card.toml").write_text(succeeds("targets", "l4").out.replace("sms = 58", "sms = 2"))
    model = toy(tmp_path / "model")
    succeeds("build", model, "-o", tmp_path / "out", "--target", file)
    assert re.search(r"Target +my_card: sm_89, 2 SMs", succeeds("inspect", tmp_path / "out").out)
    assert answer(tmp_path / "out") == answer(build(model, tmp_path / "usual"))

    key = succeeds("build", model, "--print-key", "--target", file).out
    file.write_text(file.read_text().replace("[2]", "[3]"))
    assert succeeds("build", model, "--print-key", "--target", file).out != key


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("sms = 108", "", "sms: Field required"),
        ("sms = 108", "sms = 300", "sms: Input should be less than or equal to 256"),
        ("sms = 108", "sms = 108\ngpus = 2", "gpus: Extra inputs"),
        ("sms = 108", "sms 108", "not TOML"),
        ('"sm_90"', '"sm_75"', "architecture"),
        ('"sm_90"', '"sm_80a"', "sm_90 or later"),
        ("wgmma = false", "wgmma = true", "wgmma needs the architecture sm_90a"),
        ("[4, 4, 4, 4, 3, 3, 2]", "[0]", "copies_in_flight"),
    ],
)
def test_a_bad_target_file_is_refused_by_its_field(tmp_path, old, new, problem):
    (file := tmp_path / "card.toml").write_text(EXAMPLE.read_text().replace(old, new))
    assert_refused(cli("build", "qwen3-8b", "--config-only", "--print-key", "--target", file), 1, "card.toml", problem)


def test_an_architecture_that_nvrtc_lacks_is_no_bug(tmp_path):
    (file := tmp_path / "card.toml").write_text(EXAMPLE.read_text().replace("sm_90", "sm_199"))
    outcome = cli("build", toy(tmp_path / "model"), "-o", tmp_path / "out", "--target", file, "--sms", 2)
    assert_refused(outcome, 1, "sm_199", "sm_80")


def test_two_targets_of_one_name_are_refused_unless_equal(tmp_path):
    (file := tmp_path / "a100.toml").write_text(EXAMPLE.read_text())
    key = ["build", "qwen3-8b", "--config-only", "--print-key", "--target", "a100"]
    assert_refused(cli(*key, "--target", file), 2, "both named 'a100'")
    assert succeeds(*key, "--target", "A100").out == succeeds(*key).out != succeeds(*key, "--target", "l4").out


@pytest.fixture
def fleet(tmp_path, quick_builds):
    return build(toy(tmp_path / "model"), tmp_path / "fleet", target=FLEET, max_batch=1)


def test_the_loader_picks_the_nearest_kernel_that_fits(fleet):
    ada = replace(A100, compute_capability=(8, 9), shared_bytes=101376)
    for name, gpu in [
        ("h100", H100),
        ("h200", replace(H100, name="NVIDIA H200")),
        ("h100", replace(H100, name="NVIDIA GH200 480GB")),
        ("a100", A100),
        ("l4", replace(ada, name="NVIDIA L4")),
        ("l40s", replace(ada, name="NVIDIA L40S")),
    ]:
        view = choose_kernel(open_artifact(fleet), [gpu])
        assert view.manifest.kernel.requires.target == name
        assert f"MPKC_BULK_COPIES {int(name.startswith('h'))}" in view.read("ir/kernel.cu").decode()


def test_a_fleet_is_inspected_verified_and_replaced_as_a_whole(fleet, gpus, monkeypatch):
    assert re.findall(r"Target +(\w+)", succeeds("inspect", fleet).out) == FLEET
    assert re.findall(r"Target +(\w+)", succeeds("inspect", fleet, "--target", "l4").out) == ["l4"]
    assert "MmaPrefillMatmul" in succeeds("inspect", fleet, "--target", "a100", "--show", "source").out
    assert_refused(cli("inspect", fleet, "--target", "b200"), 2, "--target b200", "h100, a100")
    assert "no deadlock" in succeeds("verify", fleet, "--no-logits").out

    gpus.append(replace(H100, compute_capability=(10, 3)))
    assert_refused(cli("run", fleet, "--prompt", "a"), 1, "None of the targets", "a100", "has 10.3")
    gpus[0] = A100
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert "Target: a100, for the NVIDIA A100 here" in cli("run", fleet, "--prompt", "a").err

    cut(fleet / "targets/l4/kernel.cubin")
    assert_refused(cli("inspect", fleet), 1, "targets/l4/kernel.cubin")
    build(fleet.with_name("model"), fleet, max_batch=1)
    assert not (fleet / "targets").exists()


@needs_host
def test_the_picked_kernel_is_the_one_that_runs(tmp_path, quick_builds, gpus, monkeypatch):
    out = build(model := toy(tmp_path / "model"), tmp_path / "out", target=["h100", "a100"], sms=2, max_batch=1)
    machine = HostMachine(compile_for_host((out / "targets/a100/ir/kernel.cu").read_text()))
    plug_in(monkeypatch, gpus, machine, A100)
    with mpkc.load(out) as engine:
        assert_matches(engine, model, [5, 6, 7, 8])


@pytest.mark.parametrize(
    ("preset", "target", "measured_ms"),
    [
        ("qwen3-0.6b", "h100", 0.398),
        ("qwen3-0.6b", "h200", 0.362),
        ("llama-3.2-1b", "h100", 0.794),
        ("qwen3-1.7b", "h100", 1.105),
        ("qwen3-8b", "h100", 4.827),
        ("llama-3.1-8b", "h100", 4.802),
        ("llama-3.2-1b", "h200", 0.559),
        ("qwen3-1.7b", "h200", 0.780),
        ("qwen3-8b", "h200", 3.383),
        ("qwen3-32b", "h200", 14.362),
        ("qwen3-32b", "h100", 20.728),
    ],
)
def test_the_prediction_is_near_what_was_measured(preset, target, measured_ms):
    graph, card = lower_model(json.loads(presets()[preset].read_text())).graph, load_target(target)
    assert 1e3 * predict_step_seconds(lower_to_stages(graph, card), card) == pytest.approx(measured_ms, rel=0.05)
