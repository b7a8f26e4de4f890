"""Runs a decoder's op graph on a checkpoint's tensors, token by token."""

from collections import defaultdict
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors

from mpkc.evaluation.graphs import evaluate_graph
from mpkc.evaluation.numbers import FloatingPoint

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
    row, logits = _Row(tensors), []
    for position, token in enumerate(token_ids):
        row.scalar = {"token": token, "position": position, "length": len(token_ids)}.get
        with np.errstate(over="ignore"):  # A sigmoid's exponential may overflow.
            logits.append(evaluate_graph(graph, row)["next_token"])
    return np.stack(logits)


class _Row:
    """Computes in FP32, with matrices rounded to BF16 as the engine stores them."""

    numbers = FloatingPoint(rounds=False)

    def __init__(self, tensors):
        self._tensors = {
            name: (tensor.astype(ml_dtypes.bfloat16) if tensor.ndim > 1 else tensor).astype(np.float32)
            for name, tensor in tensors.items()
        }
        self._histories = defaultdict(list)
        self._states = {}

    def parameter(self, origin, shape):
        return self._read(origin).reshape(shape)

    def table_row(self, origin, index):
        return self._read(origin)[index]

    def linear(self, origin, outputs, x):
        return self._read(origin) @ x

    def history(self, value, iteration, entry):
        self._histories[value, iteration].append(entry)
        return np.stack(self._histories[value, iteration])

    def state(self, value, iteration, shape):
        return self._states.setdefault((value, iteration), np.zeros(shape, np.float32))

    def _read(self, origin):
        if origin.recipe:
            return origin.recipe.combine(*map(self._read, origin.recipe.parts))
        view = origin.view_in(self._tensors)
        return origin.part_of(self._tensors[view.tensor], view)
