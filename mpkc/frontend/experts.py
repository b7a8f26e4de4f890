"""The parts of a mixture of experts: a router's scores, the routes that follow from them, and the experts.

    routes = builder.route(router(x, f"{block}.gate", sizes.experts), sizes.choices, renormalize=True)
    y = shared_expert + Experts(f"{block}.experts", sizes, gated(silu))(x, routes)

Put a dense branch on the left of such a sum. Its weights then stream while the experts are still being chosen.
"""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace

from mpkc.frontend.activations import Activation
from mpkc.frontend.config import ConfigReader, key
from mpkc.frontend.dimensions import MAX_WIDTH
from mpkc.ir import builder
from mpkc.ir.builder import Value, Weight
from mpkc.ir.ops import MAX_CHOICES, MAX_EXPERTS, MAX_GROUPS
from runtime_loader.artifact.settings import Lookup
from runtime_loader.errors import MpkcError
from runtime_loader.weights.layout import TILE_ROWS
from runtime_loader.weights.origins import View


@dataclass(frozen=True)
class ExpertSizes:
    experts: int
    choices: int
    width: int


def read_expert_sizes(
    config: ConfigReader, hidden: int, experts: Lookup, choices: Lookup, width: Lookup
) -> ExpertSizes:
    count = config.size(experts, MAX_EXPERTS)
    sizes = ExpertSizes(count, config.size(choices, min(count, MAX_CHOICES)), config.size(width, MAX_WIDTH))
    for name, size in ((width.paths[0], sizes.width), ("hidden_size", hidden)):
        if size % TILE_ROWS:
            raise MpkcError(f"config.json: {name} is {size}. With experts, it must be a multiple of {TILE_ROWS}.")
    return sizes


def router(x: Value, name: str, experts: int, *, bias: bool = False, alias: str | None = None) -> Value:
    """The experts' scores. `alias` is another name that a checkpoint may have for the module."""
    scores = builder.matmul(x, _router_weight(name, (experts, x.size), alias))
    return scores + builder.parameter(Weight(f"{name}.bias", (experts,))) if bias else scores


def router_with_gate(x: Value, name: str, experts: int, gate_name: str) -> tuple[Value, Value]:
    """The experts' scores and a shared expert's gate after its sigmoid, both from one matmul."""
    both = builder.matmul(x, _router_weight(name, (experts, x.size)), Weight(f"{gate_name}.weight", (1, x.size)))
    gate = builder.slice_last(both, experts, experts + 1)
    return builder.slice_last(both, 0, experts), builder.elementwise("sigmoid", gate)


def _router_weight(name: str, shape: tuple[int, int], alias: str | None = None) -> Weight:
    views = tuple(View(f"{module}.weight", shape) for module in (name, alias) if module)
    return Weight(f"{name.rpartition('.')[0]}.router.weight", shape, views=views)


@dataclass(frozen=True)
class SigmoidRouting:
    """Chooses by sigmoid plus a correction bias, and weighs without the bias. The fields are config.json's keys."""

    norm_topk_prob: bool = True
    routed_scaling_factor: float = 1.0
    n_group: int = 1
    topk_group: int = 1

    def read(self, config: ConfigReader, sizes: ExpertSizes) -> "SigmoidRouting":
        """The config's settings, with these as the defaults."""
        groups = config.size(key("n_group", self.n_group, if_null=1), MAX_GROUPS)
        chosen = config.size(key("topk_group", self.topk_group, if_null=groups), groups)
        if sizes.experts % groups or sizes.experts < 2 * groups:
            raise MpkcError(
                f"config.json: n_group is {groups}. It must divide {sizes.experts} experts into groups of 2 or more."
            )
        if chosen * sizes.experts // groups < sizes.choices:
            raise MpkcError(
                f"config.json: topk_group is {chosen}. So many groups must hold the {sizes.choices} chosen experts."
            )
        renormalize = config.flag(key("norm_topk_prob", self.norm_topk_prob, if_null=False))
        factor = config.number(key("routed_scaling_factor", self.routed_scaling_factor), minimum=0)
        return SigmoidRouting(renormalize, factor, groups, chosen)

    def __call__(self, scores: Value, choices: int, *bias_names: str) -> Value:
        """The routes. A checkpoint has the correction bias under one of the names."""
        bias = Weight(bias_names[0], scores.shape, views=tuple(View(name, scores.shape) for name in bias_names))
        return builder.route(
            scores,
            choices,
            renormalize=self.norm_topk_prob,
            sigmoid=True,
            bias=builder.parameter(bias),
            scales=builder.constant([self.routed_scaling_factor]),
            groups=self.n_group,
            chosen_groups=self.topk_group,
        )


def gated(activation: Activation) -> Callable[[Value, Value], Value]:
    return lambda gate, up: activation(gate) * up


@dataclass(frozen=True)
class Experts:
    """MLPs of one shape. A checkpoint has tensors for each, or one for all their inputs and one for their outputs."""

    name: str
    sizes: ExpertSizes
    activation: Callable[..., Value]
    """It takes the result of each of `inputs`."""
    _: KW_ONLY
    inputs: Sequence[str] = ("gate_proj", "up_proj")
    modules: Sequence[str] | None = None
    """What each expert calls `inputs` and then `down_proj`, if not that. Empty if they are never stored apart."""
    fused_name: str | None = None
    """In the place of `name`, for the fused tensors."""
    transposed: Sequence[bool] = (False,)
    """The ways in which fused matrices may lie. If a tensor's shape fits both, the first counts."""
    interleaved: bool = False
    """Whether the fused `inputs` take turns row by row."""
    bias: bool = False

    def __call__(self, x: Value, routes: Value) -> Value:
        """The weighted sum of the chosen experts' results."""
        projected = (self._linear(x, routes, self.inputs, name, (self.sizes.width, x.size)) for name in self.inputs)
        results = self._linear(
            self.activation(*projected), routes, ["down_proj"], "down_proj", (x.size, self.sizes.width)
        )
        return builder.mix(results, routes)

    def _linear(self, x: Value, routes: Value, fused: Sequence[str], name: str, shape: tuple[int, int]) -> Value:
        """`name` is one of the projections that share a tensor if they are `fused`."""
        tensor = f"{self.fused_name or self.name}.{'_'.join(each.removesuffix('_proj') for each in fused)}_proj"
        first_row, step = (fused.index(name), len(fused)) if self.interleaved else (fused.index(name) * shape[0], 1)
        rows, experts = len(fused) * shape[0], self.sizes.experts
        matrix = View(tensor, (rows, shape[1]), first_row, experts=experts, row_step=step)

        def weight(kind: str, shape: tuple[int, ...], *views: View) -> Weight:
            apart = (View(f"{self.name}.{{e}}.{module}.{kind}", shape) for module in self._modules_of(name))
            return Weight(f"{self.name}.{{e}}.{name}.{kind}", shape, views=(*apart, *views), experts=experts)

        ways = (replace(matrix, transposed=transposed) for transposed in self.transposed)
        product = builder.routed_matmul(x, weight("weight", shape, *ways), routes)
        if not self.bias:
            return product
        vector = replace(matrix, tensor=f"{tensor}_bias", shape=(rows,))
        return builder.add_expert_bias(product, weight("bias", shape[:1], vector))

    def _modules_of(self, name: str) -> Sequence[str]:
        return [name] if self.modules is None else self.modules[[*self.inputs, "down_proj"].index(name) :][:1]
