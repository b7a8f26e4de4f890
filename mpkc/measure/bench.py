"""Times whole generations as the host sees them. docs/performance.md gives the method."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean, median

from mpkc.measure.hardware import energy_meter, read_bandwidth
from mpkc.measure.workload import Workload
from runtime_loader.cuda.backend import CudaBackend
from runtime_loader.engine import Engine
from runtime_loader.scheduling.backend import Backend, Row, prefill_all

_ENERGY_SECONDS = 1.5
"""NVML's counter moves only about ten times a second."""


@dataclass(frozen=True)
class Result:
    context: int
    new_tokens: int
    batch: int
    first_token_ms: float | None
    """None where the cache was filled directly."""
    ms_per_token: float
    """The time of a step, which gives each row of the batch a token."""
    bytes_per_token: float
    floor_ms: float | None
    efficiency: float | None
    joules_per_token: float | None


@dataclass(frozen=True)
class Benchmark:
    model: str
    device: str
    nvrtc: str
    bytes_per_second: float | None
    results: list[Result]


def run_benchmark(engine: Engine, workloads: Sequence[Workload], repeats: int) -> Benchmark:
    manifest, backend = engine.artifact.manifest, engine.backend
    assert manifest.model is not None
    bandwidth = sum(map(read_bandwidth, backend.gpus)) if isinstance(backend, CudaBackend) else None
    meter = energy_meter(backend.gpus) if isinstance(backend, CudaBackend) else None
    results = []
    for workload in workloads:
        with workload.rows(engine) as rows:
            first_token, per_token, joules = _time_rows(backend, workload, rows, repeats, meter)
        # The first token comes from the prompt's last step. The others attend to context + 1, context + 2... tokens.
        contexts = range(workload.context + 1, workload.context + workload.new_tokens)
        step_bytes = manifest.kernel.weight_bytes_per_step + workload.batch * fmean(
            map(manifest.kernel.cache_bytes, contexts)
        )
        results.append(
            Result(
                context=workload.context,
                new_tokens=workload.new_tokens,
                batch=workload.batch,
                first_token_ms=first_token * 1e3 if workload.runs_prompt else None,
                ms_per_token=per_token * 1e3,
                bytes_per_token=step_bytes,
                floor_ms=bandwidth and step_bytes / bandwidth * 1e3,
                efficiency=bandwidth and step_bytes / bandwidth / per_token,
                joules_per_token=joules,
            )
        )
    return Benchmark(manifest.model.name, backend.name, manifest.kernel.nvrtc, bandwidth, results)


def _time_rows(
    backend: Backend, workload: Workload, rows: list[Row], repeats: int, meter: Callable[[], float] | None
) -> tuple[float, float, float | None]:
    """The median seconds to the first token and for each later step, and the joules for each token."""

    def generate(steps: int, with_prompt: bool) -> tuple[float, list[float]]:
        start = time.perf_counter()
        if with_prompt:
            prefill_all(backend, rows[0])
        return start, [time.perf_counter() for _ in backend.decode(rows, steps)]

    # The first of these runs is the warm-up.
    firsts = [generate(1, workload.runs_prompt) for _ in range(1 + repeats * workload.runs_prompt)]
    first_token = median(arrivals[0] - start for start, arrivals in firsts[workload.runs_prompt :])

    per_token: list[float] = []
    began, joules = time.perf_counter(), meter() if meter else 0.0
    while len(per_token) < repeats or (meter and time.perf_counter() - began < _ENERGY_SECONDS):
        _, arrivals = generate(workload.new_tokens, with_prompt=False)
        per_token.append((arrivals[-1] - arrivals[0]) / (len(arrivals) - 1))
    tokens = len(per_token) * workload.new_tokens * workload.batch
    return first_token, median(per_token), meter and (meter() - joules) / tokens
