"""Containers: the tensors in which each tool stores a quantized matrix. docs/models.md lists them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import gcd
from typing import Literal

import numpy as np

from runtime_loader.checkpoint import Checkpoint, TensorInfo
from runtime_loader.errors import MpkcError
from runtime_loader.weights.codes import Codes, Packing
from runtime_loader.weights.formats import FormatName, QuantizedFormat, ZeroPoints, quantized_formats
from runtime_loader.weights.layout import STRIP_COLUMNS, ceil_div

FLOATS = ("BF16", "F16", "F32")
_WORDS = ("I32",)

ContainerName = Literal["floats", "fp8", "awq", "gptq", "gptq_v2", "compressed-tensors"]


@dataclass(frozen=True)
class Scheme:
    """How a matrix is quantized. One in the container `floats` is quantized as it is loaded."""

    code: FormatName
    container: ContainerName
    group: int = 128
    """How many inputs share a scale, or 0 for all."""
    block_rows: int = 1
    """How many outputs share a scale."""
    symmetric: bool = False
    """Whether the zero point is always 8, and not stored."""
    reordered: bool = False
    """Whether a group's inputs are scattered (act-order), as GPTQ's `g_idx` says."""

    @property
    def format(self) -> QuantizedFormat:
        return quantized_formats()[self.code]

    @property
    def group_at_load(self) -> int:
        """The group size when the loader itself quantizes, as it also must for random weights."""
        return gcd(self.group, STRIP_COLUMNS)


@dataclass(frozen=True)
class Expected:
    """What a checkpoint's header must say of a tensor."""

    shape: tuple[int, ...]
    types: tuple[str, ...] = FLOATS


class Container(ABC):
    """One module's matrix in a checkpoint. Its tensors are called by their suffix, which follows the module's name."""

    codes_suffix: str
    packing: Packing

    def __init__(self, module: str, shape: tuple[int, ...], scheme: Scheme, infos: Mapping[str, TensorInfo]) -> None:
        self.module, (self.outputs, self.inputs), self.scheme, self._infos = module, shape, scheme, infos
        self.group = scheme.group or self.inputs
        self.groups = ceil_div(self.inputs, self.group)

    def info(self, suffix: str) -> TensorInfo | None:
        return self._infos.get(f"{self.module}.{suffix}")

    def tensors(self) -> dict[str, Expected]:
        return {f"{self.module}.{suffix}": each for suffix, each in self._expected().items()}

    def read(self, checkpoint: Checkpoint) -> Codes:
        stored = {suffix: checkpoint.tensor(f"{self.module}.{suffix}") for suffix in self._expected()}
        scales, zeros = self._scales_and_zeros(stored)
        codes, groups = stored[self.codes_suffix], self._column_groups(stored)
        return Codes(self.scheme.format, codes, self.packing, scales.astype(np.float32), zeros, groups)

    @abstractmethod
    def _expected(self) -> dict[str, Expected]:
        """Every tensor that `read` takes, by its suffix."""

    @abstractmethod
    def _scales_and_zeros(self, stored: Mapping[str, np.ndarray]) -> tuple[np.ndarray, ZeroPoints]:
        """Both have the shape [output, group]."""

    def _column_groups(self, stored: Mapping[str, np.ndarray]) -> np.ndarray:
        return np.arange(self.inputs) // self.group

    def _unpack_zeros(self, words: np.ndarray) -> ZeroPoints:
        """Zero points are packed as the codes are, but always along the outputs."""
        return replace(self.packing, words_along="outputs").unpack(words, range(self.outputs), range(self.groups))


class _Fp8(Container):
    codes_suffix, packing = "weight", Packing()

    @property
    def _scales_suffix(self) -> str:
        """A `weight_scale_inv` multiplies too, whatever its name says."""
        return "weight_scale" if self.info("weight_scale") else "weight_scale_inv"

    def _expected(self) -> dict[str, Expected]:
        # A config does not always say whether a scale is for a block, a row or the whole tensor. Its shape does.
        info, shape = self.info(self._scales_suffix), (ceil_div(self.outputs, self.scheme.block_rows), self.groups)
        coarser = (), (1,), (1, 1), (self.outputs,), (self.outputs, 1)
        return {
            "weight": Expected((self.outputs, self.inputs), ("F8_E4M3",)),
            self._scales_suffix: Expected(info.shape if info and info.shape in coarser else shape),
        }

    def _scales_and_zeros(self, stored: Mapping[str, np.ndarray]) -> tuple[np.ndarray, ZeroPoints]:
        scales = stored[self._scales_suffix]
        scales = scales.reshape(len(scales) if scales.ndim else 1, -1)
        if 1 < len(scales) < self.outputs:
            scales = scales[np.arange(self.outputs) // self.scheme.block_rows]
        return np.broadcast_to(scales, (self.outputs, self.groups)), None


class _CompressedTensors(Container):
    codes_suffix, packing = "weight_packed", Packing(words_along="inputs")

    def _expected(self) -> dict[str, Expected]:
        zeros = {"weight_zero_point": Expected((ceil_div(self.outputs, 8), self.groups), _WORDS)}
        return {
            "weight_packed": Expected((self.outputs, ceil_div(self.inputs, 8)), _WORDS),
            "weight_scale": Expected((self.outputs, self.groups)),
        } | ({} if self.scheme.symmetric else zeros)

    def _scales_and_zeros(self, stored: Mapping[str, np.ndarray]) -> tuple[np.ndarray, ZeroPoints]:
        scales = stored["weight_scale"]
        if self.scheme.symmetric:
            return scales, np.full(scales.shape, 8, np.uint8)
        return scales, self._unpack_zeros(stored["weight_zero_point"])


class _Awq(Container):
    codes_suffix = "qweight"
    packing = Packing(inputs_first=True, words_along="outputs", nibbles=(0, 4, 1, 5, 2, 6, 3, 7))

    def _expected(self) -> dict[str, Expected]:
        return {
            "qweight": Expected((self.inputs, ceil_div(self.outputs, 8)), _WORDS),
            "qzeros": Expected((self.groups, ceil_div(self.outputs, 8)), _WORDS),
            "scales": Expected((self.groups, self.outputs)),
        }

    def _scales_and_zeros(self, stored: Mapping[str, np.ndarray]) -> tuple[np.ndarray, ZeroPoints]:
        return stored["scales"].T, self._unpack_zeros(stored["qzeros"])


class _GptqV2(_Awq):
    """Has AWQ's tensors with another packing, and may list each input's group."""

    packing = Packing(inputs_first=True, words_along="inputs")

    def _expected(self) -> dict[str, Expected]:
        order = {"g_idx": Expected((self.inputs,), _WORDS)} if self.scheme.reordered or self.info("g_idx") else {}
        return super()._expected() | {"qweight": Expected((ceil_div(self.inputs, 8), self.outputs), _WORDS)} | order

    def _column_groups(self, stored: Mapping[str, np.ndarray]) -> np.ndarray:
        in_order, name = super()._column_groups(stored), f"'{self.module}.g_idx'"
        groups = stored.get("g_idx", in_order).astype(np.intp)
        if not np.array_equal(np.sort(groups), in_order):
            raise MpkcError(f"tensor {name} does not make groups of {self.scheme.group}. Check its config.json.")
        if not self.scheme.reordered and not np.array_equal(groups, in_order):
            raise MpkcError(
                f"tensor {name} is out of order, and the artifact was built for groups in order. "
                'Set "desc_act": true and "static_groups": false in config.json, and build.'
            )
        return groups


class _Gptq(_GptqV2):
    def _unpack_zeros(self, words: np.ndarray) -> ZeroPoints:
        """Version 1 took one from every zero point, on the whole word: a zero point of 0 borrowed from the next."""
        return super()._unpack_zeros(words.view(np.uint32) + np.uint32(0x11111111))


CONTAINERS: dict[ContainerName, type[Container]] = {
    "fp8": _Fp8,
    "awq": _Awq,
    "gptq": _Gptq,
    "gptq_v2": _GptqV2,
    "compressed-tensors": _CompressedTensors,
}
