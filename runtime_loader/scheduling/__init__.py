"""Continuous batching over a paged KV cache.

`Scheduler` owns the thread. `Roster` decides who holds pages, `Batcher` what to launch next, and `KvCache` how large
the `PagePool` is.
"""

from runtime_loader.scheduling.generation import Generation
from runtime_loader.scheduling.options import SchedulingOptions
from runtime_loader.scheduling.stats import Stats
from runtime_loader.scheduling.worker import Scheduler

__all__ = ["Generation", "Scheduler", "SchedulingOptions", "Stats"]
