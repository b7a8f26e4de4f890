"""Where the values of a weight come from: a checkpoint's tensors, or a seed."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import TYPE_CHECKING, Literal, TypeVar

import numpy as np

from runtime_loader.checkpoint import TensorInfo
from runtime_loader.checkpoint.drafter import DRAFTER_PREFIX
from runtime_loader.weights.codes import Codes, quantize
from runtime_loader.weights.containers import CONTAINERS, FLOATS, INTEGERS, Container, Expected, Scheme, Tensors

if TYPE_CHECKING:
    from runtime_loader.weights.dlpack import GpuArray

_RANDOM_AT_ONCE = 1 << 16
_Array = TypeVar("_Array", np.ndarray, "GpuArray")


class Adapted(ABC):
    """A checkpoint with an adapter. It changes each weight as that is read, and leaves the stored tensors alone."""

    @abstractmethod
    def adapted(self, origin: "Origin", stored: np.ndarray) -> np.ndarray: ...


@dataclass(frozen=True)
class View:
    """The rows of a tensor from `first_row` on. A tensor may join several weights, and may have its axes swapped."""

    tensor: str
    shape: tuple[int, ...]
    """The shape of the whole tensor, with the outputs first even if it is transposed."""
    first_row: int = 0
    transposed: bool = False
    experts: int = 0
    """Unless 0, the tensor has one more axis in front, with this many matrices."""
    row_step: int = 1
    """More than 1 if the weights that it joins take turns."""

    @property
    def stored_shape(self) -> tuple[int, ...]:
        shape = self.shape[::-1] if self.transposed else self.shape
        return (self.experts, *shape) if self.experts else shape

    def rows(self, count: int) -> range:
        return range(self.first_row, self.first_row + count * self.row_step, self.row_step)

    @property
    def module(self) -> str:
        return self.tensor.removesuffix(".weight")


@dataclass(frozen=True)
class Recipe:
    """A matrix that is computed from others as it is loaded. A join puts their columns side by side."""

    operation: Literal["sum", "product", "join", "scale", "head_rows", "transposed_head_rows"]
    parts: tuple["Origin", ...]
    factor: float = 1.0
    heads: int = 1
    rows: tuple[int, int] = (0, 0)
    """The last two operations cut a matrix into `heads` blocks, and stack this range of each, or its transpose."""

    def combine(self, first: np.ndarray, *others: np.ndarray) -> np.ndarray:
        if self.operation in ("head_rows", "transposed_head_rows"):
            blocks = (block[slice(*self.rows)] for block in np.split(first, self.heads))
            return np.vstack([block if self.operation == "head_rows" else block.T for block in blocks])
        if self.operation == "scale":
            return np.asarray(first * np.float32(self.factor))
        if self.operation == "join":
            return np.hstack([first, *others])
        return np.asarray(first + others[0] if self.operation == "sum" else first @ others[0])


@dataclass(frozen=True)
class Origin:
    """Where one weight is. In its names, `{}` stands for a loop's iteration, and `{e}` for the expert."""

    name: str
    shape: tuple[int, ...]
    views: tuple[View, ...]
    """The places where it may be. The first that the checkpoint has is taken, unless only a later one fits."""
    random_mean: float
    scheme: Scheme | None = None
    expert: int = 0
    recipe: Recipe | None = None
    """If there is a recipe, the views are ignored."""
    is_integer: bool = False
    """Whether it is stored as integers, which FP32 holds exactly."""
    first_layer: int = 0
    """What `{}` is in the first iteration."""

    def at(self, iteration: int, expert: int = 0) -> "Origin":
        iteration += self.first_layer

        def filled(name: str) -> str:
            return name.replace("{}", str(iteration)).replace("{e}", str(expert))

        views = tuple(replace(view, tensor=filled(view.tensor)) for view in self.views)
        recipe = self.recipe and replace(self.recipe, parts=tuple(part.at(iteration) for part in self.recipe.parts))
        return replace(self, name=filled(self.name), views=views, expert=expert, recipe=recipe, first_layer=0)

    def renamed(self, rename: Callable[[str], str]) -> "Origin":
        views = tuple(replace(view, tensor=rename(view.tensor)) for view in self.views)
        recipe = self.recipe and replace(self.recipe, parts=tuple(part.renamed(rename) for part in self.recipe.parts))
        return replace(self, name=rename(self.name), views=views, recipe=recipe)

    @property
    def is_drafters(self) -> bool:
        return self.sources[0].name.startswith(DRAFTER_PREFIX)

    @property
    def sources(self) -> list["Origin"]:
        """Itself, or the stored weights that its recipe starts from."""
        return [source for part in self.recipe.parts for source in part.sources] if self.recipe else [self]

    @property
    def stored_scheme(self) -> Scheme | None:
        """The scheme if the checkpoint itself is quantized, and None if it holds floats."""
        return self.scheme if self.scheme and self.scheme.container != "floats" else None

    def view_in(self, infos: Mapping[str, TensorInfo]) -> View:
        def is_there(view: View) -> bool:
            return self._container(view, infos).is_there if self.stored_scheme else view.tensor in infos

        def misfits(view: View) -> bool:
            return view.tensor in infos and tuple(infos[view.tensor].shape) != view.stored_shape

        return min(filter(is_there, self.views), key=misfits, default=self.views[0])

    def _container(self, view: View, infos: Mapping[str, TensorInfo]) -> Container:
        scheme = self.stored_scheme
        assert scheme is not None
        return CONTAINERS[scheme.container](view.module, view.shape, scheme, infos, view.experts)

    def tensors(self, infos: Mapping[str, TensorInfo]) -> dict[str, Expected]:
        """The tensors that it reads from a checkpoint with these headers."""
        if self.recipe:
            return {name: each for part in self.recipe.parts for name, each in part.tensors(infos).items()}
        view = self.view_in(infos)
        if self.stored_scheme:
            return self._container(view, infos).tensors()
        return {view.tensor: Expected(view.stored_shape, INTEGERS if self.is_integer else FLOATS)}

    def read_floats(self, checkpoint: Tensors) -> np.ndarray:
        """The result shares the checkpoint's memory, unless a recipe computes it or an adapter changes it."""
        if self.recipe:
            return self.recipe.combine(*(part.values(checkpoint).astype(np.float32) for part in self.recipe.parts))
        view = self.view_in(checkpoint.tensor_infos())
        own = self.part_of(checkpoint.tensor(view.tensor), view)
        own = checkpoint.adapted(self, own) if isinstance(checkpoint, Adapted) else own
        return own.astype(np.float32) if self.is_integer else own

    def read_matrix(self, checkpoint: Tensors) -> np.ndarray:
        """The floats, with all axes but the last as rows."""
        return self.read_floats(checkpoint).reshape(-1, self.shape[-1])

    def part_of(self, tensor: _Array, view: View) -> _Array:
        """This weight's elements of the view's tensor, in the same memory."""
        own = tensor[self.expert] if view.experts else tensor
        return (own.T if view.transposed else own)[view.first_row :: view.row_step][: self.shape[0]]

    def read_codes(self, checkpoint: Tensors) -> tuple[Codes, range]:
        """The codes of the whole tensor, or of its expert, and which of those rows are this weight's."""
        view = self.view_in(infos := checkpoint.tensor_infos())
        return self._container(view, infos).read(checkpoint, self.expert), view.rows(self.shape[0])

    def values(self, checkpoint: Tensors | None) -> np.ndarray:
        """The weight, quantized as the kernel has it. With no checkpoint, it is random."""
        if checkpoint and self.stored_scheme:
            codes, rows = self.read_codes(checkpoint)
            return codes.as_the_kernel_decodes(rows)
        floats = self.read_floats(checkpoint) if checkpoint else random_tensor(self.name, self.shape, self.random_mean)
        if self.scheme is None:
            return floats
        return quantize(floats, self.scheme.format, self.scheme.group_at_load).as_the_kernel_decodes(range(len(floats)))


def seed_of(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode(errors="replace")).digest()[:7], "little")


def random_tensor(name: str, shape: tuple[int, ...], mean: float) -> np.ndarray:
    """Seeded weights, the same on the GPU and in the emulator.

    Element n is the sum of four bytes of SplitMix64 at the tensor's seed plus n: nearly normal, with a standard
    deviation of 0.018. What would be 0 is spread around it, so that tiny numbers are as rare as in trained weights.
    The arithmetic is exact up to the rounding to BF16, so every device gets the same bits.
    """
    import ml_dtypes  # It is slow to import, and loading onto a GPU needs only the seeds.

    values, seed = np.empty(prod(shape), ml_dtypes.bfloat16), seed_of(name)
    for start in range(0, values.size, _RANDOM_AT_ONCE):
        block = values[start : start + _RANDOM_AT_ONCE]
        mixed = np.arange(seed + start, seed + start + block.size, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        mixed = (mixed ^ mixed >> 30) * np.uint64(0xBF58476D1CE4E5B9)
        mixed = (mixed ^ mixed >> 27) * np.uint64(0x94D049BB133111EB)
        total = sum((mixed >> shift & 255).astype(np.float32) for shift in (32, 40, 48, 56))
        near_zero = ((mixed & 0xFFFF).astype(np.float32) - np.float32(32767.5)) / np.float32(65536)
        block[:] = np.float32(mean) + np.where(total == 510, near_zero, total - np.float32(510)) / np.float32(8192)
    return values.reshape(shape)
