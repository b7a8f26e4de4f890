"""Two readings of one program: as an op graph, and in PyTorch.

A program is a function of a dialect. It returns its outputs by name; a decoder returns `logits`.
"""

import itertools
from collections import defaultdict

import torch
from torch.nn import functional

from mpkc.frontend import activations, layers
from mpkc.ir import builder
from mpkc.ir.builder import Weight

EPSILON = 1e-5


class GraphDialect:
    input = staticmethod(builder.array_input)
    position = staticmethod(builder.position)
    constant = staticmethod(builder.constant)
    apply = staticmethod(builder.elementwise)
    reduce = staticmethod(builder.reduce)
    reshape = staticmethod(builder.reshape)
    slice = staticmethod(builder.slice_last)
    concat = staticmethod(builder.concat)
    repeat = staticmethod(builder.repeat)
    linear = staticmethod(layers.linear)
    gelu = staticmethod(activations.gelu)

    def parameter(self, name, *shape):
        return builder.parameter(Weight(name, shape))

    def embed(self, name, rows, size, index="token"):
        return builder.gather(Weight(f"{name}.weight", (rows, size)), getattr(builder, index)())

    def layer_norm(self, x, name):
        centred = x - builder.mean(x)
        scale, bias = (self.parameter(f"{name}.{part}", x.shape[-1]) for part in ("weight", "bias"))
        return centred * builder.elementwise("rsqrt", builder.mean(centred * centred) + EPSILON) * scale + bias

    def rms_norm(self, x, name):
        return layers.rms_norm(x, name, EPSILON)

    def softmax(self, x):
        weights = builder.elementwise("exp", x - builder.reduce("max", x))
        return weights / builder.reduce("sum", weights)

    def attention(self, queries, keys, values):
        return builder.attention(queries, builder.cache_write(keys, values), queries.shape[-1] ** -0.5)


class TorchDialect:
    """Inputs and weights that only dead code reads are not in the graph, and so are zero here."""

    def __init__(self, tensors, dtype):
        self._dtype = dtype
        self._tensors = {name: torch.tensor(tensor).to(dtype) for name, tensor in tensors.items()}
        self._caches, self._positions, self._iteration = defaultdict(list), itertools.count(), None

    def step(self, program, **inputs):
        self._inputs, self._attentions = inputs | {"position": next(self._positions)}, itertools.count()
        return {name: output.float().numpy().ravel() for name, output in program(self).items()}

    def input(self, name, size):
        return self.constant(self._inputs.get(name, [0] * size))

    def position(self):
        return self.constant([self._inputs["position"]])

    def constant(self, values):
        return torch.tensor(values, dtype=self._dtype)

    def apply(self, function, x):
        return getattr(torch, function)(x)

    def reduce(self, function, x):
        return {"sum": torch.sum, "max": torch.amax}[function](x, dim=-1, keepdim=True)

    def reshape(self, x, *shape):
        return x.reshape(shape)

    def slice(self, x, start, stop):
        return x[..., start:stop]

    def concat(self, first, second):
        return torch.cat([first, second], dim=-1)

    def repeat(self, iterations, x, body):
        for self._iteration in range(iterations):
            x = body(x)
        return x

    def linear(self, x, name, outputs, *, bias=False):
        weight = self.parameter(f"{name}.weight", outputs, len(x))
        return functional.linear(x, weight, self.parameter(f"{name}.bias", outputs) if bias else None)

    def gelu(self, x):
        return functional.gelu(x)

    def parameter(self, name, *shape):
        return self._tensors.get(name.format(self._iteration), torch.zeros(shape, dtype=self._dtype))

    def embed(self, name, rows, size, index="token"):
        return self.parameter(f"{name}.weight")[self._inputs[index]]

    def layer_norm(self, x, name):
        scale, bias = self.parameter(f"{name}.weight"), self.parameter(f"{name}.bias")
        return functional.layer_norm(x, x.shape[-1:], scale, bias, EPSILON)

    def rms_norm(self, x, name):
        return functional.rms_norm(x, x.shape[-1:], self.parameter(f"{name}.weight"), EPSILON)

    def softmax(self, x):
        return x.softmax(dim=-1)

    def attention(self, queries, keys, values):
        cache = self._caches[next(self._attentions)]
        cache.append(torch.stack([keys, values]))
        all_keys, all_values = torch.stack(cache, dim=2)
        return functional.scaled_dot_product_attention(queries[:, None], all_keys, all_values, enable_gqa=True)[:, 0]
