"""EAGLE-3, in the format of its authors and in that of speculators."""

from dataclasses import replace
from functools import reduce

from pydantic import JsonValue

from mpkc.frontend.config import ConfigReader, key
from mpkc.frontend.decoder import LAYER, Decoder, Variation, read_decoder
from mpkc.frontend.drafters.next_state import fed_back, hidden_state, next_state_drafter
from mpkc.frontend.drafters.parts import Lowered, Target, as_drafters
from mpkc.frontend.families import llama, qwen3
from mpkc.frontend.layers import attend, linear, linears, rotary
from mpkc.frontend.names import BODY, EMBEDDINGS, OUTPUT_HEAD
from mpkc.frontend.quantization import SECTION
from mpkc.frontend.rope import RopeKeys
from mpkc.frontend.window import FULL
from mpkc.ir import builder
from mpkc.ir.builder import Graph, Value, Weight
from runtime_loader.artifact.settings import Lookup
from runtime_loader.checkpoint.drafter import DRAFTER_PREFIX

_TAPS = "eagle_aux_hidden_state_layer_ids"


def lower(config: ConfigReader, target: Target) -> Lowered:
    config.expect_default(key(SECTION), "unquantized weights")
    with config.within("transformer_layer_config", settled={}) as inner:
        decoder, family = _read_layer(inner, target)
    sizes, theirs = decoder.sizes, config.optional_size(key("target_hidden_size"))
    target.require("target_hidden_size", theirs or sizes.hidden, target.hidden)
    usual: JsonValue = [2, target.layers // 2, target.layers - 3]
    lookup = Lookup(paths=(_TAPS, f"eagle_config.{_TAPS}"), default=usual, if_null=usual)
    taps = config.integers(lookup, minimum=0, limit=target.layers)

    shared = {} if EMBEDDINGS.removeprefix(BODY) in config.tensors else {EMBEDDINGS: target.shared_weights[EMBEDDINGS]}
    draft = as_drafters(_draft(config, decoder, family), lambda name: name.removeprefix(BODY), shared)
    from_model = linear(_normed_taps(config, decoder, target.tapped(taps)), f"{DRAFTER_PREFIX}fc", sizes.hidden)
    drafter = next_state_drafter(
        "eagle3", 4, draft.with_weights(_also_as_midlayer), from_model, tuple(sorted(set(taps)))
    )
    return Lowered(drafter, None, config.settings)


def _read_layer(config: ConfigReader, target: Target) -> tuple[Decoder, Variation]:
    is_qwen = config.choice(key("model_type", "llama"), ["llama", "qwen3"]) == "qwen3"
    config.expect_default(key("num_hidden_layers", 1), "one layer")
    config.choices(key("layer_types", [FULL], if_null=[FULL]), [FULL])
    config.expect_default(key("mlp_bias", False), "no bias in the MLP")
    decoder = read_decoder(config, (qwen3 if is_qwen else llama).DEFAULTS, RopeKeys(may_be_partial=True), None)
    target.require("hidden_size", decoder.sizes.hidden, target.hidden)
    target.require("vocab_size", decoder.sizes.vocabulary, target.vocab_size)
    return decoder, Variation(qkv_bias=config.flag(key("attention_bias", False)), head_norms=is_qwen)


def _draft(config: ConfigReader, decoder: Decoder, family: Variation) -> Graph:
    sizes, attention = decoder.sizes, f"{LAYER}.self_attn"
    norms_residual = config.flag(key("norm_before_residual", False))

    def head_norm(heads: Value, name: str) -> Value:
        return decoder.norm(heads, f"{attention}.{name}") if family.head_norms else heads

    def layer(x: Value) -> Value:
        normed = decoder.norm(x, f"{LAYER}.hidden_norm")
        joined = builder.concat(decoder.norm(decoder.embedded(), f"{LAYER}.input_layernorm"), normed)
        projected = linears(joined, attention, sizes.heads.projections, bias=family.qkv_bias)
        attended = attend(projected, sizes.heads, rotary([decoder.rope]), head_norm=head_norm)
        x = (normed if norms_residual else x) + linear(attended, f"{attention}.o_proj", x.size, bias=family.qkv_bias)
        return x + decoder.gated_mlp(decoder.norm(x, f"{LAYER}.post_attention_layernorm"))

    output = builder.repeat(1, hidden_state(sizes.hidden), layer)
    if config.flag(key("norm_output", False)):
        last = fed_back(decoder.norm(output, "norm"))
    else:
        last = decoder.norm(fed_back(output), "norm")
    size = config.size(key("draft_vocab_size", sizes.vocabulary, if_null=sizes.vocabulary), sizes.vocabulary)
    logits = builder.matmul(last, Weight(OUTPUT_HEAD, (size, sizes.hidden)))
    if size == sizes.vocabulary:
        return builder.decoder(logits)
    return builder.decoder(logits, builder.parameter(Weight("d2t", (size,), is_integer=True)), sizes.vocabulary)


def _normed_taps(config: ConfigReader, decoder: Decoder, taps: Value) -> Value:
    if config.flag(key("norm_before_fc", False)):
        taps = decoder.norm(taps, f"{DRAFTER_PREFIX}input_norm")
    if not config.flag(key("fc_norm", False)):
        return taps
    size = decoder.sizes.hidden
    parts = (builder.slice_last(taps, start, start + size) for start in range(0, taps.size, size))
    return reduce(builder.concat, (decoder.norm(x, f"{DRAFTER_PREFIX}fc_norm.{n}") for n, x in enumerate(parts)))


def _also_as_midlayer(weight: Weight) -> Weight:
    if not weight.per_iteration:
        return weight
    (view,) = weight.origin.views
    return replace(weight, views=(replace(view, tensor=view.tensor.replace("layers.{}", "midlayer")), view))
