"""Where in a checkpoint the values of a weight are."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from runtime_loader.checkpoint import Checkpoint, TensorInfo
from runtime_loader.weights.codes import Codes
from runtime_loader.weights.containers import Expected, codes_name, expected_tensors, read_codes
from runtime_loader.weights.quantized.rounding import quantize
from runtime_loader.weights.quantized.scheme import Scheme
from runtime_loader.weights.random import random_tensor


@dataclass(frozen=True)
class View:
    """The rows of a tensor from `first_row` on. A tensor may join several weights, and may have its axes swapped."""

    tensor: str
    shape: tuple[int, ...]
    """Of the whole tensor, with the outputs first even if it is transposed."""
    first_row: int = 0
    transposed: bool = False
    experts: int = 0
    """Unless 0, the tensor has one more axis in front, with this many matrices."""

    @property
    def module(self) -> str:
        return self.tensor.removesuffix(".weight")


@dataclass(frozen=True)
class Recipe:
    """A matrix that is computed from others as it is loaded. A join puts their columns side by side."""

    operation: Literal["sum", "product", "join", "scale"]
    parts: tuple["Origin", ...]
    factor: float = 1.0

    def combine(self, first: np.ndarray, *others: np.ndarray) -> np.ndarray:
        if self.operation == "scale":
            return np.asarray(first * np.float32(self.factor))
        if self.operation == "join":
            return np.hstack([first, *others])
        return np.asarray(first + others[0] if self.operation == "sum" else first @ others[0])


@dataclass(frozen=True)
class Origin:
    """In a loop, `{}` in the names stands for the iteration, and `{e}` for the expert."""

    name: str
    shape: tuple[int, ...]
    views: tuple[View, ...]
    """Alternatives: the first that the checkpoint has is taken."""
    random_mean: float
    scheme: Scheme | None = None
    expert: int = 0
    recipe: Recipe | None = None
    """With one, the views mean nothing."""

    def at(self, iteration: int, expert: int = 0) -> "Origin":
        def filled(name: str) -> str:
            return name.replace("{}", str(iteration)).replace("{e}", str(expert))

        views = tuple(replace(view, tensor=filled(view.tensor)) for view in self.views)
        recipe = self.recipe and replace(self.recipe, parts=tuple(part.at(iteration) for part in self.recipe.parts))
        return replace(self, name=filled(self.name), views=views, expert=expert, recipe=recipe)

    @property
    def stored_scheme(self) -> Scheme | None:
        """Only if the checkpoint itself is quantized."""
        return self.scheme if self.scheme and self.scheme.container != "floats" else None

    def view_in(self, infos: Mapping[str, object]) -> View:
        names = (
            codes_name(view.module, self.scheme) if self.scheme and self.stored_scheme else view.tensor
            for view in self.views
        )
        return next((view for view, name in zip(self.views, names, strict=True) if name in infos), self.views[0])

    def tensors(self, infos: Mapping[str, TensorInfo]) -> dict[str, Expected]:
        """What it reads of a checkpoint with these headers."""
        if self.recipe:
            return {name: each for part in self.recipe.parts for name, each in part.tensors(infos).items()}
        view = self.view_in(infos)
        if self.stored_scheme:
            return expected_tensors(view.module, view.shape, self.stored_scheme, infos)
        shape = view.shape[::-1] if view.transposed else view.shape
        return {view.tensor: Expected((view.experts, *shape) if view.experts else shape)}

    def read_floats(self, checkpoint: Checkpoint) -> np.ndarray:
        """Without a copy, unless it has a recipe."""
        if self.recipe:
            return self.recipe.combine(*(part.read_floats(checkpoint).astype(np.float32) for part in self.recipe.parts))
        view = self.view_in(checkpoint.tensor_infos())
        tensor = checkpoint.tensor(view.tensor)[self.expert if view.experts else ...]
        return (tensor.T if view.transposed else tensor)[view.first_row :][: self.shape[0]]

    def read_codes(self, checkpoint: Checkpoint) -> tuple[Codes, range]:
        """Those of the whole tensor, and which rows are this weight's."""
        assert self.stored_scheme is not None
        view = self.view_in(checkpoint.tensor_infos())
        rows = range(view.first_row, view.first_row + self.shape[0])
        return read_codes(checkpoint, view.module, view.shape, self.stored_scheme), rows

    def values(self, checkpoint: Checkpoint | None) -> np.ndarray:
        """With quantization applied as the kernel does. With no checkpoint, they are random."""
        if checkpoint and self.stored_scheme:
            codes, rows = self.read_codes(checkpoint)
            return codes.as_the_kernel_decodes(rows)
        floats = self.read_floats(checkpoint) if checkpoint else random_tensor(self.name, self.shape, self.random_mean)
        if self.scheme is None:
            return floats
        return quantize(floats, self.scheme.for_floats).as_the_kernel_decodes(range(len(floats)))
