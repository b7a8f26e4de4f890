"""What every process of a job has: a backend for its own rank of its own host's layers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

from runtime_loader.artifact.manifest import Kernel
from runtime_loader.checkpoint import Checkpoint
from runtime_loader.cluster.link import Group, Link
from runtime_loader.cluster.seating import Seat
from runtime_loader.scheduling.backend import Backend, Floats, Span


class RankBackend(Backend, Protocol):
    """If its host has several ranks, only the first is asked to run anything. It has the others `follow`."""

    def load_weights(self, checkpoint: Checkpoint | None) -> None: ...

    def relay(self, spans: Sequence[Span]) -> Floats:
        """One step on a host that does not sample. Gives the residual after its last layer, as [row, element]."""

    def follow(self, *call: Any) -> None: ...


class Member:
    """Its methods take states as `Kernel.sequence_states` numbers them."""

    def __init__(self, link: Link, seat: Seat, kernel: Kernel, backend: RankBackend) -> None:
        """`kernel` is host 0's, which has the others."""
        self.link, self.seat, self.backend, self.everyone = link, seat, backend, Group(link, range(link.size))
        pools = [state.pool for state in kernel.sequence_states]
        self._states = [pools.index(state.pool) for state in kernel.hosts[seat.host].states]

    def on_all(self, method: str, *arguments: Any) -> list[Any]:
        """Process 0 has every process call one of the methods below, and gets their results."""
        self.everyone.tell("on_all", method, *arguments)
        return self.everyone.share_result(lambda: getattr(self, method)(*arguments))

    def state_capacity(self) -> int:
        return self.backend.state_capacity()

    def resize_states(self, units: Sequence[int]) -> None:
        self.backend.resize_states([units[number] for number in self._states])

    def close(self) -> None:
        self.backend.close()

    def own_spans(self, spans: Sequence[Span], residual: Floats | None) -> list[Span]:
        """With this host's tables, and with their rows of what the host before has computed."""
        own, row = [], 0
        for span in spans:
            rows = None if residual is None else residual[row : (row := row + span.rows)]
            own.append(replace(span, tables=[span.tables[number] for number in self._states], residual=rows))
        return own
