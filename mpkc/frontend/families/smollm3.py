"""SmolLM3: Llama with no RoPE in some layers."""

from functools import partial

from mpkc.frontend.config import ConfigReader, key
from mpkc.frontend.decoder import read_decoder, read_layer_types, with_llama_biases
from mpkc.frontend.dimensions import MAX_LAYERS, Defaults
from mpkc.frontend.model import Model
from mpkc.frontend.rope import Rope, RopeKeys
from mpkc.frontend.window import FULL, SLIDING

DEFAULTS = Defaults(
    vocab_size=128256,
    hidden_size=2048,
    intermediate_size=11008,
    num_hidden_layers=36,
    num_attention_heads=16,
    num_key_value_heads=4,
    max_position_embeddings=32768,
    tie_word_embeddings=True,
)


def lower(config: ConfigReader) -> Model:
    has_rope = _layers_with_rope(config)
    slides = config.flag(key("use_sliding_window", False)) and bool(config.optional_size(key("sliding_window")))
    without_rope = SLIDING if slides else FULL
    kinds = read_layer_types(config, DEFAULTS, (FULL, SLIDING), lambda n: FULL if has_rope[n] else without_rope)
    decoder = read_decoder(config, DEFAULTS, RopeKeys(default_theta=2_000_000), None).with_window(kinds, None)
    # A frequency of 0 turns nothing, so one body serves all layers.
    ropes = [decoder.rope if turns else Rope(0 * decoder.rope.inverse_frequencies) for turns in has_rope]
    family = with_llama_biases(config)
    layer = decoder.pre_norm_layer(partial(family.attention, decoder, ropes=ropes), partial(family.mlp, decoder))
    return decoder.model("smollm3", decoder.logits([layer] * len(kinds)))


def _layers_with_rope(config: ConfigReader) -> list[bool]:
    """Despite its name, `no_rope_layers` has 1 for a layer with RoPE."""
    layers = config.size(DEFAULTS.lookup("num_hidden_layers"), MAX_LAYERS)
    interval, is_listed = config.size(key("no_rope_layer_interval", 4)), not config.is_null(key("no_rope_layers"))
    lookups = (key(f"no_rope_layers.{n}", None if is_listed else min(1, (n + 1) % interval)) for n in range(layers))
    return [config.integer(lookup, minimum=0, limit=1) == 1 for lookup in lookups]
