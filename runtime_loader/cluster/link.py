"""Messages among the processes of a job, and the heartbeats by which they notice that one is gone.

MPI's own waits never end if the other side stalls, so all calls here are non-blocking, and whoever waits polls.
Messages are pickles: the processes trust each other, and their network.
"""

import atexit
import os
import pickle
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from runtime_loader.errors import MpkcError, UsageError

if TYPE_CHECKING:
    from mpi4py import MPI

_SILENCE_VARIABLE, _SILENCE_SECONDS = "MPKC_SILENCE_SECONDS", 15.0
_TICK_SECONDS, _LONGEST_TICK = 0.25, 1.0
"""A longer tick counts for no more: the whole job may have been suspended."""
_SHORTEST_SLEEP, _LONGEST_SLEEP = 20e-6, 2e-3
LINGER_SECONDS = 6.0
"""After a fault, the first process to exit aborts the job. The others leave process 0 this long to tell its clients."""


class ProcessLost(MpkcError):
    """A process of the job has died, stalled or failed. Nothing runs afterwards."""


fault_handlers: list[Callable[[ProcessLost], None]] = []
"""Each is called, on any thread, when a link of this process fails."""


def silence_seconds() -> float:
    text = os.environ.get(_SILENCE_VARIABLE, "").strip() or str(_SILENCE_SECONDS)
    if not text.replace(".", "", 1).isdecimal() or float(text) < _LONGEST_TICK:
        raise UsageError(f"{_SILENCE_VARIABLE} must be a number of seconds, at least 1, not {text!r}.")
    return float(text)


class Link:
    """Messages from one process on one topic keep their order. Process 0 watches all others, and they watch it."""

    def __init__(self, comm: "MPI.Intracomm", machines: Sequence[str]) -> None:
        from mpi4py import MPI

        self._mpi, self._comm, self._machines = MPI, comm.Dup(), machines
        self._comm.Set_errhandler(MPI.ERRORS_RETURN)
        self.process, self.size = comm.Get_rank(), comm.Get_size()
        self.fault: ProcessLost | None = None
        self._lock, self._closing = threading.RLock(), threading.Event()
        self._sending: list[tuple[int, MPI.Request, bytes]] = []
        self._arriving: defaultdict[int, deque[tuple[MPI.Request, bytearray]]] = defaultdict(deque)
        self._arrived: defaultdict[tuple[str, int], deque[Any]] = defaultdict(deque)
        self._watched = [0] if self.process else range(1, self.size)
        self._silent_for = dict.fromkeys(self._watched, 0.0)
        self._worker_clock: int | None = None
        self._watcher = threading.Thread(target=self._watch, args=[silence_seconds()], name="mpkc-link", daemon=True)
        self._watcher.start()

    def describe(self, process: int) -> str:
        return f"Process {process} on {self._machines[process]}"

    def send(self, receivers: Iterable[int], topic: str, value: object = None) -> None:
        """It does not wait, and `value` may change afterwards."""
        data = pickle.dumps((topic, value), pickle.HIGHEST_PROTOCOL)
        with self._lock:
            for receiver in receivers:
                with self._reaching(receiver):
                    self._sending.append((receiver, self._comm.Isend(data, receiver), data))

    def receive(self, senders: Iterable[int], topic: str) -> Any:
        """The next message from any of them."""
        queues = [self._arrived[topic, sender] for sender in senders]
        self._wait_until(lambda: any(queues))
        return next(filter(None, queues)).popleft()

    def poll(self) -> None:
        """Moves large messages along. Call it while waiting for anything else."""
        with self._lock, self._reaching(None):
            while message := self._comm.Improbe(status=(status := self._mpi.Status())):
                data = bytearray(status.Get_count())
                self._arriving[status.Get_source()].append((message.Irecv(data), data))
        with self._lock:
            self._sending = [each for each in self._sending if not self._is_done(*each[:2])]
            for sender, arriving in self._arriving.items():
                while arriving and self._is_done(sender, arriving[0][0]):
                    self._take(sender, *pickle.loads(arriving.popleft()[1]))

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """For work in step with other processes, who would wait for ever if this one dropped out."""
        try:
            yield
        except BaseException as error:
            reason = error.message if isinstance(error, MpkcError) else repr(error)
            self._fail(f"{self.describe(self.process)} has failed: {reason}")
            raise

    @contextmanager
    def beating_for_this_thread(self) -> Iterator[None]:
        """No heartbeat goes out while this thread gets no CPU time. Its own waits poll, so it has then stalled."""
        self._worker_clock = time.pthread_getcpuclockid(threading.get_ident())
        try:
            yield
        finally:
            with self._lock:
                self._worker_clock = None

    def close(self) -> None:
        """All processes call it. It leaves no message under way, unless the link has failed."""
        if self.fault is None and not self._closing.is_set():
            with self._lock:
                self._closing.set()
                self.send(self._watched, "farewell")
            self._wait_until(lambda: not self._silent_for and not self._sending)
            self._watcher.join()
            self._comm.Free()

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        start = time.monotonic()
        while True:
            self.poll()
            if self.fault:
                raise ProcessLost(self.fault.message)
            if condition():
                return
            time.sleep(min(max((time.monotonic() - start) / 200, _SHORTEST_SLEEP), _LONGEST_SLEEP))

    def _is_done(self, process: int, request: "MPI.Request") -> bool:
        with self._reaching(process):
            return not self.fault and request.Test()
        return False

    def _take(self, sender: int, topic: str, value: Any) -> None:
        if sender in self._silent_for:
            self._silent_for[sender] = 0
        if topic == "farewell":
            del self._silent_for[sender]
        elif topic == "fault":
            self._fail(value)
        elif topic != "beat":
            self._arrived[topic, sender].append(value)

    def _watch(self, limit: float) -> None:
        last, worked = time.monotonic(), None
        while self._silent_for and self.fault is None:
            time.sleep(_TICK_SECONDS)
            with self._lock:
                before, worked = worked, self._worker_clock and time.clock_gettime(self._worker_clock)
                if not self._closing.is_set() and (worked is None or worked != before):
                    self.send(self._watched, "beat")
                self.poll()
                tick, last = min(time.monotonic() - last, _LONGEST_TICK), time.monotonic()
                self._silent_for = {process: seconds + tick for process, seconds in self._silent_for.items()}
                for process in (process for process, seconds in self._silent_for.items() if seconds > limit):
                    self._fail(f"{self.describe(process)} has died or stalled: it was silent for {limit:g} s.")

    @contextmanager
    def _reaching(self, process: int | None) -> Iterator[None]:
        """An error that names no process is left to the heartbeats, which will."""
        try:
            yield
        except self._mpi.Exception as error:
            if process is not None:
                self._fail(f"{self.describe(process)} can't be reached: {str(error).splitlines()[0]}")

    def _fail(self, message: str) -> None:
        from mpi4py.run import set_abort_status

        with self._lock:
            if self.fault:
                return
            self.fault = ProcessLost(message)
            self.send(self._watched, "fault", message)
        set_abort_status(1)  # MPI_Finalize would wait for the process that is gone.
        if self.process:
            atexit.register(time.sleep, LINGER_SECONDS)
        for handler in fault_handlers:
            handler(self.fault)


class Group:
    """Some processes that work in step. The first leads."""

    def __init__(self, link: Link, processes: range) -> None:
        self.link, self._processes = link, processes
        self.rank, self.size = processes.index(link.process), len(processes)

    def tell(self, *call: object) -> None:
        """The leader hands a call to `Follower`: what to do, and the arguments. For the others it does nothing."""
        if self.rank == 0:
            self.link.send(self._processes[1:], "call", call)

    def share(self, value: Any = None) -> list[Any]:
        """Waits for all of them, and gives each one's value."""
        topic, (leader, *others) = f"shared by {self._processes}", self._processes
        with self.link.all_or_nothing():
            if self.rank:
                self.link.send([leader], topic, value)
                return list(self.link.receive([leader], topic))
            values = [value, *(self.link.receive([other], topic) for other in others)]
            self.link.send(others, topic, values)
            return values

    def share_result(self, work: Callable[[], Any]) -> list[Any]:
        """The same for what `work` returns. If it raises one of our errors anywhere, that is raised everywhere."""
        with self.link.all_or_nothing():
            try:
                result = work()
            except MpkcError as error:
                result = error
        results = self.share(result)
        for process, each in zip(self._processes, results, strict=True):
            if isinstance(each, MpkcError):
                raise type(each)(f"{self.link.describe(process)}: {each.message}") if process else each
        return results
