"""The watchdog fires at any moment of a healthy kernel. Every such launch ends, names a wait, and harms nothing."""

import random
import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace

import pytest

from mpkc.pipeline.compiler import lower_entry_points
from runtime_loader.artifact.manifest import ModelInfo
from runtime_loader.errors import KernelError
from runtime_loader.scheduling.sampling import Sampling
from tests.support.damage import build_damaged, drop_the_waits_of
from tests.support.devices import ALL_ENTRY_POINTS, EARLY_SPLIT, on, write_graph_artifact
from tests.support.launches import (
    Row,
    borrowed_pages,
    decode,
    prefill_tokens,
)
from tests.support.other_toys import write_other_toy
from tests.support.programs import trace, write_weights
from tests.support.toys import toy_tokens

SAMPLINGS = {
    "greedy": Sampling(),
    "top-p": Sampling(temperature=1, top_p=0.6, seed=1),
    "top-k with log-probabilities": Sampling(temperature=2, top_k=40, top_p=0.9, seed=2, logprobs=3),
}
NAMED = re.compile(r"Rank 0, SM \d+, task '(.+)' \(iteration \d+, position \d+\) gave up waiting for .+")

SIZES = {
    "host": {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1},
    # The watchdog looks every 20 microseconds, so some tasks must last longer than that.
    "gpu": {"hidden_size": 1024, "intermediate_size": 2048, "num_local_experts": 8, "vocab_size": 100_000},
}
PATIENCE_US = {"host": range(0, 60), "gpu": range(0, 45)}
FAULTS = {"host": 40, "gpu": 2000}


@on("host", "gpu")
@pytest.mark.parametrize("bulk_copies", [True, False], ids=["bulk copies", "cp.async"])
def test_every_forced_fault_ends_in_a_named_error_and_a_usable_device(tmp_path, device, bulk_copies):
    toy = write_other_toy(tmp_path / "toy", "mixtral", head_dim=16, **SIZES[device.name])
    target = ALL_ENTRY_POINTS | EARLY_SPLIT | {"bulk_copies": bulk_copies, "wgmma": bulk_copies}
    prompt, steps = toy_tokens(200 if device.name == "gpu" else 4, 301), 12 if device.name == "gpu" else 2
    with device.load(device.build_model(toy, sms=2, **target)) as engine, borrowed_pages(engine, 3 * 256) as pages:
        backend, usual, rng = engine.backend, engine.backend.patience_us, random.Random(0)

        def launch(name, count, received):
            if name == "prefill":
                prefill_tokens(engine, prompt, pages[8:])
                return
            rows = [Row(token_ids=prompt[n : n + 1], pages=[pages[n]], sampling=SAMPLINGS[name]) for n in range(count)]
            received.extend(decode(engine, rows, steps))

        expected = {(name, count): [] for name in SAMPLINGS for count in (1, 3)} | {("prefill", 1): []}
        for case, received in expected.items():
            launch(*case, received)

        faults, tasks = Counter(), Counter()
        for _ in range(50 * FAULTS[device.name]):
            case, received = rng.choice(list(expected)), []
            backend.patience_us = rng.choice(PATIENCE_US[device.name])
            try:
                launch(*case, received)
            except KernelError as error:
                faults[case] += 1
                tasks[NAMED.match(str(error))[1]] += 1
                assert received == expected[case][: len(received)], "a token was computed from garbage"
                if device.name == "host" and faults.total() % 10:
                    continue
                backend.patience_us, received = usual, []
                launch(*case, received)
            assert received == expected[case]
            if faults.total() >= FAULTS[device.name]:
                break
    print(faults, tasks)
    assert faults.total() >= FAULTS[device.name] and faults.keys() == expected.keys() and len(tasks) > 3


def count_launches_that_end(engine, launch, count):
    """The harness reports a launch that hangs. What one computes from inputs that change does not matter."""
    engine.backend.patience_us, ended = 2000, 0
    with borrowed_pages(engine, 3 * 64) as pages:
        for seed in range(count):
            with suppress(KernelError):
                launch(seed, pages)
            ended += all(rank.device.is_idle() for rank in engine.backend.ranks)
    return ended


@on("host", "gpu")
def test_products_of_experts_end_when_their_plan_changes_under_them(tmp_path, device):
    toy = write_other_toy(tmp_path / "toy", "mixtral", head_dim=16, **SIZES["host"] | {"num_hidden_layers": 2})
    damage = drop_the_waits_of("gate_proj+up_proj")
    out = build_damaged(device, toy, damage, ["batch", "prefill"], sms=3, **ALL_ENTRY_POINTS)
    with device.load(out) as engine:

        def launch(seed, pages):
            if seed % 2:
                prefill_tokens(engine, toy_tokens(1 + seed % 3 * 4, 301, seed), pages)
            else:
                list(decode(engine, [Row(token_ids=[seed + n], pages=[pages[n]]) for n in range(3)], 2))

        assert count_launches_that_end(engine, launch, 16) == 16


@on("host", "gpu")
def test_sampling_ends_when_its_candidates_change_under_it(tmp_path, device):
    graph = trace(lambda m: {"logits": m.linear(m.embed("tokens", 601, 16) * 8, "head", 601)})
    write_weights(tmp_path / "weights", graph)
    target, damage = device.target(sms=3, max_batch=3), drop_the_waits_of("final_sampling")
    entries = [replace(entry, schedule=damage(entry.schedule)) for entry in lower_entry_points(graph, target)]
    info = ModelInfo(name="head", model_type="graph", vocab_size=601, max_seq_len=64, settings=(), tied={})
    with device.load(write_graph_artifact(tmp_path / "weights", device.emit(entries, target), info)) as engine:

        def launch(seed, pages):
            rows = [Row(token_ids=[3 * seed + n], pages=[], sampling=SAMPLINGS["top-p"]) for n in range(3)]
            list(decode(engine, rows, 10))

        assert count_launches_that_end(engine, launch, 20) == 20
