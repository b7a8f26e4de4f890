"""Layers of nothing but attention, as an op graph and again in PyTorch."""

from dataclasses import dataclass
from functools import partial

import torch
from safetensors.torch import load_file

from mpkc.frontend import layers
from mpkc.frontend.kv_cache import with_cache_dtype
from mpkc.ir import builder
from mpkc.ir.builder import Weight, Window
from mpkc.oracle.comparison import Reference, position_errors
from mpkc.oracle.kv_cache import round_to_fp8
from tests.support.devices import ALL_ENTRY_POINTS, EARLY_SPLIT
from tests.support.programs import build_graph, write_weights

VOCABULARY, HIDDEN, EPSILON = 101, 32, 1e-6


@dataclass(frozen=True)
class Layer:
    heads: int
    cache_heads: int
    size: int
    window: int = 0
    sinks: bool = False
    latent: int = 0
    shares: int | None = None
    """The layer whose cache it reads."""
    by_head: int = 0
    """Unless 0, each head's result meets a matrix of its own, with this many outputs."""
    magnitude: float = 1.0
    """Keys are this much larger than usual, and values this much smaller."""

    @property
    def scale(self):
        return 2 * self.size**-0.5 / self.magnitude

    def graph(self, x):
        def project(name, heads):
            return builder.reshape(layers.linear(normed, f"{{}}.{name}", heads * self.size), heads, self.size)

        normed = layers.normalized(x, EPSILON)
        if self.shares is not None:
            cache = builder.shared_cache(self.shares, self.cache_heads, self.size)
        elif self.latent:
            cache = builder.latent_cache_write(project("k", 1), self.latent)
        else:
            keys, values = project("k", self.cache_heads), project("v", self.cache_heads)
            cache = builder.cache_write(keys * self.magnitude, values * (1 / self.magnitude))
        sinks = builder.parameter(Weight("{}.sinks", (self.heads,))) if self.sinks else None
        attended = builder.attention(project("q", self.heads), cache, self.scale, Window(self.window), sinks=sinks)
        if self.by_head:
            shape = self.heads * self.by_head, attended.shape[1]
            attended = builder.matmul_by_head(attended, Weight("{}.by_head.weight", shape))
        return x + layers.linear(builder.flatten(attended), "{}.o", HIDDEN) * self.magnitude

    def torch(self, x, tensor, caches, rounded):
        def project(name):
            return (normed @ tensor(f"{name}.weight").T).unflatten(1, (-1, self.size)).transpose(0, 1)

        normed = torch.nn.functional.rms_norm(x, (HIDDEN,), eps=EPSILON)
        if self.shares is not None:
            keys, values = caches[self.shares]
        else:
            keys = rounded(project("k") * self.magnitude)
            values = keys[..., : self.latent] if self.latent else rounded(project("v") / self.magnitude)
        caches.append((keys, values))
        keys, values = (each.repeat_interleave(self.heads // self.cache_heads, 0) for each in (keys, values))
        ages = torch.arange(len(x))[:, None] - torch.arange(len(x))
        scores = (project("q") @ keys.mT * self.scale).masked_fill(
            (ages < 0) | (ages >= (self.window or len(x))), -torch.inf
        )
        if self.sinks:
            scores = torch.cat([scores, tensor("sinks")[:, None, None].expand(-1, len(x), 1)], dim=-1)
        attended = scores.softmax(dim=-1)[..., : len(x)] @ values
        if self.by_head:
            attended = attended @ tensor("by_head.weight").unflatten(0, (self.heads, -1)).mT
        return x + attended.transpose(0, 1).flatten(1) @ tensor("o.weight").T * self.magnitude


@dataclass(frozen=True)
class AttentionToy:
    layers: tuple[Layer, ...]
    cache_dtype: str = "bf16"

    def graph(self):
        embeddings, bodies = Weight("embeddings", (VOCABULARY, HIDDEN)), {x: x.graph for x in self.layers}
        hidden = builder.stack(builder.gather(embeddings, builder.token()), [bodies[x] for x in self.layers])
        return with_cache_dtype(builder.decoder(builder.matmul(hidden, embeddings)), self.cache_dtype)

    def build(self, device, folder, **target_changes):
        write_weights(folder, graph := self.graph())
        return build_graph(device, folder, graph, **{"sms": 2} | ALL_ENTRY_POINTS | EARLY_SPLIT | target_changes)

    def reference(self, folder, tokens, device, origins, routes, is_rounded):
        """It stands in for `run_reference`."""
        exact, rough = (self._logits(folder, tokens, dtype, is_rounded) for dtype in (torch.float32, torch.bfloat16))
        return Reference(exact, position_errors(rough, exact))

    def _logits(self, folder, tokens, dtype, is_rounded):
        tensors = {name: tensor.to(dtype) for name, tensor in load_file(folder / "model.safetensors").items()}
        x, caches = tensors["embeddings"][tokens], []
        for number, layer in enumerate(self.layers):
            tensor = partial(lambda number, name: tensors[f"{number}.{name}"], number)
            x = layer.torch(x, tensor, caches, round_to_fp8 if is_rounded else lambda x: x)
        return (x @ tensors["embeddings"].T).float().numpy()
