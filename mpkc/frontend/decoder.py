"""What Llama and its relatives share: their keys in config.json, and pre-norm layers of attention and a gated MLP."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from pydantic import JsonValue

from mpkc.frontend.activations import Activation, read_activation
from mpkc.frontend.config import ConfigReader, key
from mpkc.frontend.dimensions import MAX_LAYERS, MAX_POSITIONS, Defaults, Dimensions, read_dimensions
from mpkc.frontend.layers import attend, fused_linears, linear, linears, rms_norm, rotary
from mpkc.frontend.model import Model
from mpkc.frontend.names import EMBEDDINGS, OUTPUT_HEAD
from mpkc.frontend.names import LAYER as LAYER
from mpkc.frontend.rope import NO_ROPE, Rope, RopeKeys, read_rope
from mpkc.frontend.window import SLIDING, WindowRule, read_window
from mpkc.ir import builder
from mpkc.ir.builder import Value, Weight, Window
from runtime_loader.errors import MpkcError

Layer = Callable[[Value], Value]


@dataclass(frozen=True)
class Decoder:
    """A decoder's settings, and the parts that are built from them."""

    config: ConfigReader
    sizes: Dimensions
    epsilon: float
    activation: Activation
    is_tied: bool
    rope: Rope
    window: Window
    context_length: int
    embeddings_name: str = EMBEDDINGS
    norms_add_one: bool = False

    @property
    def embeddings(self) -> Weight:
        return Weight(self.embeddings_name, (self.sizes.vocabulary, self.sizes.hidden))

    @property
    def head(self) -> Weight:
        return self.embeddings if self.is_tied else Weight(OUTPUT_HEAD, self.embeddings.shape)

    def with_window(self, layer_types: Sequence[str], default_size: int | None) -> "Decoder":
        """For a family that has read its own `layer_types`."""
        if SLIDING not in layer_types:
            return self
        size = self.config.size(key("sliding_window", default_size))
        others = tuple(layer for layer, kind in enumerate(layer_types) if kind != SLIDING)
        return replace(self, window=Window(size, others)) if size < MAX_POSITIONS else self

    def sliding_rope(self, keys: RopeKeys, defaults: Defaults, head_size: int | None = None) -> Rope:
        """For a family whose sliding layers have a RoPE of their own."""
        rope = read_rope(self.config, keys, head_size or self.sizes.heads.size, defaults.declared_length)
        if self.rope.short_context or rope.short_context:
            raise MpkcError(
                'config.json: rope_type is "longrope", which is not supported where layers differ in their RoPE. '
                "Use another type."
            )
        return rope

    def embedded(self) -> Value:
        return builder.gather(self.embeddings, builder.token())

    def norm(self, x: Value, name: str) -> Value:
        return rms_norm(x, name, self.epsilon, adds_one=self.norms_add_one)

    def pre_norm_layer(self, mix: Layer, mlp: Layer) -> Layer:
        def layer(x: Value) -> Value:
            x = x + mix(self.norm(x, f"{LAYER}.input_layernorm"))
            return x + mlp(self.norm(x, f"{LAYER}.post_attention_layernorm"))

        return layer

    def logits(self, layers: Sequence[Layer], *, embedded: Value | None = None, norm: str = "model.norm") -> Value:
        """Layers of one kind must be the same function, which is then traced and compiled once."""
        return builder.matmul(self.norm(builder.stack(embedded or self.embedded(), layers), norm), self.head)

    def gated_mlp(self, x: Value, *, bias: bool = False, fused: bool = False) -> Value:
        outputs = dict.fromkeys(["gate_proj", "up_proj"], self.sizes.intermediate)
        name, project = (f"{LAYER}.mlp.gate_up_proj", fused_linears) if fused else (f"{LAYER}.mlp", linears)
        gate, up = project(x, name, outputs, bias=bias)
        return linear(self.activation(gate) * up, f"{LAYER}.mlp.down_proj", x.size, bias=bias)

    def model(self, model_type: str, logits: Value) -> Model:
        limit = f"the limit of {MAX_POSITIONS} positions, past which FP32 cannot count them"
        return Model(
            graph=builder.decoder(logits),
            model_type=model_type,
            vocab_size=self.sizes.vocabulary,
            max_positions=min(self.context_length, MAX_POSITIONS),
            position_limit_reason=limit if self.context_length > MAX_POSITIONS else None,
            settings=self.config.settings,
            tied={OUTPUT_HEAD: self.embeddings_name} if self.is_tied else {},
            short_context=self.rope.short_context,
        )


def read_layer_types(
    config: ConfigReader, defaults: Defaults, supported: Collection[str], if_unlisted: Callable[[int], str]
) -> list[str]:
    """Call it before `read_decoder`, and after reading whatever `if_unlisted`, a layer's default, depends on."""
    count = config.size(defaults.lookup("num_hidden_layers"), MAX_LAYERS)
    unlisted: JsonValue = [if_unlisted(layer) for layer in range(count)]
    return config.choices(key("layer_types", unlisted, if_null=unlisted), supported, count)


def read_decoder(
    config: ConfigReader, defaults: Defaults, rope_keys: RopeKeys | None, rule: WindowRule | None
) -> Decoder:
    """A family without RoPE gives no `rope_keys`, and one without a window no `rule`."""
    sizes = read_dimensions(config, defaults)
    epsilon = config.number(key(defaults.epsilon_key, defaults.rms_norm_eps), minimum=0)
    activation = read_activation(config, defaults.activation_key, defaults.hidden_act)
    is_tied = config.flag(defaults.lookup("tie_word_embeddings"))
    declared_length = config.unrecorded.size(defaults.declared_length)
    rope = read_rope(config, rope_keys, sizes.heads.size, defaults.declared_length) if rope_keys else NO_ROPE
    context_length = max(declared_length, rope.stretched_length)
    window = read_window(config, rule, sizes.layers, min(context_length, MAX_POSITIONS))
    return Decoder(config, sizes, epsilon, activation, is_tied, rope, window, context_length)


@dataclass(frozen=True, kw_only=True)
class Variation:
    """How a family differs from Llama."""

    qkv_bias: bool = False
    output_bias: bool = False
    head_norms: bool = False
    fused_qkv: bool = False
    mlp: Callable[[Decoder, Value], Value] = Decoder.gated_mlp
    is_dense: Callable[[int], bool] = lambda layer: False
    """Whether a layer has a plain gated MLP in the place of `mlp`."""
    rope_keys: RopeKeys = field(default_factory=RopeKeys)
    window_rule: WindowRule | None = None
    scale: float | None = None
    """What multiplies attention's scores, if not the reciprocal root of the head size."""
    query_factor: Value | None = None
    """A further scale, which may depend on the position."""

    def attention(self, decoder: Decoder, x: Value, ropes: Sequence[Rope] = ()) -> Value:
        """`ropes` has one for each layer, if they differ."""

        def head_norm(heads: Value, name: str) -> Value:
            heads = decoder.norm(heads, f"{LAYER}.self_attn.{name}") if self.head_norms else heads
            return heads * self.query_factor if self.query_factor and name == "q_norm" else heads

        heads, rotate = decoder.sizes.heads, rotary(ropes or [decoder.rope])
        name, project = (".qkv_proj", fused_linears) if self.fused_qkv else ("", linears)
        projected = project(x, f"{LAYER}.self_attn{name}", heads.projections, bias=self.qkv_bias)
        attended = attend(projected, heads, rotate, head_norm=head_norm, scale=self.scale, window=decoder.window)
        return linear(attended, f"{LAYER}.self_attn.o_proj", x.size, bias=self.output_bias)


def with_llama_biases(config: ConfigReader) -> Variation:
    bias = config.flag(key("attention_bias", False))
    mlp = partial(Decoder.gated_mlp, bias=config.flag(key("mlp_bias", False)))
    return Variation(qkv_bias=bias, output_bias=bias, mlp=mlp)


def pre_norm_decoder(config: ConfigReader, model_type: str, defaults: Defaults, family: Variation) -> Model:
    decoder = read_decoder(config, defaults, family.rope_keys, family.window_rule)
    if decoder.window.size:
        config.expect_default(key("rope_parameters.sliding_attention"), "the same RoPE in every layer")
    attention = partial(family.attention, decoder)
    usual, dense = (decoder.pre_norm_layer(attention, mlp) for mlp in (partial(family.mlp, decoder), decoder.gated_mlp))
    layers = [dense if family.is_dense(layer) else usual for layer in range(decoder.sizes.layers)]
    return decoder.model(model_type, decoder.logits(layers))
