"""Deep, wide and tangled graphs compile with work that is linear in their size, and match PyTorch."""

import cProfile
import pstats
import time
import tracemalloc
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

import mpkc
from mpkc import MpkcError
from mpkc.codegen.source import generate_source
from mpkc.evaluation.graphs import evaluate_graph
from mpkc.ir import builder
from mpkc.ir.formula import Formula, Read
from mpkc.ir.graph import make_value
from mpkc.ir.printer import format_graph, format_schedule, format_tasks
from mpkc.ir.stages import Stage
from mpkc.kernels.elementwise.tasks import Map
from mpkc.kernels.matmul.tasks import Matmul
from mpkc.kernels.program import dump_program
from mpkc.passes import lower, lower_to_stages, merge_events, run_passes, tile
from mpkc.passes.fusion import MAX_STAGES, fuse, inliner
from mpkc.pipeline.stored_graph import dump_graph, read_graph
from mpkc.search.equivalence import Checker
from mpkc.search.floats import RandomFloats
from mpkc.search.random_row import RandomRow, evaluate_tasks
from runtime_loader.artifact.folder import open_artifact
from tests.support import large_graphs
from tests.support.devices import EMULATOR, on
from tests.support.large_graphs import FAMILIES, build, outputs_and_expected, random_graph
from tests.support.matching import EXACT_ERROR, Text, assert_batch_matches, assert_matches, assert_prefill_matches
from tests.support.other_toys import write_other_toy
from tests.support.programs import assert_program_matches, stop_rounding
from tests.support.toys import toy_tokens

TARGET = EMULATOR.target(sms=2)
EACH_FAMILY = pytest.mark.parametrize("family", FAMILIES)


def assert_graph_matches(device, out, family, n, rows=1):
    """Only the emulator can leave the operands of matmuls unrounded, so the other devices get graphs without any."""
    g = build(family, n, rows, sms=None if device.name == "gpu" else 2)
    with device.load(g.save(out)) as function:
        if device.name == "emulator":
            stop_rounding(function)
        found, expected = outputs_and_expected(function, family, n, rows=2)
    assert np.linalg.norm(found - expected) <= EXACT_ERROR * np.linalg.norm(expected)


def bound_formulas(monkeypatch, depth, divisions, cost):
    for name, bound in {"_MAX_DEPTH": depth, "_MAX_DIVISIONS": divisions, "_MAX_COST": cost}.items():
        monkeypatch.setattr(inliner, name, bound)


@pytest.fixture
def small_formulas(monkeypatch):
    """Nearly every value gets a stage of its own, so that small graphs meet each kind of cut."""
    bound_formulas(monkeypatch, depth=3, divisions=2, cost=20)
    monkeypatch.setattr("mpkc.passes.fusion.epilogue._MAX_OPS", 3)


@EACH_FAMILY
def test_a_large_graph_matches(quick_builds, tmp_path, family):
    assert_graph_matches(EMULATOR, tmp_path / "out", family, FAMILIES[family])
    stored, _ = read_graph(open_artifact(tmp_path / "out"))
    assert format_graph(stored) == format_graph(build(family, FAMILIES[family])._function(TARGET))


@on("host", "gpu")
@pytest.mark.parametrize("rows", [1, 3])
def test_large_formulas_match_in_device_code(request, device, tmp_path, rows):
    def several(g, n):
        x = g.concat(*(g.input(f"x{k}", 3) for k in range(n)))
        x = large_graphs.chain(10, x, lambda h, k: g.concat(g.slice(h, 5 + k, 3 * n), g.slice(h, 0, 5 + k)))
        x = large_graphs.chain(9, x, lambda h, _: h + g.softmax(h))
        return large_graphs.chain(100, x, lambda h, _: h + g.apply("tanh", h) / 100)

    if device.name != "gpu":
        request.getfixturevalue("quick_builds")
    assert_graph_matches(device, tmp_path / "out", several, 64, rows)


@on("gpu")
@pytest.mark.parametrize("family", [large_graphs.shuffles, large_graphs.loops, large_graphs.long_loop_body])
def test_many_stages_match_on_the_gpu(device, tmp_path, family):
    assert_graph_matches(device, tmp_path / "out", family, FAMILIES[family])


@pytest.mark.parametrize("seed", range(12))
def test_a_random_graph_with_views_matches(request, quick_builds, tmp_path, seed):
    if seed % 2:
        request.getfixturevalue("small_formulas")
    assert_graph_matches(EMULATOR, tmp_path / "out", random_graph, seed, rows=(1, 3, 20)[seed % 3])


@pytest.mark.parametrize("family", ["gemma3_text", "mixtral"])
def test_a_model_on_two_gpus_matches_wherever_its_formulas_are_cut(small_formulas, tmp_path, family):
    toy = write_other_toy(tmp_path / "toy", family, num_experts_per_tok=4)  # All four, so rounding changes no route.
    with EMULATOR.load(EMULATOR.build_model(toy, gpus=2, max_batch=2, prefill_rows=256)) as engine:
        text = Text(toy, toy_tokens(12, 301))
        assert_matches(engine, toy, text.tokens)
        assert_prefill_matches(engine, text, [6], 6, steps=3)
        assert_batch_matches(engine, [(text, 0), (text, 5)])


def calls_to_build(family, n):
    """Of functions, in everything that comes before NVRTC."""
    with cProfile.Profile() as profile:
        lowered = lower(build(family, n)._function(TARGET), TARGET)
        generate_source([lowered.schedule]), dump_program([lowered.schedule]), dump_graph(lowered.original, TARGET)
        format_graph(lowered.graph), format_tasks(lowered.tasks), format_schedule(lowered.schedule)
    return pstats.Stats(profile).total_calls


@EACH_FAMILY
def test_work_is_linear_in_the_graph(monkeypatch, family):
    """Work may grow faster until a graph reaches the compiler's bounds, so this test lowers them."""
    bound_formulas(monkeypatch, depth=16, divisions=6, cost=100)
    monkeypatch.setattr("mpkc.passes.rewriting._SINGLE_TRIALS", 2)
    calls_to_build(family, 2)  # Fills the caches of Python and the libraries.
    n = FAMILIES[family] // 3
    assert calls_to_build(family, 4 * n) < 5.5 * calls_to_build(family, n)


@EACH_FAMILY
def test_every_formula_is_bounded(family):
    stages = fuse(build(family, FAMILIES[family])._function(TARGET), TARGET).stages
    for formula in (x for stage in stages for x in vars(stage).values() if isinstance(x, Formula)):
        reads = [x for x in formula.instructions if isinstance(x, Read)]
        assert len(formula.instructions) < 1100 and len(reads) < 140 and formula.passes < 20
        assert all(len(str(read.index)) < 2000 for read in reads)


def test_many_axes_match(quick_builds, tmp_path):
    def reversed_bits(g, n):
        x = g.transpose(g.reshape(g.input("x", 2**n), *[2] * n), *range(n)[::-1])
        return g.transpose(g.reshape(x, 4, *[2] * (n - 2)), *range(n - 1)[::-1])

    assert_graph_matches(EMULATOR, tmp_path / "out", reversed_bits, 14)


def test_sites_past_the_single_trials_are_rewritten_too(monkeypatch):
    graph = build(large_graphs.blocks, 6)._function(TARGET)
    one_by_one = lower_to_stages(graph, TARGET)
    monkeypatch.setattr("mpkc.passes.rewriting._SINGLE_TRIALS", 2)
    assert lower_to_stages(graph, TARGET) == one_by_one
    assert sum(isinstance(stage, Matmul) and stage.ways == 2 for stage in one_by_one.stages) == 6


def test_too_many_stages_are_refused():
    assert len(lower_to_stages(build(large_graphs.matmuls, MAX_STAGES)._function(TARGET), TARGET).stages) == MAX_STAGES
    with pytest.raises(MpkcError, match=f"more than {MAX_STAGES} stages.*repeat"):
        build(large_graphs.matmuls, MAX_STAGES + 1).compile(device="cpu")


@pytest.mark.parametrize("family", [large_graphs.long_scale, large_graphs.sum_from_the_left, large_graphs.rotations])
def test_the_search_takes_a_large_graph(family):
    g = build(family, FAMILIES[family])
    graph, start = g._function(TARGET), time.process_time()
    assert Checker(graph).objection(lower(graph, TARGET).tasks) is None
    g.superoptimize(seconds=0.2, timed=False)
    assert time.process_time() - start < 20


def test_torch_compile_takes_a_long_chain(quick_builds):
    class Chain(torch.nn.Linear):
        def forward(self, x):
            before = large_graphs.chain(410, x, lambda h, _: h.sin())
            return torch.cat([large_graphs.chain(30, super().forward(before), lambda h, _: h.tanh())] * 70, -1)

    module, x = Chain(16, 8), torch.tensor(large_graphs.random("x", (1, 16)))
    with torch.no_grad():
        found = torch.compile(module, backend="mpkc", options={"target": "h100", "sms": 2})(x)
        torch.testing.assert_close(found, module(x), rtol=0, atol=2e-3)
    assert "linear" in str(mpkc.torch_report())


ANY_ROW = RandomRow(RandomFloats(1, rounds=False), 0)


@dataclass(frozen=True)
class UnknownOp:
    operands = ()


@dataclass(frozen=True, kw_only=True)
class UnknownStage(Stage):
    units = 1

    def touches(self, first, count, variant):
        return []


def test_an_unknown_op_is_an_error():
    graph = builder.function(y=make_value(UnknownOp(), [builder.array_input("x", 3)], (3,)))
    with pytest.raises(AssertionError, match="UnknownOp"):
        evaluate_graph(graph, ANY_ROW)
    with pytest.raises(AssertionError, match="UnknownOp"):
        fuse(graph, TARGET)


def test_an_unknown_stage_or_instruction_is_an_error():
    stages = fuse(builder.function(y=builder.array_input("x", 3)), TARGET)
    tasks, (known,) = tile(stages, TARGET), stages.stages
    assert isinstance(known, Map)
    instruction = replace(known.formula, instructions=(UnknownOp(),))
    for stage in (UnknownStage(name="", segment=0, rows=known.rows), replace(known, formula=instruction)):
        with pytest.raises(AssertionError, match="Unknown"):
            evaluate_tasks(replace(tasks, graph=replace(stages, stages=(stage,))), ANY_ROW)


def test_a_long_chain_between_two_products_matches_on_two_gpus(tmp_path):
    def program(m):
        hidden = large_graphs.chain(400, m.linear(m.input("x", 16), "up", 32), lambda h, _: m.apply("tanh", h))
        return {"y": m.linear(hidden, "down", 16)}

    assert_program_matches(EMULATOR, tmp_path / "weights", program, steps=1, gpus=2)


def test_merging_events_takes_little_memory_in_a_long_chain():
    """Each task comes after all the earlier ones, so a set of those for each would be quadratic."""
    target = EMULATOR.target(sms=16)
    tasks = run_passes(build(large_graphs.matmuls, 100, rows=16)._function(target), target, fuse, merge_events)
    tracemalloc.start()
    merge_events(tasks, target)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2000 * len(tasks.tasks)
