"""Gemma 4's text model.

Full layers have larger heads than sliding ones. By its size, a model also has experts beside each MLP, or an embedding
for each layer and last layers that read the KV cache of earlier ones.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from mpkc.frontend.config import ConfigReader, key
from mpkc.frontend.decoder import LAYER, Decoder, read_decoder, read_layer_types
from mpkc.frontend.dimensions import MAX_VOCABULARY, MAX_WIDTH
from mpkc.frontend.experts import Experts, ExpertSizes, gated, read_expert_sizes, router
from mpkc.frontend.gemma import SMALLEST_CAP, gemma_defaults
from mpkc.frontend.layers import Heads, linear, normalized, rotary, soft_cap
from mpkc.frontend.model import Model
from mpkc.frontend.rope import RopeKeys
from mpkc.frontend.window import FULL, SLIDING
from mpkc.ir import builder
from mpkc.ir.builder import Value, Weight, Window
from mpkc.ir.cache_entry import MAX_HEAD_SIZE
from runtime_loader.artifact.settings import Lookup, show
from runtime_loader.errors import MpkcError

DEFAULTS = replace(gemma_defaults(vocab_size=262144, max_position_embeddings=131072), num_hidden_layers=30)
ROPES = {
    SLIDING: RopeKeys(("rope_parameters.sliding_attention",), theta_paths=()),
    FULL: RopeKeys(
        ("rope_parameters.full_attention",),
        theta_paths=(),
        default_theta=1_000_000,
        if_absent={"rope_type": "proportional", "partial_rotary_factor": 0.25},
    ),
}
OVERRIDES = "per_layer_config"


@dataclass(frozen=True)
class _Kind:
    """Layers that agree in this are one body of the loop."""

    layer_type: str
    heads: Heads
    keys_are_values: bool
    cache_layer: int | None = None
    """The layer whose cache it reads, if it has none of its own."""


def lower(config: ConfigReader, *, unified: bool = False) -> Model:
    """The `unified` model has other defaults, and neither experts nor per-layer embeddings."""
    defaults = replace(DEFAULTS, max_position_embeddings=262144) if unified else DEFAULTS
    config.expect_default(key("use_bidirectional_attention", "vision", if_null="vision"), "causal attention over text")
    for name in ("rope_scaling", "rope_parameters.rope_type"):
        config.expect_default(key(name), "rope_parameters for each type of layer")
    types = read_layer_types(config, defaults, (FULL, SLIDING), lambda layer: SLIDING if (layer + 1) % 6 else FULL)
    types = [*types[:-1], FULL]  # transformers forces the last layer to be full.
    decoder = read_decoder(config, defaults, None, None).with_window(types, 1024 if unified else 512)
    sizes, kinds, embedded = decoder.sizes, _read_kinds(decoder, types), decoder.embedded() * decoder.sizes.hidden**0.5
    is_double_wide = config.flag(key("use_double_wide_mlp", False))
    wide = replace(decoder, sizes=replace(sizes, intermediate=sizes.intermediate * (1 + is_double_wide)))
    has_experts = not unified and config.flag(key("enable_moe_block", False))
    names = key("num_experts"), key("top_k_experts"), key("moe_intermediate_size")
    experts = read_expert_sizes(config, sizes.hidden, *names) if has_experts else None
    inputs = None if unified else _per_layer_inputs(decoder, embedded)

    def layer(kind: _Kind, x: Value) -> Value:
        attended = _attend(decoder, kind, decoder.norm(x, f"{LAYER}.input_layernorm"))
        x += decoder.norm(attended, f"{LAYER}.post_attention_layernorm")
        mlp = decoder.gated_mlp if kind.cache_layer is None else wide.gated_mlp
        fed = mlp(decoder.norm(x, f"{LAYER}.pre_feedforward_layernorm"))
        if experts:
            fed = decoder.norm(fed, f"{LAYER}.post_feedforward_layernorm_1") + _mixture(decoder, experts, x)
        x += decoder.norm(fed, f"{LAYER}.post_feedforward_layernorm")
        if inputs:
            gate = decoder.activation(linear(x, f"{LAYER}.per_layer_input_gate", inputs.shape[1]))
            added = linear(gate * builder.iteration_row(inputs), f"{LAYER}.per_layer_projection", x.size)
            x += decoder.norm(added, f"{LAYER}.post_per_layer_input_norm")
        return x * _scales(f"{LAYER}.layer_scalar", 1)

    bodies = {kind: partial(layer, kind) for kind in kinds}
    logits = decoder.logits([bodies[kind] for kind in kinds], embedded=embedded)
    cap = config.optional_number(key("final_logit_softcapping"), minimum=SMALLEST_CAP)
    return decoder.model("gemma4_text", soft_cap(logits, cap))


def _scales(name: str, size: int) -> Value:
    return builder.parameter(Weight(name, (size,), random_mean=1.0))


def _attend(decoder: Decoder, kind: _Kind, x: Value) -> Value:
    heads, block, bias = kind.heads, f"{LAYER}.self_attn", decoder.config.flag(key("attention_bias", False))
    rotate = rotary([decoder.sliding_rope(ROPES[kind.layer_type], DEFAULTS, heads.size)])

    def project(name: str, count: int) -> Value:
        return builder.reshape(linear(x, f"{block}.{name}", count * heads.size, bias=bias), count, heads.size)

    queries = rotate(decoder.norm(project("q_proj", heads.queries), f"{block}.q_norm"))
    if kind.cache_layer is None:
        keys = project("k_proj", heads.key_values)
        values = keys if kind.keys_are_values else project("v_proj", heads.key_values)
        cache = builder.cache_write(rotate(decoder.norm(keys, f"{block}.k_norm")), normalized(values, decoder.epsilon))
    else:
        cache = builder.shared_cache(kind.cache_layer, heads.key_values, heads.size)
    attended = builder.attention(queries, cache, 1.0, Window(decoder.window.size if kind.layer_type == SLIDING else 0))
    return linear(builder.flatten(attended), f"{block}.o_proj", x.size, bias=bias)


def _mixture(decoder: Decoder, sizes: ExpertSizes, x: Value) -> Value:
    scaled = normalized(x, decoder.epsilon) * _scales(f"{LAYER}.router.scale", x.size)
    scores = router(scaled, f"{LAYER}.router.proj", sizes.experts) * x.size**-0.5
    scales = _scales(f"{LAYER}.router.per_expert_scale", sizes.experts)
    routes = builder.route(scores, sizes.choices, renormalize=True, scales=scales)
    experts = Experts(f"{LAYER}.experts", sizes, gated(decoder.activation))
    mixed = experts(decoder.norm(x, f"{LAYER}.pre_feedforward_layernorm_2"), routes)
    return decoder.norm(mixed, f"{LAYER}.post_feedforward_layernorm_2")


def _per_layer_inputs(decoder: Decoder, embedded: Value) -> Value | None:
    """A row for each layer, if the model has per-layer embeddings."""
    config, sizes = decoder.config, decoder.sizes
    width = config.integer(key("hidden_size_per_layer_input", 256), minimum=0, limit=MAX_WIDTH // sizes.layers)
    if not width:
        return None
    tokens = config.integer(key("vocab_size_per_layer_input", 262144), minimum=sizes.vocabulary, limit=MAX_VOCABULARY)
    table = Weight("model.embed_tokens_per_layer.weight", (tokens, sizes.layers * width))
    looked_up = builder.reshape(builder.gather(table, builder.token()), sizes.layers, width) * math.sqrt(width)
    projected = linear(embedded, "model.per_layer_model_projection", sizes.layers * width) * sizes.hidden**-0.5
    projected = decoder.norm(builder.reshape(projected, sizes.layers, width), "model.per_layer_projection_norm")
    return (projected + looked_up) * math.sqrt(0.5)


def _read_kinds(decoder: Decoder, types: Sequence[str]) -> list[_Kind]:
    config = decoder.config
    keys_are_values = config.flag(key("attention_k_eq_v", False))
    unshared = len(types) - config.integer(key("num_kv_shared_layers", 0), minimum=0, limit=len(types))
    kinds = [_Kind(name, decoder.sizes.heads, keys_are_values and name == FULL) for name in types]
    entries = _override_entries(config, len(types))
    kinds = [replace(kind, heads=_read_heads(config, kind, entry)) for kind, entry in zip(kinds, entries, strict=True)]
    writers = {kind: layer for layer, kind in enumerate(kinds[:unshared])}
    if len(set(kinds)) > len(set(types)):
        raise MpkcError(f"config.json: {OVERRIDES} gives layers of one type different heads. They must be alike.")
    if len(writers) < len(set(kinds)):
        raise MpkcError(
            f"config.json: num_kv_shared_layers is {len(types) - unshared}. "
            "It must leave a layer of each type with a cache of its own."
        )
    return kinds[:unshared] + [replace(kind, cache_layer=writers[kind]) for kind in kinds[unshared:]]


def _override_entries(config: ConfigReader, layers: int) -> list[str]:
    """The path of each layer's entry, whether it has one or not. transformers pads the numbers with zeros."""
    paths = [f"{OVERRIDES}.{layer:0{len(str(layers - 1))}}" for layer in range(layers)]
    entries = config.fields.get(OVERRIDES) or {}
    for number, entry in entries.items() if isinstance(entries, Mapping) else [("", entries)]:
        is_layer = number.isdecimal() and len(number) < 10 and int(number) < layers
        if not (is_layer and isinstance(entry, Mapping) and entry.keys() <= {"head_dim", "num_key_value_heads"}):
            raise MpkcError(
                f"config.json: {OVERRIDES} has {show({number: entry} if number else entry)}, which is not supported. "
                "It may give a layer's number only a head_dim and a num_key_value_heads."
            )
        paths[int(number)] = f"{OVERRIDES}.{number}"
    return paths


def _read_heads(config: ConfigReader, kind: _Kind, entry: str) -> Heads:
    """Files without `per_layer_config` have the sizes of full layers in keys of their own."""

    def lookup(name: str, usual: int, older_name: str | None, older_default: int) -> Lookup:
        own, is_older = key(f"{entry}.{name}", usual), OVERRIDES not in config.fields
        if kind.layer_type == SLIDING or not older_name or (config.is_null(key(own.paths[0])) and not is_older):
            return own
        paths, shown = (*own.paths, older_name), older_name if is_older else None
        return Lookup(paths=paths, name=shown, default=older_default, if_null=older_default)

    usual, older_count = kind.heads, "num_global_key_value_heads" if kind.keys_are_values else None
    size_key = lookup("head_dim", usual.size, "global_head_dim", 512)
    count_key = lookup("num_key_value_heads", usual.key_values, older_count, usual.key_values)
    size, count = config.size(size_key, min(MAX_HEAD_SIZE, MAX_WIDTH // usual.queries)), config.size(count_key)
    for found, wrong, requirement in (
        (size_key, size % 2, f"is {size}. It must be even, because RoPE rotates pairs of values."),
        (count_key, usual.queries % count, f"is {count}. It must divide num_attention_heads, {usual.queries}."),
    ):
        if wrong:
            raise MpkcError(f"config.json: {found.name or found.paths[0]} {requirement}")
    return Heads(usual.queries, count, size)
