"""DFlash: Qwen3 layers turn the anchor and a mask for each draft into all the drafts at once.

Every layer's cache holds keys and values of one vector for each position, which is made of the model's hidden states.
"""

from functools import partial

from pydantic import JsonValue

from mpkc.frontend.config import ConfigReader, key
from mpkc.frontend.decoder import Variation, read_decoder
from mpkc.frontend.drafters.parts import Lowered, Target, as_drafters, following, with_cache
from mpkc.frontend.families.qwen3 import DEFAULTS
from mpkc.frontend.layers import linear, soft_cap
from mpkc.frontend.names import BODY, OUTPUT_HEAD
from mpkc.frontend.quantization import SECTION
from mpkc.frontend.window import FULL
from mpkc.ir import builder, ops
from mpkc.ir.builder import Value, Weight
from mpkc.ir.graph import Drafter
from runtime_loader.artifact.manifest import Drafting
from runtime_loader.artifact.settings import Lookup
from runtime_loader.checkpoint.drafter import DRAFTER_PREFIX


def lower(config: ConfigReader, target: Target) -> Lowered:
    _refuse_variants(config)
    bias = config.flag(key("attention_bias", False))
    family = Variation(qkv_bias=bias, output_bias=bias, head_norms=True)
    decoder = read_decoder(config, DEFAULTS, family.rope_keys, None)
    target.require("hidden_size", decoder.sizes.hidden, target.hidden)
    target.require("vocab_size", decoder.sizes.vocabulary, target.vocab_size)
    target.require("num_target_layers", config.size(key("num_target_layers", target.layers)), target.layers)
    usual = _usual_layer_ids(target.layers, decoder.sizes.layers)
    taps = [n + 1 for n in config.integers(_own("target_layer_ids", usual), minimum=0, limit=target.layers - 1)]

    layer = decoder.pre_norm_layer(partial(family.attention, decoder), decoder.gated_mlp)
    embedded = _scaled(decoder.embedded(), config.number(_own("input_embedding_scale", 1.0), minimum=0))
    last = decoder.norm(builder.stack(embedded, [layer] * decoder.sizes.layers), "norm")
    logits = builder.matmul(last, Weight(OUTPUT_HEAD, decoder.embeddings.shape))
    logits = _scaled(logits, config.number(_own("output_multiplier", 1.0), minimum=0))
    logits = soft_cap(logits, config.optional_number(_own("final_logit_softcapping"), minimum=0))
    draft = as_drafters(builder.decoder(logits), lambda name: name.removeprefix(BODY), target.shared_weights)
    draft = with_cache(draft, sees_span=True)

    context = decoder.norm(
        linear(target.tapped(taps), f"{DRAFTER_PREFIX}fc", target.hidden), f"{DRAFTER_PREFIX}hidden_norm"
    )
    normed = next(value.inputs[0] for value in draft.values if isinstance(value.op, ops.MatMul))
    mask = config.integer(_own("mask_token_id"), minimum=0, limit=target.vocab_size - 1)
    most = config.integer(_own("block_size", 16), minimum=2) - 1
    rules = Drafting(kind="dflash", tokens=most, follows=True, blank=mask, vocab_size=target.vocab_size)
    return Lowered(
        Drafter(rules, draft, following(draft, {normed: context}), tuple(sorted(set(taps)))), most, config.settings
    )


def _own(name: str, default: JsonValue = None) -> Lookup:
    return Lookup(paths=(f"dflash_config.{name}", name), default=default)


def _scaled(x: Value, factor: float) -> Value:
    return x if factor == 1 else x * factor


def _usual_layer_ids(model_layers: int, layers: int) -> list[JsonValue]:
    """They are spread evenly from the second layer to the third from last."""
    if layers == 1:
        return [model_layers // 2]
    return [round(1 + n * (model_layers - 4) / (layers - 1)) for n in range(layers)]


def _refuse_variants(config: ConfigReader) -> None:
    config.choices(key("layer_types", [FULL], if_null=[FULL]), [FULL])
    for lookup in (key("is_causal", False, if_null=False), _own("causal_head", False)):
        config.expect_default(lookup, "attention that sees the whole block")
    config.expect_default(key(SECTION), "unquantized weights")
