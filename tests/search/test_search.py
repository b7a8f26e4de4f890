"""What the search finds in naive graphs, and that the kernels of its plans still match PyTorch."""

import time
from dataclasses import replace

import pytest

from benchmarks import programs, search
from mpkc.cost import predict_step_seconds
from mpkc.ir.formula import OperandTotal
from mpkc.kernels.attention.tasks import Attend, Merge
from mpkc.passes import lower, lower_to_stages
from mpkc.passes.fusion import fuse
from mpkc.passes.rewriting import RULES
from mpkc.search import Space
from mpkc.search.candidates import fastest
from mpkc.targets.plan import Plan
from mpkc.targets.target import load_target
from tests.support import functions
from tests.support.devices import on
from tests.support.functions import Case, error, noise

H100 = load_target("h100")


def searched(program):
    """The stages of the graph as it is written, and those of the best plan."""
    graph = search.graph_of(program).superoptimize(timed=False)
    function = graph._function(H100)
    naive, found = fuse(function, H100), lower_to_stages(function, H100.planned(graph.tuning.plan))
    assert predict_step_seconds(found, H100) < predict_step_seconds(naive, H100)
    return naive.stages, found.stages


def test_it_defers_the_scale_of_a_norm():
    (naive,), (found,) = searched(search.normed_product)
    assert (naive.operand.passes, found.operand.passes) == (2, 1)
    assert any(isinstance(instruction, OperandTotal) for instruction in found.epilogue.instructions)


def test_it_merges_gate_and_up():
    naive, found = searched(search.gated_mlp)
    assert len(naive) == 3 and [(stage.name, stage.ways) for stage in found] == [("gate+up", 2), ("down", 1)]


def test_it_splits_attention_along_the_cache():
    naive, (attend, merge) = searched(search.attention)
    assert {stage.kind for stage in naive} == {"Map"}
    assert isinstance(attend, Attend) and isinstance(merge, Merge) and attend.variant(0) * attend.groups > 100


def test_it_merges_the_products_of_lora():
    naive, (found,) = searched(search.lora)
    assert len(naive) == 3 and found.operand.size == found.epilogue.vectors == search.HIDDEN


def test_it_improves_a_graph_that_no_rule_was_written_for():
    naive, (found,) = searched(search.bottleneck)
    assert len(naive) == 3 and found.name == "sum(head,product(product(head,grow),shrink))"


def test_a_decoder_layer_is_searched_and_tested_within_a_minute():
    start = time.process_time()
    space = Space(search.graph_of(search.decoder_layer)._function(H100), H100, 1024)
    best = fastest([space.untuned, *space.forms(time.monotonic() + 60)])
    assert space.objection(space.refined(best).plan) is None
    assert time.process_time() - start < 60


def test_it_keeps_weights_apart_whose_product_would_be_larger():
    _, found = searched(lambda g, x: search.linear(g, search.linear(g, g.rms_norm(x), "a", 64), "b", 4096))
    assert [stage.name for stage in found] == ["a", "b"]


def test_a_wrong_rule_never_wins(monkeypatch):
    def drop_a_term(graph):
        yield from ({x: x.inputs[0]} for x in graph.values if getattr(x.op, "function", "") == "add")

    monkeypatch.setitem(RULES, "drop_a_term", drop_a_term)
    case, logged = functions.mlp(), []
    monkeypatch.setattr("mpkc.tuner.selection.logger.info", lambda text, *parts: logged.append(text % parts))
    assert "drop_a_term" not in str(case.graph.superoptimize(timed=False).tuning)
    assert any("differs over the finite fields" in line for line in logged)


def branches(**options):
    case = Case(**options)
    g = case.graph
    x = g.input("x", 40, "bfloat16")
    left, right = (
        g.apply(name, g.linear(x, case.weight(name, size, 40))) for name, size in (("tanh", 24), ("relu", 100))
    )
    g.output("y", g.linear(left, case.weight("a", 56, 24)) + g.linear(right, case.weight("b", 56, 100)))
    case.reference = lambda x, tanh, relu, a, b: (x @ tanh.T).tanh() @ a.T + (x @ relu.T).relu() @ b.T
    return case


@pytest.mark.parametrize(("program", "size", "operation"), [(functions.lora, 256, "sum"), (branches, 40, "join")])
def test_weights_that_the_search_has_combined_are_computed_at_load(load, program, size, operation):
    case = program()
    tuning = case.graph.superoptimize(timed=False).tuning
    with load(case, tuning.plan) as function:
        assert operation in [step.origin.recipe.operation for step in function.kernel.pack_steps if step.origin.recipe]
        case.assert_matches(function, x=noise(8, size))


@pytest.mark.parametrize("rows", [1, 3])
def test_every_variation_is_proved_and_equivalent(rows):
    target = H100.with_sms(8)
    function = functions.attention_block(with_past=True, rows=rows).graph._function(target)
    space = Space(function, target, 4096)
    plans = {
        str(plan): plan
        for vary in space.variations(replace(space.untuned, predicted_seconds=1))
        if (plan := vary(Plan()))
    }
    assert all(
        any(name in text for text in plans)
        for name in ("tasks", "splits", "group_heads", "tiles", "ring_slots", "copies")
    )
    usual = lower(function, target).schedule
    changed = [text for text, plan in plans.items() if lower(function, target.planned(plan)).schedule != usual]
    assert len(changed) == len(plans) and not any(map(space.objection, plans.values()))


@on("host", "gpu")
@pytest.mark.parametrize(("rows", "tiles", "splits"), [(1, (2, 6), 2), (3, (4, 8), 2), (2, (8, 4), 1)])
def test_the_device_code_follows_every_setting(load, rows, tiles, splits):
    plan = Plan(ring_slots=2, copies_in_flight=(1,), max_unsplit_cache_bytes=0, max_tagged_elements=0)
    plan = plan.with_stage("q+k+v", tiles=tiles[0], tasks=1).with_stage("o", tiles=tiles[1], tasks=2)
    plan = plan.with_stage("attention", splits=splits, group_heads=1 if rows == 1 else 2)
    case = functions.attention_block(with_past=True, rows=rows, sms=8)
    keys, values = noise(2, rows, 2, 200, 16)
    with load(case, plan) as function:
        case.assert_matches(function, x=noise(rows, 48), keys=keys, values=values)


@pytest.mark.parametrize("program", programs.PROGRAMS[1::2], ids=lambda program: program.name)
def test_both_sides_of_the_benchmark_compute_the_same(quick_builds, program):
    small = replace(program, cache_heads=2, inner=program.inner and 96, heads=4, head_size=16)
    inputs, weights = small.tensors(2, 50, "cpu")
    with small.graph(2, weights).compile(device="cpu") as function:
        assert error(function(**inputs), small.in_pytorch(inputs, weights, programs.gated)) < 0.02
