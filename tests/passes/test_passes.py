"""What each pass does to a small graph. That the results are still right is the subject of the other tests."""

import json
from dataclasses import replace
from itertools import pairwise

import pytest

from mpkc.frontend import layers, lower_model
from mpkc.ir import builder, ops
from mpkc.ir.builder import Weight
from mpkc.ir.formula import OperandTotal
from mpkc.ir.rows import Rows
from mpkc.ir.schedule import Run, split_segments
from mpkc.ir.tasks import Wait
from mpkc.kernels.attention.tasks import Attend, Merge
from mpkc.kernels.elementwise.tasks import Map
from mpkc.kernels.matmul.tasks import Matmul
from mpkc.passes import lower, lower_to_stages
from mpkc.passes.rewriting import rewrite
from mpkc.pipeline.compiler import lower_entry_points
from mpkc.targets.target import load_target, presets
from runtime_loader.errors import MpkcError
from tests.support import functions
from tests.support.devices import ALL_ENTRY_POINTS, COUNTERS_ONLY, EARLY_SPLIT, EMULATOR
from tests.support.toys import toy_config

X = builder.array_input("x", 64)
TARGET = EMULATOR.target(sms=4)


def lower_toy(sms=4, target=None, **config):
    return lower(lower_model(toy_config("qwen3", **config)).graph, EMULATOR.target(sms, **target or {}))


def stages_of(**outputs):
    return lower(builder.function(**outputs), TARGET).schedule.graph.stages


def products_of(graph):
    return [value for value in graph.values if isinstance(value.op, ops.MatMul)]


def tasks_of(tasks, name):
    return {n: task for n, task in enumerate(tasks.tasks) if tasks.graph.stages[task.stage].name == name}


def elements(accesses):
    return {(a.ref, a.writes, n) for a in accesses for start, stop in a.region for n in range(start, stop)}


def test_products_of_one_vector_merge_unless_a_weight_is_shared():
    a, b, shared = (Weight(name, (64, 64)) for name in ("a", "b", "shared"))
    joined = builder.matmul(X, a) + builder.matmul(X, b) + builder.matmul(X, shared)
    graph = rewrite(builder.function(y=builder.matmul(joined, shared)), TARGET)
    assert [product.op.weights for product in products_of(graph)] == [(a, b), (shared,), (shared,)]


def test_a_scale_from_a_reduction_moves_past_the_product():
    graph = builder.function(y=layers.linear(layers.rms_norm(X, "norm", 1e-5), "w", 8))
    (product,) = products_of(rewrite(graph, TARGET))
    assert [type(factor.op) for factor in product.inputs[0].inputs] == [ops.Input, ops.Parameter]

    (stage,) = lower(graph, TARGET).schedule.graph.stages
    assert any(isinstance(instruction, OperandTotal) for instruction in stage.epilogue.instructions)


def test_a_scale_for_each_group_stays_before_the_product():
    groups = builder.reshape(X, 4, 16)
    graph = builder.function(y=layers.linear(builder.flatten(groups * builder.mean(groups)), "w", 8))
    assert [value.op for value in rewrite(graph, TARGET).values] == [value.op for value in graph.values]


def test_deferring_a_scale_keeps_a_gated_epilogue():
    gated = builder.elementwise("sigmoid", layers.linear(X, "gate", 32)) * layers.linear(X, "up", 32)
    first, second = stages_of(y=layers.linear(layers.rms_norm(gated, "norm", 1e-5), "down", 8))
    assert (first.ways, second.ways) == (2, 1)


@pytest.mark.parametrize(
    "preset", ["gemma-3-1b", "llama-3.1-70b", "qwen2.5-0.5b", "qwen3-30b-a3b", "qwen3-8b", "qwen3.5-9b"]
)
@pytest.mark.parametrize("gpus", [1, 4])
def test_the_cost_model_defers_a_models_norms_only_for_one_row(preset, gpus):
    """Many rows have a stage for their operand, which finishes the reduction anyway."""
    graph = lower_model(json.loads(presets()[preset].read_text())).graph
    h100 = load_target("h100").model_copy(update={"gpus": gpus})
    for rows in (Rows(), Rows("batch", 8), Rows("batch", 16), Rows("prefill", 2048)):
        stages = lower_to_stages(replace(graph, rows=rows), h100).stages
        projection = next(stage for stage in stages if stage.name == "q_proj+k_proj+v_proj")
        assert any(isinstance(x, OperandTotal) for x in projection.epilogue.instructions) == (rows.kind == "single")
        assert "reduce" not in [stage.name for stage in stages]


def test_values_that_are_reused_again_and_again_are_visited_once():
    power, scale = X, builder.mean(X)
    for _ in range(50):
        power, scale = power * power, scale + scale
    (stage,) = stages_of(y=layers.linear(power * scale, "w", 8))
    assert len(stage.operand.instructions) + len(stage.epilogue.instructions) < 120


def test_a_layer_fuses_into_four_matmuls_and_attention():
    graph = lower_toy(sms=2).schedule.graph
    assert graph.iterations == (1, 2, 1)
    layer = [(stage.name, getattr(stage, "ways", None)) for stage in graph.stages if stage.segment == 1]
    assert layer == [
        ("q_proj+k_proj+v_proj", 1),
        ("attention", None),
        ("o_proj", 1),
        ("gate_proj+up_proj", 2),
        ("down_proj", 1),
    ]


def test_a_reduction_of_another_length_gets_a_stage_of_its_own():
    pooled = builder.flatten(builder.reduce("max", builder.reshape(X, 4, 16)))
    reduction, product = stages_of(y=layers.linear(pooled, "w", 8))
    assert isinstance(reduction, Map) and reduction.reduces and isinstance(product, Matmul)


def test_a_loop_invariant_product_runs_before_the_loop():
    result = builder.repeat(3, X, lambda h: layers.linear(h, "varies.{}", 64) + layers.linear(X, "invariant", 64))
    graph = lower(builder.function(y=result), TARGET).schedule.graph
    assert {stage.name: stage.segment for stage in graph.stages if isinstance(stage, Matmul)} == {
        "invariant": 0,
        "{}": 1,
    }


def test_tied_embeddings_are_stored_once():
    weights = lower_toy(tie_word_embeddings=True).schedule.graph.weights
    assert [part.name for weight in weights for part in weight.parts].count("model.embed_tokens.weight") == 1


def test_more_layers_add_no_tasks():
    assert lower_toy(num_hidden_layers=80).schedule.lists == lower_toy(num_hidden_layers=3).schedule.lists


@pytest.mark.parametrize(("sms", "splits"), [(3, 1), (4, 2), (9, 4)])
def test_attention_splits_over_the_sms_that_its_heads_leave(sms, splits):
    stages = lower_toy(sms).schedule.graph.stages
    assert [stage.max_splits for stage in stages if isinstance(stage, Attend)] == [splits]
    assert any(isinstance(stage, Merge) for stage in stages) == (splits > 1)


@pytest.mark.parametrize(("rows", "splits"), [(1, 6), (2, 3), (4, 3), (5, 6), (6, 1)])
def test_the_callers_caches_are_split_only_as_far_as_evens_the_load(rows, splits):
    target = EMULATOR.target(sms=12)
    attend = lower_to_stages(functions.given_attention(rows=rows).graph._function(target), target).stages[0]
    assert (attend.units, attend.splits) == (12, splits)


@pytest.mark.parametrize("sms", [16, 33, 132])
def test_products_of_one_input_merge_on_any_number_of_sms(sms):
    graph = lower_model(json.loads(presets()["qwen3-8b"].read_text())).graph
    names = {stage.name for stage in lower_to_stages(graph, EMULATOR.target(sms)).stages}
    assert {"q_proj+k_proj+v_proj", "gate_proj+up_proj"} <= names


def test_a_product_is_shared_evenly_over_all_sms():
    lowered = lower_toy(sms=5)
    tasks = tasks_of(lowered.tasks, "o_proj").values()
    assert sorted(task.count for task in tasks) == [2, 2, 2, 3, 3]
    (stage,) = {task.stage for task in tasks}
    assert all(
        [c.stage for c in commands if isinstance(c, Run)].count(stage) == 1 for commands in lowered.schedule.lists
    )


def test_a_task_depends_only_on_the_tasks_whose_outputs_it_reads():
    # Eight tasks of 32 rows give one head each: four of queries, two of keys, two of values.
    tasks = lower_toy(sms=8).tasks
    heads = list(tasks_of(tasks, "q_proj+k_proj+v_proj"))
    first, second, *_ = tasks_of(tasks, "attention").values()
    for task, expected in ((first, [0, 1, 4, 6]), (second, [2, 3, 5, 7])):
        assert {n for dependency in task.dependencies for n in dependency.producers} == {heads[n] for n in expected}


def test_a_task_declares_what_it_touches_at_every_position():
    """Each split in turn is the last one, and then also reads the row's own key and value."""
    tasks = lower_toy(sms=12, target=EARLY_SPLIT).tasks
    for task in tasks.tasks:
        stage = tasks.graph.stages[task.stage]
        for variant in {stage.variant(position) for position in range(512)}:
            assert elements(stage.accesses(task.first, task.count, variant)) <= elements(task.accesses), stage.name


def test_only_large_buffers_and_the_end_of_a_step_use_counters():
    tasks = lower_toy(target={"max_tagged_elements": 300}).tasks
    counted = {b.name for b, handoff in zip(tasks.graph.buffers, tasks.handoffs, strict=True) if handoff == "counted"}
    assert counted == {"lm_head", "candidates", "decisions"}


def test_tasks_share_an_event_and_skip_what_it_implies():
    tasks = lower_toy(target=COUNTERS_ONLY).tasks
    # down_proj also reads the residual from o_proj, for which gate_proj+up_proj has already waited.
    ((wait,),) = {task.waits for task in tasks_of(tasks, "down_proj").values()}
    assert tasks.events[wait.event].tasks == tuple(tasks_of(tasks, "gate_proj+up_proj"))


def test_an_operand_too_wide_for_shared_memory_is_refused():
    with pytest.raises(MpkcError, match="too wide"):
        stages_of(y=layers.linear(builder.array_input("x", TARGET.shared_bytes // 2), "w", 8))


@pytest.mark.parametrize(
    ("changes", "rows"),
    [
        ({}, {"single": 1}),
        ({"max_batch": 5}, {"single": 1, "batch": 5}),
        ({"prefill_rows": 300}, {"single": 1, "prefill": 512}),
    ],
)
def test_the_target_decides_the_entry_points(changes, rows):
    entries = lower_entry_points(lower_model(toy_config("qwen3")).graph, EMULATOR.target(**changes))
    assert {entry.graph.rows.kind: entry.graph.rows.count for entry in entries} == rows


def test_a_prefill_computes_logits_for_its_outputs_alone_and_shares_the_weights():
    single, _, prefill = lower_entry_points(lower_model(toy_config("qwen3")).graph, EMULATOR.target(**ALL_ENTRY_POINTS))
    rows = {
        (stage.segment, stage.rows.count) for stage in prefill.schedule.graph.stages if stage.rows.subset != "decoding"
    }
    assert rows == {(0, 512), (1, 512), (2, ALL_ENTRY_POINTS["max_batch"])}
    assert prefill.schedule.graph.weights == single.schedule.graph.weights


def test_more_layers_add_no_activations_to_a_batch_with_events():
    def arena_words(layers):
        graph = lower_model(toy_config("qwen3", num_hidden_layers=layers)).graph
        return lower(
            graph, TARGET.model_copy(update={"max_tagged_elements": 0}), Rows("batch", 8)
        ).schedule.memory.arena_words

    assert arena_words(80) == arena_words(3)


def test_a_prefill_spreads_any_number_of_rows_evenly():
    rows = Rows("prefill", 2048).shared_by(132)
    for count in (1, 17, 64, 132, 133, 1000, 2048):
        shares = [range(count)[rows.in_use((sm, sm + 1), count)] for sm in range(132)]
        assert [row for share in shares for row in share] == list(range(count))
        assert max(map(len, shares)) - min(map(len, shares)) <= 1


def test_a_layer_of_a_prefill_waits_only_where_rows_change_their_sm():
    """A norm follows the sums of the matmul before it on the same SM, and no wait repeats what another has shown."""
    graph = lower_model(json.loads(presets()["qwen3-8b"].read_text())).graph
    schedule = lower(graph, load_target("h100"), Rows("prefill", 512, 64)).schedule
    layer, stages = split_segments(schedule.lists[0])[1], schedule.graph.stages
    waiting = [stages[after.stage].kind for before, after in pairwise(layer) if isinstance(before, Wait)]
    assert {"Map", "Append"}.isdisjoint(waiting) and {"FinishMatmul", "Attend", "PrefillMatmul"} <= set(waiting)
