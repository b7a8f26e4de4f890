"""Tests a candidate's tasks against the graph that it came from. docs/search.md has the error bound."""

from functools import cache

import numpy as np

from mpkc.evaluation.graphs import evaluate_graph
from mpkc.ir.graph import Graph
from mpkc.ir.tasks import TaskGraph
from mpkc.search.fields import Fields, first_field
from mpkc.search.floats import RandomFloats
from mpkc.search.random_row import ITERATIONS, RandomRow, evaluate_tasks

_SHORT_POSITION = 5
_ALLOWANCE, _FP32_NOISE = 4, 1e-5
_EXTREME_MAGNITUDES = 2.0**-10, 2.0**7


class Checker:
    def __init__(self, original: Graph, seed: int = 0) -> None:
        """Its caches must have their places. A checker remembers its matmuls, which later candidates mostly share."""
        self._fields, self._precise = Fields(seed), RandomFloats(1, rounds=False)
        self._rounding = [RandomFloats(magnitude, rounds=True) for magnitude in (1, *_EXTREME_MAGNITUDES)]
        self._expected = cache(lambda numbers, at: evaluate_graph(original, RandomRow(numbers, at), ITERATIONS))

    def objection(self, tasks: TaskGraph) -> str | None:
        with np.errstate(all="ignore"):
            positions = _positions(tasks)
            differences = (self._difference(tasks, position) for position in positions)
            return next(filter(None, differences), None) or self._instability(tasks, positions[-1])

    def _difference(self, tasks: TaskGraph, position: int) -> str | None:
        found = evaluate_tasks(tasks, RandomRow(self._fields, position))
        expected = self._expected(self._fields, position)
        for name in sorted(found.keys() | expected.keys()):
            one, other = (first_field(outputs.get(name, np.empty(0, np.uint64))) for outputs in (found, expected))
            if not np.array_equal(one, other):
                return f"{name!r} differs over the finite fields"
        return None

    def _instability(self, tasks: TaskGraph, position: int) -> str | None:
        """The original, rounded as a kernel would round it, is the measure."""
        for numbers in self._rounding:
            found, expected = evaluate_tasks(tasks, RandomRow(numbers, position)), self._expected(numbers, position)
            for name, values in found.items():
                is_finite = np.isfinite(expected[name])
                if not np.isfinite(values[is_finite]).all():
                    return f"{name!r} is not finite where the original is"
                if numbers is self._rounding[0]:
                    exact = self._expected(self._precise, position)[name][is_finite]
                    error, usual, size = (
                        np.linalg.norm(x) for x in (values[is_finite] - exact, expected[name][is_finite] - exact, exact)
                    )
                    if error > max(_ALLOWANCE * usual, _FP32_NOISE * size):
                        return (
                            f"{name!r} has the rounding error {error / size:.1e}, and the original {usual / size:.1e}"
                        )
        return None


def _positions(tasks: TaskGraph) -> list[int]:
    """A short cache, and one in which every split has a piece and the last piece is not full."""
    lasts = ((stage, max(stage.telling_positions())) for stage in tasks.graph.stages)
    longest = (last for stage, last in lasts if stage.streamed_bytes(0, 1, last) > stage.streamed_bytes(0, 1, 0))
    return sorted({_SHORT_POSITION, _SHORT_POSITION + max(longest, default=0)})
