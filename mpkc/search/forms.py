"""The first level of the search: algebraic forms of the graph.

A form's cost is that of its fused stages, and no sum over its ops, so forms are kept whole and not in an e-graph.
"""

import time
from collections.abc import Callable, Iterable, Iterator

from mpkc.ir.graph import Graph, Value
from mpkc.passes.rewriting import RULES
from mpkc.targets.plan import Step

Steps = tuple[Step, ...]

_LONGEST_CHAIN = 4
_MOST_FORMS = 2000
_LEAST_GAIN = 1e-4


def search_forms(graph: Graph, seconds_of: Callable[[Graph], float], deadline: float) -> list[tuple[float, Steps]]:
    """Every form that it has met, the fastest first.

    It goes on from a form as soon as that is the best so far, and comes back for the rest of the chains afterwards.
    """
    best = seconds_of(graph)
    met, open_forms = {graph.structure: (best, Steps())}, [(Steps(), _chains(graph, deadline))]
    while open_forms and len(met) < _MOST_FORMS and time.monotonic() < deadline:
        steps, chains = open_forms[-1]
        form, chain = next(chains, (None, Steps()))
        if form is None:
            open_forms.pop()
        elif form.structure not in met:
            met[form.structure] = (seconds := seconds_of(form)), steps + chain
            if seconds < best * (1 - _LEAST_GAIN):
                best = seconds
                open_forms.append((steps + chain, _chains(form, deadline)))
    return sorted(met.values(), key=lambda found: found[0] * (1 + _LEAST_GAIN * len(found[1])))


def _chains(graph: Graph, deadline: float) -> Iterator[tuple[Graph, Steps]]:
    """The shortest first. A step may make things worse, so more follow, each near to what the one before has made."""
    frontier: list[tuple[Graph, Steps, set[Value] | None]] = [(graph, (), None)]
    seen = {graph.structure}
    for _ in range(_LONGEST_CHAIN):
        reached, frontier = frontier, []
        for form, chain, made in reached:
            for name, rule in RULES.items():
                for site, replacements in enumerate(rule(form)):
                    if time.monotonic() >= deadline:
                        return
                    if made is not None and made.isdisjoint(_neighbourhood(replacements)):
                        continue
                    if (rewritten := form.substitute(replacements)).structure not in seen:
                        seen.add(rewritten.structure)
                        longer = (*chain, Step(rule=name, site=site))
                        frontier.append((rewritten, longer, _neighbourhood(replacements.values()) - set(form.values)))
                        yield rewritten, longer


def _neighbourhood(values: Iterable[Value]) -> set[Value]:
    """They, their inputs, and the inputs of those."""
    near = set(values)
    for _ in range(2):
        near |= {operand for value in near for operand in value.inputs}
    return near
