"""Graphs made with the public builder, each beside the same computation in PyTorch."""

import numpy as np
import torch
from torch.nn import functional

import mpkc
from mpkc.oracle import MEAN_ALLOWANCE
from runtime_loader.functions.arrays import to_numpy
from tests.support.matching import EXACT_ERROR


def noise(*shape, std=1.0, dtype=torch.bfloat16):
    """The same for the same shape and deviation, whatever ran before."""
    generator = torch.Generator().manual_seed(hash((*shape, std)) % 2**31)
    return (torch.randn(shape, generator=generator) * std).to(dtype)


class Case:
    """`reference` takes the weights and then the inputs, all by name."""

    def __init__(self, rows=1, sms=3, **options):
        self.graph, self.weights, self.reference = mpkc.Graph(rows, target="h100", sms=sms, **options), {}, None

    def weight(self, name, *shape):
        self.weights[name] = noise(*shape, std=(shape[-1] ** -0.5 if len(shape) > 1 else 1) + len(self.weights) / 999)
        return self.graph.weight(name, self.weights[name])

    def expected(self, dtype, **inputs):
        return self.reference(**{name: tensor.cpu().to(dtype) for name, tensor in (self.weights | inputs).items()})

    def assert_matches(self, function, **inputs):
        """As accurate as PyTorch in BF16, and in the emulator exact but for FP32 noise."""
        exact = self.expected(torch.float64, **inputs)
        if function.launcher.name.startswith("GPU") and "simulated" not in function.launcher.name:
            inputs = {name: tensor.cuda() for name, tensor in inputs.items()}
        assert error(function(**inputs), exact) <= MEAN_ALLOWANCE * error(
            self.expected(torch.bfloat16, **inputs), exact
        )
        if emulator := getattr(function.launcher, "emulator", None):
            emulator.exact = not any(step.origin.recipe for step in function.kernel.pack_steps)
            assert not emulator.exact or error(function(**inputs), exact) <= EXACT_ERROR
            emulator.exact = False


def error(actual, expected):
    actual, expected = (to_numpy(x).astype(np.float64) for x in (actual, expected))
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def rms(x):
    return functional.rms_norm(x, x.shape[-1:], eps=1e-6)


def attend(q, k, v):
    return functional.scaled_dot_product_attention(q[..., None, :], k, v, enable_gqa=True)[..., 0, :]


def rotate(x, positions):
    angles = positions[..., None, None] * 10000.0 ** -(torch.arange(0, x.shape[-1], 2) / x.shape[-1])
    low, high = x.chunk(2, dim=-1)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


def mlp(hidden=72, inner=200, dtype="bfloat16", **options):
    case = Case(**options)
    g = case.graph
    x = g.input("x", hidden, dtype)
    normed = g.rms_norm(x, case.weight("norm", hidden))
    gate, up = (g.linear(normed, case.weight(name, inner, hidden)) for name in ("gate", "up"))
    g.output("y", x + g.linear(g.apply("silu", gate) * up, case.weight("down", hidden, inner)))
    case.reference = lambda x, norm, gate, up, down: (
        x + (functional.silu(rms(x) * norm @ gate.T) * (rms(x) * norm @ up.T)) @ down.T
    )
    return case


def given_attention(heads=4, cache_heads=2, size=32, length=None, spelled_out=False, **options):
    case = Case(**options)
    g = case.graph
    q = g.input("q", (heads, size), "bfloat16")
    k, v = (g.input(name, (cache_heads, length, size), "bfloat16") for name in "kv")
    if spelled_out:
        g.output("y", g.dot(g.softmax(g.dot(q, k) * size**-0.5), v, inputs_first=True))
    else:
        g.output("y", g.attention(q, k, v))
    case.reference = attend
    return case


def attention_block(with_past, **options):
    """With a past, each row adds one token to its own. Without, the rows are a sequence."""
    case = Case(**options)
    g = case.graph
    x = g.input("x", 48, "bfloat16")
    past = tuple(g.input(name, (2, None, 16), "bfloat16") for name in ("keys", "values")) if with_past else None
    q, k, v = (
        g.reshape(g.linear(x, case.weight(name, size, 48)), -1, 16) for name, size in (("q", 64), ("k", 32), ("v", 32))
    )
    attended = g.attention(g.rotary(q), g.rotary(k), v, past=past)
    g.output("y", x + g.linear(g.reshape(attended, -1), case.weight("o", 48, 64)))

    def reference(x, q, k, v, o, keys=None, values=None):
        positions = torch.tensor(keys.shape[-2]) if with_past else torch.arange(x.shape[-2])
        q, k, v = ((x @ weight.T).unflatten(-1, (-1, 16)) for weight in (q, k, v))
        q, k = rotate(q, positions), rotate(k, positions)
        if with_past:
            attended = attend(q, torch.cat([keys, k[..., None, :]], -2), torch.cat([values, v[..., None, :]], -2))
        else:
            by_head = (one.transpose(-2, -3) for one in (q, k, v))
            attended = functional.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True).transpose(
                -2, -3
            )
        return x + attended.flatten(-2) @ o.T

    case.reference = reference
    return case


def lora(size=256, rank=8, **options):
    case = Case(**options)
    g = case.graph
    x = g.input("x", size, "bfloat16")
    low = g.linear(g.linear(x, case.weight("a", rank, size)), case.weight("b", size, rank))
    g.output("y", g.linear(x, case.weight("w", size, size)) + low * 0.5)
    case.reference = lambda x, w, a, b: x @ w.T + x @ a.T @ b.T * 0.5
    return case
