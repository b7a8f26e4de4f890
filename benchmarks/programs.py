"""Attention and a feed-forward network of Llama-3.1-8B's sizes, as `mpkc.Graph`s and in PyTorch. It needs a GPU.

    python -m benchmarks.programs [--tune SECONDS]

Each side is one CUDA graph that runs several copies of the weights and the caches in turn, so that L2 holds none.
"""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import ceil
from statistics import median

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import mpkc
from mpkc.measure.hardware import read_bandwidth
from runtime_loader.cuda.driver import find_gpus
from runtime_loader.cuda.launcher import CudaLauncher

_ROTATED_BYTES = 1 << 30
_REPLAYS = 20
_FEWEST_CALLS = 16
"""In one CUDA graph, so that its own launch hardly counts."""

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Program:
    name: str
    cache_heads: int
    """0 without attention."""
    inner: int
    """0 without a feed-forward network."""
    heads: int = 32
    head_size: int = 128

    def tensors(self, rows: int, context: int, device: str) -> tuple[Tensors, Tensors]:
        """Random inputs and weights."""

        def noise(*shape: int, std: float = 1) -> torch.Tensor:
            return torch.randn(shape, dtype=torch.bfloat16, device=device) * std

        hidden, names = self.heads * self.head_size, ("keys", "values") if self.cache_heads else ()
        caches = {name: noise(rows, self.cache_heads, context, self.head_size) for name in names}
        shapes = {"gate_up": (2 * self.inner, hidden), "down": (hidden, self.inner)} if self.inner else {}
        return {"x": noise(rows, hidden)} | caches, {name: noise(*x, std=x[1] ** -0.5) for name, x in shapes.items()}

    def graph(self, rows: int, weights: Tensors) -> mpkc.Graph:
        g = mpkc.Graph(rows)
        x = g.input("x", self.heads * self.head_size, "bfloat16")
        if self.cache_heads:
            keys, values = (
                g.input(name, (self.cache_heads, None, self.head_size), "bfloat16") for name in ("keys", "values")
            )
            x = g.reshape(g.attention(g.reshape(x, self.heads, -1), keys, values), -1)
        if self.inner:
            halves = zip(("gate", "up"), weights["gate_up"].chunk(2), strict=True)
            gate, up = (g.linear(x, g.weight(name, half)) for name, half in halves)
            x = g.linear(g.apply("silu", gate) * up, g.weight("down", weights["down"]))
        g.output("y", x, "bfloat16")
        return g

    def in_pytorch(
        self, inputs: Tensors, weights: Tensors, gate: Callable[[torch.Tensor], torch.Tensor]
    ) -> torch.Tensor:
        x = inputs["x"]
        if self.cache_heads:
            queries = x.view(len(x), self.heads, 1, -1)
            with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
                x = functional.scaled_dot_product_attention(queries, inputs["keys"], inputs["values"], enable_gqa=True)
            x = x.flatten(1)
        return functional.linear(gate(functional.linear(x, weights["gate_up"])), weights["down"]) if self.inner else x


PROGRAMS = (
    Program("Multi-head attention", cache_heads=32, inner=0),
    Program("Grouped-query attention", cache_heads=8, inner=0),
    Program("Feed-forward network", cache_heads=0, inner=14336),
    Program("Attention + feed-forward", cache_heads=8, inner=14336),
)


def gated(both: torch.Tensor) -> torch.Tensor:
    gate, up = both.chunk(2, dim=-1)
    return functional.silu(gate) * up


def seconds_each(calls: Sequence[Callable[[], torch.Tensor]]) -> float:
    for call in calls:
        call()
    calls = [*calls] * ceil(_FEWEST_CALLS / len(calls))
    graph, times = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    for _ in range(_REPLAYS):
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        times.append(start.elapsed_time(stop) / 1e3)
    return float(median(times)) / len(calls)


def measure(program: Program, rows: int, context: int, tune_seconds: float) -> tuple[int, float, float, float]:
    """The bytes that it must read, the seconds of PyTorch and of mpkc, and how far their results differ."""
    copies = [program.tensors(rows, context, "cuda")]
    size = sum(tensor.nbytes for tensors in copies[0] for tensor in tensors.values())
    copies += [program.tensors(rows, context, "cuda") for _ in range(max(1, _ROTATED_BYTES // size - 1))]
    graph, fused = program.graph(rows, copies[0][1]), torch.compile(gated, dynamic=False)
    if tune_seconds:
        graph = graph.superoptimize(seconds=tune_seconds, context=context)
    # Only the first copy's results are compared, so the others need not have PyTorch's weights.
    functions = [graph.compile(device="cuda")]
    functions += [graph.compile(device="cuda", weights="random") for _ in copies[1:] if program.inner]
    ours = [partial(functions[n % len(functions)], **inputs) for n, (inputs, _) in enumerate(copies)]
    theirs = [partial(program.in_pytorch, inputs, weights, fused) for inputs, weights in copies]
    difference = float((ours[0]().float() - theirs[0]()).norm() / theirs[0]().float().norm())
    result = size, seconds_each(theirs), seconds_each(ours), difference
    for function in functions:
        function.close()
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tune", type=float, default=0, metavar="SECONDS", help="Superoptimize each row for so long.")
    tune_seconds = parser.parse_args().tune
    if not find_gpus():
        parser.error("there is no GPU here")
    # Every cubin has the kernel that measures the bandwidth.
    with PROGRAMS[0].graph(1, {}).compile(device="cuda") as function:
        assert isinstance(function.launcher, CudaLauncher)
        bandwidth = read_bandwidth(device := function.launcher.device)
    print(f"{device.name}, reading {bandwidth / 1e12:.3f} TB/s\n")
    print("| Program | Rows | Context | Floor µs | PyTorch µs | mpkc µs | Speed-up | Efficiency | Difference |")
    print("|---" * 9 + "|")
    for program in PROGRAMS:
        for rows, context in ((rows, n) for rows in (1, 8) for n in ((1024, 8192) if program.cache_heads else (1,))):
            size, theirs, ours, difference = measure(program, rows, context, tune_seconds)
            times = " | ".join(f"{1e6 * seconds:.1f}" for seconds in (size / bandwidth, theirs, ours))
            shape = f"{rows} | {context if program.cache_heads else ''}"
            ratios = f"{theirs / ours:.2f} | {size / bandwidth / ours:.1%} | {difference:.1e}"
            print(f"| {program.name} | {shape} | {times} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
