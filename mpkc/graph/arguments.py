"""Checks the arguments of `mpkc.Graph`, and turns those of NumPy and torch into Python's own. Errors name them."""

import math
import os
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any, get_args

from mpkc.ir.graph import Value, is_finite_in_fp32, python_number
from runtime_loader.artifact.manifest import DType
from runtime_loader.errors import UsageError

MAX_AXES = 32
"""NumPy broadcasts no more."""


def graph_value(name: str, given: object) -> Value:
    if not isinstance(given, Value):
        raise UsageError(
            f"{name} must be a value of the graph, not {type(given).__name__}. Declare it as an input or a weight."
        )
    return given


def operand(name: str, given: object) -> Value | float:
    """A value of the graph, or a number."""
    return graph_value(name, given) if python_number(given) is None else number(name, given)


def is_integer(given: object) -> bool:
    return isinstance(found := python_number(given), Integral) and not isinstance(found, bool)


def integer(name: str, given: Any) -> int:
    if not is_integer(given):
        raise UsageError(f"{name} must be an integer, not {given!r}.")
    return int(given)


def size(name: str, given: Any, most: float = math.inf) -> int:
    if not is_integer(given) or int(given) < 1:
        raise UsageError(f"{name} must be a positive integer, not {given!r}.")
    if int(given) > most:
        raise UsageError(f"{name} is {int(given):,}, and the limit is {most:,}.")
    return int(given)


def number(name: str, given: object) -> float:
    found = python_number(given)
    if found is None or not is_finite_in_fp32(found):
        raise UsageError(f"{name} must be a number that is finite in float32, not {given!r}.")
    return float(found)


def flag(name: str, given: object) -> bool:
    if (found := python_number(given)) not in (False, True):
        raise UsageError(f"{name} must be True or False, not {given!r}.")
    return bool(found)


def items(given: Any) -> tuple[Any, ...]:
    """The elements of a sequence or an array. Anything else is its own only element."""
    is_single = isinstance(given, str | bytes | Mapping) or getattr(given, "ndim", None) == 0
    return tuple(given) if isinstance(given, Iterable) and not is_single else (given,)


def for_each_axis(name: str, given: tuple[Any, ...]) -> tuple[int, ...]:
    """Integers that come one by one, as in `reshape(x, 2, 4)`, or together, as in `reshape(x, (2, 4))`."""
    numbers = items(given[0]) if len(given) == 1 else given
    if not all(map(is_integer, numbers)):
        raise UsageError(f"{name} must be integers, not {numbers!r}.")
    if len(numbers) > MAX_AXES:
        raise UsageError(f"{name} has {len(numbers)} axes, and the limit is {MAX_AXES}.")
    return tuple(map(int, numbers))


def path(name: str, given: Any) -> str | os.PathLike[str]:
    if not isinstance(given, str | os.PathLike):
        raise UsageError(f"{name} must be a string or a path, not {given!r}.")
    return given


def data_type(given: Any) -> DType:
    """Also takes the types of NumPy, CuPy and torch."""
    name = str(getattr(given, "__name__", given)).removeprefix("torch.")
    known: tuple[DType, ...] = get_args(DType)
    if name not in known:
        raise UsageError(f"dtype must be one of {', '.join(known)}, not {given!r}.")
    return known[known.index(name)]
