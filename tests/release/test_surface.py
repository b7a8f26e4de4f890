"""Programs that were written against a release keep working."""

import pytest

from tests.release import surface


def test_every_promise_is_kept(tmp_path):
    stored = surface.read_stored()
    assert len(stored) > 400
    assert surface.broken(stored, surface.promises(tmp_path)) == []


@pytest.mark.parametrize(
    ("old", "new", "is_kept"),
    [
        ("def f(a, b=1)", "def f(a, b=1, c=2, *, d=3)", True),
        ("def f(a, *, b=1)", "def f(a=0, b=1)", True),
        ("def f(a, /, *rest)", "def f(a, *others, **more)", True),
        ("def f(a, b=1)", "def f(a)", False),
        ("def f(a, b=1)", "def f(a, b=2)", False),
        ("def f(a, b=1)", "def f(a, b)", False),
        ("def f(a, b=1)", "def f(a, c=1)", False),
        ("def f(a, b=1)", "def f(a, c=2, b=1)", False),
        ("def f(a, b=1)", "def f(a, *, b=1)", False),
        ("def f(a, b=1)", "def f(a, /, b=1)", False),
        ("def f(a, b=1)", "def f(a, b=1, *, c)", False),
        ("def f(a, b=1)", "def g(a, b=1)", False),
        ("def f(a, *rest)", "def f(a, b=1, *rest)", False),
        ("def f(**more)", "def f()", False),
        ("--n takes a number from 1 to 9", "--n takes a number from 0 to inf", True),
        ("--n takes a number from 1 to 9", "--n takes a number from 2 to 9", False),
        ("--n takes a number from 1 to 9", "--m takes a number from 1 to 9", False),
        ("--n takes a number from 1 to 9", "--n takes a number", True),
        ("--n takes a number", "--n takes an integer", False),
        ("it gives .floor", "it gives .floor as a number", True),
        ("it gives .floor", "it gives .floor_ms", False),
        ("it gives .id as a string", "it gives .id", False),
        ("mpkc run OUT", "mpkc run OUT --prompt", False),
    ],
)
def test_only_what_allows_more_keeps_a_promise(old, new, is_kept):
    assert surface.broken([old], [new, "another promise"]) == ([] if is_kept else [old])
