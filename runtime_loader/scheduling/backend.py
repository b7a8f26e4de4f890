"""What an engine needs from the thing that runs an artifact: a GPU, or the emulator.

A step is a table of spans. A span is some successive positions of one sequence, each of which is a row of the step.
"""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from runtime_loader.checkpoint import Checkpoint
from runtime_loader.scheduling.guide import Guide
from runtime_loader.scheduling.sampling import Sampling
from runtime_loader.weights.new_tensors import Update

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Slots:
    """Where a sequence has one recurrent state during a run. A slot holds the state after some number of tokens."""

    initial: int
    """Holds the state after `Span.start` tokens. At position 0 it is not read."""
    ring: Sequence[int]
    """`ring[n % len(ring)]` gets the state after n tokens, for each n at which a step may end: so it needs a slot more
    than there are drafts. A span of one row may work in place; for any other, `initial` must not be in the ring.
    Later rounds start from a slot of the ring, which therefore has yet one more."""
    snapshot: int | None = None
    """Gets the state after the last whole page that each step fills, whether the step's drafts are accepted or not."""

    def at(self, tokens: int) -> int:
        return self.ring[tokens % len(self.ring)]


Table = Sequence[int] | Slots
"""Where a sequence has one of the manifest's states: its pages from position 0 to the last that a run may reach, or its
slots. Pages that lie wholly behind a window are not read, and may be any number."""


@dataclass(frozen=True)
class Choice:
    token: int
    logprob: float | None = None
    top_logprobs: tuple[tuple[int, float], ...] = ()
    """Tokens with their log-probabilities, the likeliest first. None of them has the probability 0."""


class Outcome(NamedTuple):
    """What one step did for one span."""

    fed: int
    """How many of its rows stay in the sequence's state. The others were drafts that were rejected."""
    choices: tuple[Choice, ...] = ()
    """The new tokens: the drafts that were accepted, and one more. They stop after an end token."""
    scores: tuple[Choice, ...] = ()
    """For each output row whose next token was known: that token, with log-probabilities if they were asked for."""
    logits: Floats | None = None
    """[output row, vocabulary], if they were asked for."""
    failed_at: int | None = None
    """The position of an output row whose logits hold NaN or +infinity, or nothing finite. Nothing follows it."""
    draft_logits: Floats | None = None
    """[draft, the drafter's vocabulary] of a round, if logits were asked for."""

    def cut(self, rows: int) -> "Outcome":
        """A round's, if no more than that many rows may stay."""
        return self if self.fed < rows else self._replace(fed=rows, choices=self.choices[:rows], failed_at=None)


@dataclass(frozen=True)
class _LaterTokens(Sequence[int]):
    """A sequence's tokens, of which only some from `first` on can be read."""

    first: int
    tokens: Sequence[int]
    length: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, at: Any) -> Any:
        return self.tokens[slice(at.start - self.first, at.stop - self.first) if type(at) is slice else at - self.first]


@dataclass(frozen=True, kw_only=True)
class Span:
    """One sequence's part in the first step of a run. In each later step it has one row, which is an output."""

    token_ids: Sequence[int]
    """All known tokens of the sequence. While the only step of a run is under way, more may be appended."""
    known: int = field(init=False)
    """How many there were at first."""
    start: int = 0
    """The position of its first row. The sequence's state holds all positions before it."""
    rows: int = 1
    """They feed known tokens, and then all the drafts."""
    outputs: int = 1
    """How many rows, the last ones, get logits. The last known token's row and the drafts' must be among them."""
    drafts: Sequence[int] = ()
    """Guesses at the next tokens. Each is accepted if all before it were, and the row before it samples the same."""
    round_drafts: int = 0
    """Unless it is 0, every step is a round, in which the artifact's drafter adds this many drafts. It is the same for
    all spans. Each has one row, for its last known token, and the drafter's state lacks the position before that."""
    catches_up: bool = False
    """Whether its rows go through the drafter and not the model. It then has no outputs, and is alone in its step."""
    tables: Sequence[Table]
    """One for each of the manifest's states. Those that the run does not use may be empty."""
    generated: int = 0
    """How many at the end of `token_ids` are output rather than prompt. Penalties and `min_tokens` care."""
    sampling: Sampling = Sampling()  # noqa: RUF009 (it is frozen)
    end_tokens: Sequence[int] = ()
    min_tokens: int = 0
    """Until the output has this many tokens, an end token is chosen only if the guide allows nothing else."""
    guide: Guide | None = None
    """The backend keeps it in step with the sequence, and applies its masks before all sampling."""
    residual: Floats | None = None
    """[row, element]: what the host with the layers before has computed."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "known", len(self.token_ids))

    @property
    def stop(self) -> int:
        return self.start + self.rows

    def reach(self, steps: int) -> int:
        """The end of the positions that a run may write."""
        return self.stop + steps - 1 + self.round_drafts

    def bare(self) -> "Span":
        """What another process needs to feed its rows for one step. It is small, however long the sequence is."""
        tokens = _LaterTokens(self.start, self.token_ids[self.start : self.stop + 1], self.known)
        return replace(self, token_ids=tokens, outputs=0, sampling=Sampling(), end_tokens=(), guide=None, min_tokens=0)

    def verifying(self, drafts: Sequence[int]) -> "Span":
        """The span that the model takes in the first round, given the drafts."""
        return replace(self, rows=1 + len(drafts), outputs=1 + len(drafts), drafts=drafts, round_drafts=0)

    @property
    def fed_tokens(self) -> list[int]:
        """One for each row."""
        return [*self.token_ids[self.start : self.stop - len(self.drafts)], *self.drafts]

    def outcome(self, results: Sequence[Choice | None], logits: Floats | None = None) -> Outcome:
        """`results` has the token after each output row, known or sampled, or None for logits that are not finite."""
        scores: list[Choice] = []
        choices: list[Choice] = []
        for position, result in enumerate(results, self.stop - self.outputs):
            if result is None:
                return Outcome(position - self.start, tuple(choices), tuple(scores), logits, failed_at=position)
            if position + 1 < self.known:
                scores.append(result)
                continue
            choices.append(result)
            is_accepted = len(choices) <= len(self.drafts) and result.token == self.drafts[len(choices) - 1]
            if not is_accepted or result.token in self.end_tokens:
                return Outcome(position + 1 - self.start, tuple(choices), tuple(scores), logits)
        return Outcome(self.rows, (), tuple(scores), logits)

    def row_outcome(self, position: int, result: Choice | None, logits: Floats | None) -> Outcome:
        """The same for a step in which the sequence has one row, which is an output."""
        if result is None:
            return Outcome(0, logits=logits, failed_at=position)
        return Outcome(1, (), (result,), logits) if position + 1 < self.known else Outcome(1, (result,), (), logits)

    def round_outcome(self, position: int, results: Sequence[Choice | None], accepted: int) -> Outcome:
        """The same for a round whose anchor is at `position`. `accepted` drafts are equal to the rows' choices."""
        choices: list[Choice] = []
        for result in results[: accepted + 1]:
            if result is None:
                return Outcome(len(choices), tuple(choices), failed_at=position + len(choices))
            choices.append(result)
            if result.token in self.end_tokens:
                break
        return Outcome(len(choices), tuple(choices))

    def is_ended_by(self, outcome: Outcome) -> bool:
        return outcome.failed_at is not None or any(choice.token in self.end_tokens for choice in outcome.choices)

    def after(self, outcomes: Sequence[Outcome]) -> "Span":
        """The span of the step that follows these."""
        start = self.start + sum(outcome.fed for outcome in outcomes)
        output = [choice.token for outcome in outcomes for choice in outcome.choices]
        return replace(
            self,
            token_ids=[*self.token_ids, *output],
            start=start,
            rows=1,
            outputs=1,
            drafts=(),
            tables=[replace(x, initial=x.at(start)) if isinstance(x, Slots) else x for x in self.tables],
            generated=self.generated + len(output),
        )


def count_decoding(spans: Sequence[Span]) -> int:
    """How many spans of one row a step starts with. In a step of many rows, they take faster tasks than the others."""
    return next((number for number, span in enumerate(spans) if span.rows > 1), len(spans))


class StepLost(Exception):
    """The host was held up, and a kernel gave up waiting for its masks. The steps that were yielded stand, but the
    spans' state does not."""


class Backend(Protocol):
    """One thread at a time may use it."""

    name: str
    checkpoint: Checkpoint | None
    """The one whose weights it loaded."""
    max_spans: int
    """The most spans in a step, and also the most output rows."""
    needs_finite_state: bool
    """Whether a NaN that one sequence left in a page could reach the next sequence that gets the page."""

    def update_weights(self, update: Update) -> None:
        """Replaces all the weights that the update has, or raises and replaces none."""

    def max_rows(self, position: int) -> int:
        """The most rows in a step that reaches this position. It is never less than `max_spans`."""

    def state_capacity(self) -> int:
        """How many bytes the states could take on each rank."""

    def resize_states(self, units: Sequence[int]) -> None:
        """Replaces the pool of each of the manifest's states with an empty one of that many pages or slots."""

    def run(
        self,
        spans: Sequence[Span],
        steps: int = 1,
        *,
        logits: bool = False,
        interrupted: Callable[[], bool] = lambda: False,
    ) -> Generator[list[Outcome], None, None]:
        """Yields every step as it ends, with an outcome for each span.

        It ends after `steps`, after a step that ends any span, or soon after `interrupted()` turns true. It asks that
        while it waits for a step. At least one step runs, and every step that ran is yielded. Closing the generator
        also stops it, but loses the steps that were not yielded yet, and with them the spans' recurrent state.

        Rounds end once any span has moved on by `steps` positions or more, and may end sooner. The drafter's state then
        holds the positions before the last round's anchor.
        """

    def expect(self, spans: Sequence[Span]) -> None:
        """Says, while a run waits for a step, that one step of these spans may be the next run.

        The backend can get it ready. Until then, nothing in a span changes but the last of its `token_ids`.
        """

    def last_routes(self) -> NDArray[np.int64]:
        """The experts of the last step, as [router, row, choice]."""

    def close(self) -> None: ...
