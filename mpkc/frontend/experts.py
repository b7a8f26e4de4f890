"""A mixture of gated MLPs, stored expert by expert or fused into two tensors."""

from collections.abc import Mapping
from dataclasses import dataclass

from mpkc.frontend.config import key
from mpkc.frontend.decoder import LAYER, Decoder
from mpkc.frontend.dimensions import MAX_WIDTH
from mpkc.ir import builder
from mpkc.ir.builder import Value, Weight
from mpkc.ir.ops import MAX_CHOICES, MAX_EXPERTS
from runtime_loader.artifact.settings import Lookup
from runtime_loader.errors import MpkcError
from runtime_loader.weights.layout import STRIP_COLUMNS, TILE_ROWS
from runtime_loader.weights.origins import View

_FUSED = f"{LAYER}.mlp"


@dataclass(frozen=True, kw_only=True)
class Mixture:
    """A family's keys and names. Fused checkpoints of all families have the same names."""

    experts: Lookup
    default_choices: int
    width: Lookup
    renormalize: bool
    block: str
    modules: Mapping[str, str]
    """What a checkpoint with tensors for each expert calls `gate_proj`, `up_proj` and `down_proj`."""

    def __call__(self, decoder: Decoder, x: Value) -> Value:
        config, block = decoder.config, f"{LAYER}.{self.block}"
        experts, width = config.size(self.experts, MAX_EXPERTS), config.size(self.width, MAX_WIDTH)
        choices = config.size(key("num_experts_per_tok", self.default_choices), min(experts, MAX_CHOICES))
        for name, size, multiple in ((self.width.paths[0], width, STRIP_COLUMNS), ("hidden_size", x.size, TILE_ROWS)):
            if size % multiple:
                raise MpkcError(f"config.json: {name} is {size}. With experts, it must be a multiple of {multiple}.")

        def of_experts(name: str, shape: tuple[int, int], fused: str, parts: int = 1, part: int = 0) -> Weight:
            apart = View(f"{block}.experts.{{e}}.{self.modules[name]}.weight", shape)
            together = View(f"{_FUSED}.experts.{fused}", (parts * shape[0], shape[1]), part * shape[0], experts=experts)
            return Weight(f"{block}.experts.{{e}}.{name}.weight", shape, views=(apart, together), experts=experts)

        views = dict.fromkeys(View(f"{name}.gate.weight", (experts, x.size)) for name in (block, _FUSED))
        scores = builder.matmul(x, Weight(f"{block}.router.weight", (experts, x.size), views=tuple(views)))
        routes = builder.route(scores, choices, renormalize=self.renormalize)
        gate, up = (
            builder.routed_matmul(x, of_experts(name, (width, x.size), "gate_up_proj", 2, part), routes)
            for part, name in enumerate(["gate_proj", "up_proj"])
        )
        down = of_experts("down_proj", (x.size, width), "down_proj")
        return builder.mix(builder.routed_matmul(decoder.activation(gate) * up, down, routes), routes)
