"""Sinks, wide heads, shared and latent caches, caches in FP8 and matmuls by head, against PyTorch."""

import pytest

from mpkc.kernels.attention.tasks import Attend
from mpkc.kernels.program import read_program
from tests.support.attention_toy import AttentionToy, Layer
from tests.support.devices import MARKS
from tests.support.tour_of_entries import ALL_ENTRIES, assert_tour_matches

SLIDING, WIDE = Layer(2, 1, 40, window=21, sinks=True), Layer(3, 1, 300, sinks=True)
LONGER = [*ALL_ENTRIES, {0: (250, 2, 0)}, {0: (1, 1, 0), 2: (1, 1, 0)}, {0: (1, 1, 0)}]
TOYS = {
    "wide and shared": AttentionToy(
        (SLIDING, WIDE, Layer(3, 1, 300, shares=1, by_head=24), Layer(2, 1, 40, 21, shares=0))
    ),
    "fp8": AttentionToy((Layer(2, 1, 72, 68, True, magnitude=1024), Layer(2, 1, 264, latent=200, by_head=136)), "fp8"),
    "512": AttentionToy(
        (Layer(8, 1, 512, sinks=True), Layer(8, 1, 512, shares=0), Layer(5, 1, 576, latent=512, by_head=256))
    ),
    "512 in fp8": AttentionToy((Layer(4, 2, 512, window=40), Layer(4, 2, 512, 40, shares=0)), "fp8"),
    "narrow latents": AttentionToy((Layer(4, 1, 48, latent=32), Layer(4, 1, 160, latent=130))),
    "late source": AttentionToy((*[SLIDING] * 5, *[Layer(2, 1, 40, 21, shares=3)] * 3)),
}


def cases(*rows):
    return [
        pytest.param(device, name, target, marks=MARKS[device], id=f"{device}, {name}, {'+'.join(target)}")
        for devices, name, target in rows
        for device in devices.split()
    ]


def assert_split_is_reached(engine):
    """The tour's first sequence decodes at position 3 and, alone and in a batch, at 70 and later."""
    for kind in ("single", "batch"):
        stages = [x for x in read_program(engine.artifact, kind).graph.stages if isinstance(x, Attend)]
        for stage in (x for x in stages if x.window.size not in range(1, 66)):
            assert stage.variant_at(3, 0) == 1 and (stage.variant_at(70, 0) > 1 or stage.groups > 1), stage.layers


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "name", "target"),
    cases(
        ("host", "wide and shared", {"wgmma": False}),
        ("gpu", "wide and shared", {}),
        ("emulator", "wide and shared", {"gpus": 2}),
        ("emulator host gpu", "fp8", {}),
        ("emulator gpu", "512", {}),
        ("gpu", "512 in fp8", {}),
        ("emulator gpu", "narrow latents", {}),
        ("emulator gpu", "late source", {}),
    ),
    indirect=["device"],
)
def test_every_entry_point_matches(tmp_path, device, name, target):
    toy, folder = TOYS[name], tmp_path / "toy"
    with device.load(toy.build(device, folder, **target)) as engine:
        assert_split_is_reached(engine)
        tour = LONGER if device.name == "gpu" else ALL_ENTRIES
        assert_tour_matches(engine, folder, tour, reference=toy.reference)
