"""The causal convolution in numpy: what its op means, and what its task does."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mpkc.evaluation.graphs import Site, meaning
from mpkc.evaluation.numbers import Numbers
from mpkc.evaluation.tasks import Memory, Runner, reference
from mpkc.kernels.recurrent.tasks import CausalConv, Convolve


@meaning.register
def _causal_conv(op: CausalConv, site: Site, x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    state = site.row.state(site.value, site.iteration, (weights.shape[-1] - 1, x.size))
    inputs = np.vstack([state, x])
    state[:] = inputs[1:]
    return _convolved(site.row.numbers, inputs, weights).ravel()


@reference.register
def _convolve(stage: Convolve, first: int, count: int) -> Runner:
    channels, tail = slice(*stage.channels_of(first, count)), stage.taps - 1

    def run(memory: Memory, rows: slice) -> None:
        weights = memory.vector(stage.weights).reshape(-1, stage.taps)[channels]
        for span in memory.spans:
            if (start := max(rows.start, span.rows.start)) >= (stop := min(rows.stop, span.rows.stop)):
                continue
            fed = memory.read(stage.input, slice(max(span.rows.start, start - tail), stop))
            inputs = np.vstack([memory.load_state(stage.state, start), fed])[start - stop - tail :, channels]
            memory.write(stage.output, start, channels.start, _convolved(memory.numbers, inputs, weights))
            for n, row in enumerate(range(start, stop), 1):
                memory.store_state(stage.state, row, np.s_[:, channels], inputs[n : n + tail])

    return run


def _convolved(numbers: Numbers, inputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """`inputs` is [position, channel], and the result has the positions that have an input for every tap."""
    taps = weights.reshape(len(weights), -1)
    return numbers.reduce("sum", numbers.apply("mul", sliding_window_view(inputs, taps.shape[1], axis=0), taps))[..., 0]
