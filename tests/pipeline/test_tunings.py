"""A tuning file gives the kernel that it gave when it was made, whatever has become of the cost model."""

import random

import pytest

from mpkc.cost import CostModel, predict_step_seconds
from mpkc.passes import lower_to_stages
from runtime_loader import MpkcError
from tests.artifacts.make import HERE
from tests.support import rewrites
from tests.support.user import build, contents, read_json

RELEASED = read_json(HERE / "v1" / "rewrites.json")
TUNINGS = [name for name in RELEASED if name.endswith("-h100")]

OTHER_COST_MODELS = {
    "hand-offs that pay": {"HANDOFF_SECONDS": -1e-6},
    "slow instructions": {"INSTRUCTION_SECONDS": 1e-6, "PASS_SECONDS": 0},
    "bytes alone": {"work_seconds": lambda self, stage: 0, "HANDOFF_SECONDS": 1e-15},
    "more stages are better": {"step_seconds": lambda self, graph: 1 / len(graph.stages)},
    "noise": {"step_seconds": lambda self, graph: random.Random(repr(graph)).random()},
}


@pytest.fixture(params=OTHER_COST_MODELS.values(), ids=OTHER_COST_MODELS)
def change_the_cost_model(request, monkeypatch):
    return lambda: [monkeypatch.setattr(CostModel, name, value) for name, value in request.param.items()]


def outcomes(cases):
    def attempt(graph, target):
        try:
            return rewrites.outcome(graph, target)
        except MpkcError as error:
            return str(error)

    return {name: attempt(graph, target) for name, graph, target in cases}


def test_every_plan_gives_the_stages_that_it_gave_in_the_release():
    assert len(TUNINGS) == 11 and outcomes(rewrites.cases(TUNINGS)).items() >= RELEASED.items()


def test_they_survive_a_change_of_the_cost_model_that_would_decide_otherwise(change_the_cost_model, monkeypatch):
    cases = [x for x in rewrites.cases(["qwen3-0.6b-h100"]) if " at " not in x[0] and "layer" not in x[0]]
    stages = lower_to_stages(*cases[0][1:])
    before = predict_step_seconds(stages, rewrites.H100)
    change_the_cost_model()
    assert predict_step_seconds(stages, rewrites.H100) != before
    assert outcomes(cases).items() <= RELEASED.items()

    monkeypatch.setattr("mpkc.passes.rewriting.Yardstick", CostModel)
    assert not outcomes(cases).items() <= RELEASED.items()


def test_a_tuned_artifact_changes_only_in_its_prediction(tmp_path, quick_builds, monkeypatch):
    def built(name):
        stored = HERE / "v1"
        options = {"sms": 2, "tuning": stored / "dense-tuning.json", "no_cache": True}
        return contents(build(stored / "dense" / "weights", tmp_path / name, **options))

    before = built("before")
    monkeypatch.setattr(CostModel, "step_seconds", OTHER_COST_MODELS["more stages are better"]["step_seconds"])
    assert [name for name, data in built("after").items() if data != before[name]] == ["manifest.json"]
