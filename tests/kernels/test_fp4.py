"""Whole models in MXFP4 and NVFP4, and checkpoints whose layers are quantized differently."""

from mpkc.oracle import run_reference
from tests.kernels.test_experts import write_mixture
from tests.support.devices import ALL_ENTRY_POINTS, on
from tests.support.quantized.toys import quantize_experts_to_mxfp4
from tests.support.tour_of_entries import assert_tour_matches
from tests.support.user import succeeds


def assert_twin_matches(engine, twin, *tour):
    """The twin has the values in BF16, so mpkc's own unpacking has no part in the reference."""

    def reference(folder, tokens, device, origins, *rest):
        return run_reference(folder, tokens, device, (), *rest)

    assert_tour_matches(engine, twin, *tour, reference=reference)


@on("emulator", "gpu")
def test_mxfp4_experts_match_on_two_ranks_and_verify(tmp_path, device):
    twin = write_mixture(tmp_path / "twin", "qwen3_moe", True, hidden_size=96, moe_intermediate_size=160)
    toy = quantize_experts_to_mxfp4(twin, tmp_path / "toy", inputs_first=False)
    with device.load(out := device.build_model(toy, sms=2, gpus=2, **ALL_ENTRY_POINTS)) as engine:
        assert_twin_matches(engine, twin)
    if device.name == "emulator":
        assert ", matches" in succeeds("verify", out, "--device", "cpu", "--tokens", 8).out
