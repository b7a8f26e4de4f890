"""How a request's tokens are chosen."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import inf
from numbers import Integral, Real

from runtime_loader.errors import UsageError, option

MAX_TOP_LOGPROBS = 20
MAX_BIASES = 1024
GREEDY_BELOW = 1e-5
"""A lower temperature counts as 0: dividing by it would only overflow."""


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """They apply in this order, as in transformers: biases, penalties, temperature, top-k, top-p, min-p."""

    logit_bias: Mapping[int, float] = field(default_factory=dict, hash=False)
    """Added to the logits of these tokens."""
    repetition_penalty: float = 1.0
    """Divides the positive logits, and multiplies the negative ones, of tokens in the prompt or the output."""
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    """Subtracted from the logit of a token in the output: once, and for each time that it occurs."""
    temperature: float = 0.0
    top_k: int = 0
    """0 keeps every token."""
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    """The noise depends only on the seed, the position and the token. With None, each request draws a seed."""
    logprobs: int | None = None
    """Asks for the chosen token's log-probability and those of this many likeliest tokens, from the raw logits."""

    def __post_init__(self) -> None:
        self._require("repetition_penalty", Real, 0.01, 100)
        self._require("presence_penalty", Real, -2, 2)
        self._require("frequency_penalty", Real, -2, 2)
        self._require("temperature", Real, 0, 100)
        self._require("top_k", Integral, 0, inf)
        self._require("top_p", Real, 0, 1)
        self._require("min_p", Real, 0, 1)
        if self.seed is not None:
            self._require("seed", Integral, -(2**63), 2**64 - 1)
        if self.logprobs is not None:
            self._require("logprobs", Integral, 0, MAX_TOP_LOGPROBS)
        object.__setattr__(self, "logit_bias", _checked_biases(self.logit_bias))

    @property
    def is_greedy(self) -> bool:
        return self.temperature < GREEDY_BELOW

    @property
    def has_penalties(self) -> bool:
        return (self.repetition_penalty, self.presence_penalty, self.frequency_penalty) != (1, 0, 0)

    def _require(self, name: str, kind: type, low: float, high: float) -> None:
        """Also makes the value a plain `int` or `float`: numpy's scalars overflow, and would do so in a batch."""
        value = getattr(self, name)
        if not (isinstance(value, kind) and not isinstance(value, bool) and low <= getattr(self, name) <= high):
            noun = "a whole number" if kind is Integral else "a number"
            bounds = f"of at least {low}" if high == inf else f"from {low} to {high}"
            raise UsageError(f"{option(name)} must be {noun} {bounds}, not {value!r}.")
        object.__setattr__(self, name, (int if isinstance(value, Integral) else float)(getattr(self, name)))


def _checked_biases(biases: Mapping[int, float]) -> dict[int, float]:
    if not isinstance(biases, Mapping) or len(biases) > MAX_BIASES:
        raise UsageError(f"{option('logit_bias')} must map at most {MAX_BIASES} token ids to numbers.")
    for token, bias in biases.items():
        if (
            not isinstance(token, Integral)
            or int(token) < 0
            or not isinstance(bias, Real)
            or not abs(float(bias)) <= 100
        ):
            raise UsageError(
                f"{option('logit_bias')} must map token ids to numbers from -100 to 100, not {token!r} to {bias!r}."
            )
    return {int(token): float(bias) for token, bias in biases.items()}
