"""A model's layers, divided among hosts."""

import json
from itertools import combinations, pairwise

import numpy as np
import pytest

import mpkc
from mpkc.frontend import lower_model
from mpkc.oracle import run_reference
from mpkc.passes.hosts import balanced_edges, cut_into_hosts
from mpkc.pipeline.fitting import check_memory
from mpkc.targets.target import load_target, presets
from runtime_loader.artifact.folder import open_artifact
from runtime_loader.errors import MpkcError, UsageError, as_flag
from tests.support.devices import ALL_ENTRY_POINTS, on
from tests.support.hosts import build_for_hosts, load_in_turn
from tests.support.tour_of_entries import assert_tour_matches
from tests.support.toys import write_toy
from tests.support.user import assert_refused, cli, toy

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def graph_of(preset, **changes):
    return lower_model(json.loads(presets()[preset].read_bytes()) | changes).graph


def test_no_other_cut_has_a_smaller_largest_range():
    rng = np.random.default_rng(0)
    for _ in range(200):
        sizes = (rng.integers(1, 30, rng.integers(2, 9)) ** 2).tolist()
        parts = rng.integers(2, len(sizes) + 1)

        def largest(edges, sizes=sizes):
            return max(sum(sizes[start:stop]) for start, stop in pairwise(edges))

        cuts = [[0, *inner, len(sizes)] for inner in combinations(range(1, len(sizes)), parts - 1)]
        assert (edges := balanced_edges(sizes, parts)) in cuts and largest(edges) == min(map(largest, cuts))
    assert sorted(np.diff(balanced_edges([1] * 10, 4))) == [2, 2, 3, 3]


@pytest.mark.parametrize("preset", ["qwen3-0.6b", "nemotron-3-nano", "glm-4.7-flash"])
def test_the_hosts_have_each_weight_once_and_like_amounts(preset):
    whole = graph_of(preset)
    hosts = [host.graph for host in cut_into_hosts(whole, 3, compresses=False)]
    names = [name for host in hosts for name in host.tensors if "embed" not in name]
    assert sorted(names) == sorted(name for name in whole.tensors if "embed" not in name)
    sizes = [sum(map(np.prod, host.tensors.values())) for host in hosts]
    assert max(sizes) < 1.15 * min(sizes)


@on("host", "gpu")
def test_the_device_source_passes_the_residual_on(device, tmp_path):
    folder, ranks = write_toy(tmp_path / "toy", "llama", num_hidden_layers=3), 2 if device.name == "gpu" else 1
    with load_in_turn(device, build_for_hosts(device, folder, 3, sms=2, gpus=ranks, **ALL_ENTRY_POINTS)) as engine:
        assert_tour_matches(engine, folder, reference=lambda *arguments: run_reference(*arguments[:3]))


@pytest.mark.slow
def test_a_build_for_several_hosts_and_targets(tmp_path, quick_builds):
    out = mpkc.build(toy(tmp_path / "model"), tmp_path / "out", hosts=2, target=["h100", "a100"], sms=2, max_batch=1)
    hosts = [host for view in open_artifact(out).for_each_target() for host in view.for_each_host()]
    assert [host.manifest.kernel.folder for host in hosts] == ["", "hosts/1/", "targets/a100/", "targets/a100/hosts/1/"]
    assert [b"SendRows" in host.read("ir/kernel.cu") for host in hosts] == [False, True] * 2
    assert len({cli("build", tmp_path / "model", "--hosts", hosts, "--print-key").out for hosts in (1, 2)}) == 2


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["qwen3-0.6b", "--hosts", 0], "at least 1"),
        (["qwen3-0.6b", "--hosts", 29], "28 layers"),
        (["qwen3-0.6b", "--hosts", 2, "--draft", "ngram"], "--draft works on one host only"),
        (["qwen3-0.6b", "--hosts", 2, "--tuning", "any"], "--tuning works on one host only"),
        (["gemma-4-e4b", "--hosts", 2], "read the KV cache of others"),
    ],
)
def test_what_several_hosts_cannot_do_is_refused_at_build(tmp_path, arguments, phrase):
    assert_refused(cli("build", *arguments, "--config-only", "-o", tmp_path / "out"), 2, phrase)


@pytest.mark.slow
def test_deepseek_v3_is_refused_for_one_host_with_the_flags_that_fit():
    graph, target = graph_of("deepseek-v3", quantization_config=FP8), load_target("h100").model_copy(update={"gpus": 8})
    with pytest.raises(MpkcError) as refusal:
        check_memory(graph, target)
    assert refusal.value.spelled(as_flag).endswith("It fits with --gpus 8 --hosts 2.")
    assert not isinstance(refusal.value, UsageError)
