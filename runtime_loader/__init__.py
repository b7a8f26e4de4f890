"""Runs mpkc artifacts on a GPU, without the compiler. The names in `__all__` are public; all else may change."""

from runtime_loader.answering.batch import Reply
from runtime_loader.engine import Engine
from runtime_loader.errors import KernelError, MpkcError, UsageError
from runtime_loader.functions import Function
from runtime_loader.loading import load, load_function
from runtime_loader.scheduling.sampling import Sampling

__all__ = ["Engine", "Function", "KernelError", "MpkcError", "Reply", "Sampling", "UsageError", "load", "load_function"]
