"""The recurrent ops in numpy: what they mean, and what their tasks do."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mpkc.evaluation.formulas import Evaluator
from mpkc.evaluation.graphs import Site, meaning
from mpkc.evaluation.numbers import Numbers
from mpkc.evaluation.tasks import Memory, Runner, SpanRows, reference
from mpkc.kernels.recurrent.matrix_state import PrepareChunks, Recurrence, ScanChunks, UpdateState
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
    size = stage.input.size
    evaluate = Evaluator(stage.input, channels.start // size, (channels.stop - channels.start) // size)

    def run(memory: Memory, rows: slice) -> None:
        weights = memory.vector(stage.weights).reshape(-1, stage.taps)[channels]
        for span in memory.spans:
            if (start := max(rows.start, span.rows.start)) >= (stop := min(rows.stop, span.rows.stop)):
                continue
            oldest = max(span.rows.start, start - tail)
            fed = evaluate(memory, slice(oldest, stop)).reshape(stop - oldest, -1)
            inputs = np.vstack([memory.load_state(stage.state, start)[:, channels], fed])[start - stop - tail :]
            memory.write(stage.output, start, channels.start, _convolved(memory.numbers, inputs, weights))
            for n, row in enumerate(range(start, stop), 1):
                memory.store_state(stage.state, row, np.s_[:, channels], inputs[n : n + tail])

    return run


def _convolved(numbers: Numbers, inputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """`inputs` is [position, channel], and the result has the positions that have an input for every tap."""
    taps = weights.reshape(len(weights), -1)
    return numbers.reduce("sum", numbers.apply("mul", sliding_window_view(inputs, taps.shape[1], axis=0), taps))[..., 0]


@meaning.register
def _recurrence(op: Recurrence, site: Site, queries: np.ndarray, keys: np.ndarray, *others: np.ndarray) -> np.ndarray:
    states, outputs = site.row.state(site.value, site.iteration, (*site.value.shape, keys.shape[1])), []
    for head, own in enumerate(zip(*(x.reshape(len(states), -1) for x in others), strict=True)):
        shared = (x[head * len(x) // len(states)] for x in (queries, keys))
        states[head], output = _step(site.row.numbers, op.delta_rule, states[head], *shared, *own)
        outputs.append(output)
    return np.stack(outputs)


@reference.register
def _update_state(stage: UpdateState, unit: int, count: int) -> Runner:
    head, values = stage.locate(unit)
    evaluators = (
        *(Evaluator(formula, stage.key_head_of(head), 1) for formula in (stage.queries, stage.keys)),
        Evaluator(stage.values, head * stage.value_size + values.start, len(values)),
        *(Evaluator(formula, head, 1) for formula in (stage.log_decays, stage.rates)),
    )

    def run(memory: Memory, rows: slice) -> None:
        inputs = [evaluate(memory, rows).reshape(rows.stop, -1) for evaluate in evaluators]
        for span in memory.spans_within(rows):
            _scan(memory, stage, span, head, values, inputs)

    return run


@reference.register
def _prepare_chunks(stage: PrepareChunks, task: int, count: int) -> Runner:
    """The chunked form is only another order of the same sums. So the records stand for the inputs, rounded."""
    evaluators = [Evaluator(x, 0, x.vectors) for x in (stage.values, stage.log_decays, stage.rates)]

    def inputs(memory: Memory, rows: slice) -> list[np.ndarray]:
        shared = [memory.read(ref, rows).reshape(rows.stop, stage.key_heads, -1) for ref in (stage.queries, stage.keys)]
        values, *scalars = (evaluate(memory, rows).reshape(rows.stop, stage.heads, -1) for evaluate in evaluators)
        return [*map(memory.numbers.to_bf16, [*shared, values]), *scalars]

    def run(memory: Memory, rows: slice) -> None:
        memory.once(stage.records, lambda: inputs(memory, rows))

    return run


@reference.register
def _scan_chunks(stage: ScanChunks, task: int, count: int) -> Runner:
    def run(memory: Memory, rows: slice) -> None:
        records: list[np.ndarray] = memory.once(stage.records, list)
        for number, head in stage.items(task, len(memory.prompts)):
            inputs = [x[:, head * x.shape[1] // stage.heads] for x in records]
            _scan(memory, stage, memory.prompts[number], head, range(stage.value_size), inputs)

    return run


def _scan(
    memory: Memory,
    stage: UpdateState | ScanChunks,
    span: SpanRows,
    head: int,
    values: range,
    inputs: Sequence[np.ndarray],
) -> None:
    """Takes some values of one head through a span. Each input has all the rows of the step."""
    within, outputs = np.s_[head, values.start : values.stop], []
    state = memory.load_state(stage.state, span.rows.start)[within]
    for row in span.rows:
        state, output = _step(memory.numbers, stage.delta_rule, state, *(x[row] for x in inputs))
        memory.store_state(stage.state, row, within, state)
        outputs.append(output)
    memory.write(stage.output, span.rows.start, head * stage.value_size + values.start, np.stack(outputs))


def _step(numbers: Numbers, delta_rule: bool, state: np.ndarray, *inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The state [value, key element] after one position, and the output. The inputs are those of `Recurrence`."""
    query, key, values, log_decay, rate = inputs
    state = numbers.apply("mul", state, numbers.apply("exp", log_decay))
    if delta_rule:
        values = numbers.apply("sub", values, numbers.scores(key[None], state)[0])
    state = numbers.apply("add", state, numbers.apply("mul", numbers.apply("mul", values, rate)[:, None], key))
    return state, numbers.scores(query[None], state)[0]
