"""The thread that runs requests, and the turns that other threads take on its backend."""

import atexit
import os
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from numbers import Integral
from weakref import WeakSet

from runtime_loader.artifact.manifest import MAX_BATCH, Manifest
from runtime_loader.errors import KernelError, UsageError, option
from runtime_loader.scheduling.admission import RequestQueue
from runtime_loader.scheduling.backend import Backend
from runtime_loader.scheduling.guide import Grammar, Guide
from runtime_loader.scheduling.kv_cache import KvCache
from runtime_loader.scheduling.pipelining import Pipeline, PipelineScheduler
from runtime_loader.scheduling.request import Generation, Request
from runtime_loader.scheduling.sampling import Sampling
from runtime_loader.scheduling.scheduler import Scheduler
from runtime_loader.scheduling.speculation_policy import MODES, SpeculationPolicy
from runtime_loader.scheduling.speculator import Speculator

_LINGER_SECONDS = 5.0
"""An idle thread ends after this, so that an engine that was dropped without `close` can be collected."""

_workers: "WeakSet[Worker]" = WeakSet()


@dataclass(frozen=True, kw_only=True)
class SchedulingOptions:
    """The keywords of `load` that shape scheduling."""

    kv_cache_tokens: int | None = None
    max_batch: int | None = None
    prefill_chunk: int | None = None
    prefix_reuse: bool = True
    speculate: str = "auto"

    def __post_init__(self) -> None:
        if self.speculate not in MODES:
            raise UsageError(f"{option('speculate')} must be one of {', '.join(MODES)}, not {self.speculate!r}.")
        for keyword in ("kv_cache_tokens", "max_batch", "prefill_chunk"):
            object.__setattr__(self, keyword, optional_count(keyword, getattr(self, keyword)))

    def check(self, manifest: Manifest) -> None:
        if self.speculate == "always" and not manifest.kernel.drafter:
            raise UsageError(
                f"{option('speculate', 'always')} needs a drafter, and this artifact has none. "
                "Rebuild it with `mpkc build --draft`."
            )

    def batch_on(self, backend: Backend) -> int:
        """How many requests may run at once."""
        if self.max_batch is None or self.max_batch <= backend.max_spans:
            return self.max_batch or backend.max_spans
        rebuild = f", or rebuild with `mpkc build --max-batch {min(self.max_batch, MAX_BATCH)}`"
        raise UsageError(
            f"{option('max_batch')} is {self.max_batch}, and the artifact is built for {backend.max_spans}. "
            + (f"No build takes more than {MAX_BATCH}. " if self.max_batch > MAX_BATCH else "")
            + f"Lower it{rebuild if backend.max_spans < MAX_BATCH else ''}."
        )


def optional_count(keyword: str, value: object, least: int = 1) -> int | None:
    """None stands for the default. A numpy integer becomes an `int`, which cannot overflow later."""
    if value is None:
        return None
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise UsageError(f"{option(keyword)} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


class Worker:
    """The backend, the cache and the queue belong to one thread at a time: the `_owner`."""

    def __init__(self, backend: Backend, manifest: Manifest, options: SchedulingOptions) -> None:
        self.max_batch = options.batch_on(backend)
        self.cache = KvCache(
            backend, manifest, options.kv_cache_tokens, self.max_batch, options.prefill_chunk, options.prefix_reuse
        )
        self.fault: BaseException | None = None
        self._backend, self._short_context = backend, manifest.model.short_context if manifest.model else None
        self._vocab_size = manifest.model.vocab_size if manifest.model else 0
        self._options, self._stopping, self._closed = options, False, False
        self._speculator = None
        if manifest.kernel.drafter and options.speculate != "never":
            self._speculator = Speculator(backend, manifest, self.cache, SpeculationPolicy(options.speculate == "auto"))
        self._become_idle()
        _workers.add(self)

    def _become_idle(self) -> None:
        self.queue = RequestQueue(self.cache, self.max_batch)
        backend, chunk = self._backend, self._options.prefill_chunk
        self._scheduler = (
            PipelineScheduler(backend, self.queue, chunk)
            if isinstance(backend, Pipeline)
            else Scheduler(backend, self.queue, chunk, self._speculator)
        )
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._owner: threading.Thread | None = None
        self._borrowers, self._has_cancellations = 0, False

    def submit(
        self,
        prompt: list[int],
        max_positions: int,
        sampling: Sampling,
        end_tokens: tuple[int, ...],
        notify: Callable[[], None] | None,
        *,
        min_tokens: int = 0,
        grammar: Grammar | None = None,
        scores_prompt: bool = False,
    ) -> Generation:
        self.cache.require_room(max_positions)
        if grammar and grammar.vocab_size != self._vocab_size:
            raise UsageError("This grammar was compiled for another model. Use this engine's `grammars.compile`.")
        request = Request(
            token_ids=prompt,
            prompt_length=len(prompt),
            max_positions=max_positions,
            sampling=replace(sampling, seed=secrets.randbits(63)) if sampling.seed is None else sampling,
            end_tokens=end_tokens,
            min_tokens=min_tokens,
            guide=Guide(grammar, len(prompt)) if grammar else None,
            scores_prompt=scores_prompt,
            generation=Generation(notify, self._note_cancellation),
            short_context=self._short_context,
        )
        with self._changed:
            self.require_open()
            if self._thread is None:
                thread = threading.Thread(target=self._serve, name="mpkc-scheduler", daemon=True)
                thread.start()
                self._thread = thread
            self.queue.waiting.append(request)
            self._changed.notify_all()
        return request.generation

    @contextmanager
    def lend(self) -> Iterator[None]:
        """Gives the backend to the calling thread, with empty pools. Running requests are recomputed afterwards."""
        with self._turn():
            self.require_open()
            self.queue.preempt_all()
            self.cache.forget_contents()
            try:
                yield
            except KernelError:  # The pools may hold NaN now.
                self.cache.discard()
                raise
            finally:
                self.cache.forget_contents()

    def require_open(self) -> None:
        if self._stopping:
            raise UsageError("This engine is closed. Load the artifact again.")

    def stop(self) -> None:
        """Ends the launch and the thread, and fails the requests in flight."""
        with self._changed:
            self._stopping, thread = True, self._thread
            self._changed.notify_all()
        if thread is not None:
            thread.join()

    def close(self) -> None:
        with self._turn():
            self.stop()
            if not self._closed:
                self._closed = True
                self._backend.close()

    def restart_in_forked_child(self) -> None:
        """A child has only the thread that forked. What the others held, or had half done, is dropped."""
        error = UsageError("This generation belongs to the process from which this one was forked. Submit it again.")
        for request in self.queue.running + self.queue.waiting:
            request.generation.end_in_forked_child(error)
        self.cache.discard()
        self._become_idle()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with self._changed:
            if self._owner is threading.current_thread():
                raise UsageError("This can't be called inside `exclusive` or `notify`. Call it afterwards.")
            self._borrowers += 1
            try:
                self._changed.wait_for(lambda: self._owner is None)
                self._owner = threading.current_thread()
            finally:
                self._borrowers -= 1
                self._changed.notify_all()
        try:
            yield
        finally:
            self._end_turn()

    def _end_turn(self) -> None:
        with self._changed:
            self._owner = None
            self._changed.notify_all()

    def _serve(self) -> None:
        while self._await_turn():
            try:
                if self._has_cancellations:
                    self._has_cancellations = False
                    self.queue.dismiss_cancelled()
                self._scheduler.advance(lambda: self._has_cancellations or self._stopping or self._borrowers > 0)
            except BaseException as error:  # Whatever it is, no reader may be left waiting.
                self.fault = error
                self.queue.fail_all(error)
            self._end_turn()

    def _await_turn(self) -> bool:
        """Waits until there is work and nobody else has the backend. Returns False if the thread is to end."""
        with self._changed:
            if not self._changed.wait_for(lambda: self._stopping or self._has_requests, _LINGER_SECONDS):
                self._thread = None
                return False
            self._changed.wait_for(lambda: self._stopping or (self._owner is None and not self._borrowers))
            if not self._stopping:
                self._owner = threading.current_thread()
                return True
        self.queue.fail_all(UsageError("This generation was cut short: its engine was closed."))
        return False

    @property
    def _has_requests(self) -> bool:
        return bool(self.queue.running or self.queue.waiting)

    def _note_cancellation(self) -> None:
        self._has_cancellations = True


@atexit.register
def _stop_all() -> None:
    """A daemon thread dies where it stands, and would leave its kernel running."""
    for worker in list(_workers):
        worker.stop()


def _restart_all() -> None:
    for worker in list(_workers):
        worker.restart_in_forked_child()


os.register_at_fork(after_in_child=_restart_all)
