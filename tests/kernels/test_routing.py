"""The kinds of routers and of shared experts, in small decoders that transformers has too."""

import numpy as np
import pytest

from mpkc.frontend import lower_model
from mpkc.frontend.config import ConfigReader, key
from mpkc.frontend.decoder import LAYER, Variation, pre_norm_decoder
from mpkc.frontend.dimensions import Defaults
from mpkc.frontend.experts import (
    Experts,
    ExpertSizes,
    SigmoidRouting,
    gated,
    read_expert_sizes,
    router,
    router_with_gate,
)
from mpkc.frontend.layers import linear, linears
from mpkc.frontend.model import REGISTERED
from mpkc.ir import builder, ops
from mpkc.oracle.routing import Ranking, routing_gap
from mpkc.passes import lower_to_stages
from mpkc.passes.sharding import shard
from runtime_loader.errors import MpkcError
from tests.support.devices import ALL_ENTRY_POINTS, EMULATOR, on, write_model_artifact
from tests.support.lively import LivelyToy
from tests.support.tour_of_entries import assert_tour_matches
from tests.support.toys import toy_config

MLP = f"{LAYER}.mlp"
DEFAULTS = Defaults(vocab_size=1, intermediate_size=1, max_position_embeddings=512)
TOUR = [{0: (1, 1, 0)}, {0: (20, 2, 0), 1: (3, 1, 0)}, {0: (1, 1, 0), 1: (4, 4, 0)}, {0: (1, 1, 0)}, {1: (1, 1, 0)}]

GATED = toy_config("qwen2") | {
    "model_type": "qwen2_moe",
    "num_experts": 40,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 40,
    "shared_expert_intermediate_size": 96,
}
GROUPED = toy_config("qwen2") | {
    "model_type": "glm4_moe",
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 96,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "partial_rotary_factor": 1.0,
    "first_k_dense_replace": 1,
}
MANY = GROUPED | {"n_routed_experts": 512, "num_experts_per_tok": 22, "moe_intermediate_size": 8, "n_group": 8}


def shared_expert(decoder, x, name, width):
    gate, up = linears(x, f"{MLP}.{name}", {"gate_proj": width, "up_proj": width})
    return linear(decoder.activation(gate) * up, f"{MLP}.{name}.down_proj", x.size)


def sizes_of(decoder, x, experts):
    keys = map(key, [experts, "num_experts_per_tok", "moe_intermediate_size"])
    return read_expert_sizes(decoder.config, x.size, *keys)


def with_a_gate(decoder, x):
    sizes = sizes_of(decoder, x, "num_experts")
    scores, gate = router_with_gate(x, f"{MLP}.gate", sizes.experts, f"{MLP}.shared_expert_gate")
    shared = shared_expert(decoder, x, "shared_expert", GATED["shared_expert_intermediate_size"])
    routes = builder.route(scores, sizes.choices, renormalize=False)
    return shared * gate + Experts(f"{MLP}.experts", sizes, gated(decoder.activation))(x, routes)


def with_groups(decoder, x):
    sizes = sizes_of(decoder, x, "n_routed_experts")
    scores, routing = router(x, f"{MLP}.gate", sizes.experts), SigmoidRouting().read(decoder.config, sizes)
    routes = routing(scores, sizes.choices, f"{MLP}.gate.e_score_correction_bias")
    shared = shared_expert(decoder, x, "shared_experts", sizes.width)
    return shared + Experts(f"{MLP}.experts", sizes, gated(decoder.activation))(x, routes)


@pytest.fixture(autouse=True)
def families(monkeypatch):
    for name, family in {
        "qwen2_moe": Variation(qkv_bias=True, mlp=with_a_gate),
        "glm4_moe": Variation(mlp=with_groups, is_dense=lambda layer: layer == 0),
    }.items():
        monkeypatch.setitem(REGISTERED, name, lambda config, n=name, f=family: pre_norm_decoder(config, n, DEFAULTS, f))


def assert_matches(device, folder, config, **target):
    LivelyToy(config, {"e_score_correction_bias": (0, 0.1)}).write(folder)
    with device.load(device.build_model(folder, **ALL_ENTRY_POINTS | target)) as engine:
        assert_tour_matches(engine, folder, TOUR)


@on("emulator", "gpu")
@pytest.mark.parametrize(("config", "gpus"), [(GATED, 2), (GROUPED, 1), (GROUPED | {"norm_topk_prob": False}, 3)])
def test_routers_and_shared_experts_match(tmp_path, device, config, gpus):
    assert_matches(device, tmp_path / "toy", config, gpus=gpus)


@on("host", "gpu")
@pytest.mark.parametrize(
    "config", [GROUPED | {"n_routed_experts": 72, "n_group": 6, "moe_intermediate_size": 40}, MANY]
)
def test_the_device_code_routes_by_groups(tmp_path, device, config):
    assert_matches(device, tmp_path / "toy", config, sms=2)


@pytest.mark.parametrize(("config", "first"), [(GATED, "router+shared_expert_gate"), (GROUPED, "router")])
def test_a_shared_expert_runs_while_the_chosen_experts_are_fetched(config, first):
    names = [stage.name for stage in lower_to_stages(lower_model(config).graph, EMULATOR.target()).stages]
    matmuls = ["gate_proj+up_proj", "down_proj"]
    assert names[names.index(first) :][:7] == [first, "route", *matmuls, *matmuls, "sum"]


@pytest.mark.parametrize("config", [GATED, GROUPED])
def test_ranks_exchange_the_shared_expert_with_the_others(config):
    graph = shard(lower_model(config).graph, EMULATOR.target(gpus=2))
    (body,) = {value.loop for value in graph.routers}
    assert sum(isinstance(value.op, ops.Exchange) and value.loop is body for value in graph.values) == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"n_group": 5}, "n_group is 5"), ({"n_group": 12}, "n_group is 12"), ({"n_group": 6}, "topk_group is 1")],
)
def test_groups_that_cannot_be_chosen_from_are_refused(changes, message):
    with pytest.raises(MpkcError, match=message):
        SigmoidRouting().read(ConfigReader(changes), ExpertSizes(12, 3, 8))


@pytest.mark.parametrize(
    ("chosen", "gap"),
    [
        ([0, 2], 0),
        ([0, 1], 0.5),  # Right if the third group beat the second, which it nearly does.
        ([0, 4], 30),
        ([0, 0], np.inf),
    ],
)
def test_the_oracle_allows_for_near_ties_between_groups(chosen, gap):
    experts = np.array([[0.9, 0.7, 0.8, 0.005, 0.4, 0.4]])
    exact = Ranking(experts, experts.reshape(1, 3, 2).sum(axis=2), 2)
    rounded = Ranking(exact.experts + 0.01, exact.groups + 0.01, 2)
    assert routing_gap(exact, rounded, np.array([chosen])) == pytest.approx(gap)


@on("emulator", "gpu")
@pytest.mark.parametrize(
    ("width", "gpus", "quantize"),
    [(96, 2, "int4"), (320, 4, "fp8"), (704, 3, None), (1856, 4, "int4"), (2880, 2, "fp8")],
)
def test_ranks_divide_experts_of_any_width(tmp_path, device, width, gpus, quantize):
    sizes = {"moe_intermediate_size": width, "hidden_size": 96, "num_experts": 4, "num_hidden_layers": 1}
    folder = LivelyToy(GATED | sizes).write(tmp_path / "toy")
    model, target = lower_model(GATED | sizes, quantize), device.target(sms=2, gpus=gpus, **ALL_ENTRY_POINTS)
    *_, down = (value.op for value in shard(model.graph, target).values if getattr(value.op, "choices", 0))
    assert down.weights[0].shape[1] < width / gpus + 64 and down.weights[0].encoding.code == (quantize or "bf16")
    with device.load(write_model_artifact(folder, model, device.compile(model.graph, target))) as engine:
        assert_tour_matches(engine, folder, [{0: (17, 1, 0)}, {0: (2, 2, 0)}, {0: (1, 1, 0)}])
