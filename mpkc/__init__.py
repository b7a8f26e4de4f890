"""Compiles a Hugging Face language model, or a graph of your own, into one persistent CUDA kernel.

The names in `__all__` are public; all else may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mpkc.api import build, load, load_function
from mpkc.version import VERSION as __version__
from runtime_loader import Engine, Function, KernelError, MpkcError, Reply, Sampling, UsageError

if TYPE_CHECKING:
    from mpkc.graph import Graph
    from mpkc.graph.decoders import register_decoder
    from mpkc.graph.torch_report import torch_report
    from mpkc.ir.graph import Value

__all__ = [
    "Engine",
    "Function",
    "Graph",
    "KernelError",
    "MpkcError",
    "Reply",
    "Sampling",
    "UsageError",
    "Value",
    "__version__",
    "build",
    "load",
    "load_function",
    "register_decoder",
    "torch_report",
]

_OF_THE_COMPILER = {
    "Graph": "mpkc.graph",
    "Value": "mpkc.ir.graph",
    "register_decoder": "mpkc.graph.decoders",
    "torch_report": "mpkc.graph.torch_report",
}
"""Imported when first used, so that running never loads the compiler."""


def __getattr__(name: str) -> Any:
    if name not in _OF_THE_COMPILER:
        raise AttributeError(f"module 'mpkc' has no attribute {name!r}")
    return getattr(import_module(_OF_THE_COMPILER[name]), name)
