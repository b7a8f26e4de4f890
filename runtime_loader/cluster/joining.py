"""Loads an artifact in all processes of a communicator at once."""

import atexit
import logging
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from runtime_loader.artifact.folder import Artifact
from runtime_loader.cluster.follower import Follower
from runtime_loader.cluster.leader import ClusterBackend, PipelineBackend
from runtime_loader.cluster.link import Group, Link
from runtime_loader.cluster.member import Member, RankBackend
from runtime_loader.cluster.seating import Seat, take_seat
from runtime_loader.engine import Engine
from runtime_loader.errors import MpkcError, UsageError
from runtime_loader.scheduling import SchedulingOptions
from runtime_loader.weights.sources import Weights

if TYPE_CHECKING:
    from mpi4py import MPI

logger = logging.getLogger("mpkc")

OpenRank = Callable[[Artifact, Seat, Group], tuple[Artifact, RankBackend]]
"""Given the processes of its host, it chooses among the artifact's targets, and makes the process's backend."""


class _ClusterEngine(Engine):
    backend: ClusterBackend

    @property
    def fault(self) -> BaseException | None:
        """A process may be lost while nothing runs."""
        return self.backend.link.fault or super().fault

    def close(self) -> None:
        atexit.unregister(self.close)
        super().close()


def is_several(comm: object) -> bool:
    if comm is not None and not hasattr(comm, "allgather"):
        raise UsageError(f"comm must be a communicator of mpi4py, such as MPI.COMM_WORLD, not {comm!r}.")
    return comm is not None and comm.Get_size() > 1  # type: ignore[attr-defined]


def join(
    comm: "MPI.Intracomm",
    open_it: Callable[[], Artifact],
    open_rank: OpenRank,
    find: Callable[[Artifact], Weights],
    options: SchedulingOptions,
) -> Engine | Follower:
    """Whatever one process refuses before the weights load, all raise, and MPI stays usable."""
    seat, artifact = take_seat(comm, open_it)
    link = Link(comm, seat.machines)
    everyone, opened = Group(link, range(link.size)), list[tuple[Artifact, RankBackend]]()

    def open_own() -> tuple[str, str]:
        opened.append(open_rank(artifact, seat, Group(link, seat.processes_of_host)))
        options.batch_on(opened[0][1])
        return opened[0][0].manifest.kernel.requires.target, type(opened[0][1]).__module__

    found: list[Weights] = []
    pids = enumerate(zip(everyone.share(os.getpid()), seat.machines, strict=True))  # A launcher's messages give these.
    logger.info("Processes: %s", ", ".join(f"{process} is PID {pid} on {machine}" for process, (pid, machine) in pids))
    try:
        _require_alike(link, everyone.share_result(open_own))
        ((artifact, backend),) = opened
        everyone.share_result(lambda: found.append(find(artifact.for_each_host()[seat.host])))
    except MpkcError:
        for _, each in opened:
            each.close()
        link.close()
        raise
    with link.all_or_nothing():
        backend.load_weights(found[0].tensors)
        most_rows = min(everyone.share(backend.max_rows(0)))
        member = Member(link, seat, artifact.manifest.kernel, backend)
        if seat.process:
            return Follower(member)
        kind = PipelineBackend if artifact.manifest.kernel.other_hosts else ClusterBackend
        engine = _ClusterEngine(artifact, found[0], kind(member, most_rows), options)
    atexit.register(engine.close)  # The others wait for that.
    return engine


def _require_alike(link: Link, choices: list[tuple[str, str]]) -> None:
    for process, choice in enumerate(choices):
        if choice != choices[0]:
            raise MpkcError(
                f"{link.describe(process)} has another kind of device than process 0. Give all processes GPUs for the "
                "same target, or all the emulator."
            )
