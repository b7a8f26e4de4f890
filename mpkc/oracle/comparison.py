"""When an engine's logits count as matching those of transformers."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

MEAN_ALLOWANCE = 1.25
WORST_ALLOWANCE = 2.0


def position_errors(logits: ArrayLike, reference: ArrayLike) -> NDArray[np.float64]:
    """The relative L2 error of each position, without its mean logit, which no probability depends on."""
    with np.errstate(invalid="ignore", divide="ignore"):
        actual, expected = _centred(logits), _centred(reference)
        if actual.shape != expected.shape:
            raise ValueError(f"logits of shape {actual.shape} cannot be compared with {expected.shape}")
        errors: NDArray[np.float64] = np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    return errors


@dataclass(frozen=True)
class Comparison:
    """The errors of an engine, and those of transformers' own BF16 run, against the exact logits."""

    mean_error: float
    worst_error: float
    bf16_mean_error: float
    bf16_worst_error: float
    routing_gap: float = 0
    """The most by which an expert that the engine chose scores below one that it did not, in BF16's largest errors."""

    @property
    def matches(self) -> bool:
        return (
            self.mean_error <= MEAN_ALLOWANCE * self.bf16_mean_error
            and self.worst_error <= WORST_ALLOWANCE * self.bf16_worst_error
            and self.routing_gap <= WORST_ALLOWANCE
        )

    def __str__(self) -> str:
        routing = f", experts passed over by {self.routing_gap:.2f} x BF16's error (at most {WORST_ALLOWANCE:g})"
        return (
            f"{'matches' if self.matches else 'does not match'}: "
            f"mean error {self.mean_error:.2e} (at most {MEAN_ALLOWANCE:g} x BF16's {self.bf16_mean_error:.2e}), "
            f"worst position {self.worst_error:.2e} (at most {WORST_ALLOWANCE:g} x BF16's {self.bf16_worst_error:.2e})"
            f"{routing if self.routing_gap else ''}"
        )


@dataclass(frozen=True, eq=False)
class Reference:
    logits: NDArray[np.float32]
    """The logits of transformers in FP32, with matrices rounded to BF16 as the engine rounds them."""
    bf16_errors: NDArray[np.float64]
    routing_gap: float = 0

    def compare(self, logits: ArrayLike) -> Comparison:
        errors = position_errors(logits, self.logits)
        return Comparison(
            mean_error=float(errors.mean()),
            worst_error=float(errors.max()),
            bf16_mean_error=float(self.bf16_errors.mean()),
            bf16_worst_error=float(self.bf16_errors.max()),
            routing_gap=self.routing_gap,
        )


def _centred(logits: ArrayLike) -> NDArray[np.float64]:
    values = np.array(logits, dtype=np.float64)
    values -= values.mean(axis=-1, keepdims=True)
    return values
