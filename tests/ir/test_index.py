"""Index expressions simplify, and never change their value by it."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mpkc.ir.index import Index, flatten, unflatten

G, I = Index.variable("g", 6), Index.variable("i", 32)  # noqa: E741 (the formulas' own name)


@pytest.mark.parametrize(
    ("index", "text"),
    [
        (divmod(G * 32 + I, 32)[0], "g"),
        ((G * 32 + I) % 32, "i"),
        ((G * 64 + I + 70) % 64, "i + 6"),
        ((G * 32 + I + 16) % 32, "(i + 16) % 32"),
        (divmod(G * 32 + I, 16)[0], "g * 2 + (i) / 16"),
        (I % 1, "0"),
        (G + I + G, "g * 2 + i"),
        (Index.variable("g", 1) * 5 + 3, "3"),
        (flatten(unflatten(G * 32 + I, (6, 1, 32)), (6, 1, 32)), "g * 32 + i"),
    ],
)
def test_simplification(index, text):
    assert str(index) == text


def test_uses_looks_inside_divisions():
    assert ((G + I) % 5).uses("i")
    assert not divmod(G * 32 + I, 32)[0].uses("i")


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.lists(st.tuples(st.sampled_from("+*/%gi"), st.integers(1, 40)), max_size=8))
def test_value_bound_and_text_agree_with_plain_arithmetic(steps):
    variables = dict(zip("gi", np.indices((6, 32)), strict=True))

    def compute(g, i):
        x = g * 32 + i
        for step, n in steps:
            x = {"+": x + n, "*": x * n, "/": divmod(x, n)[0], "%": x % n, "g": x + g * n, "i": x + i * n}[step]
        return x

    index, expected = compute(G, I), compute(**variables)
    assert (index.evaluate(variables) == expected).all()
    assert (eval(str(index).replace("/", "//"), variables.copy()) == expected).all()
    assert expected.max() <= index.maximum
