"""Continuous batching over the state that an artifact declares.

`Worker` owns the thread. `RequestQueue` decides which requests hold state, and `Scheduler` what the next step holds.
`KvCache` sizes a `Pool` for each state, and a `SequenceState` is one sequence's share of those pools.
"""

from runtime_loader.scheduling.admission import Stats
from runtime_loader.scheduling.request import Generation
from runtime_loader.scheduling.worker import SchedulingOptions, Worker

__all__ = ["Generation", "SchedulingOptions", "Stats", "Worker"]
