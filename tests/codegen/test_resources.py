"""A decode kernel keeps everything in registers: a spill would put memory traffic on every wait's critical path."""

import json

import pytest

from benchmarks import search
from mpkc.frontend import lower_model
from mpkc.pipeline.compiler import compile_graph
from mpkc.targets.target import load_target, presets, target_names

pytestmark = pytest.mark.slow


def graph_of(preset, **changes):
    return lower_model(json.loads(presets()[preset].read_text()) | changes).graph


def assert_no_decode_kernel_spills(graph, target):
    stacks = {entry.kind: entry.stack_bytes for entry in compile_graph(graph, target).kernel.entry_points}
    assert (stacks["single"], stacks["batch"] if target.max_batch > 1 else 0) == (0, 0)


@pytest.mark.parametrize(
    ("preset", "changes", "options"),
    [
        ("qwen2.5-0.5b", {}, {"max_batch": 1}),
        ("llama-3.2-1b", {}, {"max_batch": 8}),
        ("qwen3-8b", {}, {"max_batch": 16}),
        ("qwen3-0.6b", {"head_dim": 256, "num_key_value_heads": 4}, {"max_batch": 1}),
        ("llama-3.1-70b", {}, {"gpus": 8, "max_batch": 16}),
    ],
    ids=str,
)
def test_no_stack_frame_and_no_spill(preset, changes, options):
    target = load_target("h100").model_copy(update={"prefill_rows": 0} | options)
    assert_no_decode_kernel_spills(graph_of(preset, **changes), target)


@pytest.mark.parametrize("name", ["h100", "a100"])
@pytest.mark.parametrize("rows", [1, 8])
def test_a_function_over_the_callers_cache_has_no_spill(name, rows):
    target = load_target(name)
    function = search.graph_of(search.decoder_layer, rows)._function(target)
    (entry,) = compile_graph(function, target).kernel.entry_points
    assert "attention" in dict(map(reversed, entry.stages)) and entry.stack_bytes == 0


@pytest.mark.parametrize("name", sorted(set(target_names()) - {"h100"}))
def test_every_target_compiles_without_a_spill(name):
    """The first target with each set of instructions has all entry points. The others compile the same source."""
    target = load_target(name)
    alike = (
        x for x in map(load_target, target_names()) if (x.bulk_copies, x.wgmma) == (target.bulk_copies, target.wgmma)
    )
    options = {"prefill_rows": 256} if next(alike) == target else {"max_batch": 1, "prefill_rows": 0}
    assert_no_decode_kernel_spills(graph_of("qwen3-8b"), target.model_copy(update=options))
