"""What the search makes of naive graphs of Llama-3.1-8B's sizes, and how long it takes. It needs no GPU.

python -m benchmarks.search
"""

import time
from collections.abc import Callable

from mpkc import Graph, Value
from mpkc.cost import predict_step_seconds
from mpkc.passes import lower_to_stages
from mpkc.passes.fusion import fuse
from mpkc.search import Space
from mpkc.targets.plan import Plan
from mpkc.targets.target import load_target

HIDDEN, INNER, HEADS, CACHE_HEADS, HEAD_SIZE, LENGTH = 4096, 14336, 32, 8, 128, 8192


def linear(g: Graph, x: Value, name: str, outputs: int) -> Value:
    return g.linear(x, g.weight(name, (outputs, x.shape[0])))


def normed_product(g: Graph, x: Value) -> Value:
    return linear(g, g.rms_norm(x, g.weight("norm", x.shape)), "w", HIDDEN)


def gated_mlp(g: Graph, x: Value) -> Value:
    return linear(g, g.apply("silu", linear(g, x, "gate", INNER)) * linear(g, x, "up", INNER), "down", HIDDEN)


def attention(g: Graph, x: Value) -> Value:
    keys, values = (g.input(name, (CACHE_HEADS, LENGTH, HEAD_SIZE), "bfloat16") for name in ("keys", "values"))
    scores = g.dot(g.reshape(x, HEADS, HEAD_SIZE), keys) * HEAD_SIZE**-0.5
    return g.reshape(g.dot(g.softmax(scores), values, inputs_first=True), -1)


def lora(g: Graph, x: Value) -> Value:
    return linear(g, x, "w", HIDDEN) + linear(g, linear(g, x, "a", 16), "b", HIDDEN) * 2


def decoder_layer(g: Graph, x: Value) -> Value:
    x += linear(g, attention(g, linear(g, g.rms_norm(x, g.weight("before", x.shape)), "q", HIDDEN)), "o", HIDDEN)
    return x + gated_mlp(g, g.rms_norm(x, g.weight("between", x.shape)))


def bottleneck(g: Graph, x: Value) -> Value:
    """A residual of low rank in front of a narrow head. No rule was written with it in mind."""
    return linear(g, x + linear(g, linear(g, x, "shrink", 512), "grow", HIDDEN), "head", 256)


PROGRAMS: list[Callable[[Graph, Value], Value]] = [
    normed_product,
    gated_mlp,
    attention,
    lora,
    decoder_layer,
    bottleneck,
]


def graph_of(program: Callable[[Graph, Value], Value], rows: int = 1) -> Graph:
    g = Graph(rows, target="h100")
    g.output("y", program(g, g.input("x", HIDDEN, "bfloat16")))
    return g


def main() -> None:
    h100 = load_target("h100")
    print("| Program | Stages | Predicted µs: as written | After a build | After the search | Search s |")
    print("|---" * 6 + "|")
    for program in PROGRAMS:
        graph, start = graph_of(program), time.perf_counter()
        function, tuning = graph._function(h100), graph.superoptimize(timed=False).tuning
        assert tuning
        # The search tests only a plan that changes something.
        assert Space(function, h100, LENGTH).objection(tuning.plan) is None
        seconds = time.perf_counter() - start
        forms = fuse(function, h100), *(lower_to_stages(function, h100.planned(x)) for x in (Plan(), tuning.plan))
        times = " | ".join(f"{1e6 * predict_step_seconds(form, h100):.1f}" for form in forms)
        print(f"| `{program.__name__}` | {len(forms[0].stages)} to {len(forms[-1].stages)} | {times} | {seconds:.1f} |")


if __name__ == "__main__":
    main()
