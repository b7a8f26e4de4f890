"""The token loop: what it chooses, and how it stops."""

import json
import time

import pytest
from safetensors.numpy import save_file

from tests.support.devices import on
from tests.support.graph_interpreter import read_tensors
from tests.support.matching import assert_same_bits
from tests.support.toys import write_toy
from tests.support.wide import USUAL

PROMPT, OTHER_PROMPT = [5, 200, 17], [9, 8, 7, 6, 5]


@pytest.fixture
def toy(tmp_path):
    return write_toy(tmp_path / "toy", "qwen3", max_position_embeddings=1 << 20)


def test_generation_follows_the_largest_logit_and_repeats(device, toy):
    with device.load(device.build_model(toy)) as engine:
        chosen = list(engine.generate(PROMPT, 8))
        logits = engine.logits(PROMPT + chosen[:-1])
        assert chosen == logits[len(PROMPT) - 1 :].argmax(axis=1).tolist()
        assert len(set(chosen)) > 2
        assert_same_bits(engine.logits(PROMPT + chosen[:-1]), logits)


def test_the_lowest_token_wins_among_equal_logits(device, toy):
    tensors = read_tensors(toy)
    head = tensors["lm_head.weight"]
    tensors["lm_head.weight"] = head[[token % 7 for token in range(len(head))]]
    save_file(tensors, toy / "model.safetensors")
    with device.load(device.build_model(toy)) as engine:
        chosen = list(engine.generate(PROMPT, 4))
        assert chosen == engine.logits(PROMPT + chosen[:-1])[len(PROMPT) - 1 :].argmax(axis=1).tolist()


def test_requests_and_loads_leave_no_trace(device, toy):
    out = device.build_model(toy)
    with device.load(out) as engine:
        first = list(engine.generate(PROMPT, 5))
        assert list(engine.generate(OTHER_PROMPT, 5)) != first
        assert list(engine.generate(PROMPT, 5)) == first
    with device.load(out) as engine:
        assert list(engine.generate(PROMPT, 5)) == first


@on("host")
def test_memory_does_not_grow_with_requests_and_is_all_freed(device, toy):
    with device.load(device.build_model(toy)) as engine:
        allocations = engine.backend.gpus[0].allocations
        list(engine.generate(PROMPT, 2))
        before = dict(allocations)
        engine.logits(PROMPT)
        list(engine.generate(PROMPT, 2))
        assert allocations == before
    assert not allocations


@pytest.mark.parametrize("unused_end_tokens", [0, 40])
def test_an_end_token_stops_generation_but_not_the_prompt(device, toy, unused_end_tokens):
    out = device.build_model(toy)
    with device.load(out) as engine:
        free = list(engine.generate(PROMPT, 6))
        chosen_in_prompt = int(engine.logits(PROMPT[:1]).argmax())
    assert chosen_in_prompt not in free[:3] and free[2] not in free[:2]
    unused = [token for token in range(100) if token not in free][:unused_end_tokens]
    end_tokens = [*unused, chosen_in_prompt, PROMPT[1], free[2]]
    (toy / "generation_config.json").write_text(json.dumps({"eos_token_id": end_tokens}))
    with device.load(out, toy) as engine:
        assert list(engine.generate(PROMPT, 6)) == free[:3]
        assert list(engine.generate(PROMPT, 6, ignore_eos=True)) == free


def test_closing_a_generator_stops_the_kernel(device, toy):
    with device.load(device.build_model(toy)) as engine:
        tokens = engine.generate(PROMPT, 500_000)
        first = [next(tokens), next(tokens)]
        start = time.monotonic()
        tokens.close()
        assert list(engine.generate(PROMPT, 2)) == first
        assert time.monotonic() - start < 5


def test_a_later_request_joins_a_running_generation(tmp_path, device):
    toy = USUAL.write(tmp_path / "toy", max_position_embeddings=1 << 20)
    with device.load(USUAL.build(device, toy)) as engine:
        tokens = engine.generate(PROMPT, 100_000)
        first = [next(tokens), next(tokens)]
        assert list(engine.generate(PROMPT, 3)) == [*first, next(tokens)]
