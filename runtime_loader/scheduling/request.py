"""The scheduler's end of a request."""

from dataclasses import dataclass, field

from runtime_loader.scheduling.backend import Row
from runtime_loader.scheduling.generation import FinishReason, Generation
from runtime_loader.scheduling.pool import PageTable
from runtime_loader.scheduling.sampling import Sampling


@dataclass(eq=False, kw_only=True)
class Request:
    token_ids: list[int]
    """The prompt, then the output so far."""
    prompt_length: int
    max_positions: int
    """The most that it can fill. Its last token is chosen but never fed."""
    sampling: Sampling
    end_tokens: tuple[int, ...]
    generation: Generation
    short_context: int | None
    """As in the manifest."""
    was_preempted: bool = False
    table: PageTable = field(init=False)
    """Valid while it runs."""

    @property
    def generated(self) -> int:
        return len(self.token_ids) - self.prompt_length

    @property
    def uncached(self) -> int:
        return len(self.token_ids) - self.table.cached

    @property
    def steps_left(self) -> int:
        return self.max_positions - self.table.cached

    @property
    def is_long(self) -> bool:
        return self.short_context is not None and len(self.token_ids) > self.short_context

    @property
    def steps_on_its_pages(self) -> int:
        if self.short_context is None or self.is_long:
            return self.steps_left
        return min(self.steps_left, self.short_context - self.table.cached)

    def finish_reason(self) -> FinishReason | None:
        if self.generated and self.token_ids[-1] in self.end_tokens:
            return "stop"
        return None if self.steps_left else "length"

    def row(self) -> Row:
        return Row(
            token_ids=self.token_ids,
            cached=self.table.cached,
            pages=self.table.pages,
            generated=self.generated,
            sampling=self.sampling,
            end_tokens=self.end_tokens,
        )
