"""Times an artifact's drafter: rounds by themselves, and whole requests as the scheduler runs them."""

import time
from dataclasses import dataclass, replace
from statistics import fmean, median

from mpkc.measure.workload import Workload
from runtime_loader.engine import Engine
from runtime_loader.scheduling.rounds import drafts_that_fit, make_room

_TIMED_ROUNDS = 32


@dataclass(frozen=True)
class Requests:
    seconds_per_token: float
    steps: float
    """The mean for one request, as is the next."""
    accepted_tokens: float


@dataclass(frozen=True)
class Round:
    drafts: int
    seconds: float
    bytes: float
    """What it has to read at the least, if all rows choose the same experts."""


def time_requests(engine: Engine, workload: Workload, repeats: int) -> Requests:
    """From the last first token to the end, so a request's trials and catching up count. The median run is given."""
    runs = []
    for _ in range(repeats):
        with engine.exclusive(0):  # They start together, and find nothing of the run before.
            generations = [
                engine.submit(
                    x, max_new_tokens=workload.new_tokens, sampling=replace(workload.sampling, seed=n), ignore_eos=True
                )
                for n, x in enumerate(workload.prompts(engine))
            ]
        list(map(next, generations))
        start = time.perf_counter()
        tokens = fmean(len(list(generation)) for generation in generations)
        steps, accepted = fmean(x.steps for x in generations), fmean(x.accepted_tokens for x in generations)
        runs.append(Requests((time.perf_counter() - start) / tokens, steps, accepted))
    return sorted(runs, key=lambda run: run.seconds_per_token)[len(runs) // 2]


def time_round(engine: Engine, workload: Workload, repeats: int) -> Round | None:
    """None if the batch, or the context, leaves no room for rounds."""
    manifest, anchor = engine.artifact.manifest, workload.context - 1
    drafts, room = drafts_that_fit(manifest, [anchor] * workload.batch)
    # Even a drafter that is always right then takes a second round.
    positions, drafter = min(room, max(drafts + 2, min(_TIMED_ROUNDS, workload.new_tokens))), manifest.kernel.drafter
    if not (drafter and drafts and anchor) or positions < drafts + 2:
        return None
    prompts, seconds = workload.prompts(engine), list[float]()
    with replace(workload, new_tokens=positions + drafts + 1).borrow(engine) as loan:
        states = [loan.drafter(loan.sequence(anchor), prompt, anchor - 1) for prompt in prompts]
        make_room(states, positions, drafts, may_evict=True)
        samplings = (replace(workload.sampling, seed=n) for n in range(workload.batch))
        spans = [x.span(y, drafts, positions, sampling=z) for x, y, z in zip(states, prompts, samplings, strict=True)]
        for _ in range(1 + repeats):
            arrivals = [time.perf_counter() for _ in loan.run(spans, positions)]
            seconds.append((arrivals[-1] - arrivals[0]) / max(1, len(arrivals) - 1))
    cached = workload.batch * manifest.kernel.cache_bytes(anchor + positions / 2)
    own = drafter.steps(drafts) * drafter.weight_bytes_per_step + drafter.weight_bytes_to_follow
    return Round(drafts, median(seconds[1:]), manifest.kernel.weight_bytes_per_step + own + cached)
