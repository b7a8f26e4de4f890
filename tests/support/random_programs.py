"""Hypothesis strategies for programs of `tests.support.dialects`.

A move applies to whatever values there are, so any list of moves is a valid program, and shrinks to a valid one.
"""

from dataclasses import dataclass
from math import prod

from hypothesis import strategies as st

SIZES = (12, 1, 5, 24, 36)
KINDS = (
    *("linear", "linear", "linear", "add", "mul", "mul", "tanh", "sum", "max"),
    *("reshape", "slice", "concat", "parameter", "softmax", "normalize"),
)


@dataclass(frozen=True)
class Move:
    kind: str
    operand: int
    """Counted back from the latest value."""
    choice: int
    body: tuple = ()


@dataclass(frozen=True)
class Program:
    moves: tuple
    outputs: frozenset

    def __call__(self, m):
        values = _play(m, self.moves, [m.input("y", SIZES[3]), m.input("x", SIZES[0])], "")
        return {f"out{back}": _pick(values, back) for back in sorted(self.outputs | {0})}


def _lists(moves, longest):
    return st.lists(moves, min_size=longest // 3, max_size=longest).map(tuple)


_OPERANDS, _CHOICES = st.integers(0, 4), st.integers(0, 59)
_STRAIGHT = st.builds(Move, st.sampled_from(KINDS), _OPERANDS, _CHOICES, st.just(()))
_LOOP = st.builds(Move, st.just("repeat"), _OPERANDS, _CHOICES, _lists(_STRAIGHT, 8))
_MOVES = st.integers(0, 7).flatmap(lambda n: _LOOP if n == 7 else _STRAIGHT)
programs = st.builds(Program, _lists(_MOVES, 15), st.frozensets(st.integers(0, 9), max_size=4))


def _pick(options, number):
    return options[-1 - number % len(options)]


def _play(m, moves, values, prefix):
    values = list(values)
    for number, move in enumerate(moves):
        values.append(_apply(m, move, values, f"{prefix}{number}"))
    return values


def _apply(m, move, values, name):
    x, choice = _pick(values, move.operand), move.choice
    shape, size = tuple(x.shape), prod(x.shape)
    match move.kind:
        case "linear":
            return m.linear(_flat(m, x), name, SIZES[choice % len(SIZES)], bias=choice % 2 == 1)
        case "add" | "mul":
            other = _pick([y for y in values if _broadcasts_to(tuple(y.shape), shape)], choice)
            return x + other if move.kind == "add" else x * other
        case "tanh":
            return m.apply("tanh", x)
        case "sum":
            return m.reduce("sum", x) / shape[-1]
        case "max":
            return m.reduce("max", x)
        case "reshape":
            rows = _pick([n for n in range(1, size + 1) if size % n == 0], choice)
            return m.reshape(x, *([2, rows // 2] if rows % 4 == 0 else [rows]), size // rows)
        case "slice":
            width = _pick([n for n in (1, 5, 12, -(-shape[-1] // 2)) if n <= shape[-1]], choice)
            start = choice // 4 * width % (shape[-1] - width + 1)
            return m.slice(x, start, start + width)
        case "concat":
            return m.concat(x, _pick([y for y in values if tuple(y.shape[:-1]) == shape[:-1]], choice))
        case "parameter":
            return x + m.parameter(name, *shape[choice % len(shape) :])
        case "softmax":
            return m.softmax(x)
        case "normalize":
            return x * m.apply("rsqrt", m.reduce("sum", x * x) + 1)

    def body(carried):
        result = _play(m, move.body, [*values, carried], f"{name}.{{}}." if choice % 4 else f"{name}.")[-1]
        if tuple(result.shape) != shape:
            result = m.reshape(m.linear(_flat(m, result), f"{name}.fit.{{}}", size), *shape)
        return m.apply("tanh", result + carried if choice % 5 else result)

    return m.repeat(1 + choice % 3, x, body)


def _flat(m, x):
    return x if len(x.shape) == 1 else m.reshape(x, prod(x.shape))


def _broadcasts_to(small, large):
    return len(small) <= len(large) and all(a in (1, b) for a, b in zip(small[::-1], large[::-1], strict=False))
