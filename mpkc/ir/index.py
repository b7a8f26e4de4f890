"""Index expressions: sums of variables, quotients and remainders, simplified with the help of their bounds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import ceil, prod
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]


@dataclass(frozen=True)
class Variable:
    name: str
    extent: int


@dataclass(frozen=True)
class Division:
    operator: Literal["/", "%"]
    dividend: Index
    divisor: int

    @property
    def extent(self) -> int:
        return self.divisor if self.operator == "%" else self.dividend.maximum // self.divisor + 1


@dataclass(frozen=True)
class Index:
    """`offset` plus each atom times its coefficient. Nothing is negative, so C and Python divide alike."""

    terms: tuple[tuple[Variable | Division, int], ...] = ()
    offset: int = 0

    @staticmethod
    def variable(name: str, extent: int) -> Index:
        return Index(((Variable(name, extent), 1),) if extent > 1 else ())

    @property
    def maximum(self) -> int:
        return self.offset + sum((atom.extent - 1) * coefficient for atom, coefficient in self.terms)

    @property
    def divisions(self) -> int:
        """How many quotients and remainders its text has, which bounds both its length and its nesting."""
        return sum(1 + atom.dividend.divisions for atom, _ in self.terms if isinstance(atom, Division))

    def uses(self, name: str) -> bool:
        return any(a.name == name if isinstance(a, Variable) else a.dividend.uses(name) for a, _ in self.terms)

    def renamed(self, old: str, new: str) -> Index:
        def rename(atom: Variable | Division) -> Variable | Division:
            if isinstance(atom, Division):
                return replace(atom, dividend=atom.dividend.renamed(old, new))
            return replace(atom, name=new) if atom.name == old else atom

        return Index(tuple((rename(atom), coefficient) for atom, coefficient in self.terms), self.offset)

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(self.terms, self.offset + other)
        terms = Counter(dict(self.terms)) + Counter(dict(other.terms))
        return Index(tuple(sorted(terms.items(), key=lambda term: -term[1])), self.offset + other.offset)

    def __mul__(self, factor: int) -> Index:
        return Index(tuple((atom, coefficient * factor) for atom, coefficient in self.terms), self.offset * factor)

    def __divmod__(self, divisor: int) -> tuple[Index, Index]:
        whole = Index(tuple((a, c // divisor) for a, c in self.terms if c % divisor == 0), self.offset // divisor)
        rest = Index(tuple((a, c) for a, c in self.terms if c % divisor), self.offset % divisor)
        if rest.maximum < divisor:
            return whole, rest
        return whole + Index(((Division("/", rest, divisor), 1),)), Index(((Division("%", rest, divisor), 1),))

    def __mod__(self, divisor: int) -> Index:
        return divmod(self, divisor)[1]

    def evaluate(self, variables: Mapping[str, Integers]) -> Integers:
        total = np.asarray(self.offset, np.int64)
        for atom, coefficient in self.terms:
            if isinstance(atom, Variable):
                value = variables[atom.name]
            else:
                value = divmod(atom.dividend.evaluate(variables), atom.divisor)[atom.operator == "%"]
            total = total + value * coefficient
        return total

    def __str__(self) -> str:
        """Also valid as a C++ expression."""
        parts = []
        for atom, coefficient in self.terms:
            text = atom.name if isinstance(atom, Variable) else f"({atom.dividend}) {atom.operator} {atom.divisor}"
            parts.append(text if coefficient == 1 else f"{text} * {coefficient}")
        return " + ".join([*parts, str(self.offset)] if self.offset or not parts else parts)


def flatten(indices: Sequence[Index], shape: Sequence[int]) -> Index:
    flat = Index()
    for index, extent in zip(indices, shape, strict=True):
        flat = flat * extent + index
    return flat


def unflatten(flat: Index, shape: Sequence[int]) -> tuple[Index, ...]:
    """The shape is halved at each division, so that the indices of many axes nest only a few levels deep."""
    if len(shape) == 1:
        return (flat,)
    middle = ceil(len(shape) / 2)
    outer, inner = divmod(flat, prod(shape[middle:]))
    return *unflatten(outer, shape[:middle]), *unflatten(inner, shape[middle:])
