"""The search turns the three matmuls of a LoRA layer into one."""

import numpy as np

import mpkc

SIZE, RANK = 1024, 16
rng = np.random.default_rng(0)
w, a, b = (
    rng.normal(0, inputs**-0.5, (outputs, inputs)) for outputs, inputs in [(SIZE, SIZE), (RANK, SIZE), (SIZE, RANK)]
)

g = mpkc.Graph()
x = g.input("x", SIZE)
g.output("y", g.linear(x, g.weight("w", w)) + 0.5 * g.linear(g.linear(x, g.weight("a", a)), g.weight("b", b)))

best = g.superoptimize(seconds=30)
print(best.tuning)

row = rng.normal(0, 1, SIZE)
expected = w @ row + 0.5 * b @ a @ row
with best.compile() as layer:
    print(f"Relative error: {np.linalg.norm(layer(row) - expected) / np.linalg.norm(expected):.4f}")
