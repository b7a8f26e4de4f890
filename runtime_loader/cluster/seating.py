"""Which host, rank and GPU each process has, and the checks that the processes make one job."""

import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING

from runtime_loader.artifact.folder import Artifact
from runtime_loader.cluster.link import silence_seconds
from runtime_loader.errors import MpkcError, UsageError, option

if TYPE_CHECKING:
    from mpi4py import MPI


@dataclass(frozen=True)
class Seat:
    """Successive processes are the ranks of one host."""

    process: int
    ranks: int
    machines: Sequence[str]
    """The name of each process's machine."""

    @property
    def host(self) -> int:
        return self.process // self.ranks

    @property
    def processes_of_host(self) -> range:
        return range(self.host * self.ranks, (self.host + 1) * self.ranks)

    def leader_of_next_host(self, ahead: int = 1) -> int:
        """A step goes through hosts 1, 2 and so on, and ends on host 0."""
        return (self.host + ahead) * self.ranks % len(self.machines)

    def gpus(self, devices: Sequence[int] | None) -> list[int]:
        """The GPU of each process on its own machine. By default, a machine's processes take its GPUs in turn."""
        if devices is None:
            return [self.machines[:process].count(machine) for process, machine in enumerate(self.machines)]
        if len(devices) not in (self.ranks, len(self.machines)):
            raise UsageError(
                f"{option('devices')} names {len(devices)} GPUs. Name one for each of the {len(self.machines)} "
                f"processes{f', or for each of the {self.ranks} ranks of a host' * (self.ranks < len(self.machines))}."
            )
        return [devices[process % len(devices)] for process in range(len(self.machines))]


def take_seat(comm: "MPI.Intracomm", open_it: Callable[[], Artifact]) -> tuple[Seat, Artifact]:
    """All processes call it, and all raise the same error if they don't fit together."""
    from mpi4py import MPI

    problem, identity = "", ""
    try:
        if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
            raise UsageError("mpkc needs MPI_THREAD_MULTIPLE. Leave `mpi4py.rc.thread_level` as it is.")
        silence_seconds()
        identity = sha256((artifact := open_it()).manifest.model_dump_json().encode()).hexdigest()
    except (MpkcError, OSError) as error:
        problem = error.message if isinstance(error, MpkcError) else str(error)
    # Every version of mpkc must be able to read this, so it is four strings.
    greetings = comm.allgather((socket.gethostname(), _source_digest(), problem, identity))
    machines, versions, problems, identities = zip(*greetings, strict=True)
    names = [f"Process {process} on {machine}" for process, machine in enumerate(machines)]
    for name, version in zip(names, versions, strict=True):
        if version != versions[0]:
            raise MpkcError(f"{name} has another version of mpkc than process 0. Install the same one everywhere.")
    for name, each in zip(names, problems, strict=True):
        if each:
            raise MpkcError(each if len(set(problems)) == 1 else f"{name}: {each}")
    for name, each in zip(names, identities, strict=True):
        if each != identities[0]:
            raise MpkcError(f"{name} has another artifact than process 0. Copy the same one to every machine.")
    _check_places(artifact, machines)
    return Seat(comm.Get_rank(), artifact.manifest.kernel.requires.gpus, machines), artifact


def _check_places(artifact: Artifact, machines: Sequence[str]) -> None:
    hosts, ranks = len(artifact.manifest.kernel.hosts), artifact.manifest.kernel.requires.gpus
    if len(machines) != hosts * ranks:
        raise UsageError(
            f"There are {len(machines)} processes, and the artifact was built with {option('hosts', hosts)} "
            f"{option('gpus', ranks)}. Start {hosts * ranks}, one for each GPU."
        )
    if artifact.manifest.format_version == 1:
        raise UsageError("An artifact of format 1 runs in one process. Rebuild it with `mpkc build`.")
    for process, machine in enumerate(machines):
        if machine != machines[first := process - process % ranks]:
            raise UsageError(
                f"Processes {first} and {process} are ranks of one host, but are on {machines[first]} and {machine}. "
                f"Put {ranks} successive processes on each machine, as `mpirun -ppn {ranks}` does in MPICH."
            )


def _source_digest() -> str:
    """Two checkouts may differ and have the same version number."""
    return sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))).hexdigest()
