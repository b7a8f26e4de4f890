"""Keeps launches short on a GPU that drives a display, whose driver kills a kernel after as little as 2 s."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from runtime_loader.artifact.manifest import EntryKind, Kernel
from runtime_loader.cuda.device import Device

_PATIENCE_US, _SHORT_PATIENCE_US = 3_000_000, 500_000
"""A kernel may wait twice this long before it has given up on everything."""
SHORTEST_PREFILL = 64
"""Fewer rows would take no less time."""


def patience_us(devices: Sequence[Device]) -> int:
    """How long an SM may stay at one command before the kernel gives up."""
    return _SHORT_PATIENCE_US if any(device.limits_launch_time for device in devices) else _PATIENCE_US


class LaunchPacer:
    """Sizes each launch by the speed of the earlier ones, so that it ends in time even if the host is suspended.

    A launch is made of units: decode steps, or the rows of a prefill. Its work is the bytes that they would read if
    each ran alone. That is only roughly proportional to its time, which the short budget leaves room for.
    """

    budget_seconds = 0.1

    def __init__(self, kernel: Kernel, devices: Sequence[Device]) -> None:
        self._kernel, self._is_limited = kernel, any(device.limits_launch_time for device in devices)
        self._allowed_work: dict[tuple[EntryKind, int], float] = defaultdict(float)
        """By entry point and number of spans. A prefill's rows cost the same however many spans they are in."""

    def units(self, kind: EntryKind, positions: Sequence[int], wanted: int) -> int:
        """How many of the wanted units the next launch takes."""
        if not self._is_limited:
            return wanted
        fitting = int(self._allowed_work[kind, len(positions)] / self._unit_work(positions, wanted))
        return min(wanted, max(SHORTEST_PREFILL if kind == "prefill" else 1, fitting))

    @contextmanager
    def timed(self, kind: EntryKind, positions: Sequence[int], units_done: Sequence[object]) -> Iterator[None]:
        """The body runs one launch. `units_done` is counted afterwards, as an end token may cut a launch short."""
        start = time.monotonic()
        positions = [max(positions)] if kind == "prefill" else positions
        yield
        seconds, key = time.monotonic() - start, (kind, len(positions))
        allowed = len(units_done) * self._unit_work(positions, 0) * self.budget_seconds / seconds
        # Overhead makes a short launch look slow, so only one that overran lowers the allowance.
        self._allowed_work[key] = allowed if seconds > self.budget_seconds else max(allowed, self._allowed_work[key])

    def _unit_work(self, positions: Sequence[int], later: int) -> float:
        cache_bytes = sum(self._kernel.cache_bytes(position + later) for position in positions)
        return max(1, self._kernel.weight_bytes_per_step + cache_bytes)
