"""Where a request's settings come from: the checkpoint's generation config, and the options that a caller gives."""

import logging
import reprlib
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from runtime_loader.checkpoint import Checkpoint
from runtime_loader.errors import MpkcError, UsageError, option
from runtime_loader.scheduling.sampling import Sampling
from runtime_loader.text.files import GENERATION_CONFIG, MODEL_CONFIG, config_levels

logger = logging.getLogger("mpkc")

GREEDY = Sampling()

# What transformers takes for a key that is absent or null.
_ALWAYS = {"repetition_penalty": 1.0}
_WHEN_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}
_IDLE_WHEN_GREEDY = ("top_k", "top_p", "min_p")

SAMPLING_KEYS = ("do_sample", *_ALWAYS, *_WHEN_SAMPLING)
STOP_STRINGS = "stop_strings"

_EMPTY: tuple[object, ...] = ([], {}, "", False)
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("do_sample", STOP_STRINGS, "min_length", "min_new_tokens", "token_healing"), _EMPTY),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias"), _EMPTY),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "force_words_ids", "constraints"), _EMPTY),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "penalty_alpha", "dola_layers"), _EMPTY),
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty", "guidance_scale"), (1,)),
    **dict.fromkeys(("num_beams", "num_return_sequences"), (1,)),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"), ()),
    **dict.fromkeys(("max_new_tokens", "max_time", "watermarking_config"), ()),
    "max_length": (20,),  # The default, which transformers 4 wrote into configs.
    "remove_invalid_values": _EMPTY,
}
"""The keys that change the output, each with the values besides null at which it does not. `False` equals 0."""
_NEUTRAL_WHEN_SAMPLING: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("temperature", "top_p", "typical_p"), (1,)),
    **dict.fromkeys(("min_p", "epsilon_cutoff", "eta_cutoff"), (0,)),
    "top_k": (0, -1),
    "top_h": (),
}
_NEUTRAL_IN_BEAM_SEARCH: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("length_penalty", "num_beam_groups"), (1,)),
    **dict.fromkeys(("early_stopping", "diversity_penalty", "renormalize_logits"), _EMPTY),
}


class GenerationConfig:
    """A checkpoint's generation_config.json, or else its config.json, as in transformers. Values are checked on use."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        name = MODEL_CONFIG if checkpoint.read_bytes(GENERATION_CONFIG) is None else GENERATION_CONFIG
        self._where = checkpoint.source.describe_file(name)
        levels = reversed(config_levels(checkpoint, name))
        self._values = {key: value for level in levels for key, value in level.items() if value is not None}
        self._has_warned = False

    def sampling(self) -> Sampling:
        """The checkpoint's own sampling, which is greedy without `do_sample`."""
        if (do_sample := self._values.get("do_sample", False)) not in (True, False):
            raise self._refusal(f"do_sample must be true or false, without quotes, not {reprlib.repr(do_sample)}.")
        fallbacks = _ALWAYS | _WHEN_SAMPLING if do_sample else _ALWAYS
        options: dict[str, Any] = {key: self._values.get(key, value) for key, value in fallbacks.items()}
        if options.get("top_k") == -1:  # Some checkpoints write -1 for none.
            options["top_k"] = 0
        try:
            return Sampling(**options)
        except UsageError as error:
            raise self._refusal(str(error)) from None

    def stop_strings(self) -> tuple[str, ...]:
        value = self._values.get(STOP_STRINGS, [])
        stops = value if isinstance(value, list) else [value]
        if not all(isinstance(stop, str) for stop in stops):
            raise self._refusal(f"{STOP_STRINGS} must be a string or a list of strings, not {reprlib.repr(value)}.")
        return tuple(filter(None, stops))

    def warn_of_unapplied(self, applied: Collection[str], max_seq_len: int) -> None:
        """Names the keys that change the output, other than the `applied` ones. Only the first call counts."""
        if self._has_warned:
            return
        self._has_warned = True
        neutral = dict(_NEUTRAL_VALUES)
        if self._values.get("do_sample"):
            neutral |= _NEUTRAL_WHEN_SAMPLING
        if self._values.get("num_beams", 1) != 1:
            neutral |= _NEUTRAL_IN_BEAM_SEARCH
        unapplied = [
            f"{key}={reprlib.repr(value)}"
            for key, value in self._values.items()
            if key in neutral and key not in applied and value not in neutral[key]
            if not (key in ("max_length", "max_new_tokens") and isinstance(value, int) and value >= max_seq_len)
        ]
        if unapplied:
            logger.warning("These settings of %s are not applied: %s.", self._where, ", ".join(unapplied))

    def _refusal(self, reason: str) -> MpkcError:
        return MpkcError(f"In {self._where}, {reason} Correct or remove it.")


def with_options(defaults: Sampling, options: Mapping[str, Any]) -> Sampling:
    """`defaults` with the options that are not None. A filter that greedy decoding would ignore is refused."""
    chosen = {name: value for name, value in options.items() if value is not None}
    sampling = replace(defaults, **chosen)
    for name in _IDLE_WHEN_GREEDY:
        if sampling.is_greedy and name in chosen and chosen[name] != getattr(GREEDY, name):
            raise UsageError(
                f"{option(name, getattr(sampling, name))} has no effect at {option('temperature', 0)}, which is "
                "greedy. Give a temperature above 0, or drop it."
            )
    return sampling
