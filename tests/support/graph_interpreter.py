"""Evaluates an op graph in plain numpy, one row at a time: the meaning that every later level must keep."""

import math
from collections import defaultdict
from itertools import groupby
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors

from mpkc.ir import ops

FUNCTIONS = {
    "copy": np.copy,
    "neg": np.negative,
    "exp": np.exp,
    "log": np.log,
    "max": np.maximum,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf),
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "relu": lambda x: np.maximum(x, 0),
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
}
REDUCTIONS = {"sum": np.sum, "max": np.max}
STORED_TYPES = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32}


def read_tensors(folder):
    """By name: safetensors gives another order in every process, and seeded toys are drawn in this one."""
    return {
        name: np.frombuffer(tensor["data"], STORED_TYPES[tensor["dtype"]]).reshape(tensor["shape"])
        for file in sorted(Path(folder).glob("*.safetensors"))
        for name, tensor in sorted(safetensors.deserialize(file.read_bytes()))
    }


def run_decoder(graph, tensors, token_ids):
    """The logits after each token, as [tokens, vocabulary]."""
    interpreter = Interpreter(graph, tensors)
    (logits,) = graph.outputs["next_token"].inputs
    steps = (interpreter.step(token=token, position=n, length=len(token_ids)) for n, token in enumerate(token_ids))
    return np.stack([results[logits] for results in steps])


def run_function(graph, tensors, **inputs):
    results = Interpreter(graph, tensors).step(**inputs)
    return {name: results[value] for name, value in graph.outputs.items()}


class Interpreter:
    """Computes in FP32, with matrices rounded to BF16 as the engine stores them."""

    def __init__(self, graph, tensors):
        self.graph = graph
        self.tensors = {
            name: (tensor.astype(ml_dtypes.bfloat16) if tensor.ndim > 1 else tensor).astype(np.float32)
            for name, tensor in tensors.items()
        }
        self.caches = defaultdict(list)
        self.loop_results = dict(value.inputs for value in graph.values if isinstance(value.op, ops.Final))

    def step(self, **inputs):
        results = {}
        for loop, group in groupby(self.graph.values, key=lambda value: value.loop):
            values = list(group)
            for iteration in range(loop.iterations if loop else 1):
                for value in values:
                    self._compute(value, iteration, results, inputs)
        return results

    def _compute(self, value, iteration, results, inputs):
        # A value outside the loop may still read a weight of the iteration, so the loop computes it afresh.
        if value.loop and not isinstance(value.op, ops.Carried):
            for operand in value.inputs:
                self._refresh(operand, iteration, results, inputs)
        result = self._evaluate(value, iteration, results, inputs)
        if not isinstance(value.op, ops.CacheWrite):
            result = np.asarray(result, np.float32)
            assert result.shape == value.shape, f"{value.op} gives {result.shape}, not {value.shape}"
        results[value] = result

    def _refresh(self, value, iteration, results, inputs):
        """Recomputes a value outside any loop if it depends on the iteration, and says whether it does."""
        if value.loop or isinstance(value.op, ops.Final):
            return False
        stale = [self._refresh(operand, iteration, results, inputs) for operand in value.inputs]
        stale += [weight.per_iteration for weight in ops.weights_of(value.op)]
        if any(stale):
            self._compute(value, iteration, results, inputs)
        return any(stale)

    def _read(self, origin):
        view = origin.view_in(self.tensors)
        tensor = self.tensors[view.tensor].T if view.transposed else self.tensors[view.tensor]
        return tensor[view.first_row : view.first_row + origin.shape[0]]

    def _evaluate(self, value, iteration, results, inputs):
        operands = [results[operand] for operand in value.inputs]
        weights = [self._read(weight.origin.at(iteration)) for weight in ops.weights_of(value.op)]
        match value.op:
            case ops.Input(name) | ops.Step(name):
                return np.atleast_1d(inputs[name])
            case ops.Constant(values):
                return values
            case ops.PerIteration(rows):
                return rows[iteration]
            case ops.Parameter():
                return weights[0]
            case ops.Gather():
                return weights[0][int(operands[0].item())]
            case ops.Elementwise(function):
                return FUNCTIONS[function](*operands)
            case ops.Reduce(function):
                return REDUCTIONS[function](operands[0], axis=-1, keepdims=True)
            case ops.Reshape():
                return operands[0].reshape(value.shape)
            case ops.Slice(start):
                return operands[0][..., start : start + value.shape[-1]]
            case ops.Concat():
                return np.concatenate(operands, axis=-1)
            case ops.MatMul():
                return np.concatenate([weight @ operands[0] for weight in weights])
            case ops.CacheWrite():
                self.caches[value, iteration].append(operands)
                return np.array(self.caches[value, iteration])
            case ops.Attention(scale, window, cap):
                return _attend(operands[0], operands[1][-window.size_at(iteration) :], scale, cap)
            case ops.Sample():
                return [operands[0].argmax()]
            case ops.Carried():
                return results[self.loop_results[value]] if iteration else operands[0]
            case ops.Final():
                return operands[1]
        raise NotImplementedError(value.op)


def _attend(queries, cache, scale, cap):
    keys, values = np.repeat(cache, len(queries) // cache.shape[2], axis=2).swapaxes(0, 1)
    scores = np.einsum("hd,phd->hp", queries, keys) * scale
    scores = cap * np.tanh(scores / cap) if cap else scores
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    return np.einsum("hp,phd->hd", weights / weights.sum(axis=1, keepdims=True), values)
