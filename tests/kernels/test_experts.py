"""Mixtures of experts against transformers, which is held to the engine's choices, and those to its own."""

from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save_file

import mpkc
from mpkc.emulator import Emulator
from mpkc.frontend import lower_model
from mpkc.ir import ops
from mpkc.ir.rows import Rows
from mpkc.ir.tasks import Wait
from mpkc.ir.verify_schedule import ScheduleError, verify_schedule
from mpkc.oracle import run_reference
from mpkc.passes import lower
from mpkc.passes.sharding import shard
from runtime_loader.artifact.folder import open_artifact
from runtime_loader.errors import KernelError, MpkcError
from tests.support.damage import build_damaged, drop, find_tasks
from tests.support.devices import ALL_ENTRY_POINTS, COUNTERS_ONLY, EMULATOR, on
from tests.support.graph_interpreter import read_tensors
from tests.support.launches import (
    Row,
    borrowed_pages,
    decode,
    logits_of,
    prefill_tokens,
)
from tests.support.matching import EXACT_ERROR, assert_same_bits
from tests.support.other_toys import MIXTURES, write_other_toy
from tests.support.quantized.toys import config_of, quantize_toy
from tests.support.toys import toy_tokens
from tests.support.user import ROOT, SMALL, succeeds

TOKENS = toy_tokens(26, 301)
PUBLISHED = ROOT.parent / "shared/models"


def write_mixture(folder, family, fused=False, edit=None, **changes):
    """transformers holds the experts fused. Apart, they have the names of the published checkpoints."""
    tensors = {name: tensor.copy() for name, tensor in read_tensors(write_other_toy(folder, family, **changes)).items()}
    for name in [name for name in tensors if name.endswith("gate_up_proj") and not fused]:
        block = name.removesuffix(".experts.gate_up_proj")
        matrices = *np.split(tensors.pop(name), 2, axis=1), tensors.pop(f"{block}.experts.down_proj")
        modules = ("w1", "w3", "w2") if family == "mixtral" else ("gate_proj", "up_proj", "down_proj")
        for module, stack in zip(modules, matrices, strict=True):
            tensors |= {f"{block}.experts.{n}.{module}.weight": matrix.copy() for n, matrix in enumerate(stack)}
    if family == "mixtral" and not fused:
        tensors = {name.replace(".mlp.", ".block_sparse_moe."): tensor for name, tensor in tensors.items()}
    if edit:
        edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def through_all_entry_points(engine):
    """Prefills one sequence, steps it alone, and then with a second. Gives the logits and the routes of each."""
    backend, logits, routes = engine.backend, [[], []], [[], []]

    def step(rows):
        for own_logits, own_routes, one, chosen in zip(
            logits, routes, logits_of(engine, rows, 1)[0], backend.last_routes().swapaxes(0, 1), strict=False
        ):
            own_logits.append(one)
            own_routes.append(chosen[:, None])

    with borrowed_pages(engine, 128) as (first, second):
        prefill_tokens(engine, TOKENS[:20], [first])
        routes[0].append(backend.last_routes())
        for position in (20, 21, 22):
            step([Row(token_ids=TOKENS, cached=position, pages=[first])])
        for n in range(3):
            step(
                [
                    Row(token_ids=TOKENS, cached=23 + n, pages=[first]),
                    Row(token_ids=TOKENS[::-1], cached=n, pages=[second]),
                ]
            )
    return [(np.stack(own), np.concatenate(chosen, axis=1)) for own, chosen in zip(logits, routes, strict=True)]


def assert_mixture_matches(engine, toy):
    def comparisons():
        for tokens, (logits, routes) in zip((TOKENS, TOKENS[:-4:-1]), through_all_entry_points(engine), strict=True):
            whole, last = run_reference(toy, tokens, routes=routes), slice(-len(logits), None)
            yield replace(whole, logits=whole.logits[last], bf16_errors=whole.bf16_errors[last]).compare(logits)

    for comparison in comparisons():
        assert comparison.matches, str(comparison)
    if isinstance(engine.backend, Emulator):
        engine.backend.exact = True
        for comparison in comparisons():
            assert comparison.mean_error <= EXACT_ERROR and comparison.routing_gap < 0.01


def assert_prefill_fills_several_blocks(engine, toy):
    tokens = toy_tokens(150, 301)
    with borrowed_pages(engine, len(tokens)) as pages:
        prefill_tokens(engine, tokens[:-1], pages)
        routes = engine.backend.last_routes()
        logits = logits_of(engine, [Row(token_ids=tokens, cached=149, pages=pages)], 1)[0]
        whole = run_reference(toy, tokens, routes=np.concatenate([routes, engine.backend.last_routes()], axis=1))
    assert np.bincount(routes[0].ravel()).max() > 128
    assert replace(whole, logits=whole.logits[-1:], bf16_errors=whole.bf16_errors[-1:]).compare(logits).matches


@on("emulator", "gpu")
@pytest.mark.parametrize(
    ("family", "fused", "changes", "target"),
    [
        ("mixtral", False, {}, {}),
        ("mixtral", True, {"sliding_window": 9, "intermediate_size": 384}, {"gpus": 4}),
        ("mixtral", False, {"num_local_experts": 2, "num_experts_per_tok": 1}, {"gpus": 2, **COUNTERS_ONLY}),
        ("qwen3_moe", True, {"norm_topk_prob": True, "moe_intermediate_size": 96, "mlp_only_layers": [0]}, {"sms": 7}),
        ("qwen3_moe", False, {"embedding_std": 0.003}, {"gpus": 3, "sms": 2}),
    ],
    ids=str,
)
def test_a_mixture_matches_in_every_entry_point(tmp_path, device, family, fused, changes, target):
    toy = write_mixture(tmp_path / "toy", family, fused, **changes)
    with device.load(device.build_model(toy, **ALL_ENTRY_POINTS, **target)) as engine:
        assert_mixture_matches(engine, toy)


@on("host", "gpu")
def test_the_device_code_matches_under_any_routing_and_stops_at_any_step(tmp_path, device):
    def all_to_the_same_experts(tensors):
        for name in (name for name in tensors if name.endswith("mlp.gate.weight")):
            tensors[name][:] = 0

    toy = write_mixture(tmp_path / "toy", "qwen3_moe", moe_intermediate_size=136)
    skewed = write_mixture(tmp_path / "skewed", "qwen3_moe", True, all_to_the_same_experts, moe_intermediate_size=136)
    out = device.build_model(toy, sms=2, **ALL_ENTRY_POINTS)
    with device.load(out) as engine:
        assert_mixture_matches(engine, toy)
        with borrowed_pages(engine, 3 * 64) as pages:
            rows = [Row(token_ids=[5 + page], pages=[page]) for page in pages]
            assert_same_bits(logits_of(engine, rows[:2], 2), logits_of(engine, rows, 2)[:, :2])
            for some in (rows[:1], rows):
                assert len(list(decode(engine, some, 60, interrupted=lambda: True))) < 60
    with device.load(out, skewed) as engine:
        assert_mixture_matches(engine, skewed)
        assert (engine.backend.last_routes() == [0, 1, 2]).all()
        assert_prefill_fills_several_blocks(engine, skewed)


def test_quantized_experts_match_on_two_ranks(tmp_path, device):
    twin = write_mixture(tmp_path / "twin", "mixtral", intermediate_size=320)
    toy = quantize_toy(twin, tmp_path / "toy", "awq", lambda name: ".layers." in name and ".gate." not in name)
    with device.load(
        device.build_model(toy, sms=2, gpus=2, bulk_copies=False, wgmma=False, **ALL_ENTRY_POINTS)
    ) as engine:
        assert_mixture_matches(engine, twin)


def test_the_reference_refuses_a_choice_that_is_no_near_tie(tmp_path):
    toy = write_mixture(tmp_path / "toy", "mixtral")
    with EMULATOR.load(EMULATOR.build_model(toy, **ALL_ENTRY_POINTS)) as engine:
        _, routes = through_all_entry_points(engine)[0]
    wrong = run_reference(toy, TOKENS, routes=(routes + 1) % 4)
    assert wrong.routing_gap > 10 and not wrong.compare(wrong.logits).matches


def test_a_choice_that_never_comes_is_named(tmp_path, device):
    toy = write_mixture(tmp_path / "toy", "mixtral")
    out = build_damaged(device, toy, lambda schedule: drop(schedule, *find_tasks(schedule, "route")[0]), sms=2)
    with device.load(out) as engine, pytest.raises(KernelError, match=r"task 'gate_proj\+up_proj' \(iteration 0"):
        engine.backend.patience_us = 20_000
        engine.logits([1])


def test_whoever_reads_what_experts_wrote_waits_for_all_their_tasks():
    target = EMULATOR.target(sms=4, max_tagged_elements=0)
    schedule = lower(lower_model(MIXTURES["mixtral"]).graph, target, Rows("batch", 4)).schedule
    for sm, n in find_tasks(schedule, "sum"):
        (wait,) = (command for command in schedule.lists[sm][n - 1 : n] if isinstance(command, Wait))
        assert schedule.events[wait.event].arrivals == 4
        with pytest.raises(ScheduleError, match=r"'sum' on SM|'down_proj' on SM . writes .* before the read"):
            verify_schedule(drop(schedule, sm, n - 1), target.shared_bytes)


def test_ranks_add_up_their_experts_before_they_exchange():
    graph = shard(lower_model(MIXTURES["qwen3_moe"] | {"moe_intermediate_size": 768}).graph, EMULATOR.target(gpus=4))
    assert [value.inputs[0].size for value in graph.values if isinstance(value.op, ops.Exchange) and value.loop] == [
        40,
        40,
    ]
    assert {value.op.weights[0].shape for value in graph.values if getattr(value.op, "choices", 0)} == {
        (192, 40),
        (40, 192),
    }


def test_a_step_reads_only_the_chosen_experts_and_verify_follows_them(tmp_path, quick_builds):
    model = write_mixture(tmp_path / "model", "mixtral", fused=True)
    succeeds("build", model, "-o", tmp_path / "out", "--quantize", "fp8", *SMALL)
    assert "emulator, matches" in succeeds("verify", tmp_path / "out", "--device", "cpu", "--tokens", 12).out
    layer = 72 * (72 + 36 + 36 + 72) + 4 * 72 + 2 * 3 * 72 * 128
    kernel = open_artifact(mpkc.build(model, tmp_path / "plain", target="h100", sms=3, max_batch=1)).manifest.kernel
    assert kernel.weight_bytes_per_step == 2 * (2 * layer + 301 * 72)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mlp_only_layers": ["first"]}, "mlp_only_layers"),
        ({"decoder_sparse_step": 0}, "decoder_sparse_step"),
        ({"moe_intermediate_size": 100}, "moe_intermediate_size is 100.*multiple of 8"),
        ({"num_experts": 513}, "num_experts.*limit of 512"),
        ({"num_experts": 2}, "num_experts_per_tok.*limit of 2"),
        ({"quantization_config": config_of("gptq-act-order")}, "desc_act.*experts"),
    ],
)
def test_what_is_not_built_is_refused_by_name(changes, message):
    with pytest.raises(MpkcError, match=message):
        lower_model(MIXTURES["qwen3_moe"] | changes)


@pytest.mark.skipif(not PUBLISHED.exists(), reason="the published configs are not beside the repository")
@pytest.mark.parametrize("model", ["Mixtral-8x7B", "Phi-4-mini-instruct", "Qwen3-30B-A3B-FP8", "Qwen3-32B-FP8"])
def test_a_published_config_is_lowered_and_proved(tmp_path, quick_builds, model):
    out = mpkc.build(PUBLISHED / model, tmp_path / "out", config_only=True, target="h100", gpus=2, sms=16)
    assert len(open_artifact(out).manifest.kernel.entry_points) == 3
