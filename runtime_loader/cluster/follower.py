"""A process other than process 0. It does as it is told, until process 0 closes its engine."""

import atexit
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn, Self

from runtime_loader.cluster.member import Member
from runtime_loader.errors import KernelError, MpkcError, UsageError
from runtime_loader.scheduling.backend import Floats, Span


class Follower:
    """What `load` gives to these processes. It works on a thread of its own. `close` is public."""

    def __init__(self, member: Member) -> None:
        self._member, self._link = member, member.link
        self._thread = threading.Thread(target=self._follow, name="mpkc-follower", daemon=True)
        self._thread.start()
        atexit.register(self._wait)

    def close(self) -> None:
        """Waits until process 0 has closed its engine. Raises if a process was lost."""
        self._wait()
        atexit.unregister(self._wait)
        if self._link.fault:
            raise self._link.fault

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise UsageError(f"Only process 0 has the engine, and this is process {self._link.process}. Use {name} there.")

    def _wait(self) -> None:
        while self._thread.is_alive() and not self._link.fault:
            self._thread.join(0.1)

    def _follow(self) -> None:
        member, seat = self._member, self._member.seat
        senders = {0, seat.processes_of_host[0], seat.leader_of_next_host(-1)} - {seat.process}
        # Whatever fails here has failed the link, and `close` reports it.
        with suppress(Exception), self._link.all_or_nothing(), self._link.beating_for_this_thread():
            while True:
                match self._link.receive(senders, "call"):
                    case "follow", *call:
                        with suppress(KernelError):  # The host's first rank reports it.
                            member.backend.follow(*call)
                    case "relay", spans, residual:
                        self._relay(spans, residual)
                    case "on_all", method, *arguments:
                        with suppress(MpkcError):  # Process 0 reports it.
                            member.on_all(method, *arguments)
                        if method == "close":
                            return self._link.close()

    def _relay(self, spans: Sequence[Span], residual: Floats | KernelError | None) -> None:
        """A kernel's fault takes the place of the residual, and so reaches process 0 with its step."""
        if not isinstance(residual, KernelError):
            try:
                residual = self._member.backend.relay(self._member.own_spans(spans, residual))
            except KernelError as error:
                residual = KernelError(f"Host {self._member.seat.host}: {error.message}")
        if receiver := self._member.seat.leader_of_next_host():
            self._link.send([receiver], "call", ("relay", spans, residual))
        else:
            self._link.send([0], "residual", residual)
