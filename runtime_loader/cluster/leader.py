"""Process 0's backend, which stands for all processes."""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from operator import is_

import numpy as np
from numpy.typing import NDArray

from runtime_loader.cluster.link import ProcessLost
from runtime_loader.cluster.member import Member
from runtime_loader.errors import KernelError, UsageError
from runtime_loader.scheduling.backend import Floats, Outcome, Slots, Span
from runtime_loader.weights.new_tensors import Update


class ClusterBackend:
    """For one host."""

    def __init__(self, member: Member, most_rows: int) -> None:
        self.link, self._member, self._own, self._most_rows = member.link, member, member.backend, most_rows
        self.name, self.checkpoint = (
            f"{self._own.name}, in the first of {self.link.size} processes",
            self._own.checkpoint,
        )
        self.max_spans, self.needs_finite_state = self._own.max_spans, self._own.needs_finite_state

    def update_weights(self, update: Update) -> None:
        raise UsageError("update_weights needs all ranks in one process. Under MPI, load the new weights instead.")

    def max_rows(self, position: int) -> int:
        return min(self._own.max_rows(position), self._most_rows)

    def state_capacity(self) -> int:
        return int(min(self._member.on_all("state_capacity")))

    def resize_states(self, units: Sequence[int]) -> None:
        self._member.on_all("resize_states", units)

    def run(
        self,
        spans: Sequence[Span],
        steps: int = 1,
        *,
        logits: bool = False,
        interrupted: Callable[[], bool] = lambda: False,
    ) -> Generator[list[Outcome], None, None]:
        return self._own.run(spans, steps, logits=logits, interrupted=interrupted)

    def expect(self, spans: Sequence[Span]) -> None:
        self._own.expect(spans)

    def last_routes(self) -> NDArray[np.int64]:
        return self._own.last_routes()

    def close(self) -> None:
        with suppress(ProcessLost):
            try:
                self._member.on_all("close")
            finally:
                self.link.close()


class PipelineBackend(ClusterBackend):
    """For several hosts. Each takes steps in the order in which they were started, and this one takes them last."""

    def __init__(self, member: Member, most_rows: int) -> None:
        super().__init__(member, most_rows)
        self.hosts = self.link.size // member.seat.ranks
        self._started: deque[tuple[Sequence[Span], list[Span]]] = deque()
        """Each step as it was given, and with its tables as they were then."""

    def start(self, spans: Sequence[Span]) -> None:
        fixed = [replace(span, tables=[x if isinstance(x, Slots) else list(x) for x in span.tables]) for span in spans]
        self.link.send([self._member.seat.leader_of_next_host()], "call", ("relay", [x.bare() for x in fixed], None))
        self._started.append((spans, fixed))

    def drop_started(self) -> None:
        while self._started:
            self._started.popleft()
            with suppress(KernelError, ProcessLost):
                self._next_residual()

    def run(
        self,
        spans: Sequence[Span],
        steps: int = 1,
        *,
        logits: bool = False,
        interrupted: Callable[[], bool] = lambda: False,
    ) -> Generator[list[Outcome], None, None]:
        for _ in range(steps):
            if not self._started:
                self.start(spans)
            given, fixed = self._started.popleft()
            assert all(map(is_, given, spans))
            own = self._member.own_spans(fixed, self._next_residual())
            with closing(self._own.run(own, logits=logits, interrupted=interrupted)) as run:
                (outcomes,) = run
            yield outcomes
            if any(map(Span.is_ended_by, spans, outcomes)) or interrupted():
                return
            spans = [span.after([outcome]) for span, outcome in zip(spans, outcomes, strict=True)]

    def _next_residual(self) -> Floats:
        with self.link.all_or_nothing():
            residual: Floats | KernelError = self.link.receive([self._member.seat.leader_of_next_host(-1)], "residual")
        if isinstance(residual, KernelError):
            raise residual
        return residual
