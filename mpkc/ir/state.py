"""What sequences keep between steps: how an op declares it, and where it then lies."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from runtime_loader.artifact.manifest import CacheEncoding, DType, StateKind

PAGE_TOKENS = 64

Layers = tuple[int, ...]
"""Some iterations of a loop, in rising order."""


@dataclass(frozen=True)
class Declaration:
    """An op's need for state in some of its layers. Declarations of one kind and window share a pool."""

    kind: StateKind
    shape: tuple[int, ...]
    encoding: DType | CacheEncoding
    layer_bytes: int
    """The size of a page or a slot in one layer."""
    layers: Layers
    window: int = 0
    name: str = ""
    """Declarations with the same name are one state, also in different graphs of one cubin."""


@dataclass(frozen=True)
class StatePart:
    """A declaration with its place. A pool is laid out as [part][layer][page or slot]."""

    declared: Declaration
    state: int
    """The number of its state in the manifest."""
    offset: int
    """The bytes that a page or a slot takes in the parts before it."""
    shared_layer: int | None = None
    """Set for a reader in other layers, all of which use this layer's state."""
    of_drafter: bool = False

    def layer_at(self, iteration: int) -> int:
        return iteration if self.shared_layer is None else self.shared_layer

    @property
    def end(self) -> int:
        return self.offset + self.declared.layer_bytes * len(self.declared.layers)

    @property
    def device_type(self) -> str:
        offset, layers, size = self.offset, numbering_type(self.declared.layers), self.declared.layer_bytes
        if self.shared_layer is not None:
            offset, layers = offset + self.declared.layers.index(self.shared_layer) * size, "SomeLayers<0>"
        return f"StatePart<{self.state}, {offset}, {size}, {layers}>"

    def __str__(self) -> str:
        return f"state{self.state}+{self.offset}"


def part_at(parts: Iterable[StatePart], iteration: int) -> StatePart:
    return next(part for part in parts if part.layer_at(iteration) in part.declared.layers)


@dataclass(frozen=True)
class StateAccess:
    """A task's use of some heads, or other independent pieces, of one op's state."""

    parts: tuple[StatePart, ...]
    heads: range
    kind: Literal["write", "read_past", "read_all"]
    """The past is what earlier steps wrote. `read_all` also takes what this step writes."""
    by_producer: bool = False
    """Whether the producer warp does it, which runs ahead of the task."""


def layers_type(layers: Layers) -> str:
    """The C++ type that stands for them."""
    bits = sum(1 << layer for layer in layers)
    return f"SomeLayers<{', '.join(f'{bits >> start & 2**64 - 1:#x}' for start in range(0, bits.bit_length(), 64))}>"


def numbering_type(layers: Layers) -> str:
    """The C++ type that counts them off, for a reader that runs in no other layers."""
    return "EveryLayer" if layers == tuple(range(len(layers))) else layers_type(layers)
