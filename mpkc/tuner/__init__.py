"""Chooses a plan: by the cost model alone, or by timing its best candidates."""

from mpkc.tuner.selection import predict_best, time_best
from mpkc.tuner.trials import Trials

__all__ = ["Trials", "predict_best", "time_best"]
