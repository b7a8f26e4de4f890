"""`manifest.json`: all that the loader knows about an artifact. docs/artifact.md describes it."""

from collections.abc import Iterator
from itertools import product
from typing import Literal

from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveInt

from runtime_loader.artifact.settings import Setting
from runtime_loader.checkpoint import Source
from runtime_loader.weights.layout import Encoding, Shards
from runtime_loader.weights.origins import Origin

FORMAT = "mpkc"
FORMAT_VERSION = 2

MANIFEST_FILE = "manifest.json"
CUBIN_FILE = "kernel.cubin"
PROGRAM_FILE = "program.json"
GRAPH_FILE = "given.json"
BUNDLE_FOLDER = "weights"
DRAFTER_BUNDLE_FOLDER = "weights/drafter"
IR_FILES = {"graph": "ir/graph.txt", "tasks": "ir/tasks.txt", "schedule": "ir/schedule.txt", "source": "ir/kernel.cu"}

MAX_MANIFEST_DEPTH = 600
"""Weights that are computed from others nest. This is past the deepest that pydantic writes."""
MAX_BATCH = 256
"""The most sequences that a kernel can be built for."""

EntryKind = Literal["single", "batch", "prefill"]
StateKind = Literal["paged", "windowed", "recurrent"]
DType = Literal["float32", "bfloat16", "float16"]
CacheEncoding = Literal["bfloat16", "float8_e4m3"]
CACHE_DTYPES: dict[str, CacheEncoding] = {"bf16": "bfloat16", "fp8": "float8_e4m3"}
"""By the names that `--kv-cache-dtype` has for them."""


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class StoredFile(_Record):
    sha256: str
    bytes: NonNegativeInt


class Requirements(_Record):
    """What each GPU must offer."""

    target: str
    device_name: str
    """Not required of the GPU. It decides among several kernels that fit."""
    architecture: str
    compute_capability: tuple[int, int]
    sms: PositiveInt
    gpus: PositiveInt
    driver_cuda: tuple[int, int]
    """The oldest CUDA version that the driver may support."""


class Routes(_Record):
    """Where a step leaves the experts that it chose, as FP32 numbers in the arena. Offsets and strides are in words."""

    offset: NonNegativeInt
    iterations: PositiveInt
    layers: tuple[NonNegativeInt, ...] = ()
    """The iterations that choose any, unless all do."""
    iteration_stride: PositiveInt
    row_stride: PositiveInt
    choices: PositiveInt
    segment: NonNegativeInt = 0


class EntryPoint(_Record):
    name: str
    kind: EntryKind
    rows: PositiveInt
    spans: PositiveInt
    """The most spans in a step, and the most output rows."""
    threads: PositiveInt
    shared_bytes: PositiveInt
    registers: PositiveInt
    stack_bytes: NonNegativeInt
    buffers: dict[str, NonNegativeInt]
    """The sizes in bytes of its own `arena` and `counters`. They start as zeros."""
    cleared: tuple[str, ...]
    """Those that must be zeros again at every launch."""
    stages: tuple[tuple[int, str], ...]
    """The segment and the name of each stage, for messages."""
    routes: tuple[Routes, ...] = ()


class PackStep(_Record):
    """Puts one weight into the `weights` buffer, or one for each iteration and expert."""

    origin: Origin
    layout: Literal["tiles", "vector"]
    encoding: Encoding
    offset: NonNegativeInt
    order_offset: NonNegativeInt
    """The offset of the column-order table that act-order weights use. All weights of one matmul share it."""
    first_row: NonNegativeInt
    tile_stride: NonNegativeInt
    layers: tuple[NonNegativeInt, ...]
    """The iterations that have a copy each, or only 0."""
    copy_stride: NonNegativeInt
    experts: PositiveInt
    expert_stride: NonNegativeInt
    shards: Shards | None
    """None if every rank holds all of it."""
    columns: NonNegativeInt = 0
    """Those of one rank's matrix, if it is compressed."""

    @property
    def copies(self) -> int:
        return len(self.layers)

    def placements(self) -> Iterator[tuple[Origin, int]]:
        """Each copy with its offset."""
        for (copy, layer), expert in product(enumerate(self.layers), range(self.experts)):
            yield self.origin.at(layer, expert), self.offset + copy * self.copy_stride + expert * self.expert_stride


class Array(_Record):
    """An input or an output of a function."""

    name: str
    role: Literal["input", "streamed", "output"]
    """A streamed input holds keys or values as [heads, length, size], and goes through the ring."""
    dtype: DType
    shape: tuple[PositiveInt | None, ...]
    """Of one row. None is a length that each call gives."""


class StatePart(_Record):
    """What one op of the graph keeps."""

    shape: tuple[PositiveInt, ...]
    """Of one position in one layer, or of a whole recurrent state in one layer."""
    encoding: DType | CacheEncoding
    layers: tuple[NonNegativeInt, ...]
    """The iterations of its loop that keep it in this state."""


class State(_Record):
    """What sequences keep between steps. Each state has a pool of equal units, which are pages or slots."""

    kind: StateKind
    window: NonNegativeInt = 0
    """A row of a windowed state reads only this many positions, its own among them."""
    unit_bytes: PositiveInt
    """The size on each rank of a page or a slot, over all parts and layers."""
    parts: tuple[StatePart, ...]
    of_drafter: bool = False
    """A drafter's state may hold fewer of a sequence's positions than the model's."""

    @property
    def pool(self) -> tuple[StateKind, int, bool]:
        """What tells a kernel's states apart."""
        return self.kind, self.window, self.of_drafter

    @property
    def is_fp8(self) -> bool:
        return any(part.encoding == "float8_e4m3" for part in self.parts)


class Drafting(_Record):
    """How a drafter takes part in a round. docs/speculation.md has the order of a round's steps."""

    kind: str
    """For people."""
    tokens: PositiveInt
    """The most drafts of one sequence in a round."""
    span_rows: NonNegativeInt = 0
    """If 0, one step on the anchor and a row for each draft gives them all. Otherwise each draft takes a step, with
    this many rows that end at the newest token."""
    lead: NonNegativeInt = 0
    """A row at position p drafts the token at p + lead."""
    follows: bool = False
    """Whether a round starts with a step that takes the model's hidden states into the drafter's state."""
    blank: NonNegativeInt = 0
    """The token of a row that stands for a draft to come."""
    vocab_size: NonNegativeInt = 0
    """The size of its logits."""
    max_positions: PositiveInt | None = None

    @property
    def shift(self) -> int:
        """A row at position p has the token at p + shift."""
        return max(0, self.lead - 1)

    def steps(self, drafts: int) -> int:
        """How many steps give that many drafts."""
        return drafts if self.span_rows else 1


class Drafter(Drafting):
    catch_up: EntryPoint | None = None
    """The prefill that brings its state up to a sequence's, unless it has no state."""
    weight_bytes_per_step: NonNegativeInt = 0
    weight_bytes_to_follow: NonNegativeInt = 0


class Part(_Record):
    """The layers that one of several hosts has."""

    start: NonNegativeInt
    stop: PositiveInt
    layers: PositiveInt
    """How many the model has."""
    residual_size: PositiveInt

    @property
    def is_first(self) -> bool:
        return self.start == 0

    @property
    def is_last(self) -> bool:
        return self.stop == self.layers


class Kernel(_Record):
    """What follows from the graph and the target alone. The sizes of buffers and pages are those on each rank."""

    folder: str = ""
    """What the names of its files begin with."""
    compiler: str
    nvrtc: str
    requires: Requirements
    capabilities: tuple[str, ...]
    entry_points: tuple[EntryPoint, ...]
    buffers: dict[str, NonNegativeInt]
    """The sizes in bytes of the buffers that all entry points share: `weights`."""
    pack_steps: tuple[PackStep, ...]
    page_tokens: PositiveInt
    states: tuple[State, ...]
    weight_bytes_per_step: NonNegativeInt
    """What a step has to read at the least, on all ranks together, without padding."""
    expert_bytes_per_step: NonNegativeInt = 0
    """The part of that which is one row's experts."""
    cache_bytes_per_token: dict[int, int]
    """The KV bytes that a step reads for each cached token, by window size; 0 means no window."""
    recurrent_bytes_per_sequence: NonNegativeInt = 0
    """The recurrent state that a step reads for each sequence, on all ranks together."""
    predicted_step_seconds: float
    arrays: tuple[Array, ...]
    """In the order of the kernel's parameters."""
    drafter: Drafter | None = None
    structs: str = ""
    """A digest of the structs that a launch passes to it. Those of format 1 are fixed, and it has none."""
    part: Part | None = None
    other_hosts: "tuple[Kernel, ...]" = ()
    """Those of hosts 1, 2 and so on, in the order of their layers. This one is host 0, and has the last layers."""

    @property
    def hosts(self) -> "tuple[Kernel, ...]":
        return (self, *self.other_hosts)

    @property
    def sequence_states(self) -> tuple[State, ...]:
        """A sequence has the same pages and slots on every host. Of each kind of state, this has the largest."""
        largest: dict[object, State] = {}
        for state in (state for host in self.hosts for state in host.states):
            largest[state.pool] = max(largest.get(state.pool, state), state, key=lambda each: each.unit_bytes)
        return tuple(largest.values())

    @property
    def all_entry_points(self) -> tuple[EntryPoint, ...]:
        """The drafter's too."""
        return (
            (*self.entry_points, self.drafter.catch_up) if self.drafter and self.drafter.catch_up else self.entry_points
        )

    @property
    def device_bytes(self) -> int:
        """All but the KV pool."""
        return sum(self.buffers.values()) + sum(sum(entry.buffers.values()) for entry in self.all_entry_points)

    @property
    def has_fp8_cache(self) -> bool:
        return any(state.is_fp8 for state in self.states)

    def rows(self, kind: EntryKind) -> int:
        return max((entry.rows for entry in self.entry_points if entry.kind == kind), default=0)

    def entry_point_for(self, rows: int) -> EntryPoint:
        """The smallest that holds a step."""
        return min((entry for entry in self.entry_points if entry.rows >= rows), key=lambda entry: entry.rows)

    def entry_point(self, kind: EntryKind) -> EntryPoint:
        return next(entry for entry in self.entry_points if entry.kind == kind)

    def origins(self, of_drafter: bool = False) -> list[Origin]:
        steps = (step for step in self.pack_steps if step.origin.is_drafters == of_drafter)
        return [origin for step in steps for origin, _ in step.placements()]

    def cache_bytes(self, tokens: float) -> float:
        """What a row has to read at the least, when it attends to that many tokens."""
        cached = sum(size * min(tokens, window or tokens) for window, size in self.cache_bytes_per_token.items())
        return cached + self.recurrent_bytes_per_sequence


class ModelInfo(_Record):
    name: str
    model_type: str
    vocab_size: PositiveInt
    max_seq_len: PositiveInt
    settings: tuple[Setting, ...]
    tied: dict[str, str]
    short_context: PositiveInt | None = None
    """A sequence that is longer than this has other keys at all its positions, so its cache is then computed again."""


class DrafterInfo(_Record):
    """Of a drafter that has a checkpoint of its own."""

    name: str
    settings: tuple[Setting, ...]
    tied: dict[str, str]
    source: Source | None


class Manifest(_Record):
    format: str = FORMAT
    format_version: int = FORMAT_VERSION
    key: str
    files: dict[str, StoredFile]
    kernel: Kernel
    other_kernels: tuple[Kernel, ...] = ()
    """The same model for other targets."""
    model: ModelInfo | None
    """None for a function."""
    source: Source | None
    """Where the weights were when it was built."""
    drafter: DrafterInfo | None = None

    @property
    def bundles_weights(self) -> bool:
        return any(name.startswith(f"{BUNDLE_FOLDER}/") for name in self.files)
