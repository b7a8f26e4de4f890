"""A small LFM2: short convolutions and attention, in any pattern of layers."""

from mpkc.frontend import lower_model
from tests.support.devices import ALL_ENTRY_POINTS, EARLY_SPLIT
from tests.support.lively import LivelyToy
from tests.support.programs import build_graph
from tests.support.toys import toy_config


class Hybrid:
    def __init__(self, pattern="cacca", taps=3, hidden=48):
        """`pattern` has c for each convolution, and a for each attention."""
        self.pattern, self.taps, self.hidden = pattern, taps, hidden
        self.config = toy_config(
            "lfm2",
            hidden_size=hidden,
            intermediate_size=40,
            block_auto_adjust_ff_dim=False,
            num_hidden_layers=len(pattern),
            layer_types=["conv" if kind == "c" else "full_attention" for kind in pattern],
            num_attention_heads=2,
            num_key_value_heads=1,
            conv_L_cache=taps,
            conv_bias=True,
            rope_theta=10000.0,
            eos_token_id=None,
        )

    def write(self, folder):
        return LivelyToy(self.config).write(folder)

    def build(self, device, folder, **target_changes):
        return build_graph(device, folder, self.graph(), **{"sms": 2} | ALL_ENTRY_POINTS | EARLY_SPLIT | target_changes)

    def graph(self):
        return lower_model(self.config).graph
