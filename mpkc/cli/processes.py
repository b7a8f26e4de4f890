"""Lets a command run under `mpirun` or `srun`. Process 0 runs the command itself, and the others follow its engine."""

import inspect
import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any

import click

from mpkc import api
from runtime_loader.cluster.link import LINGER_SECONDS, ProcessLost, fault_handlers
from runtime_loader.errors import MpkcError, UsageError, as_flag

if TYPE_CHECKING:
    from mpi4py import MPI


def on_all_processes(command: Callable[..., None]) -> Callable[..., None]:
    """The command gets `comm`, as a keyword of `mpkc.load`."""

    @wraps(command)
    def run(**options: Any) -> None:
        if (comm := _world()) is None:
            return command(**options, comm=None)
        from mpi4py.run import set_abort_status

        fault_handlers.append(lambda fault: _end_soon(comm, fault))
        try:
            (_follow if comm.Get_rank() else command)(**options, comm=comm)
        except BaseException as error:
            set_abort_status(2 if isinstance(error, UsageError) else 1)  # The others may be waiting for this one.
            raise

    return run


def _world() -> "MPI.Intracomm | None":
    """A launcher of MPI leaves the job's size in the environment. Slurm does so also where it starts no MPI."""
    names = "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", *(["SLURM_STEP_NUM_TASKS"] if "PMIX_RANK" in os.environ else [])
    if next(filter(None, map(os.environ.get, names)), "1") == "1":
        return None
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        reason = str(error).splitlines()[0]
        raise MpkcError(
            f"An MPI launcher has started mpkc, and mpi4py does not import ({reason}). Install mpkc with the extra "
            "[cluster]."
        ) from None
    if MPI.COMM_WORLD.Get_size() == 1:
        raise MpkcError(
            "The launcher has started several processes, and MPI sees each of them alone. Use the launcher of the MPI "
            f"that mpi4py loads, which is {MPI.get_vendor()[0]}, or give srun the --mpi that suits it."
        )
    return MPI.COMM_WORLD


def _follow(**options: Any) -> None:
    """A launcher sends its signals to all processes. Process 0 drains, and then ends the others."""
    logging.getLogger("mpkc").setLevel(logging.ERROR)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    try:
        api.load(**{name: options[name] for name in inspect.signature(api.load).parameters}).close()
    except ProcessLost:
        raise
    except MpkcError:
        time.sleep(LINGER_SECONDS)  # If process 0 has the same error, it prints that and ends the job meanwhile.
        raise


def _end_soon(comm: "MPI.Intracomm", fault: ProcessLost) -> None:
    """The process may be loading weights or reading a prompt, and would not notice for a long time."""

    def end() -> None:
        click.echo(f"Error: {fault.spelled(as_flag)}", err=True)
        comm.Abort(1)

    (timer := threading.Timer(LINGER_SECONDS + (2 if comm.Get_rank() else -1), end)).daemon = True
    timer.start()
