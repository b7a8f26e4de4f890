"""The layers that keep a state of a fixed size: a short convolution, Gated DeltaNet and Mamba-2."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

from mpkc.frontend.activations import Activation, silu
from mpkc.frontend.config import ConfigReader
from mpkc.frontend.dimensions import MAX_WIDTH
from mpkc.frontend.layers import fused_linears, linear, linears, normalized, rms_norm
from mpkc.ir import builder
from mpkc.ir.builder import Value, Weight, elementwise
from mpkc.kernels.recurrent.matrix_state import CHUNK_ROWS, MAX_KEY_SIZE, MAX_VALUE_SIZE, recurrence
from mpkc.kernels.recurrent.tasks import MAX_TAPS, causal_conv
from runtime_loader.artifact.settings import Lookup
from runtime_loader.errors import MpkcError

LINEAR = "linear_attention"
"""Such a layer's name in `layer_types`."""
_L2_EPSILON = 1e-6


def read_taps(config: ConfigReader, taps: Lookup) -> int:
    return config.integer(taps, minimum=2, limit=MAX_TAPS)


def short_convolution(x: Value, name: str, taps: int, *, bias: bool = False) -> Value:
    convolved = causal_conv(x, builder.parameter(Weight(f"{name}.weight", (x.size, 1, taps))))
    return convolved + builder.parameter(Weight(f"{name}.bias", x.shape)) if bias else convolved


@dataclass(frozen=True)
class StateSizes:
    """Each head's state is a matrix, of values by key elements. Neighbouring heads share a key and a query."""

    key_heads: int
    key_size: int
    heads: int
    value_size: int

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_size

    @property
    def values(self) -> int:
        return self.heads * self.value_size


def read_state_sizes(
    config: ConfigReader, *, key_heads: Lookup, key_size: Lookup, heads: Lookup, value_size: Lookup
) -> StateSizes:
    def size(lookup: Lookup, limit: int) -> int:
        if (value := config.size(lookup, limit)) % CHUNK_ROWS:
            raise MpkcError(f"config.json: {lookup.label} is {value}. It must be a multiple of {CHUNK_ROWS}.")
        return value

    keys, values = size(key_size, MAX_KEY_SIZE), size(value_size, MAX_VALUE_SIZE)
    groups, count = config.size(key_heads, MAX_WIDTH // keys), config.size(heads, MAX_WIDTH // values)
    if count % groups:
        raise MpkcError(f"config.json: {heads.label} is {count}. It must be a multiple of {key_heads.label}, {groups}.")
    return StateSizes(groups, keys, count, values)


@dataclass(frozen=True)
class _MatrixState:
    name: str
    sizes: StateSizes
    taps: int
    activation: Activation
    epsilon: float

    def _convolved(self, x: Value, *shapes: tuple[int, int], bias: bool = False) -> list[Value]:
        """The parts that lie one after the other in `x`."""
        x = short_convolution(x, f"{self.name}.conv1d", self.taps, bias=bias)
        bounds = pairwise(accumulate((heads * size for heads, size in shapes), initial=0))
        parts = (builder.slice_last(x, *each) for each in bounds)
        return [self.activation(builder.reshape(part, *shape)) for part, shape in zip(parts, shapes, strict=True)]

    def _of_heads(self, name: str) -> Value:
        return builder.parameter(Weight(f"{self.name}.{name}", (self.sizes.heads,)))

    def _time_steps(self, x: Value) -> Value:
        return elementwise("softplus", x + self._of_heads("dt_bias"))

    def _log_decays(self, time_steps: Value) -> Value:
        return -elementwise("exp", self._of_heads("A_log")) * time_steps

    def _output(self, y: Value, size: int, *, bias: bool = False) -> Value:
        """The norms in `y` need a stage in any case. If that stores all of `y`, the matmul has less to read."""
        return linear(builder.flatten(builder.stored(y)), f"{self.name}.out_proj", size, bias=bias)


@dataclass(frozen=True)
class GatedDeltaNet(_MatrixState):
    def __call__(self, x: Value) -> Value:
        sizes = self.sizes
        widths = {"qkv": 2 * sizes.keys + sizes.values, "z": sizes.values, "b": sizes.heads, "a": sizes.heads}
        mixed, gate, b, a = linears(x, self.name, {f"in_proj_{name}": width for name, width in widths.items()})
        key_shape, value_shape = (sizes.key_heads, sizes.key_size), (sizes.heads, sizes.value_size)
        queries, keys, values = self._convolved(mixed, key_shape, key_shape, value_shape)
        queries, keys = _unit_length(queries) * sizes.key_size**-0.5, _unit_length(keys)
        log_decays, rates = self._log_decays(self._time_steps(a)), elementwise("sigmoid", b)
        y = recurrence(queries, keys, values, log_decays, rates, delta_rule=True)
        y = rms_norm(y, f"{self.name}.norm", self.epsilon) * silu(builder.reshape(gate, *y.shape))
        return self._output(y, x.size)


def _unit_length(x: Value) -> Value:
    return x * elementwise("rsqrt", builder.reduce("sum", x * x) + _L2_EPSILON)


@dataclass(frozen=True)
class Mamba2(_MatrixState):
    """Its B is the key, and its C the query."""

    bias: bool
    conv_bias: bool
    shortest_step: float
    longest_step: float | None

    def __call__(self, x: Value) -> Value:
        sizes = self.sizes
        widths = {"z": sizes.values, "xbc": sizes.values + 2 * sizes.keys, "dt": sizes.heads}
        gate, mixed, dt = fused_linears(x, f"{self.name}.in_proj", widths, bias=self.bias)
        key_shape, value_shape = (sizes.key_heads, sizes.key_size), (sizes.heads, sizes.value_size)
        values, keys, queries = self._convolved(mixed, value_shape, key_shape, key_shape, bias=self.conv_bias)
        steps = self._time_steps(dt)
        if self.shortest_step:
            steps = elementwise("max", steps, builder.constant([self.shortest_step]))
        if self.longest_step is not None:
            steps = -elementwise("max", -steps, builder.constant([-self.longest_step]))
        y = recurrence(queries, keys, values, self._log_decays(steps), steps, delta_rule=False)
        y = builder.flatten(y + values * builder.reshape(self._of_heads("D"), sizes.heads, 1)) * silu(gate)
        y = normalized(builder.reshape(y, sizes.key_heads, sizes.values // sizes.key_heads), self.epsilon)
        scales = builder.parameter(Weight(f"{self.name}.norm.weight", gate.shape, random_mean=1.0))
        return self._output(y * builder.reshape(scales, *y.shape), x.size, bias=self.bias)
