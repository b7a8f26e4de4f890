"""Nemotron-H and Nemotron 3. A layer is one mixer: Mamba-2, attention without RoPE, an ungated MLP, or experts."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from mpkc.frontend.activations import read_activation
from mpkc.frontend.config import LARGEST_NUMBER, ConfigReader, key
from mpkc.frontend.decoder import LAYER, Decoder, read_decoder
from mpkc.frontend.dimensions import MAX_LAYERS, MAX_WIDTH, Defaults
from mpkc.frontend.experts import Experts, SigmoidRouting, read_expert_sizes, router
from mpkc.frontend.layers import attend, linear, linears
from mpkc.frontend.model import Model
from mpkc.frontend.names import BODY, Prefixes
from mpkc.frontend.recurrent import LINEAR, Mamba2, read_state_sizes, read_taps
from mpkc.frontend.window import FULL
from mpkc.ir.builder import Value
from runtime_loader.artifact.settings import Condition, Lookup
from runtime_loader.errors import MpkcError

DEFAULTS = Defaults(
    vocab_size=131072,
    intermediate_size=21504,
    num_key_value_heads=8,
    head_dim=128,
    max_position_embeddings=4096,
    activation_key="mlp_hidden_act",
    hidden_act="relu2",
    epsilon_key="layer_norm_epsilon",
    rms_norm_eps=1e-5,
)
KINDS = Lookup(
    paths=("layers_block_type", "layer_types", "hybrid_override_pattern"),
    default=[LINEAR, "moe", FULL, "mlp"],
    synonyms={"M": LINEAR, "mamba": LINEAR, "*": FULL, "attention": FULL, "E": "moe", "-": "mlp"},
)
MIXER = f"{LAYER}.mixer"


def lower(config: ConfigReader) -> Model:
    # transformers ignores these keys, but the code that is published with the weights does not.
    config.expect_default(key("attention_bias", False), "no biases in attention")
    config.expect_default(key("sliding_window"), "attention over the whole context")
    config.expect_default(key("tie_word_embeddings", False), "a head of its own")

    mixers = {LINEAR: _mamba, FULL: _attention, "mlp": _mlp, "moe": _mixture}
    if len(kinds := config.choices(KINDS, mixers)) > MAX_LAYERS:
        raise MpkcError(f"config.json: {KINDS.label} has {len(kinds)} layers. The limit is {MAX_LAYERS}.")
    decoder = read_decoder(config, replace(DEFAULTS, num_hidden_layers=len(kinds)), None, None)
    decoder = replace(decoder, embeddings_name="model.embeddings.weight")

    def layer(mixer: Callable[[Decoder, Value], Value], x: Value) -> Value:
        return x + mixer(decoder, decoder.norm(x, f"{LAYER}.norm"))

    layers = {kind: partial(layer, mixer) for kind, mixer in mixers.items()}
    model = decoder.model("nemotron_h", decoder.logits([layers[kind] for kind in kinds], norm="model.norm_f"))
    return replace(model, prefixes=Prefixes(body=("backbone.", BODY)))


def _renamed(name: str, first_name: str, default: int | None) -> Lookup:
    """The first configs have other keys, which count if both are there."""
    return Lookup(paths=(first_name, name), name=name, default=default)


def _mamba(decoder: Decoder, x: Value) -> Value:
    config = decoder.config
    sizes = read_state_sizes(
        config,
        key_heads=_renamed("n_groups", "mamba_n_groups", 8),
        key_size=key("ssm_state_size", 128),
        heads=key("mamba_num_heads", 128),
        value_size=key("mamba_head_dim", 64),
    )
    longest = _renamed("time_step_limit.1", "mamba_dt_limit.1", None)
    is_finite = Condition(lookup=longest, relation="below", operand=int(LARGEST_NUMBER))
    return Mamba2(
        MIXER,
        sizes,
        taps=read_taps(config, _renamed("conv_kernel", "mamba_d_conv", 4)),
        activation=read_activation(config, "mamba_hidden_act", "silu"),
        epsilon=decoder.epsilon,
        bias=config.flag(key("use_bias", False)),
        conv_bias=config.flag(_renamed("use_conv_bias", "mamba_conv_bias", True)),
        shortest_step=config.number(_renamed("time_step_limit.0", "mamba_dt_limit.0", 0), minimum=0),
        longest_step=config.optional_number(longest.model_copy(update={"only_if": ((is_finite,),)}), minimum=0),
    )(x)


def _attention(decoder: Decoder, x: Value) -> Value:
    heads = decoder.sizes.heads
    return linear(attend(linears(x, MIXER, heads.projections), heads), f"{MIXER}.o_proj", x.size)


def _mlp(decoder: Decoder, x: Value, name: str = MIXER, width: int | None = None) -> Value:
    bias = decoder.config.flag(key("mlp_bias", False))
    inner = decoder.activation(linear(x, f"{name}.up_proj", width or decoder.sizes.intermediate, bias=bias))
    return linear(inner, f"{name}.down_proj", x.size, bias=bias)


def _mixture(decoder: Decoder, x: Value) -> Value:
    """With `moe_latent_size`, the experts work on a projection of that size."""
    config = decoder.config
    latent, bias = config.optional_size(key("moe_latent_size")), config.flag(key("mlp_bias", False))
    count = Lookup(paths=("n_routed_experts", "num_local_experts"), default=8)
    keys = count, key("num_experts_per_tok", 2), key("moe_intermediate_size", 7688)
    sizes = read_expert_sizes(config, latent or x.size, *keys)
    scores, routing = router(x, f"{MIXER}.gate", sizes.experts), SigmoidRouting().read(config, sizes)
    routes = routing(scores, sizes.choices, f"{MIXER}.gate.e_score_correction_bias")
    inner = linear(x, f"{MIXER}.fc1_latent_proj", latent, bias=bias) if latent else x
    routed = Experts(f"{MIXER}.experts", sizes, decoder.activation, inputs=["up_proj"])(inner, routes)
    shared_width = config.size(key("moe_shared_expert_intermediate_size", 7688), MAX_WIDTH)
    shared = _mlp(decoder, x, f"{MIXER}.shared_experts", shared_width)
    return shared + (linear(routed, f"{MIXER}.fc2_latent_proj", x.size, bias=bias) if latent else routed)
