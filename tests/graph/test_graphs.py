"""It is a compiler: graphs that no model family builds match PyTorch, with no change below the frontend."""

import pytest

from tests.support.devices import COUNTERS_ONLY, EARLY_SPLIT, on
from tests.support.matching import assert_matches
from tests.support.programs import assert_program_matches, side_by_side
from tests.support.toys import toy_tokens
from tests.support.unusual_graphs import STATELESS, decoder_without_attention, unusual_decoder
from tests.support.wide import PHI, VOCABULARY

HANDOFFS = pytest.mark.parametrize("handoffs", [{}, COUNTERS_ONLY], ids=["tags", "counters"])


@on("emulator", "gpu")
@pytest.mark.parametrize("program", STATELESS)
def test_a_stateless_graph_matches(tmp_path, device, program):
    assert_program_matches(device, tmp_path / "weights", program)


@HANDOFFS
def test_all_stateless_graphs_match_as_one_kernel(tmp_path, device, handoffs):
    assert_program_matches(device, tmp_path / "weights", side_by_side(STATELESS), **handoffs)


@HANDOFFS
@on("emulator", "gpu")
@pytest.mark.parametrize("program", [unusual_decoder, decoder_without_attention])
def test_a_decoder_matches(tmp_path, device, program, handoffs):
    assert_program_matches(device, tmp_path / "weights", program, steps=70, sms=4, **EARLY_SPLIT, **handoffs)


@on("host")
def test_the_unusual_decoder_matches_in_the_harness(tmp_path, device):
    assert_program_matches(device, tmp_path / "weights", unusual_decoder, steps=67, sms=2, **EARLY_SPLIT)


def test_a_decoder_with_parallel_attention_and_mlp_matches(tmp_path, device):
    phi = PHI.write(tmp_path / "phi")
    with device.load(PHI.build(device, phi)) as engine:
        assert_matches(engine, phi, toy_tokens(20, VOCABULARY))
