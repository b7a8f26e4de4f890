"""When to draft. Under `auto`, rounds spend from a budget of time, which their gains and plain steps fill.

So whatever the drafter and the text, rounds lose no more than `_SHARE_FOR_TRIALS` of the time, beyond a first trial.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

MODES = "auto", "always", "never"

_SHARE_FOR_TRIALS = 0.02
_TRIAL_STEPS, _MOST_STEPS = 2, 16
"""The budget with which rounds start, and the most that it holds, in the time of a plain step."""
_TIMED_STEPS = 3
"""So many plain steps are timed before any round."""
_AVERAGED_STEPS = 32
_CONTEXT_GRAIN = 2048


@dataclass
class _Load:
    """What is known of some number of sequences, whose contexts add up to about some length."""

    timed_steps: int = 0
    step_seconds: float = 0.0
    budget: float = _TRIAL_STEPS
    drafts: bool = True


class SpeculationPolicy:
    """A run goes: `start`, `note_step` or `note_round` as each one ends, and `end`."""

    def __init__(self, adapts: bool, clock: Callable[[], float] = time.perf_counter) -> None:
        """Unless it `adapts`, it always wants rounds."""
        self._adapts, self._clock = adapts, clock
        self._loads: dict[tuple[int, int], _Load] = defaultdict(_Load)
        self._load, self._since, self._catching_up, self._steps = _Load(), 0.0, 0.0, 0

    @property
    def wants_rounds(self) -> bool:
        return not self._adapts or (self._load.drafts and self._load.timed_steps >= _TIMED_STEPS)

    def start(self, contexts: Sequence[int]) -> None:
        self._load = self._loads[len(contexts), (sum(contexts) // _CONTEXT_GRAIN).bit_length()]
        self._since, self._steps = self._clock(), 0

    def note_caught_up(self) -> None:
        """That is paid for at the end, so that a long prompt does not cut its own trial short."""
        self._catching_up = self._lap() / self._load.step_seconds if self._load.step_seconds else 0

    def note_step(self) -> None:
        load, seconds = self._load, self._lap()
        self._steps += 1
        if self._steps > 1:  # The first includes the launch.
            load.timed_steps += 1
            load.step_seconds += (seconds - load.step_seconds) / min(load.timed_steps, _AVERAGED_STEPS)
        load.budget = min(load.budget + _SHARE_FOR_TRIALS, _MOST_STEPS)
        load.drafts |= load.budget >= _TRIAL_STEPS

    def note_round(self, tokens: float) -> None:
        """`tokens` is the mean over the sequences."""
        load, seconds = self._load, self._lap()
        if load.step_seconds:
            load.budget = min(load.budget + tokens - seconds / load.step_seconds, _MOST_STEPS + self._catching_up)
            load.drafts = load.budget >= 0

    def end(self) -> None:
        self._load.budget, self._catching_up = self._load.budget - self._catching_up, 0
        self._load.drafts &= self._load.budget >= 0

    def _lap(self) -> float:
        since, self._since = self._since, self._clock()
        return self._since - since
