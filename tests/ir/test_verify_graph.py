"""A malformed op graph is refused with its reason."""

import pytest

from mpkc.ir import builder as b
from mpkc.ir.builder import Graph, Weight
from mpkc.ir.verify_graph import verify_graph
from runtime_loader.errors import MpkcError

X = b.array_input("x", 12)
EMBEDDED = b.gather(Weight("table", (12, 12)), b.token())
HEADS = b.reshape(EMBEDDED, 3, 4)
CACHE = b.cache_write(HEADS, HEADS)


def function(y):
    return b.function(y=y)


def attending(queries, cache):
    return b.decoder(b.flatten(b.attention(queries, cache, 1.0)))


def escaping():
    inside = []
    result = b.repeat(2, X, lambda h: inside.append(-h) or inside[0])
    return b.function(y=result, escaped=inside[0])


def wide_heads():
    head = b.reshape(b.gather(Weight("w", (514, 514)), b.token()), 1, 514)
    return attending(head, b.cache_write(head, head))


REFUSALS = [
    (b.function(), "no output"),
    (function(b.slice_last(X, 3, 3)), "empty shape"),
    (function(b.slice_last(X, 8, 13)), "past the last axis"),
    (function(b.slice_last(X, -1, 3)), "past the last axis"),
    (function(b.reshape(X, 5, 2)), r"cannot become \[5, 2\]"),
    (function(b.concat(b.reshape(X, 3, 4), b.reshape(X, 4, 3))), "differs before the last axis"),
    (function(b.matmul(X, Weight("w", (4, 11)))), "fits its weights"),
    (function(b.matmul(b.reshape(X, 1, 12), Weight("w", (4, 12)))), "fits its weights"),
    (function(b.elementwise("sinh", X)), "applies 'sinh'"),
    (function(b.elementwise("add", X)), "applies 'add'"),
    (function(b.reduce("min", X)), "reduces by 'min'"),
    (function(X * b.constant([float("inf")])), "not finite"),
    (function(b.gather(Weight("w", (4, 4)), X)), "the token or the position as its index"),
    (function(b.concat(X, b.array_input("x", 5))), "'x' two shapes"),
    (function(b.matmul(b.matmul(X, Weight("w", (4, 12))), Weight("w", (12, 4)))), "'w' two shapes"),
    (function(X + b.position()), "needs a graph that samples tokens"),
    (function(b.parameter(Weight("layers.{}", (3,)))), "outside a loop"),
    (function(b.repeat(0, X, lambda h: -h)), "at least one iteration"),
    (function(b.repeat(2, X, lambda h: b.slice_last(h, 0, 5))), "changes the carried shape"),
    (function(b.repeat(2, X, lambda h: b.repeat(2, h, lambda k: -k))), "loops do not nest"),
    (function(b.repeat(2, X, lambda h: b.repeat(2, X, lambda k: k + h))), "outside its loop"),
    (escaping(), "outside its loop"),
    (b.decoder(X), "cannot feed a token loop"),
    (Graph(b.decoder(EMBEDDED).outputs | function(EMBEDDED).outputs), "only output"),
    (b.decoder(b.concat(EMBEDDED, EMBEDDED)), "no row for some of the 24 tokens"),
    (b.decoder(b.flatten(CACHE)), "exactly one attention"),
    (attending(b.attention(HEADS, CACHE, 1.0), CACHE), "exactly one attention"),
    (attending(CACHE, b.cache_write(HEADS, HEADS)), "exactly one attention"),
    (attending(HEADS, HEADS), "needs a cache"),
    (attending(HEADS, b.cache_write(HEADS, b.reshape(HEADS, 4, 3))), "keys and values of one shape"),
    (attending(b.reshape(b.slice_last(EMBEDDED, 0, 8), 2, 4), CACHE), "whole number of query heads"),
    (b.decoder(b.attention(HEADS, CACHE, float("nan"))), "finite scale"),
    (wide_heads(), "at most 512"),
    (b.decoder(b.repeat(2, HEADS, lambda h: b.attention(h, CACHE, 1.0))), "same loop as its cache write"),
]


@pytest.mark.parametrize(("graph", "reason"), REFUSALS, ids=[reason for _, reason in REFUSALS])
def test_refusal(graph, reason):
    with pytest.raises(MpkcError, match=reason):
        verify_graph(graph)


def test_shapes_that_do_not_broadcast_are_refused_at_once():
    with pytest.raises(MpkcError, match="do not broadcast"):
        X + b.slice_last(X, 0, 5)
