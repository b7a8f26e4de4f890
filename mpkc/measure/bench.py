"""Times whole generations as the host sees them. docs/performance.md gives the method."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median

import numpy as np

from mpkc.measure.hardware import energy_meter, read_bandwidth
from mpkc.measure.rounds import time_requests, time_round
from mpkc.measure.workload import Workload
from runtime_loader.cuda.backend import CudaBackend
from runtime_loader.engine import Engine
from runtime_loader.scheduling.backend import Span
from runtime_loader.scheduling.loan import Loan

_ENERGY_SECONDS = 1.5
"""NVML's counter moves only about ten times a second."""
_ROUTED_STEPS = 4


@dataclass(frozen=True)
class Result:
    context: int
    new_tokens: int
    batch: int
    first_token_ms: float | None
    """The time from the start of the prompt to its first token, or None if the prompt was not run."""
    ms_per_token: float
    """The time of a step, which gives each row of the batch a token. With a drafter, that of whole requests."""
    bytes_per_token: float
    floor_ms: float | None
    efficiency: float | None
    joules_per_token: float | None


@dataclass(frozen=True)
class DraftedResult(Result):
    steps: float
    """How many passes through the model gave a sequence its new tokens."""
    accepted_tokens: float
    drafts: int
    """Of each sequence in a round. If 0, there is no figure for rounds."""
    ms_per_round: float | None
    round_floor_ms: float | None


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
        prompts = workload.prompts(engine)
        with workload.borrow(engine) as loan:
            first_token = _time_first_token(loan, workload, prompts[0], repeats) if workload.runs_prompt else None
            spans = workload.spans(loan, prompts)
            per_token, joules = _time_steps(loan, workload, spans, repeats, meter)
            experts = _experts_over_one_rows(loan, engine, workload, spans) if workload.batch > 1 else 1
        # The first token comes from the prompt's last step. The others attend to context + 1, context + 2... tokens.
        contexts = range(workload.context + 1, workload.context + workload.new_tokens)
        step_bytes = manifest.kernel.weight_bytes_per_step + (experts - 1) * manifest.kernel.expert_bytes_per_step
        step_bytes += workload.batch * fmean(map(manifest.kernel.cache_bytes, contexts))
        results.append(
            Result(
                context=workload.context,
                new_tokens=workload.new_tokens,
                batch=workload.batch,
                first_token_ms=first_token and first_token * 1e3,
                ms_per_token=per_token * 1e3,
                bytes_per_token=step_bytes,
                floor_ms=bandwidth and step_bytes / bandwidth * 1e3,
                efficiency=bandwidth and step_bytes / bandwidth / per_token,
                joules_per_token=joules,
            )
        )
        if engine.speculate != "never":
            results[-1] = _with_drafter(results[-1], engine, workload, repeats, bandwidth)
    return Benchmark(manifest.model.name, backend.name, manifest.kernel.nvrtc, bandwidth, results)


def _with_drafter(plain: Result, engine: Engine, workload: Workload, repeats: int, bandwidth: float | None) -> Result:
    """The floor stays that of plain steps, so good drafts take the efficiency past 1."""
    requests, timed = time_requests(engine, workload, repeats), time_round(engine, workload, repeats)
    ms_per_token = requests.seconds_per_token * 1e3
    efficiency = plain.floor_ms and plain.floor_ms / ms_per_token
    return DraftedResult(
        **vars(replace(plain, ms_per_token=ms_per_token, efficiency=efficiency, joules_per_token=None)),
        steps=requests.steps,
        accepted_tokens=requests.accepted_tokens,
        drafts=timed.drafts if timed else 0,
        ms_per_round=timed.seconds * 1e3 if timed else None,
        round_floor_ms=timed.bytes / bandwidth * 1e3 if timed and bandwidth else None,
    )


def _experts_over_one_rows(loan: Loan, engine: Engine, workload: Workload, spans: list[Span]) -> float:
    """The experts that any row chooses over those that one row does, as the mean of steps spread over the timed run."""
    if not engine.artifact.manifest.kernel.expert_bytes_per_step:
        return 1
    ratios: list[float] = []
    for steps in np.linspace(2, workload.new_tokens, _ROUTED_STEPS).round():
        list(loan.run(spans, int(steps)))
        ratios += [len(np.unique(chosen)) / chosen.shape[1] for chosen in engine.backend.last_routes()]
    return fmean(ratios)


def _time_first_token(loan: Loan, workload: Workload, prompt: list[int], repeats: int) -> float:
    """The median seconds to the end of the step that ends the prompt, after a warm-up."""
    sampling, seconds = replace(workload.sampling, seed=0), []
    for _ in range(1 + repeats):
        state, start = loan.sequence(), time.perf_counter()
        arrivals = [time.perf_counter() for _ in loan.prefill(state, prompt, len(prompt), sampling=sampling)]
        seconds.append(arrivals[-1] - start)
        state.release()
    return median(seconds[1:])


def _time_steps(
    loan: Loan, workload: Workload, spans: list[Span], repeats: int, meter: Callable[[], float] | None
) -> tuple[float, float | None]:
    """The median seconds for each step after the first, and the joules for each token, after a warm-up."""
    per_token: list[float] = []
    list(loan.run(spans))
    began, joules = time.perf_counter(), meter() if meter else 0.0
    while len(per_token) < repeats or (meter and time.perf_counter() - began < _ENERGY_SECONDS):
        arrivals = [time.perf_counter() for _ in loan.run(spans, workload.new_tokens)]
        per_token.append((arrivals[-1] - arrivals[0]) / (len(arrivals) - 1))
    tokens = len(per_token) * workload.new_tokens * workload.batch
    return median(per_token), meter and (meter() - joules) / tokens
