"""The server's state: whether it takes requests, and which it has taken."""

import logging

from runtime_loader.server import Settings
from runtime_loader.server.bodies import Bodies
from runtime_loader.server.errors import ApiError, log_word
from runtime_loader.server.job import Job
from runtime_loader.server.metrics import Metrics, Timings
from runtime_loader.server.model import ServedModel
from runtime_loader.server.turns import Alarm, Turns

logger = logging.getLogger("mpkc")


class Service:
    """The event loop admits and retires jobs. The main thread opens, drains and aborts."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.metrics = Metrics()
        self.bodies = Bodies(settings)
        self.input_turns, self.output_turns = Turns(), Turns()
        """Two queues, so that a flood of requests holds up no answer."""
        self._model: ServedModel | None = None
        self._alarm, self._draining = Alarm(), False
        self._jobs: set[Job] = set()

    @property
    def state(self) -> str:
        if self._model is None:
            return "loading"
        if self._model.engine.fault:
            return "failed"
        return "draining" if self._draining else "ready"

    @property
    def in_flight(self) -> int:
        return len(self._jobs)

    def open(self, model: ServedModel) -> None:
        self.metrics.watch(model.engine)
        self._model = model

    def drain(self) -> None:
        self._draining = True

    def abort_all(self, error: ApiError) -> None:
        for job in self._jobs.copy():
            job.abort(error)

    def ready_model(self) -> ServedModel:
        if self._model is None or self.state != "ready":
            raise ApiError(503, f"The server takes no requests: its state is {self.state}. Try again.", code=self.state)
        return self._model

    def admit(self, id_prefix: str) -> Job:
        self.require_places(1)
        job = Job(id_prefix, self._alarm)
        self._jobs.add(job)
        return job

    def require_places(self, count: int) -> None:
        """A job takes its places only when it starts, so costly requests that prove invalid keep no others out."""
        assert self._model is not None, "only an open service has jobs"
        if sum(job.places for job in self._jobs) + count > self._model.places:
            raise ApiError(429, "The server's queue is full. Try again.", code="queue_full")

    def retire(self, job: Job, failure: ApiError | None) -> None:
        job.release()
        if failure and not job.has_started:
            self.note_refusal(failure)
        else:
            status, timings = failure.status if failure else 200, Timings.of(job)
            self.metrics.record(status, timings)
            logger.info(
                "%s status=%d finish=%s prompt_tokens=%d cached_tokens=%d completion_tokens=%d %s%s",
                *(job.id, status, ",".join(job.finish_reasons) or "-"),
                *(job.prompt_tokens, job.cached_tokens, job.completion_tokens, timings),
                f" code={failure.code}" if failure else "",
            )
        self._jobs.remove(job)

    def note_refusal(self, error: ApiError, **facts: str) -> None:
        """Counts and logs a request that never reached the engine. The message is left out: it may quote a prompt."""
        self.metrics.record(error.status)
        facts = {"code": error.code or "-", "param": error.param or "-"} | facts
        words = (f"{name}={log_word(text)}" for name, text in facts.items())
        logger.info("refused status=%d %s", error.status, " ".join(words))
