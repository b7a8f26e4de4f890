"""What an engine needs from the thing that runs an artifact: a GPU, or the emulator."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from runtime_loader.scheduling.sampling import Sampling

Floats = NDArray[np.float32]


@dataclass(frozen=True, kw_only=True)
class Row:
    """One sequence's part in a launch. Step s feeds position `cached + s`."""

    token_ids: Sequence[int]
    """The whole sequence so far. Once its tokens are fed, each step takes the token that the step before chose."""
    cached: int = 0
    """How many of them are in the KV cache already: always fewer than all."""
    pages: Sequence[int]
    """The pages of its KV cache, from position 0 to the last that the launch may feed."""
    generated: int = 0
    """How many at the end of `token_ids` are output rather than prompt. Only penalties care."""
    sampling: Sampling = Sampling()  # noqa: RUF009 (it is frozen)
    end_tokens: Sequence[int] = ()

    def after(self, choices: "Sequence[Choice | None]") -> "Row":
        """The row once it has taken a step for each of these."""
        output = [choice.token for choice in choices if choice]
        cached, generated = self.cached + len(choices), self.generated + len(output)
        return replace(self, token_ids=[*self.token_ids, *output], cached=cached, generated=generated)


@dataclass(frozen=True)
class Choice:
    token: int
    logprob: float | None = None
    top_logprobs: tuple[tuple[int, float], ...] = ()
    """Tokens with their log-probabilities, the likeliest first. None of them has the probability 0."""


class Backend(Protocol):
    """One thread at a time may use it."""

    name: str
    max_rows: int
    """The most rows in one `decode`."""
    max_prefill_tokens: int
    """0 if it cannot prefill."""

    def page_capacity(self) -> int:
        """How many pages the KV pool could have."""

    def resize_cache(self, pages: int) -> None:
        """Replaces the KV pool with an empty one."""

    def prefill(self, token_ids: Sequence[int], first_position: int, pages: Sequence[int], ahead: int = 0) -> None:
        """Puts a chunk of one sequence into its KV cache, and chooses nothing.

        `pages` start at position 0, and `ahead` counts the sequence's known tokens after the chunk.
        """

    def decode(
        self, rows: Sequence[Row], steps: int, interrupted: Callable[[], bool] = lambda: False
    ) -> Generator[list[Choice | None], None, None]:
        """Yields every step as it ends, with None for a row that is still being fed its `token_ids`.

        It ends after `steps`, after the step in which any row chooses one of its end tokens, or soon after
        `interrupted()` turns true; at least one step runs, and every step that ran is yielded. Closing the generator
        also stops the launch, but loses the steps that were not yielded yet.

        `NonFiniteLogits` names a row whose step failed. That step is lost for all rows, and the others can take it
        again.
        """

    def logits(self, rows: Sequence[Row], steps: int) -> Floats:
        """[step, row, vocabulary]"""

    def last_routes(self) -> NDArray[np.int64]:
        """The experts of the last step or prefill, as [router, row, choice]."""

    def close(self) -> None: ...


def ends_any(rows: Sequence[Row], choices: Sequence[Choice | None]) -> bool:
    return any(choice and choice.token in row.end_tokens for row, choice in zip(rows, choices, strict=True))


def prefill_all(backend: Backend, row: Row, chunk: int | None = None) -> None:
    """Fills in all that `row` takes for cached: in chunks, or by decoding if there is no prefill kernel."""
    if chunk := min(chunk or backend.max_prefill_tokens, backend.max_prefill_tokens):
        for start in range(0, row.cached, chunk):
            stop = min(start + chunk, row.cached)
            backend.prefill(row.token_ids[start:stop], start, row.pages, len(row.token_ids) - stop)
    elif row.cached:
        list(backend.decode([Row(token_ids=row.token_ids, pages=row.pages)], row.cached))
