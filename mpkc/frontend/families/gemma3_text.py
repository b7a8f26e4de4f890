"""Gemma 3's text model: most layers slide and have a RoPE of their own, and heads are normalized."""

from mpkc.frontend.config import ConfigReader, key
from mpkc.frontend.decoder import read_decoder
from mpkc.frontend.gemma import gemma_defaults, gemma_logits
from mpkc.frontend.model import Model
from mpkc.frontend.rope import RopeKeys
from mpkc.frontend.window import WindowRule, sliding_layers
from runtime_loader.artifact.settings import Condition

DEFAULTS = gemma_defaults(vocab_size=262208, max_position_embeddings=131072)
FULL = RopeKeys(("rope_scaling", "rope_parameters.full_attention"), default_theta=1_000_000)
SLIDING = RopeKeys(("rope_parameters.sliding_attention",), ("rope_local_base_freq",))
PERIOD = key("sliding_window_pattern", 6)


def lower(config: ConfigReader) -> Model:
    config.unrecorded.size(PERIOD)
    config.expect_default(key("attn_logit_softcapping"), "no cap on attention scores")
    rule = WindowRule(lambda layer: (Condition(lookup=PERIOD, relation="does_not_divide", operand=layer + 1),))
    decoder = read_decoder(config, DEFAULTS, FULL, rule)
    local_rope = decoder.sliding_rope(SLIDING, DEFAULTS)
    ropes = [local_rope if slides else decoder.rope for slides in sliding_layers(config, rule, decoder.sizes.layers)]
    logits = gemma_logits(decoder, ropes, head_norms=True, attention_cap=None, default_cap=None)
    return decoder.model("gemma3_text", logits)
