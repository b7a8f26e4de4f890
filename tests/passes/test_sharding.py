"""The sharding pass, and the proof of what it leads to."""

import json
from collections import Counter
from dataclasses import replace
from itertools import product

import pytest

from mpkc.frontend import lower_model
from mpkc.ir import builder, ops
from mpkc.ir.printer import format_graph
from mpkc.ir.rows import SINGLE, Rows
from mpkc.ir.schedule import Run, Signal
from mpkc.ir.verify_schedule import ScheduleError, verify_schedule
from mpkc.passes import lower, lower_to_stages
from mpkc.passes.sharding import shard
from mpkc.passes.sharding.splits import Split
from mpkc.targets.target import presets
from runtime_loader.errors import KernelError
from tests.support.damage import build_damaged, find
from tests.support.devices import COUNTERS_ONLY, EMULATOR, on
from tests.support.programs import assert_program_matches, trace
from tests.support.toys import toy_config, write_toy

GRAPH = lower_model(toy_config("qwen3", num_hidden_layers=5)).graph
TARGET = EMULATOR.target(sms=3, gpus=4)
ENTRIES = pytest.mark.parametrize("rows", [SINGLE, Rows("batch", 3), Rows("prefill", 512)], ids=lambda rows: rows.kind)


def preset(name):
    return lower_model(json.loads(presets()[name].read_text())).graph


def weights_by_module(graph):
    weights = (weight for value in graph.values for weight in ops.weights_of(value.op))
    return {weight.name.split(".")[-2]: weight for weight in weights}


def exchanges(graph):
    return [value.op.routing for value in graph.values if isinstance(value.op, ops.Exchange)]


def test_every_head_is_counted_once_and_finds_its_cache():
    for cache_heads, group, ranks in product(range(1, 18), range(1, 10), range(2, 9)):
        split = Split.of_heads(cache_heads * group, cache_heads, ranks)
        cache = split.of_cache(cache_heads)
        counted = [head for span in split.inputs().spans for head in range(span.start, span.stop)]
        assert counted == list(range(cache_heads * group))
        for start, cache_start, span in zip(split.starts, cache.starts, split.inputs().spans, strict=True):
            assert (span.start - span.at, span.stop) == (start, start + split.size)
            used = [cache_start + own * cache.size // split.size for own in range(split.size)]
            assert used == [head // group for head in range(start, start + split.size)]


@pytest.mark.parametrize(
    ("model", "gpus", "queries", "keys"),
    [
        ("llama-3.1-70b", 8, 8, 1),
        ("qwen3-8b", 4, 8, 2),
        ("smollm2-135m", 4, 3, 1),
        ("smollm2-135m", 8, 2, 1),
        ("qwen2.5-0.5b", 4, 4, 1),
    ],
)
def test_a_layer_has_two_all_reduces_and_no_whole_matrix(model, gpus, queries, keys):
    graph = shard(preset(model), TARGET.model_copy(update={"gpus": gpus}))
    assert exchanges(graph) == ["broadcast"] * 3
    (attention,) = (value for value in graph.values if isinstance(value.op, ops.Attention))
    assert [operand.shape[0] for operand in attention.inputs] == [queries, keys]
    for module, weight in weights_by_module(graph).items():
        axis = None if "norm" in module else int(module in ("o_proj", "down_proj"))
        assert (weight.shards and weight.shards.axis) == axis, module
    assert graph.tensors == preset(model).tensors


@pytest.mark.parametrize("model", ["llama-3.2-1b", "llama-3.1-70b"], ids=["tied", "untied"])
def test_each_of_eight_ranks_holds_an_eighth(model):
    def weight_bytes(gpus):
        weights = lower_to_stages(preset(model), TARGET.model_copy(update={"gpus": gpus})).weights
        return sum(weight.bytes * weight.copies for weight in weights)

    assert 8 * weight_bytes(8) == pytest.approx(weight_bytes(1), rel=1e-3)


def test_a_prefill_sums_each_part_once():
    graph = shard(replace(GRAPH, rows=Rows("prefill", 256)), TARGET)
    assert exchanges(graph) == ["scatter", "broadcast"] * 2 + ["broadcast"]


def test_the_product_sends_and_the_all_reduce_adds_the_residual():
    stages = lower(GRAPH, TARGET).schedule.graph
    in_layer = [stage for stage in stages.stages if stage.segment == 1]
    sends = {stage.name for stage in in_layer if stages.buffers[stage.output.buffer].routing}
    assert sends == {"o_proj", "down_proj"}
    assert Counter(stage.name for stage in in_layer if stage.kind == "Map") == {"all_reduce": 2}


def test_the_printed_graph_shows_the_shards():
    text = format_graph(shard(preset("smollm2-135m"), TARGET))
    assert "o_proj.weight'[576, 192]{axis 1: 0:192 | 192:384 | 384:576 | 576:576@192}" in text


def fused_gate_and_up(m):
    both = m.linear(m.input("x", 40), "both", 2 * 50, bias=True)
    return {"y": m.linear(m.slice(both, 0, 50) * m.slice(both, 50, 100), "down", 24)}


def hidden_values_also_wanted(m):
    hidden = m.linear(m.input("x", 40), "up", 50)
    return {"y": m.linear(hidden, "down", 24), "hidden": hidden}


def norm_between_products(m):
    return {"y": m.linear(m.rms_norm(m.linear(m.input("x", 40), "up", 50), "norm"), "down", 24)}


@on("emulator")
@pytest.mark.parametrize(
    ("program", "count"), [(fused_gate_and_up, 1), (hidden_values_also_wanted, 2), (norm_between_products, 2)]
)
def test_a_graph_is_divided_as_far_as_its_meaning_allows(tmp_path, device, program, count):
    """Only the emulator runs a function on several ranks. The loader gives it one GPU."""
    assert len(exchanges(shard(trace(program), TARGET))) == count
    assert_program_matches(device, tmp_path / "weights", program, gpus=3)


def test_a_graph_without_products_needs_no_exchange():
    assert not exchanges(shard(builder.function(y=builder.array_input("x", 8) * 2), TARGET))


def confined_to_a_rank(schedule, event):
    events = list(schedule.events)
    events[event] = replace(events[event], collective=False)
    return replace(schedule, events=tuple(events))


def event_after(schedule, name):
    stages, lists = schedule.graph.stages, schedule.lists
    pairs = ((lists[sm][n - 1], lists[sm][n]) for sm, n in find(schedule, Signal))
    return next(signal.event for run, signal in pairs if isinstance(run, Run) and stages[run.stage].name == name)


@ENTRIES
def test_the_proof_needs_the_other_ranks_in_each_exchange(rows):
    schedule = lower(GRAPH, TARGET.model_copy(update=COUNTERS_ONLY), rows).schedule
    for name in ("o_proj", "down_proj", *(["all_reduce"] if rows.kind == "prefill" else ["lm_head", "final_sampling"])):
        with pytest.raises(ScheduleError, match="with nothing to order it after the write"):
            verify_schedule(confined_to_a_rank(schedule, event_after(schedule, name)), TARGET.shared_bytes)


def test_the_proof_needs_the_other_ranks_at_the_end_of_a_step():
    schedule = lower(GRAPH, TARGET).schedule
    with pytest.raises(
        ScheduleError, match=r"'final_sampling' on SM . overwrites .* while the step or iteration before"
    ):
        verify_schedule(confined_to_a_rank(schedule, event_after(schedule, "partial_sampling")), TARGET.shared_bytes)


@pytest.mark.parametrize("rows", [Rows("batch", 3), Rows("prefill", 512)], ids=lambda rows: rows.kind)
def test_the_layers_of_many_rows_share_their_exchanged_buffers(rows):
    schedule = lower(GRAPH, TARGET.model_copy(update={"max_tagged_elements": 0}), rows).schedule
    placed = zip(schedule.graph.buffers, schedule.memory.placements, strict=True)
    assert {place.copies for buffer, place in placed if buffer.routing and buffer.segment == 1} == {1}


def test_the_emulator_notices_a_wait_that_leaves_out_the_other_ranks(tmp_path):
    def damage(schedule):
        return confined_to_a_rank(schedule, event_after(schedule, "o_proj"))

    out = build_damaged(EMULATOR, write_toy(tmp_path / "toy", "llama"), damage, gpus=2, sms=1, **COUNTERS_ONLY)
    with (
        EMULATOR.load(out) as engine,
        pytest.raises(KernelError, match=r"Rank 0, .*'all_reduce' read .* before it was"),
    ):
        engine.logits([1])
