"""The timings of requests, and what /metrics reports."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from runtime_loader.engine import Engine
from runtime_loader.server.job import Job

_SECONDS = [float(f"{step}e{power}") for power in range(-4, 3) for step in (1, 2.5, 5)]


@dataclass(frozen=True)
class Timings:
    """A request's times in seconds. The first token's includes tokenizing, the queue and prefill."""

    first_token: float | None
    per_token: float | None
    total: float

    @classmethod
    def of(cls, job: Job) -> Self:
        first, last = job.first_token_at, job.last_token_at
        gaps = max((answer.tokens for answer in job.answers), default=0) - 1
        return cls(
            first_token=first - job.arrived_at if first else None,
            per_token=(last - first) / gaps if first and last and gaps > 0 else None,
            total=time.monotonic() - job.arrived_at,
        )

    def __str__(self) -> str:
        return " ".join(f"{name}_ms={1e3 * value:.2f}" for name, value in vars(self).items() if value is not None)


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self._requests = Counter("mpkc_requests", "API requests that ended", ["status"], registry=self._registry)
        self._first_token = self._histogram("time_to_first_token", "From a request's arrival to its first token")
        self._per_token = self._histogram("time_per_output_token", "A request's mean gap between tokens")
        self._total = self._histogram("request_duration", "From a request's arrival to its end")

    def watch(self, engine: Engine) -> None:
        self._registry.register(_EngineCollector(engine))

    def record(self, status: int, timings: Timings | None = None) -> None:
        self._requests.labels(status).inc()
        if timings is None:
            return
        self._total.observe(timings.total)
        if timings.first_token is not None:
            self._first_token.observe(timings.first_token)
        if timings.per_token is not None:
            self._per_token.observe(timings.per_token)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(f"mpkc_{name}_seconds", meaning, buckets=_SECONDS, registry=self._registry)


class _EngineCollector(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats()
        yield GaugeMetricFamily("mpkc_requests_running", "Requests in the batch", stats.running)
        yield GaugeMetricFamily("mpkc_requests_waiting", "Requests that wait for a row or for pages", stats.waiting)
        yield GaugeMetricFamily("mpkc_kv_pages", "Pages in the KV pool", stats.pages_total)
        yield GaugeMetricFamily("mpkc_kv_pages_used", "Pages that requests hold", stats.pages_used)
        yield GaugeMetricFamily("mpkc_kv_pages_cached", "Idle pages that hold a reusable prefix", stats.pages_cached)
        yield CounterMetricFamily("mpkc_preemptions", "Times that a request lost its pages", stats.preemptions_total)
        yield CounterMetricFamily("mpkc_prompt_tokens", "Tokens of prompts", stats.prompt_tokens_total)
        yield CounterMetricFamily("mpkc_cached_tokens", "Tokens of prompts that were reused", stats.cached_tokens_total)
        yield CounterMetricFamily("mpkc_generated_tokens", "Tokens generated", stats.generated_tokens_total)
        yield CounterMetricFamily("mpkc_steps", "Passes that chose tokens, for each request in them", stats.steps_total)
        yield CounterMetricFamily("mpkc_drafted_tokens", "Drafts that the model checked", stats.drafted_tokens_total)
        yield CounterMetricFamily("mpkc_accepted_tokens", "Drafts that it kept", stats.accepted_tokens_total)
