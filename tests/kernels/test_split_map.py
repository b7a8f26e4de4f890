"""A long vector with reductions, spread over SMs."""

from mpkc.passes import lower_to_stages
from tests.support.devices import EMULATOR
from tests.support.programs import assert_program_matches, trace


def nested_norms(size):
    """As at the end of a Gemma 4 layer with experts. The halves change places, so that indices have divisions."""

    def program(m):
        x = m.input("x", 8)
        first, second = m.linear(x, "first", size), m.input("second", size)
        turned = m.concat(m.slice(first, size // 2, size), m.slice(first, 0, size // 2))
        mixed = m.rms_norm(m.rms_norm(first, "one") + m.rms_norm(second, "two"), "both")
        return {"y": turned + mixed - m.reduce("max", second)}

    return program


def test_it_matches(device, tmp_path):
    program = nested_norms(2600)
    assert lower_to_stages(trace(program), device.target()).stages[-1].kind == "SplitMap"
    assert_program_matches(device, tmp_path / "norms", program, steps=3)


def test_a_vector_whose_loads_fit_one_sms_registers_stays_there():
    assert lower_to_stages(trace(nested_norms(1152)), EMULATOR.target()).stages[-1].kind == "Map"
