"""`mpkc tune`, its choice among timings, and `mpkc build --tuning`."""

import itertools
import json
import shutil
from types import SimpleNamespace

import pytest

import mpkc
from mpkc.frontend import lower_model
from mpkc.kernels.program import read_program
from mpkc.passes import lower_to_stages
from mpkc.pipeline.stored_graph import read_graph
from mpkc.pipeline.tuning import read_tuning, shipped_tunings, with_plans
from mpkc.search import Space
from mpkc.targets.plan import Plan, StagePlan
from mpkc.targets.target import load_target, presets
from mpkc.tuner import selection as choosing
from mpkc.tuner import time_best
from runtime_loader.artifact.folder import open_artifact
from tests.support import functions
from tests.support.devices import EMULATOR, on
from tests.support.matching import Text, assert_batch_matches, assert_matches, assert_prefill_matches
from tests.support.other_toys import MIXTURES, OTHER_FAMILIES
from tests.support.sharing import exclusive_folder
from tests.support.toys import toy_tokens
from tests.support.user import assert_refused, cli, contents, edit_json, read_json, succeeds, toy


def preset_graph(name):
    return lower_model(json.loads(presets()[name].read_text())).graph


class FakeTrials:
    """Takes the times from a function of the plan, on a clock of its own."""

    at_once, device_name = 3, "a fake"

    def __init__(self, monkeypatch, seconds_of, stack_of=lambda plan: 0):
        self.seconds_of, self.stack_of, self.now, self.timed = seconds_of, stack_of, 0, []
        monkeypatch.setattr(choosing, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr("mpkc.search.forms.time", choosing.time)

    def build(self, plan):
        entry = SimpleNamespace(stack_bytes=self.stack_of(plan))
        return SimpleNamespace(plan=plan, kernel=SimpleNamespace(entry_points=[entry]))

    def build_all(self, plans):
        self.now += 5
        return [None if plan.ring_slots == 8 else self.build(plan) for plan in plans]

    def seconds(self, compiled):
        self.now += 1
        self.timed.append(compiled.plan)
        return self.seconds_of(compiled.plan)

    def tune(self, case, seconds=1000):
        target = EMULATOR.target(sms=3)
        return time_best(case.graph._function(target), target, 100, seconds, self, lambda text: None)


def test_gains_at_every_level_add_up(monkeypatch):
    def seconds_of(plan):
        tiles = [stage.tiles for stage in plan.stages.values()]
        return (
            10
            - bool(plan.steps)
            - (plan.ring_slots == 4)
            - (plan.copies_in_flight == (2,))
            - (tiles == [6])
            - 5 * (tiles == [2])
        )

    trials = FakeTrials(monkeypatch, seconds_of, stack_of=lambda plan: 8 * ("tiles 2" in str(plan)))
    tuning = trials.tune(functions.lora())
    assert (tuning.untuned_ms, tuning.tuned_ms, tuning.timed_on) == (10_000, 6000, "a fake")
    assert not any("tiles 2" in str(plan) or plan.ring_slots == 8 for plan in trials.timed), (
        "they spill or do not build"
    )


def test_a_lucky_timing_does_not_win(monkeypatch):
    times = itertools.chain([10, 10.2, 8], itertools.cycle([10.1, 9.9, 10, 10.2]))
    tuning = FakeTrials(monkeypatch, lambda plan: next(times)).tune(functions.mlp())
    assert tuning.plan == Plan() and tuning.tuned_ms == tuning.untuned_ms


def test_a_fast_candidate_that_is_not_equivalent_does_not_win(monkeypatch):
    monkeypatch.setattr(Space, "objection", lambda space, plan: "it differs" if plan.ring_slots else None)
    trials = FakeTrials(monkeypatch, lambda plan: 10 - 5 * bool(plan.ring_slots) - (plan.copies_in_flight == (2,)))
    assert trials.tune(functions.mlp()).plan == Plan(copies_in_flight=(2,))


def test_a_model_is_not_tuned_at_the_cost_of_long_contexts():
    def attention_plans(context):
        space = Space(preset_graph("qwen3-0.6b"), load_target("h100"), context)
        return [plan for vary in space.variations(space.untuned) if (plan := vary(Plan()).stages.get("attention"))]

    assert not attention_plans(96)
    assert StagePlan(splits=8) in attention_plans(8192)


def test_it_keeps_to_its_budget_and_to_ctrl_c(monkeypatch):
    trials = FakeTrials(monkeypatch, lambda plan: 10 - bool(plan.copies_in_flight))
    assert trials.tune(functions.mlp(), seconds=32).tuned_ms == 9000 and 20 < trials.now <= 32

    def interrupted(plan):
        if len(trials.timed) == 8:
            raise KeyboardInterrupt
        return 10 - bool(plan.copies_in_flight)

    trials = FakeTrials(monkeypatch, interrupted)
    assert trials.tune(functions.mlp()).tuned_ms == 9000 and len(trials.timed) == 14


@pytest.mark.parametrize("family", ["gemma3_text", "phi3", "qwen3_moe"])
def test_an_artifact_holds_the_graph_that_it_was_built_from(tmp_path, quick_builds, family):
    config = (OTHER_FAMILIES | MIXTURES)[family]
    (tmp_path / "config.json").write_text(json.dumps(config))
    out = mpkc.build(tmp_path, tmp_path / "out", config_only=True, sms=2, max_batch=1, quantize="int4")
    graph, target = read_graph(open_artifact(out))
    assert graph.structure == lower_model(config, "int4").graph.structure and target.sms == 2


@pytest.fixture
def tuned(tmp_path, quick_builds, monkeypatch):
    """A model, its artifact `out`, and `tuning.json` with a plan that changes something at every level."""
    monkeypatch.chdir(tmp_path)
    model = toy(tmp_path / "model")
    with exclusive_folder("tuned") as shared:
        if not (shared / "tuning.json").exists():
            succeeds("build", model, "-o", shared / "out", "--sms", 4)
            assert "as predicted, not measured" in succeeds("tune", shared / "out", "--predict").out
            shutil.copy("tuning.json", shared)
        shutil.copytree(shared, tmp_path, dirs_exist_ok=True)
    plan = {"steps": [{"rule": "move_scale_out", "site": 0}], "ring_slots": 3, "stages": {"o_proj": {"tasks": 2}}}
    edit_json(tmp_path / "tuning.json", plan=plan)
    return model


def test_a_tuned_build_matches_repeats_and_has_its_own_key(tuned, tmp_path):
    flags = tuned, "--sms", 4, "--tuning", "tuning.json"
    succeeds("build", *flags, "-o", "first"), succeeds("build", *flags, "-o", "second", "--no-cache")
    assert contents(tmp_path / "first") == contents(tmp_path / "second")
    assert (
        read_program(open_artifact("first")).memory.ring_slots
        == 3
        < read_program(open_artifact("first"), "batch").memory.ring_slots
    )
    assert "o_proj: tasks 2" in succeeds("inspect", "first").out
    key = succeeds("build", *flags, "--print-key").out
    assert key != succeeds("build", *flags[:3], "--print-key").out
    edit_json(tmp_path / "tuning.json", tuned_ms=1)
    assert key == succeeds("build", *flags, "--print-key").out
    text = Text(tuned, toy_tokens(40, 301))
    with EMULATOR.load("first") as engine:
        assert_matches(engine, tuned, text.tokens)
        assert_prefill_matches(engine, text, [30], steps=8)
        assert_batch_matches(engine, [(text, 0), (text, 20)], steps=8)


@pytest.mark.parametrize(
    ("changes", "flags", "status", "phrase"),
    [
        ({}, ["--sms", 3], 2, "--sms 4"),
        ({}, ["--quantize", "fp8"], 2, "the shapes"),
        ({}, ["--tuning", "tuning.json"], 2, "Two --tuning"),
        ({}, ["--tuning", "out/manifest.json"], 1, "not a tuning file"),
        ({"format_version": 99}, [], 1, "version 99"),
        ({"plan": {"ring_slots": 0}}, [], 1, "damaged at plan.ring_slots"),
        ({"plan": {"steps": [{"rule": "magic", "site": 0}]}}, [], 1, "'magic'"),
        ({"plan": {"steps": [{"rule": "merge_products", "site": 9}]}}, [], 1, "no place"),
        ({"plan": {"stages": {"o_proj": {"tiles": 5}}}}, [], 1, "tiles of 'o_proj' to 5"),
        ({"plan": {"stages": {"nothing": {"tasks": 1}}}}, [], 1, "'nothing'"),
    ],
)
def test_a_tuning_that_does_not_fit_is_refused(tuned, tmp_path, changes, flags, status, phrase):
    edit_json(tmp_path / "tuning.json", **changes)
    before = contents(tmp_path / "out")
    assert_refused(cli("build", tuned, "-o", "out", "--sms", 4, "--tuning", "tuning.json", *flags), status, phrase)
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize("preset", sorted(name.removesuffix("-h100") for name in shipped_tunings()))
def test_each_shipped_tuning_was_timed_and_applies_to_its_preset(preset):
    tuning, graph = read_tuning(f"{preset}-h100"), preset_graph(preset)
    (target,) = with_plans([load_target("h100")], graph, [tuning])
    assert "H100" in tuning.timed_on and tuning.tuned_ms <= tuning.untuned_ms
    is_usual = lower_to_stages(graph, target).stages == lower_to_stages(graph, load_target("h100")).stages
    assert is_usual == (tuning.plan == Plan())


def test_a_shipped_tuning_goes_by_its_name_unless_a_file_has_that(tmp_path, monkeypatch, gpus):
    monkeypatch.chdir(tmp_path)
    build = "build", "smollm2-135m", "--config-only", "--print-key"
    assert succeeds(*build, "--tuning", "smollm2-135m-h100").out != succeeds(*build).out
    assert_refused(cli(*build, "--tuning", "qwen3-0.6b-h100"), 2, "the shapes")
    assert_refused(cli(*build, "--tuning", "smollm2"), 1, "smollm2-135m-h100")
    read_tuning("smollm2-135m-h100").model_copy(update={"plan": Plan()}).save("smollm2-135m-h100")
    assert succeeds(*build, "--tuning", "smollm2-135m-h100").out == succeeds(*build).out


def test_a_wrong_call_of_tune_is_refused_before_any_work(tuned, tmp_path, gpus):
    for flags, status, phrase in [
        ([], 1, "--predict"),
        (["--predict", "--device", "cpu"], 2, "--device"),
        (["--target", "h100"], 2, "--predict"),
        (["--predict", "--target", "a100"], 2, "not in this artifact"),
        (["--predict", "--context", 10**6], 2, "--max-seq-len"),
        (["--predict", "-o", "out/tuning.json"], 2, "inside OUT"),
        (["--predict", "-o", "model/config.json"], 1, "left alone"),
        (["--predict", "-o", "model/config.json/tuning.json"], 1, "folder"),
    ]:
        assert_refused(cli("tune", "out", *flags), status, phrase)
    assert "model_type" in read_json(tuned / "config.json")


@on("emulator", "gpu")
@pytest.mark.parametrize("kind", ["model", "function"])
def test_tune_times_real_steps(device, tmp_path, request, kind):
    on_cpu = ["--device", "cpu", "--seconds", 2] if device.name == "emulator" else []
    request.getfixturevalue("quick_builds") if on_cpu else None
    if kind == "model":
        out = mpkc.build(toy(tmp_path / "model"), tmp_path / "out", sms=2, max_batch=1)
    else:
        out = functions.attention_block(with_past=True, rows=2).graph.save(tmp_path / "out")
    succeeds("tune", out, "-o", tmp_path / "t.json", "--new-tokens", 3, *(on_cpu or ["--seconds", 30]))
    tuning = read_tuning(tmp_path / "t.json")
    assert tuning.timed_on and 0 < tuning.tuned_ms <= tuning.untuned_ms
    if kind == "function":
        assert functions.attention_block(with_past=True, rows=2, tuning=tmp_path / "t.json").graph.save(out)


@on("host")
def test_a_function_is_timed_on_the_gpus_path(load, monkeypatch):
    from mpkc.measure import hardware, steps

    monkeypatch.setattr(hardware, "_FLUSH_BYTES", 1 << 15)
    with load(functions.given_attention(rows=2, sms=2)) as function:
        assert steps.time_function(function, context=20, launches=1) > 0
