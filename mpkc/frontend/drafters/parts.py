"""What drafters share: the parts that they take from their model, and the graph with which they follow it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, reduce

from mpkc.frontend.model import Model
from mpkc.frontend.names import EMBEDDINGS, OUTPUT_HEAD
from mpkc.ir import builder, ops
from mpkc.ir.builder import Graph, Value, Weight
from mpkc.ir.graph import Drafter, make_value
from mpkc.kernels.drafting.hidden import TAPS, recall
from runtime_loader.artifact.settings import Setting
from runtime_loader.checkpoint.drafter import DRAFTER_PREFIX
from runtime_loader.errors import MpkcError

CACHE, HIDDEN = "drafter's cache", "drafter's hidden state"


@dataclass(frozen=True)
class Lowered:
    drafter: Drafter
    """Its `tokens` are the default."""
    most_tokens: int | None = None
    """What it was trained for, if it can give no more."""
    settings: tuple[Setting, ...] = ()
    tied: dict[str, str] = field(default_factory=dict)
    vocab_size: int = 0
    """Unless it is 0, the drafter has a vocabulary of its own, of this size."""


class Target:
    """A model as its drafter sees it."""

    def __init__(self, model: Model) -> None:
        loops = [value for value in model.graph.values if isinstance(value.op, ops.Final)]
        if len(loops) != 1 or not (loop := loops[0].inputs[0].loop):
            raise MpkcError("It reads the hidden states of a model whose layers are one loop, and this one's are not.")
        self._graph, self._final, self.vocab_size = model.graph, loops[0], model.vocab_size
        self.layers, self.hidden = loop.iterations, loops[0].size

    @cached_property
    def shared_weights(self) -> dict[str, Weight]:
        """By the names that a drafter gives them."""
        tables = (
            x.op.table
            for x in self._graph.values
            if isinstance(x.op, ops.Gather) and x.inputs[0].op == ops.Step("token")
        )
        embeddings = next((table for table in tables if table.shape[1] == self.hidden), None)
        if embeddings is None:
            raise MpkcError(f"It needs the model's embeddings, and this model has none of the size {self.hidden}.")
        return {EMBEDDINGS: embeddings, OUTPUT_HEAD: ops.weights_of(self._head.op)[0]}

    def require(self, name: str, own: int, models: int) -> None:
        if own != models:
            raise MpkcError(
                f"config.json: {name} is {own}, and the model has {models}. Use a drafter made for this model."
            )

    def tapped(self, layers: Sequence[int]) -> Value:
        """The inputs of these layers, one after the other. Their number stands for the output of the last norm."""
        taps = tuple(sorted(set(layers)))
        joined = recall(TAPS, self.hidden, taps)
        if tuple(layers) == taps and self.layers not in taps:
            return joined

        def tap(layer: int) -> Value:
            own = builder.slice_last(joined, (start := taps.index(layer) * self.hidden), start + self.hidden)
            return own if layer < self.layers else _rebuilt(self._head.inputs[0], {self._final: own}, 0)

        return reduce(builder.concat, map(tap, layers))

    @property
    def _head(self) -> Value:
        return next(value for value in reversed(self._graph.values) if isinstance(value.op, ops.MatMul))


def as_drafters(graph: Graph, rename: Callable[[str], str], shared: Mapping[str, Weight]) -> Graph:
    """Gives its own weights their names in the drafter's checkpoint, and replaces those that the model has."""
    return graph.with_weights(lambda x: shared.get(x.name) or x.renamed(lambda name: DRAFTER_PREFIX + rename(name)))


def with_cache(graph: Graph, sees_span: bool = False) -> Graph:
    """Names the cache of its one body, for `following`."""

    def rule(original: Value, value: Value) -> Value:
        if isinstance(value.op, ops.CacheWrite):
            return replace(value, op=replace(value.op, name=CACHE))
        return (
            replace(value, op=replace(value.op, sees_span=sees_span)) if isinstance(value.op, ops.Attention) else value
        )

    return graph.rewrite(rule)


def following(draft: Graph, replacements: Mapping[Value, Value]) -> Graph:
    """The graph that only fills the cache of `draft`, with some of the values that lead there replaced.

    Every layer starts from the loop's input, so this suits one layer, or keys and values that depend on no other.
    """
    (attention,) = (value for value in draft.values if isinstance(value.op, ops.Attention))
    queries, cache_write = attention.inputs

    def fill(layer: int) -> Value:
        op = ops.CacheFill(CACHE, layer, cache_write.layers, queries.shape[0])
        entry = _rebuilt(cache_write, replacements, layer)
        return make_value(op, entry.inputs, entry.shape)

    return ending([fill(layer) for layer in cache_write.layers])


def ending(values: Sequence[Value], op: ops.EndStep | None = None) -> Graph:
    return Graph({"end": make_value(op or ops.EndStep(), values, (1,))})


def _rebuilt(result: Value, replacements: Mapping[Value, Value], layer: int) -> Value:
    """Outside any loop, with the weights of one layer."""

    def of_layer(weight: Weight) -> Weight:
        return weight.renamed(lambda name: name.replace("{}", str(layer)))

    @cache
    def rebuild(value: Value) -> Value:
        if value in replacements:
            return replacements[value]
        inputs, op = tuple(map(rebuild, value.inputs)), value.op
        if isinstance(op, ops.Carried):
            return inputs[0].inputs[0]  # That is before the copy with which a loop starts.
        return Value(ops.with_weights(op, of_layer), inputs, value.shape, None)

    return rebuild(result)
