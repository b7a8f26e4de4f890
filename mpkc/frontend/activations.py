"""Activation functions, under the names that `hidden_act` gives them."""

import math
from collections.abc import Callable

from mpkc.frontend.config import ConfigReader
from mpkc.ir.builder import Value, elementwise
from runtime_loader.artifact.settings import Lookup

Activation = Callable[[Value], Value]


def silu(x: Value) -> Value:
    return x * elementwise("sigmoid", x)


def gelu(x: Value) -> Value:
    return x * 0.5 * (elementwise("erf", x * math.sqrt(0.5)) + 1)


def gelu_tanh(x: Value) -> Value:
    return x * 0.5 * (elementwise("tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)


def relu(x: Value) -> Value:
    return elementwise("relu", x)


def relu_squared(x: Value) -> Value:
    rectified = relu(x)
    return rectified * rectified


ACTIVATIONS: dict[str, Activation] = {
    "silu": silu,
    "gelu": gelu,
    "gelu_pytorch_tanh": gelu_tanh,
    "relu": relu,
    "relu2": relu_squared,
}
SYNONYMS = {"swish": "silu", "gelu_new": "gelu_pytorch_tanh"}


def read_activation(config: ConfigReader, name: str, default: str) -> Activation:
    return ACTIVATIONS[config.choice(Lookup(paths=(name,), default=default, synonyms=SYNONYMS), ACTIVATIONS)]
