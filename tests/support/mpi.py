"""Jobs under MPICH's launcher, all on loopback."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.servers import Process
from tests.support.user import ROOT, Outcome

MPIEXEC = os.environ.get("MPKC_TEST_MPIEXEC", Path(sys.executable).with_name("mpiexec"))
LOOPBACK = "-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1"
ON_LOOPBACK = {"FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo", "UCX_TLS": "self,sm"}
"""MPICH opens a network endpoint even if it needs none."""


class Job(Process):
    """`programs` are each a number of processes and Python's arguments."""

    def __init__(self, folder, *programs, leaves_survivors=False, env=None):
        """MPICH ends a job as soon as a signal kills a child of its own. A shell between them lets it act as srun."""
        shell = ["sh", "-c", 'trap : USR1; "$@"; exit $?', "sh"] * leaves_survivors
        flags = ["-disable-auto-cleanup"] * leaves_survivors
        self._log_path, self._out_path = folder / "stderr", folder / "stdout"
        words = [
            word for count, *arguments in programs for word in (":", "-n", count, *shell, sys.executable, *arguments)
        ]
        variables = os.environ | ON_LOOPBACK | {"OMP_NUM_THREADS": "1"} | (env or {})
        with self._log_path.open("w") as log, self._out_path.open("w") as out:
            command, streams = map(str, [MPIEXEC, *LOOPBACK, *flags, *words[1:]]), {"stdout": out, "stderr": log}
            self.popen = subprocess.Popen([*command], cwd=ROOT, env=variables, stdin=subprocess.PIPE, **streams)

    def finish(self, seconds=240):
        self.popen.communicate(timeout=seconds)
        return Outcome(self.popen.returncode, self._out_path.read_text(), self.log)

    def pids(self):
        """By their number in the job."""
        found = {}
        for pid in _descendants(self.popen.pid):
            with suppress(OSError, KeyError):
                variables = Path(f"/proc/{pid}/environ").read_text().split("\0")
                found[int(dict(each.partition("=")[::2] for each in variables)["PMI_RANK"])] = pid
        return found


def _descendants(pid):
    parents = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            parents[int(path.parent.name)] = int(path.read_text().rpartition(")")[2].split()[1])
    found = [pid]
    for each in found:
        found += [child for child, parent in parents.items() if parent == each]
    return found[1:]


@contextmanager
def job(*arguments, **options):
    started = Job(*arguments, **options)
    try:
        yield started
    finally:
        for pid in _descendants(started.popen.pid) if started.popen.poll() is None else ():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        started.popen.kill()
        started.popen.communicate()


def run_job(*arguments, **options):
    with job(*arguments, **options) as started:
        return started.finish()
