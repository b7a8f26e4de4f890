"""What Llama and its relatives share: their keys in config.json, and pre-norm layers of attention and a gated MLP."""

from collections.abc import Callable
from dataclasses import dataclass, field

from mpkc.frontend.activations import Activation, read_activation
from mpkc.frontend.config import ConfigReader, key
from mpkc.frontend.dimensions import MAX_POSITIONS, Defaults, Dimensions, read_dimensions
from mpkc.frontend.layers import attend, fused_linears, linear, linears, rms_norm, rotary
from mpkc.frontend.model import Model
from mpkc.frontend.rope import Rope, RopeKeys, read_rope
from mpkc.frontend.window import WindowRule, read_window
from mpkc.ir import builder
from mpkc.ir.builder import Value, Weight, Window

EMBEDDINGS = "model.embed_tokens.weight"
OUTPUT_HEAD = "lm_head.weight"
LAYER = "model.layers.{}"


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

    @property
    def embeddings(self) -> Weight:
        return Weight(EMBEDDINGS, (self.sizes.vocabulary, self.sizes.hidden))

    @property
    def head(self) -> Weight:
        return self.embeddings if self.is_tied else Weight(OUTPUT_HEAD, self.embeddings.shape)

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
            tied={OUTPUT_HEAD: EMBEDDINGS} if self.is_tied else {},
            short_context=self.rope.short_context,
        )


def read_decoder(config: ConfigReader, defaults: Defaults, rope_keys: RopeKeys, rule: WindowRule | None) -> Decoder:
    sizes = read_dimensions(config, defaults)
    epsilon = config.number(key("rms_norm_eps", defaults.rms_norm_eps), minimum=0)
    activation = read_activation(config, defaults.activation_key, defaults.hidden_act)
    is_tied = config.flag(key("tie_word_embeddings", defaults.tie_word_embeddings))
    declared_length = config.unrecorded.size(defaults.declared_length)
    rope = read_rope(config, rope_keys, sizes.heads.size, defaults.declared_length)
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
    rope_keys: RopeKeys = field(default_factory=RopeKeys)
    window_rule: WindowRule | None = None


def pre_norm_decoder(config: ConfigReader, model_type: str, defaults: Defaults, family: Variation) -> Model:
    decoder = read_decoder(config, defaults, family.rope_keys, family.window_rule)
    sizes, epsilon, rotate = decoder.sizes, decoder.epsilon, rotary([decoder.rope])
    if decoder.window.size:
        config.expect_default(key("rope_parameters.sliding_attention"), "the same RoPE in every layer")

    def head_norm(x: Value, name: str) -> Value:
        return rms_norm(x, f"{LAYER}.self_attn.{name}", epsilon) if family.head_norms else x

    def layer(x: Value) -> Value:
        normed = rms_norm(x, f"{LAYER}.input_layernorm", epsilon)
        name, project = (".qkv_proj", fused_linears) if family.fused_qkv else ("", linears)
        projected = project(normed, f"{LAYER}.self_attn{name}", sizes.heads.projections, bias=family.qkv_bias)
        attended = attend(projected, sizes.heads, rotate, head_norm=head_norm, window=decoder.window)
        x = x + linear(attended, f"{LAYER}.self_attn.o_proj", x.size, bias=family.output_bias)
        return x + family.mlp(decoder, rms_norm(x, f"{LAYER}.post_attention_layernorm", epsilon))

    hidden = builder.repeat(sizes.layers, builder.gather(decoder.embeddings, builder.token()), layer)
    return decoder.model(model_type, builder.matmul(rms_norm(hidden, "model.norm", epsilon), decoder.head))
