"""The baseline: a decode step on random weights, through torch.compile and replayed as one CUDA graph.

It is given every advantage that a user could find: merged products, coordinate-descent tuning, a cache exactly as long
as the mean context, the faster of two attentions, and no host work between tokens.

    python -m benchmarks.baseline qwen3-8b 96 8256
"""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

import torch
import torch._inductor.config
from torch import Tensor
from torch.nn.functional import linear, scaled_dot_product_attention, silu

from mpkc.targets.target import presets


def noise(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(0, 0.02)


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * weight


@dataclass
class Layer:
    attention_norm: Tensor
    qkv: Tensor
    head_norms: Tensor | None
    output: Tensor
    mlp_norm: Tensor
    gate_up: Tensor
    down: Tensor


def project(x: Tensor, layer: Layer) -> Tensor:
    return linear(rms_norm(x, layer.attention_norm), layer.qkv)


def attend(qkv: Tensor, layer: Layer, cache: Tensor, rotation: Tensor, position: Tensor, use_sdpa: bool) -> Tensor:
    _, kv_heads, _, size = cache.shape
    vectors = qkv.view(-1, size)
    rotated, value = vectors[:-kv_heads], vectors[-kv_heads:]
    if layer.head_norms is not None:
        rotated = rms_norm(rotated, layer.head_norms)
    rotated = rotated * rotation[0] + torch.cat([-rotated[:, size // 2 :], rotated[:, : size // 2]], -1) * rotation[1]
    cache[:, :, position] = torch.stack([rotated[-kv_heads:], value])[:, :, None]
    queries, keys, values = rotated[:-kv_heads].view(kv_heads, -1, size), cache[0], cache[1]
    if use_sdpa:
        heads = queries.reshape(1, -1, 1, size)
        return scaled_dot_product_attention(heads, keys[None], values[None], enable_gqa=True).reshape(1, -1)
    weights = ((queries[:, :, None].float() * keys[:, None]).sum(-1) * size**-0.5).softmax(-1)
    return (weights[..., None] * values[:, None]).sum(2).to(qkv.dtype).view(1, -1)


def finish(x: Tensor, attended: Tensor, layer: Layer) -> Tensor:
    x = x + linear(attended, layer.output)
    gate, up = linear(rms_norm(x, layer.mlp_norm), layer.gate_up).chunk(2, -1)
    return x + linear(silu(gate) * up, layer.down)


def choose(x: Tensor, norm: Tensor, head: Tensor) -> Tensor:
    return linear(rms_norm(x, norm), head).argmax(-1)


def replay_ms(step: Callable[[], None], replays: int = 20) -> float:
    step()
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    times = []
    for _ in range(5):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        for _ in range(replays):
            graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / replays)
    return float(median(times))


class Model:
    def __init__(self, preset: str) -> None:
        config = json.loads(presets()[preset].read_text())
        hidden, inner, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
        self.kv_heads, self.size = config["num_key_value_heads"], config.get("head_dim") or hidden // heads
        self.layers = [
            Layer(
                attention_norm=noise(hidden) + 1,
                qkv=noise((heads + 2 * self.kv_heads) * self.size, hidden),
                head_norms=noise(heads + self.kv_heads, self.size) + 1 if config["model_type"] == "qwen3" else None,
                output=noise(hidden, heads * self.size),
                mlp_norm=noise(hidden) + 1,
                gate_up=noise(2 * inner, hidden),
                down=noise(hidden, inner),
            )
            for _ in range(config["num_hidden_layers"])
        ]
        self.norm, self.head = noise(hidden) + 1, noise(config["vocab_size"], hidden)
        self.project, self.attend, self.finish, self.choose = (
            torch.compile(function, fullgraph=True, dynamic=False) for function in (project, attend, finish, choose)
        )

    def ms_per_token(self, context: int, use_sdpa: bool) -> float:
        caches = [noise(2, self.kv_heads, context, self.size) for _ in self.layers]
        rotation, position = noise(2, self.size), torch.tensor([context - 1], device="cuda")
        token = torch.tensor([0], device="cuda")

        def step() -> None:
            x = self.head[token]
            for layer, cache in zip(self.layers, caches, strict=True):
                x = self.finish(
                    x, self.attend(self.project(x, layer), layer, cache, rotation, position, use_sdpa), layer
                )
            token.copy_(self.choose(x, self.norm, self.head))

        return replay_ms(step)


def main(preset: str, *contexts: str) -> None:
    torch._inductor.config.coordinate_descent_tuning = True
    with torch.no_grad():
        model = Model(preset)
        times = {
            n: {"plain": model.ms_per_token(int(n), False), "sdpa": model.ms_per_token(int(n), True)} for n in contexts
        }
    print(json.dumps(times))


if __name__ == "__main__":
    main(*sys.argv[1:])
