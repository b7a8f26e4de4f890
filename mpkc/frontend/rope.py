"""Reads the RoPE settings, in the spellings of transformers 4 and 5."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from pydantic import JsonValue

from mpkc.frontend import frequencies
from mpkc.frontend.config import ConfigReader, key
from runtime_loader.artifact.settings import Lookup
from runtime_loader.errors import MpkcError

ORIGINAL_LENGTH = "original_max_position_embeddings"
FEWEST_TURNS = 1e-6
SMALLEST_FACTOR = 1e-6
UNSCALED_KEYS = ("rope_theta", "partial_rotary_factor")
"""The settings of `rope_parameters` that describe the model, and so outlast a `rope_scaling` that is added to it."""


@dataclass(frozen=True)
class Rope:
    inverse_frequencies: frequencies.Floats
    """One frequency for each pair that is rotated."""
    stretched_length: int = 0
    """The context that the scaling opens. A config may leave `max_position_embeddings` below it."""
    attention_factor: float = 1.0
    short_context: int | None = None
    long_frequencies: frequencies.Floats | None = None
    """The frequencies at all positions of a sequence that is longer than `short_context`."""


NO_ROPE = Rope(np.zeros(0, np.float32))


@dataclass(frozen=True)
class RopeKeys:
    """Where a family keeps the settings, and what it allows."""

    sections: tuple[str, ...] = (
        *("rope_scaling.full_attention", "rope_scaling"),
        *("rope_parameters.full_attention", "rope_parameters"),
    )
    theta_paths: tuple[str, ...] = ("rope_theta",)
    default_theta: float = 10000
    may_be_partial: bool = False
    default_share: float = 1
    """The default of `partial_rotary_factor`."""
    trained_length: Lookup | None = None
    type_synonyms: Mapping[str, str] = field(default_factory=dict)
    if_absent: Mapping[str, JsonValue] = field(default_factory=dict)
    """The section that transformers makes up for a config that has none."""

    def lookup(self, config: ConfigReader, *paths: str, default: JsonValue = None, if_null: JsonValue = None) -> Lookup:
        lookup = Lookup(paths=paths, sections=self.sections, default=default, if_null=if_null)
        made_up = next((path for path in paths if path.startswith(".") and path[1:] in self.if_absent), None)
        if made_up and not lookup.section(config.fields):
            return Lookup(paths=(made_up,), sections=self.sections, default=self.if_absent[made_up[1:]])
        return lookup

    def sections_in(self, name: str) -> tuple[str, ...]:
        return tuple(section for section in self.sections if section.partition(".")[0] == name)


def read_rope(config: ConfigReader, keys: RopeKeys, head_size: int, declared_length: Lookup) -> Rope:
    """`declared_length` finds `max_position_embeddings`, on which some RoPE types fall back."""
    return _RopeReader(config, keys, head_size, declared_length).read()


def read_score_factor(config: ConfigReader, keys: RopeKeys) -> float:
    """What latent attention multiplies its scores by, so that `mscale_all_dim` reaches the parts without RoPE too."""
    if keys.lookup(config, ".rope_type", ".type", default="default").resolve(config.fields) == "default":
        return 1
    weight = config.number(keys.lookup(config, ".mscale_all_dim", default=0, if_null=0), minimum=0)
    factor = config.number(keys.lookup(config, ".factor"), minimum=SMALLEST_FACTOR) if weight else 1
    return _magnitude(max(1, factor), weight) ** 2


def _magnitude(factor: float, weight: float) -> float:
    """YaRN's `mscale`."""
    return 0.1 * weight * math.log(factor) + 1


class _RopeReader:
    def __init__(self, config: ConfigReader, keys: RopeKeys, head_size: int, declared_length: Lookup) -> None:
        self._config, self._keys, self._declared_length = config, keys, declared_length
        config.expect_default(self._key(".full_attention", if_null="null"), "RoPE in every layer")
        self._refuse_two_scalings()
        named = self._key(".rope_type", ".type", default="default")
        self._type = named.model_copy(update={"synonyms": keys.type_synonyms})
        self._size = head_size if self._type.resolve(config.fields) == "proportional" else self._rotated_size(head_size)
        theta = self._key(*self._unscaled_paths("rope_theta"), *keys.theta_paths, default=keys.default_theta)
        self._theta = config.number(theta, minimum=2)

    def read(self) -> Rope:
        types: dict[str, Callable[[], Rope]] = {
            "default": lambda: Rope(frequencies.plain(self._theta, self._size)),
            "linear": self._linear,
            "llama3": self._llama3,
            "longrope": self._longrope,
            "proportional": self._proportional,
            "yarn": self._yarn,
        }
        return types[self._config.choice(self._type, types)]()

    def _refuse_two_scalings(self) -> None:
        old, new = (
            Lookup(paths=(), sections=self._keys.sections_in(name)).section(self._config.fields)
            for name in ("rope_scaling", "rope_parameters")
        )
        if old and new:
            added, own = self._scaling_in(old), self._scaling_in(new)
            if own["rope_type"] != "default" and any(added.get(name) != value for name, value in own.items()):
                raise MpkcError(f"config.json: {old} and {new} describe different scalings of RoPE. Keep one of them.")

    def _scaling_in(self, section: str) -> dict[str, object]:
        named = Lookup(paths=(f"{section}.rope_type", f"{section}.type"), default="default")
        rope_type = named.model_copy(update={"synonyms": self._keys.type_synonyms}).resolve(self._config.fields)
        settings = key(section).resolve(self._config.fields).items()
        scaling = {name: value for name, value in settings if name not in (*UNSCALED_KEYS, "type")}
        return scaling | {"rope_type": rope_type}

    def _unscaled_paths(self, name: str) -> tuple[str, ...]:
        """transformers drops all of `rope_parameters` beside a `rope_scaling`, and then runs with the wrong theta."""
        return (f".{name}", *(f"{section}.{name}" for section in self._keys.sections_in("rope_parameters")))

    def _share(self) -> Lookup:
        paths = *self._unscaled_paths("partial_rotary_factor"), "partial_rotary_factor"
        return self._key(*paths, default=self._keys.default_share, if_null=1)

    def _rotated_size(self, head_size: int) -> int:
        share = self._share()
        if not self._keys.may_be_partial:
            self._config.expect_default(share, "RoPE over the whole head")
            return head_size
        size = int(head_size * self._config.number(share, minimum=0))
        if size % 2 or not 0 < size <= head_size:
            raise MpkcError(
                f"config.json: partial_rotary_factor rotates {size} of a head's {head_size} values. "
                "It must be an even number of them, and at least 2."
            )
        return size

    def _linear(self) -> Rope:
        factor = self._config.number(self._key(".factor"), minimum=1)
        trained_length = self._trained_length(self._config.unrecorded)
        return Rope(frequencies.plain(self._theta, self._size) / factor, int(trained_length * factor))

    def _llama3(self) -> Rope:
        config = self._config
        factor = config.number(self._key(".factor"), minimum=1)
        low_turns = config.number(self._key(".low_freq_factor"), minimum=FEWEST_TURNS)
        high_turns = config.number(self._key(".high_freq_factor"), minimum=low_turns + FEWEST_TURNS)
        plain = frequencies.plain(self._theta, self._size)
        return Rope(frequencies.llama3(plain, factor, self._trained_length(config), low_turns, high_turns))

    def _longrope(self) -> Rope:
        config, trained_length = self._config, max(2, int(self._trained_length(self._config)))
        short, long = (
            frequencies.slowed(
                self._theta, self._size, config.numbers(lookup, self._size // 2, minimum=SMALLEST_FACTOR)
            )
            for lookup in (self._key(".short_factor"), self._key(".long_factor"))
        )
        factor = self._factor(trained_length, minimum=SMALLEST_FACTOR)
        default = math.sqrt(1 + math.log(max(1, factor)) / math.log(trained_length))
        attention_factor = config.number(self._optional(".attention_factor", default), minimum=0)
        return Rope(short, attention_factor=attention_factor, short_context=trained_length, long_frequencies=long)

    def _proportional(self) -> Rope:
        """The pairs and the frequencies are those of the whole head, but only the first pairs turn."""
        if (share := self._config.number(self._share(), minimum=0)) > 1:
            raise MpkcError(f"config.json: partial_rotary_factor is {share}. It must be from 0 to 1.")
        factor = self._config.number(self._optional(".factor", 1), minimum=SMALLEST_FACTOR)
        inverse_frequencies = frequencies.plain(self._theta, self._size) / factor
        inverse_frequencies[int(share * self._size // 2) :] = 0
        return Rope(inverse_frequencies)

    def _yarn(self) -> Rope:
        config, trained_length = self._config, self._trained_length(self._config)
        factor = self._factor(trained_length, minimum=1)
        fast_turns = config.number(self._optional(".beta_fast", 32), minimum=FEWEST_TURNS)
        slow_turns = config.number(self._optional(".beta_slow", 1), minimum=FEWEST_TURNS)
        first_pair = frequencies.pair_that_turns(fast_turns, trained_length, self._theta, self._size)
        last_pair = frequencies.pair_that_turns(slow_turns, trained_length, self._theta, self._size)
        if config.flag(self._key(".truncate", default=True, if_null=False)):
            first_pair, last_pair = math.floor(first_pair), math.ceil(last_pair)
        blended = frequencies.yarn(self._theta, self._size, factor, first_pair, last_pair)
        return Rope(blended, int(trained_length * factor), self._yarn_attention_factor(factor))

    def _yarn_attention_factor(self, factor: float) -> float:
        magnitude = partial(_magnitude, factor)
        numerator = self._config.number(self._optional(".mscale", 0), minimum=0)
        denominator = self._config.number(self._optional(".mscale_all_dim", 0), minimum=0)
        default = magnitude(numerator) / magnitude(denominator) if numerator and denominator else magnitude(1)
        return self._config.number(self._optional(".attention_factor", default), minimum=0)

    def _factor(self, trained_length: float, minimum: float) -> float:
        is_implied = self._config.is_null(self._key(".factor"))
        implied = self._config.size(self._declared_length) / trained_length if is_implied else None
        return self._config.number(self._optional(".factor", implied), minimum=minimum)

    def _trained_length(self, config: ConfigReader) -> float:
        declared = self._declared_length
        usual = self._key(ORIGINAL_LENGTH, f".{ORIGINAL_LENGTH}", *declared.paths, default=declared.default)
        return config.number(self._keys.trained_length or usual, minimum=1)

    def _key(self, *paths: str, default: JsonValue = None, if_null: JsonValue = None) -> Lookup:
        return self._keys.lookup(self._config, *paths, default=default, if_null=if_null)

    def _optional(self, path: str, default: JsonValue) -> Lookup:
        return self._key(path, default=default, if_null=default)
