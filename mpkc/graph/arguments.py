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
"""The most axes that NumPy can broadcast."""


def graph_value(name: str, argument: object) -> Value:
    if not isinstance(argument, Value):
        raise UsageError(
            f"{name} must be a value of the graph, not {type(argument).__name__}. Declare it as an input or a weight."
        )
    return argument


def operand(name: str, argument: object) -> Value | float:
    """A value of the graph, or a number."""
    return graph_value(name, argument) if python_number(argument) is None else number(name, argument)


def is_integer(argument: object) -> bool:
    return isinstance(found := python_number(argument), Integral) and not isinstance(found, bool)


def integer(name: str, argument: Any) -> int:
    if not is_integer(argument):
        raise UsageError(f"{name} must be an integer, not {argument!r}.")
    return int(argument)


def size(name: str, argument: Any, most: float = math.inf) -> int:
    if not is_integer(argument) or int(argument) < 1:
        raise UsageError(f"{name} must be a positive integer, not {argument!r}.")
    if int(argument) > most:
        raise UsageError(f"{name} is {int(argument):,}, and the limit is {most:,}.")
    return int(argument)


def number(name: str, argument: object) -> float:
    found = python_number(argument)
    if found is None or not is_finite_in_fp32(found):
        raise UsageError(f"{name} must be a number that is finite in float32, not {argument!r}.")
    return float(found)


def flag(name: str, argument: object) -> bool:
    if (found := python_number(argument)) not in (False, True):
        raise UsageError(f"{name} must be True or False, not {argument!r}.")
    return bool(found)


def items(argument: Any) -> tuple[Any, ...]:
    """The elements of a sequence or an array. Anything else is its own only element."""
    is_single = isinstance(argument, str | bytes | Mapping) or getattr(argument, "ndim", None) == 0
    return tuple(argument) if isinstance(argument, Iterable) and not is_single else (argument,)


def for_each_axis(name: str, argument: tuple[Any, ...]) -> tuple[int, ...]:
    """Integers that come one by one, as in `reshape(x, 2, 4)`, or together, as in `reshape(x, (2, 4))`."""
    numbers = items(argument[0]) if len(argument) == 1 else argument
    if not all(map(is_integer, numbers)):
        raise UsageError(f"{name} must be integers, not {numbers!r}.")
    if len(numbers) > MAX_AXES:
        raise UsageError(f"{name} has {len(numbers)} axes, and the limit is {MAX_AXES}.")
    return tuple(map(int, numbers))


def path(name: str, argument: Any) -> str | os.PathLike[str]:
    if not isinstance(argument, str | os.PathLike):
        raise UsageError(f"{name} must be a string or a path, not {argument!r}.")
    return argument


def data_type(argument: Any) -> DType:
    """The name of a type, from that name or from the type of NumPy, CuPy or torch."""
    name = str(getattr(argument, "__name__", argument)).removeprefix("torch.")
    known: tuple[DType, ...] = get_args(DType)
    if name not in known:
        raise UsageError(f"dtype must be one of {', '.join(known)}, not {argument!r}.")
    return known[known.index(name)]
