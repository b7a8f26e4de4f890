"""The operations of the op graph. Every shape describes one row; a step applies the graph to each of its rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import gcd
from typing import TYPE_CHECKING, ClassVar, Literal

from mpkc.ir.cache_entry import CacheEntry
from mpkc.ir.state import PAGE_TOKENS, Declaration, Layers, StatePart, layers_type
from runtime_loader.artifact.manifest import CacheEncoding, DType, StateKind
from runtime_loader.weights.containers import Scheme
from runtime_loader.weights.layout import BF16, STRIP_COLUMNS, Encoding, Shards
from runtime_loader.weights.origins import Origin, Recipe, View

if TYPE_CHECKING:
    from mpkc.ir.graph import Graph, Value

Shape = tuple[int, ...]
StepScalar = Literal["token", "position", "length"]
Reduction = Literal["sum", "max"]
Routing = Literal["broadcast", "scatter"]

IDENTITIES = ("copy", "store")
"""They only guide fusion: a copy may get a place of its own, and a store always does."""
ARITY = {
    **dict.fromkeys([*IDENTITIES, "neg", "exp", "log", "rsqrt", "sin", "cos", "tanh", "erf", "floor"], 1),
    **dict.fromkeys(["sigmoid", "relu", "softplus"], 1),
    **dict.fromkeys(["add", "sub", "mul", "div", "max"], 2),
}

MAX_EXPERTS = 512
"""A warp holds all their scores in registers."""
MAX_CHOICES = MAX_GROUPS = 32
"""Top-k routing has a lane for each."""


@dataclass(frozen=True)
class Weight:
    """A checkpoint tensor. Inside a loop, `{}` in the name stands for the iteration."""

    name: str
    shape: Shape
    random_mean: float = 0.0
    """The centre of the values that `--weights random` gives it."""
    shards: Shards | None = None
    """If the ranks hold different parts of it. `shape` is then that of one rank's part."""
    views: tuple[View, ...] = ()
    """Where it is, unless it is the whole tensor of its name."""
    scheme: Scheme | None = None
    experts: int = 1
    """How many matrices of this shape there are to choose from. `{e}` in the names counts them."""
    recipe: Recipe | None = None
    is_integer: bool = False
    first_layer: int = 0
    """What `{}` is in the first iteration."""

    @property
    def origin(self) -> Origin:
        shape = list(self.shape)
        if self.shards:
            shape[self.shards.axis] = self.shards.extent
        views = self.views or (View(self.name, tuple(shape)),)
        origin = Origin(self.name, tuple(shape), views, self.random_mean, self.scheme, 0, self.recipe, self.is_integer)
        return replace(origin, first_layer=self.first_layer) if self.first_layer else origin

    def renamed(self, rename: Callable[[str], str]) -> "Weight":
        origin = self.origin.renamed(rename)
        return replace(self, name=origin.name, views=origin.views if self.views else (), recipe=origin.recipe)

    @property
    def encoding(self) -> Encoding:
        """A shard that starts within a group of the checkpoint gets smaller groups, with the scale repeated."""
        if self.scheme is None:
            return BF16
        spans = self.shards.spans if self.shards and self.shards.axis == 1 else ()
        edges = (edge for span in spans if span.start < span.stop for edge in (span.start, span.at))
        return Encoding(self.scheme.code, gcd(STRIP_COLUMNS, self.scheme.group, *edges), self.scheme.reordered)

    @property
    def per_iteration(self) -> bool:
        return "{}" in self.name


@dataclass(frozen=True, kw_only=True)
class StatefulOp:
    """An op that may keep state for each sequence between steps."""

    parts: tuple[StatePart, ...] = ()
    """Its declarations with their places, once a pass has chosen those."""

    def declare_state(self, value: "Value", graph: "Graph") -> list[Declaration]:
        return []


@dataclass(frozen=True)
class TaskOp(StatefulOp):
    """An op that a folder of `mpkc.kernels` defines, together with its stages. No pass knows it by name."""

    splits_first_axis: ClassVar[bool] = False
    """Whether a range of its first axis needs only the same range of each input, so that ranks can divide it."""

    def problem(self, value: "Value") -> str | None:
        """What is wrong with its operands."""
        return None


@dataclass(frozen=True)
class Input:
    """An array of the caller's."""

    name: str
    dtype: DType = "float32"
    grows: bool = False
    """Whether it is [heads, length, size] with a length that each call gives. Its shape then has 1 there."""


@dataclass(frozen=True)
class Step:
    """An integer that the launch supplies for each row. `length` counts its sequence's tokens, as far as known."""

    name: StepScalar


@dataclass(frozen=True)
class Constant:
    values: tuple[float, ...]


@dataclass(frozen=True)
class PerIteration:
    """A constant that has other values in each iteration of its loop."""

    rows: tuple[tuple[float, ...], ...]


@dataclass(frozen=True)
class IterationRow:
    """In iteration n of its loop: row n of a matrix that was computed before the loop."""


@dataclass(frozen=True)
class Parameter:
    """A weight used element by element, such as a bias.

    With a `Route` as its input, it is that of each chosen expert in turn. Only their matmul's epilogue can read it.
    """

    weight: Weight


@dataclass(frozen=True)
class Gather:
    """The row of `table` that its input, a `Step`, selects. It is read from whichever rank holds it."""

    table: Weight


@dataclass(frozen=True)
class Elementwise:
    """A function from `ARITY`. Inputs broadcast as in numpy."""

    function: str


@dataclass(frozen=True)
class Reduce:
    """Reduces the last axis to size 1."""

    function: Reduction


@dataclass(frozen=True)
class Reshape:
    pass


@dataclass(frozen=True)
class Transpose:
    """Axis n of the result is axis `axes[n]` of the input."""

    axes: tuple[int, ...]


@dataclass(frozen=True)
class Slice:
    """A range of the last axis, from `start`."""

    start: int


@dataclass(frozen=True)
class Concat:
    """Joins two inputs along the last axis."""


@dataclass(frozen=True)
class MatMul:
    """Multiplies a vector by `weights`, each [outputs, inputs], and joins the results.

    With `choices`, its second input is a `Route`, and each weight gives one result for each chosen expert. The vector
    is then for all of them, or has one part for each.

    With several `heads`, the vector and the rows of its one weight come in that many parts, and each meets its own.
    """

    weights: tuple[Weight, ...]
    choices: int = 0
    heads: int = 1

    @property
    def is_plain(self) -> bool:
        """Whether every row of its weights meets the whole vector."""
        return not self.choices and self.heads == 1

    def outputs_of(self, weight: Weight) -> int:
        return weight.shape[0] * max(1, self.choices)


@dataclass(frozen=True)
class Dot:
    """Multiplies each of the vectors [heads, inputs] by a matrix that is itself a value. Neighbours share a matrix.

    The matrices are [matrices, outputs, inputs], or [matrices, inputs, outputs] if `inputs_first`.
    """

    inputs_first: bool


@dataclass(frozen=True)
class Route:
    """Takes the experts with the largest scores. Gives their numbers, and then their weights.

    A weight is the softmax of the score over all experts, or its sigmoid. With `renormalize`, those of the chosen
    experts then add up to 1. Two more inputs may follow the scores, each for all experts or with an element for each:
    a bias that counts only for the choice, and a scale of the finished weight.
    """

    renormalize: bool
    sigmoid: bool = False
    """If so, it also comes before the bias."""
    groups: int = 1
    chosen_groups: int = 1
    """Neighbouring experts form groups, and only so many compete: those whose best two have the largest sum."""


@dataclass(frozen=True)
class CacheWrite(StatefulOp):
    """Stores keys and values, each [heads, size], at the row's position. The result stands for the whole cache."""

    latent: int = 0
    """Unless it is 0, the keys are its only input, and a value is this many of its key's first elements."""
    encoding: CacheEncoding = "bfloat16"
    name: str = ""
    """By which a `CacheFill` finds it."""

    def entry(self, value: "Value") -> CacheEntry:
        return CacheEntry(value.shape[-1], self.latent, self.encoding)

    def declare_state(self, value: "Value", graph: "Graph") -> list[Declaration]:
        """The layers in which its attention has a window keep only that many positions."""
        entry, attention = self.entry(value), graph.users[value][0].op
        assert isinstance(attention, Attention)
        shape, page_bytes, declarations = (entry.vectors, *value.shape), PAGE_TOKENS * value.shape[0] * entry.bytes, []
        for window in sorted({attention.window.size_at(layer) for layer in value.layers}):
            layers = tuple(layer for layer in value.layers if attention.window.size_at(layer) == window)
            kind: StateKind = "windowed" if window else "paged"
            declarations.append(Declaration(kind, shape, self.encoding, page_bytes, layers, window, self.name))
        return declarations


@dataclass(frozen=True)
class CacheFill(StatefulOp):
    """Stores keys and values in one layer of the named cache of another graph, whose attention has `query_heads`."""

    name: str
    layer: int
    layers: Layers
    """All that the cache has."""
    query_heads: int

    def declare_state(self, value: "Value", graph: "Graph") -> list[Declaration]:
        page_bytes = PAGE_TOKENS * value.shape[0] * CacheEntry(value.shape[1]).bytes
        return [Declaration("paged", (2, *value.shape), "bfloat16", page_bytes, self.layers, name=self.name)]


@dataclass(frozen=True)
class SharedCache:
    """The cache that an earlier iteration of its loop has written, with the entries of this step."""

    layer: int


@dataclass(frozen=True)
class CacheRead:
    """A cache that the caller keeps: two `Input`s [heads, length, size], with keys and values.

    Two more inputs, each [heads, size], may give the row's own key and value. They count as the last.
    """


@dataclass(frozen=True)
class Window:
    """A row sees only the last `size` positions, its own among them. With 0 it sees all."""

    size: int = 0
    exceptions: tuple[int, ...] = ()
    """The iterations in which it sees all."""

    @property
    def device_type(self) -> str:
        return f"::Window<{self.size}, {layers_type(self.exceptions)}>"

    def size_at(self, iteration: int) -> int:
        return 0 if iteration in self.exceptions else self.size

    def first_visible(self, position: int, iteration: int) -> int:
        return max(0, position + 1 - size) if (size := self.size_at(iteration)) else 0


@dataclass(frozen=True)
class Attention:
    """Causal attention of queries [heads, size] over a cache. Neighbouring queries share a cache head.

    A third input, a `Parameter`, may give each head a sink: one more score, which is not scaled and has no value.
    """

    scale: float
    window: Window = Window()
    cap: float = 0.0
    """Unless it is 0, a scaled score s becomes `cap * tanh(s / cap)`."""
    sees_span: bool = False
    """Whether a row also sees the later rows of its span. Such a graph has no prefill."""


@dataclass(frozen=True)
class Sample:
    """Chooses the next token from logits. A second input, a `Parameter`, may have an offset for each logit."""

    tokens: int = 0
    """With offsets, logit n is for the token n + offset, of this many."""


@dataclass(frozen=True)
class EndStep(TaskOp):
    """The output of a graph in the token loop that samples nothing. Its inputs matter for the state they leave."""


@dataclass(frozen=True)
class Exchange:
    """Joins what each rank sends of its vector, in the order of the ranks.

    A broadcast sends the whole vector to every rank. A scatter cuts it into equal parts, and sends part r to rank r.
    """

    routing: Routing


@dataclass(frozen=True)
class AddParts:
    """Adds up the equal parts of a vector, from the first to the last."""


@dataclass(frozen=True)
class Carried:
    """Inside a loop: its input in the first iteration, and afterwards the result of the iteration before."""


@dataclass(frozen=True)
class Final:
    """After a loop: the result of the last iteration. Its inputs are each body's `Carried` value and result."""


Op = (
    Input
    | Step
    | Constant
    | PerIteration
    | IterationRow
    | Parameter
    | Gather
    | Elementwise
    | Reduce
    | Reshape
    | Transpose
    | Slice
    | Concat
    | MatMul
    | Dot
    | Route
    | CacheWrite
    | CacheFill
    | SharedCache
    | CacheRead
    | Attention
    | Sample
    | Exchange
    | AddParts
    | Carried
    | Final
    | TaskOp
)


def weights_of(op: Op) -> tuple[Weight, ...]:
    match op:
        case MatMul(weights):
            return weights
        case Parameter(weight) | Gather(weight):
            return (weight,)
    return ()


def with_weights(op: Op, change: Callable[[Weight], Weight]) -> Op:
    match op:
        case MatMul(weights):
            return replace(op, weights=tuple(map(change, weights)))
        case Parameter(weight) | Gather(weight):
            return type(op)(change(weight))
    return op
