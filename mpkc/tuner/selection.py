"""Picks the best of the search's candidates, by prediction or by timing."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

from mpkc.ir.graph import Graph
from mpkc.pipeline.compiled import Compiled
from mpkc.pipeline.tuning import Subject, Tuning
from mpkc.search import Space
from mpkc.targets.plan import Plan
from mpkc.targets.target import Target
from mpkc.tuner.trials import Trials

logger = logging.getLogger("mpkc")

Progress = Callable[[str], None]

_SHARE_FOR_FORMS = 1 / 3
_LEAST_GAIN = 0.003
_CONFIRMATIONS = 3


def predict_best(graph: Graph, target: Target, context: int, seconds: float) -> Tuning:
    space = Space(graph, target, context)
    forms = space.forms(time.monotonic() + _SHARE_FOR_FORMS * seconds)
    gaining = [form for form in forms if form.predicted_seconds < (1 - _LEAST_GAIN) * space.untuned.predicted_seconds]
    candidates = (one for form in (*gaining, space.untuned) for one in (space.refined(form), form))
    best = next(one for one in candidates if one.plan == Plan() or _is_equivalent(space, one.plan))
    return Tuning(
        subject=Subject.of(graph, target),
        plan=best.plan,
        context=context,
        timed_on=None,
        untuned_ms=1e3 * space.untuned.predicted_seconds,
        tuned_ms=1e3 * best.predicted_seconds,
    )


@dataclass(frozen=True)
class _Timed:
    plan: Plan
    compiled: Compiled
    seconds: float


def time_best(graph: Graph, target: Target, context: int, seconds: float, trials: Trials, progress: Progress) -> Tuning:
    """Times the best forms, and then changes one setting of the fastest at a time.

    No round starts that would end too late for the winner to be confirmed. Ctrl-C also skips to that.
    """
    start, space = time.monotonic(), Space(graph, target, context)
    progress("Timing the untuned kernel")
    compiled, built_at = trials.build(Plan()), time.monotonic()
    best = untuned = _Timed(Plan(), compiled, trials.seconds(compiled))
    longest_round, timing = time.monotonic() - start, time.monotonic() - built_at
    deadline, tried = start + seconds - 2 * _CONFIRMATIONS * timing, [Plan()]

    def run_round(plans: Sequence[Plan]) -> list[_Timed]:
        """Times the plans, and gives those that beat the best so far, the fastest first."""
        nonlocal longest_round
        began, new = time.monotonic(), [plan for n, plan in enumerate(plans) if plan not in (*tried, *plans[:n])]
        progress(f"{len(tried)} tried, best {1e3 * best.seconds:.4g} ms")
        tried.extend(new)
        built = [(plan, one) for plan, one in zip(new, trials.build_all(new), strict=True) if one]
        timed = [_Timed(plan, one, trials.seconds(one)) for plan, one in built if _stack(one) <= _stack(compiled)]
        faster = [one for one in timed if one.seconds < (1 - _LEAST_GAIN) * best.seconds]
        # Testing a model's candidate takes longer than timing it, so those that are too slow anyway are spared that.
        winners = [one for one in faster if _is_equivalent(space, one.plan)]
        longest_round = max(longest_round, time.monotonic() - began)
        return sorted(winners, key=lambda one: one.seconds)

    def has_time() -> bool:
        return time.monotonic() + longest_round < deadline

    try:
        progress("Searching for forms")
        forms = [space.refined(form).plan for form in (*space.forms(start + _SHARE_FOR_FORMS * seconds), space.untuned)]
        while forms and has_time():
            best, forms = [*run_round(forms[: trials.at_once]), best][0], forms[trials.at_once :]
        pending = space.variations(space.candidate(best.plan))
        while pending and has_time():
            taken, pending = pending[: trials.at_once], pending[trials.at_once :]
            plans = [vary(best.plan) for vary in taken]
            if winners := run_round(plans):
                # The other winning changes are tried again on top of the best.
                best, pending = winners[0], [taken[plans.index(one.plan)] for one in winners[1:]] + pending
    except KeyboardInterrupt:
        logger.info("Interrupted. The best so far is kept; press Ctrl-C again to drop it.")
    progress("Confirming")
    plan, untuned_seconds, tuned_seconds = _confirm(untuned, best, trials)
    logger.info("Tried %d plans.", len(tried))
    return Tuning(
        subject=Subject.of(graph, target),
        plan=plan,
        context=context,
        timed_on=trials.device_name,
        untuned_ms=1e3 * untuned_seconds,
        tuned_ms=1e3 * tuned_seconds,
    )


def _confirm(untuned: _Timed, best: _Timed, trials: Trials) -> tuple[Plan, float, float]:
    """The fastest of many timings is partly luck. So it is timed in turns with the untuned, and must always win."""
    if best is untuned:
        return untuned.plan, untuned.seconds, untuned.seconds
    turns = [(trials.seconds(untuned.compiled), trials.seconds(best.compiled)) for _ in range(_CONFIRMATIONS)]
    before, after = zip(*turns, strict=True)
    if max(after) < min(before):
        return best.plan, median(before), median(after)
    return untuned.plan, median(before), median(before)


def _is_equivalent(space: Space, plan: Plan) -> bool:
    if objection := space.objection(plan):
        logger.info("Rejected %s: %s.", plan, objection)
    return objection is None


def _stack(compiled: Compiled) -> int:
    return compiled.kernel.entry_points[0].stack_bytes
