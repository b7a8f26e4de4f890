"""Sizes and targets that take the kernel down each of its paths."""

from dataclasses import dataclass, field

import pytest

from mpkc.ir.schedule import MIN_RING_SLOTS, Run
from mpkc.ir.stages import SLOT_BYTES
from mpkc.kernels.matmul.tasks import Matmul
from mpkc.kernels.program import read_schedule
from mpkc.passes import lower
from runtime_loader.weights.layout import TILE_ROWS
from tests.support.devices import COUNTERS_ONLY, EARLY_SPLIT, MARKS, first_split_position, read_model
from tests.support.matching import assert_matches
from tests.support.toys import ABSENT, toy_tokens, write_toy


@dataclass(frozen=True)
class Shape:
    family: str
    config: dict
    target: dict = field(default_factory=dict)
    host_tokens: int = 0
    """The harness is slow, so it takes only some shapes, and only as far as they need."""


def heads(queries, key_values, size):
    return {"num_attention_heads": queries, "num_key_value_heads": key_values, "head_dim": size}


TILES_AT_ONCE = 32
"""As many as a product has room for partial sums of."""
ONE_LAYER = {"num_hidden_layers": 1}
SHAPES = {
    "head 20, 3 to 1, no tile divides, biases": Shape(
        "llama",
        heads(3, 1, 20) | {"hidden_size": 99, "intermediate_size": 77, "attention_bias": True, "mlp_bias": True},
        {"sms": 2, **EARLY_SPLIT},
        host_tokens=135,
    ),
    "head 6, 1 to 1, tied": Shape("qwen3", heads(5, 5, 6) | {"tie_word_embeddings": True}, {"sms": 2}, host_tokens=20),
    "head_dim null, hidden 576, 3 to 1": Shape(
        "llama", heads(9, 3, None) | {"hidden_size": 576, "tie_word_embeddings": True}, {"sms": 4}
    ),
    "head_dim absent, hidden 896, 7 to 1": Shape(
        "qwen2", heads(14, 2, ABSENT) | {"hidden_size": 896} | ONE_LAYER, {"sms": 2}, host_tokens=4
    ),
    "head 64, 8 to 1": Shape("qwen3", heads(8, 1, 64), {"sms": 3, **EARLY_SPLIT}),
    "head 80, 12 to 1": Shape("qwen3", heads(12, 1, 80) | ONE_LAYER, {"sms": 4, **EARLY_SPLIT}, host_tokens=36),
    "head 128, 16 to 1": Shape("mistral", heads(16, 1, 128), {"sms": 5, **EARLY_SPLIT}),
    "head 128, hidden 1024": Shape(
        "qwen3", heads(2, 1, 128) | {"hidden_size": 1024, "intermediate_size": 24} | ONE_LAYER, host_tokens=10
    ),
    "head 256": Shape("qwen3", heads(2, 1, 256) | ONE_LAYER, {"sms": 3, **EARLY_SPLIT}, host_tokens=68),
    "head 256, 8 to 1, unsplit": Shape("llama", heads(8, 1, 256), {"sms": 2, "max_unsplit_cache_bytes": 1 << 30}),
    "counters, 3 layers": Shape(
        "qwen3",
        heads(2, 1, 128) | {"num_hidden_layers": 3, "intermediate_size": 40},
        {"sms": 2, **COUNTERS_ONLY, **EARLY_SPLIT},
        host_tokens=36,
    ),
    "tags and counters mixed": Shape("qwen2", {}, {"sms": 5, "max_tagged_elements": 100, **EARLY_SPLIT}),
    "fewer tokens than SMs": Shape("llama", {"vocab_size": 4}, {"sms": 5}),
}


@pytest.mark.parametrize(
    ("device", "shape"),
    [
        pytest.param(device, shape, marks=marks, id=f"{device}-{name}")
        for name, shape in SHAPES.items()
        for device, marks in MARKS.items()
        if device != "host" or shape.host_tokens
    ],
    indirect=["device"],
)
def test_a_shape_matches(tmp_path, device, shape):
    toy = write_toy(tmp_path / "toy", shape.family, **shape.config)
    count = {"emulator": 135, "host": shape.host_tokens, "gpu": 500}[device.name]
    out = device.build_model(toy, **shape.target)
    if EARLY_SPLIT.items() <= shape.target.items():
        assert first_split_position(out) < count
    with device.load(out) as engine:
        assert_matches(engine, toy, toy_tokens(count, shape.config.get("vocab_size", 301)))


def test_tasks_of_more_tiles_than_are_summed_at_once(tmp_path, device):
    rows = device.target(sms=2).sms * (TILES_AT_ONCE + 3) * TILE_ROWS + 5
    toy = write_toy(tmp_path / "toy", "llama", vocab_size=rows, intermediate_size=rows // 2, **ONE_LAYER)
    with device.load(device.build_model(toy, sms=2)) as engine:
        schedule = read_schedule(engine.artifact)
        runs = [(schedule.graph.stages[c.stage], c.count) for c in schedule.lists[0] if isinstance(c, Run)]
        long_ways = {s.ways for s, count in runs if isinstance(s, Matmul) and count * s.ways > TILES_AT_ONCE}
        assert long_ways == {1, 2}
        assert_matches(engine, toy, toy_tokens(6, rows))


def test_the_smallest_ring(tmp_path, device):
    toy = write_toy(tmp_path / "toy", "llama", **heads(1, 1, 128), **ONE_LAYER)
    options = {"sms": 1, "max_unsplit_cache_bytes": 1 << 20}
    roomy = lower(read_model(toy).graph, device.target(**options)).schedule
    shared_bytes = roomy.shared_bytes - (roomy.memory.ring_slots - MIN_RING_SLOTS) * SLOT_BYTES
    with device.load(device.build_model(toy, shared_bytes=shared_bytes, **options)) as engine:
        assert read_schedule(engine.artifact).memory.ring_slots == MIN_RING_SLOTS
        assert_matches(engine, toy, toy_tokens(140, 301))
