"""`mpkc.Graph` takes its arguments as a user of NumPy or PyTorch would type them, and names one that is wrong."""

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import mpkc
from mpkc import UsageError
from mpkc.pipeline.stored_graph import dump_graph
from mpkc.pipeline.target_selection import choose_target
from tests.support.large_graphs import random

INTEGERS = [np.int64, np.int32, np.int8, np.array, torch.tensor]
FLOATS = [np.float64, np.float32, np.float16, ml_dtypes.bfloat16, np.array, torch.tensor]


def with_every_number(integer, real):
    """What the compiler gets of a graph that has a number in every argument that takes one."""
    g = mpkc.Graph(integer(2), target="h100", sms=integer(2))
    x = g.input("x", (integer(4), integer(16))) * real(0.5) + integer(3)
    x = real(2.0) / g.apply("max", x, real(0.25)) + g.constant([real(1.5), integer(2)] * 8)
    x = g.transpose(g.reshape(x, integer(16), integer(-1)), integer(1), integer(0))
    x = g.concat(g.slice(x, integer(1), integer(4), integer(0)), g.sum(x, integer(0)), axis=integer(0))
    x = g.softmax(x, integer(-1)) + g.mean(x, integer(1)) + g.max(x, integer(-2))
    x = g.layer_norm(g.rms_norm(x, real(2.0), epsilon=real(0.125)), bias=real(1.0), epsilon=real(0.25))
    x = g.attention(g.rotary(x, real(512.0)), x, x, scale=real(0.5), window=integer(7))
    x = g.dot(x, g.input("m", [integer(4), 16, 16]), inputs_first=np.True_ if integer is np.int64 else True)
    weight = g.weight("w.{}", (integer(64), integer(64)))
    g.output("y", g.repeat(integer(3), g.reshape(x, integer(64)), lambda h: g.linear(h, weight, real(0.5))))
    return given(g)


def given(g):
    target = choose_target(g._target_name, g._sms)
    return dump_graph(g._function(target), target)


@pytest.mark.parametrize("integer", INTEGERS)
def test_any_integer_is_as_an_int(integer):
    assert with_every_number(integer, float) == with_every_number(int, float)


@pytest.mark.parametrize("real", FLOATS)
def test_any_float_is_as_a_float(real):
    assert with_every_number(int, real) == with_every_number(int, float)


SPELLINGS = [
    (lambda g, x: g.reshape(x, (4, 6)), lambda x: x.reshape(4, 6)),
    (lambda g, x: g.reshape(x, [-1, 2]), lambda x: x.reshape(-1, 2)),
    (lambda g, x: g.reshape(x, np.array([3, 8])), lambda x: x.reshape(3, 8)),
    (lambda g, x: g.reshape(x, torch.Size([24])), lambda x: x.reshape(24)),
    (lambda g, x: g.reshape(x, np.prod(x.shape)), lambda x: x.reshape(24)),
    (lambda g, x: g.reshape(g.reshape(x, -1), x.shape), lambda x: x),
    (lambda g, x: g.transpose(x), lambda x: x.transpose()),
    (lambda g, x: g.transpose(x, (2, 0, 1)), lambda x: x.transpose(2, 0, 1)),
    (lambda g, x: g.transpose(x, np.argsort([2, 0, 1])), lambda x: x.transpose(1, 2, 0)),
    (lambda g, x: g.slice(x, 1, -1), lambda x: x[..., 1:-1]),
    (lambda g, x: g.slice(x, -2, None, axis=1), lambda x: x[:, -2:]),
    (lambda g, x: g.slice(x, None, 1, 0), lambda x: x[:1]),
    (lambda g, x: g.concat([x, -x], axis=1), lambda x: np.concatenate([x, -x], axis=1)),
    (lambda g, x: g.concat(x * n for n in range(5)), lambda x: np.concatenate([x * n for n in range(5)], axis=-1)),
    (lambda g, x: g.concat((x,)), lambda x: x),
    (lambda g, x: x * g.constant(np.arange(4)), lambda x: x * np.arange(4)),
    (lambda g, x: x * g.constant(torch.arange(4.0)), lambda x: x * np.arange(4)),
    (lambda g, x: x * g.constant(2), lambda x: x * 2),
    (lambda g, x: x * g.apply("abs", -2), lambda x: x * 2),
]


def test_the_spellings_of_numpy_give_its_results(quick_builds, tmp_path):
    g = mpkc.Graph(target="h100", sms=np.int64(2))
    x = g.input("x", np.array([2, 3, 4]), np.dtype("float32"))
    for n, (spelling, _) in enumerate(SPELLINGS):
        g.output(f"y{n}", spelling(g, x))
    g = g.superoptimize(seconds=np.float32(0.1), context=np.int64(8), timed=np.False_)
    g.tuning.save(tmp_path / "tuning.json")
    with g.compile(device="cpu") as function:
        outputs = function(x := random("x", (2, 3, 4)))
    for found, (_, reference) in zip(outputs.values(), SPELLINGS, strict=True):
        np.testing.assert_array_equal(found, reference(x).astype(np.float32), strict=True)


def test_attention_takes_an_input_of_open_length_with_numpy_sizes():
    def attention(integer):
        g = mpkc.Graph(target="h100", sms=2)
        x = g.input("x", (2, 16))
        past = [g.input(name, [integer(2), None, integer(16)], "bfloat16") for name in "kv"]
        g.output("y", g.attention(x, x, x, past=past))
        return given(g)

    assert attention(np.int64) == attention(int)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda g, x: mpkc.Graph(2.0), "rows must be a positive integer"),
        (lambda g, x: mpkc.Graph(sms="4"), "sms must be a positive integer"),
        (lambda g, x: mpkc.Graph(target=90), "target must be a string or a path"),
        (lambda g, x: mpkc.Graph(tuning={}), "tuning must be a string or a path"),
        (lambda g, x: g.input("z", 3.0), "shape of 'z' must be"),
        (lambda g, x: g.input("z", "3"), "shape of 'z' must be"),
        (lambda g, x: g.input("z", None), "shape of 'z' must be"),
        (lambda g, x: g.input("z", ((2, 3),)), "shape of 'z' must be"),
        (lambda g, x: g.input("z", (1,) * 33), "33 axes, and the limit is 32"),
        (lambda g, x: g.input(["z"], 3), "name of its own"),
        (lambda g, x: g.output(["z"], x), "name of its own"),
        (lambda g, x: g.weight("w", None), "shape of 'w' must be"),
        (lambda g, x: g.weight("w.{}", None), "shape of 'w.{}' must be"),
        (lambda g, x: g.weight("w.{}", []), "shape of 'w.{}' must be"),
        (lambda g, x: g.weight("w", ([1.0], [2.0])), "shape of 'w' must be"),
        (lambda g, x: g.weight("w", [[1.0], [2.0, 3.0]]), "values of 'w' must be an array"),
        (lambda g, x: g.embed(x), "table must be a matrix"),
        (lambda g, x: g.embed(g.weight("w", (2, 2)), by_position="yes"), "by_position must be True or False"),
        (lambda g, x: g.constant("12"), "values must be a number"),
        (lambda g, x: g.constant(np.ones((2, 2))), "values must be a number"),
        (lambda g, x: g.constant([1e39]), "values must be a number that is finite"),
        (lambda g, x: g.apply(["exp"], x), "Cannot apply"),
        (lambda g, x: g.apply("exp", None), "operands must be a value"),
        (lambda g, x: x * 1j, "not complex"),
        (lambda g, x: x * np.complex64(1), "not complex64"),
        (lambda g, x: x + 10**400, "finite in float32"),
        (lambda g, x: x - np.inf, "finite in float32"),
        (lambda g, x: g.linear(g.reshape(x, -1), g.weight("w", (2, 16)), "b"), "bias must be a value"),
        (lambda g, x: g.dot(x, [x]), "matrices must be a value"),
        (lambda g, x: g.dot(x, g.reshape(x, 1, 2, 8), inputs_first="no"), "inputs_first must be True or False"),
        (lambda g, x: g.attention(x, None, x), "keys must be a value"),
        (lambda g, x: g.attention(x, x, x, past=x), "past must be a pair"),
        (lambda g, x: g.attention(x, x, x, scale="1"), "scale must be a number"),
        (lambda g, x: g.attention(x, x, x, scale=0), "scale must be positive"),
        (lambda g, x: g.attention(x, x, x, window=4.0), "window must be a positive integer"),
        (lambda g, x: g.attention(x, x, x, window=2**32), "window is 4,294,967,296, and the limit is"),
        (lambda g, x: g.rotary(x, None), "theta must be a number"),
        (lambda g, x: g.rms_norm(x, epsilon=None), "epsilon must be a number"),
        (lambda g, x: g.rms_norm(x, np.ones(8)), "scale must be a value"),
        (lambda g, x: g.layer_norm(np.ones(8)), "x must be a value"),
        (lambda g, x: g.sum(x, (0, 1)), "axis must be an integer"),
        (lambda g, x: g.softmax(x, None), "axis must be an integer"),
        (lambda g, x: g.max(x, True), "axis must be an integer"),
        (lambda g, x: g.reshape(x, 16 / 2, 2), "shape must be integers"),
        (lambda g, x: g.reshape(x, (2,), 8), "shape must be integers"),
        (lambda g, x: g.transpose(x, "10"), "axes must be integers"),
        (lambda g, x: g.transpose(None), "x must be a value"),
        (lambda g, x: g.slice(x, 0.0, 4), "start must be an integer"),
        (lambda g, x: g.slice(x, 0, np.float32(4)), "stop must be an integer"),
        (lambda g, x: g.concat([]), "one or more parts"),
        (lambda g, x: g.concat([x, x], 0), "its axis as `axis=`"),
        (lambda g, x: g.concat(x, 0), "part must be a value"),
        (lambda g, x: g.repeat(2.5, x, lambda h: h), "count must be a positive integer"),
        (lambda g, x: g.repeat(10**9, x, lambda h: h), "the limit is 1,048,576"),
        (lambda g, x: g.repeat(2, x, x), "body must be a function"),
        (lambda g, x: g.repeat(2, x, lambda h: None), "result of body must be a value"),
        (lambda g, x: g.save(None), "out must be a string or a path"),
        (lambda g, x: g.compile(weights={}), "weights must be a string or a path"),
        (lambda g, x: g.compile(gpu="0"), "gpu must be an integer"),
        (lambda g, x: g.superoptimize(seconds="5"), "seconds must be a positive number"),
        (lambda g, x: g.superoptimize(context=1.5), "context must be a positive integer"),
    ],
)
def test_a_wrong_argument_is_named(misuse, message):
    g = mpkc.Graph(target="h100", sms=2)
    with pytest.raises(UsageError, match=message):
        misuse(g, g.input("x", (2, 8)))


def test_weights_that_cannot_be_written_name_their_folder(quick_builds, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "mpkc.graph.function_artifact.save_file", lambda tensors, path: save_file(tensors, path / "below")
    )
    g = mpkc.Graph(target="h100", sms=2)
    g.output("y", g.input("x", 3) + g.weight("w", np.ones(3)))
    with pytest.raises(mpkc.MpkcError, match="Cannot write the weights to"):
        g.save(tmp_path / "out")
