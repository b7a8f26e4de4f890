"""Containers: the tensors in which each tool stores a quantized matrix. docs/models.md lists them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import gcd
from typing import Literal, Protocol

import numpy as np

from runtime_loader.checkpoint import TensorInfo
from runtime_loader.errors import MpkcError
from runtime_loader.weights.codes import Codes, Packing
from runtime_loader.weights.formats import Floats, FormatName, QuantizedFormat, ZeroPoints, quantized_formats
from runtime_loader.weights.layout import STRIP_COLUMNS, ceil_div

FLOATS, INTEGERS = ("BF16", "F16", "F32"), ("I64", "I32")
_WORDS, _BYTES, _E4M3 = ("I32",), ("U8",), ("F8_E4M3",)

ContainerName = Literal[
    "floats", "fp8", "awq", "gptq", "gptq_v2", "compressed-tensors", "mxfp4", "modelopt-nvfp4", "compressed-nvfp4"
]


class Tensors(Protocol):
    """What weights are read from: a checkpoint, or an update."""

    def tensor_infos(self) -> Mapping[str, TensorInfo]: ...

    def tensor(self, name: str) -> np.ndarray: ...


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

    def fewest_bytes(self, rows: int, columns: int) -> int:
        """What a matrix takes without padding: its codes, and each scale once, in 16 bits at the most."""
        scales = ceil_div(rows, self.block_rows) * ceil_div(columns, self.group or columns)
        return rows * columns * self.format.bits // 8 + scales * min(self.format.scale_bytes, 2)


@dataclass(frozen=True)
class Expected:
    """What a checkpoint's header must say of a tensor."""

    shape: tuple[int, ...]
    types: tuple[str, ...] = FLOATS


class Container(ABC):
    """One module's matrix in a checkpoint. Its tensors are called by their suffix, which follows the module's name.

    Unless `experts` is 0, each tensor has one more axis in front, with the matrices of that many experts.
    """

    codes_suffix: str
    packing: Packing

    def __init__(
        self, module: str, shape: tuple[int, ...], scheme: Scheme, infos: Mapping[str, TensorInfo], experts: int = 0
    ) -> None:
        self.module, (self.outputs, self.inputs), self.scheme, self._infos = module, shape, scheme, infos
        self.experts, self.group = experts, scheme.group or self.inputs
        self.groups = ceil_div(self.inputs, self.group)

    @classmethod
    def can_hold(cls, *, fused: bool, transposed: bool) -> bool:
        """Whether the tool can store what, unquantized, is a tensor with all experts, or with the inputs first."""
        return not fused

    @property
    def is_there(self) -> bool:
        return self._has(self.codes_suffix)

    def tensors(self) -> dict[str, Expected]:
        first = (self.experts,) if self.experts else ()
        return {self._name(suffix): Expected((*first, *x.shape), x.types) for suffix, x in self._expected().items()}

    def read(self, checkpoint: Tensors, expert: int = 0) -> Codes:
        """The codes stay in the checkpoint's memory, and so do scales that the packer takes as they are."""
        index = (expert, ...) if self.experts else ...
        stored = {suffix: checkpoint.tensor(self._name(suffix))[index] for suffix in self._expected()}
        format, (scales, zeros) = self.scheme.format, self._scales_and_zeros(stored)
        codes, scales = stored[self.codes_suffix], scales.astype(format.scale_type, copy=False)
        groups, global_scales = self._column_groups(stored), self._global_scales(stored)
        return Codes(format, codes.reshape(len(codes), -1), self.packing, scales, zeros, groups, global_scales)

    def _name(self, suffix: str) -> str:
        """Fused experts are a parameter, and not a module with a `weight`."""
        return self.module + suffix.removeprefix("weight") if self.experts else f"{self.module}.{suffix}"

    def _has(self, suffix: str) -> bool:
        return self._name(suffix) in self._infos

    def _shape_among(self, suffix: str, usual: tuple[int, ...], *others: tuple[int, ...]) -> tuple[int, ...]:
        """The shape that one matrix has in the tensor, if that is one of the `others`."""
        shape = tuple(self._infos[self._name(suffix)].shape[bool(self.experts) :]) if self._has(suffix) else usual
        return shape if shape in others else usual

    @abstractmethod
    def _expected(self) -> dict[str, Expected]:
        """Every tensor that `read` takes, by its suffix."""

    @abstractmethod
    def _scales_and_zeros(self, stored: Mapping[str, np.ndarray]) -> tuple[np.ndarray, ZeroPoints]:
        """Both have the shape [output, group]."""

    def _column_groups(self, stored: Mapping[str, np.ndarray]) -> np.ndarray:
        return np.arange(self.inputs) // self.group

    def _global_scales(self, stored: Mapping[str, np.ndarray]) -> Floats | None:
        return None

    def _unpack_zeros(self, words: np.ndarray) -> ZeroPoints:
        """Zero points are packed as the codes are, but always along the outputs."""
        return replace(self.packing, words_along="outputs").unpack(words, range(self.outputs), range(self.groups))


class _Fp8(Container):
    codes_suffix, packing = "weight", Packing()

    @classmethod
    def can_hold(cls, *, fused: bool, transposed: bool) -> bool:
        return not (fused and transposed)

    @property
    def _scales_suffix(self) -> str:
        """A `weight_scale_inv` multiplies too, whatever its name says."""
        return "weight_scale" if self._has("weight_scale") else "weight_scale_inv"

    def _expected(self) -> dict[str, Expected]:
        # A config does not always say whether a scale is for a block, a row or the whole tensor. Its shape does.
        blocks = ceil_div(self.outputs, self.scheme.block_rows)
        others = (), (1,), (1, 1), (self.outputs,), (self.outputs, 1), (blocks, 1, self.groups, 1)
        return {
            "weight": Expected((self.outputs, self.inputs), _E4M3),
            self._scales_suffix: Expected(self._shape_among(self._scales_suffix, (blocks, self.groups), *others)),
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
        order = {"g_idx": Expected((self.inputs,), _WORDS)} if self.scheme.reordered or self._has("g_idx") else {}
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


class _Mxfp4(Container):
    """Holds only fused experts, with the outputs first however the unquantized tensor has them."""

    codes_suffix, packing = "_blocks", Packing(words_along="inputs")

    @classmethod
    def can_hold(cls, *, fused: bool, transposed: bool) -> bool:
        return fused

    def _expected(self) -> dict[str, Expected]:
        return {
            "_blocks": Expected((self.outputs, self.groups, self.group // 2), _BYTES),
            "_scales": Expected((self.outputs, self.groups), _BYTES),
        }

    def _scales_and_zeros(self, stored: Mapping[str, np.ndarray]) -> tuple[np.ndarray, ZeroPoints]:
        return stored["_scales"].view(self.scheme.format.scale_type), None


class _ModelOptNvfp4(Container):
    codes_suffix, global_suffix, packing = "weight", "weight_scale_2", Packing(words_along="inputs")

    def _expected(self) -> dict[str, Expected]:
        return {
            self.codes_suffix: Expected((self.outputs, ceil_div(self.inputs, 2)), _BYTES),
            "weight_scale": Expected((self.outputs, self.groups), _E4M3),
            self.global_suffix: Expected(self._shape_among(self.global_suffix, (), (1,))),
        }

    def _scales_and_zeros(self, stored: Mapping[str, np.ndarray]) -> tuple[np.ndarray, ZeroPoints]:
        return stored["weight_scale"], None

    def _global_scales(self, stored: Mapping[str, np.ndarray]) -> Floats:
        return np.full((self.outputs, 1), stored[self.global_suffix], np.float32)


class _CompressedNvfp4(_ModelOptNvfp4):
    """Has ModelOpt's tensors under other names, and its global scale divides."""

    codes_suffix, global_suffix = "weight_packed", "weight_global_scale"

    def _global_scales(self, stored: Mapping[str, np.ndarray]) -> Floats:
        with np.errstate(divide="ignore"):
            return np.reciprocal(super()._global_scales(stored))


CONTAINERS: dict[ContainerName, type[Container]] = {
    "fp8": _Fp8,
    "awq": _Awq,
    "gptq": _Gptq,
    "gptq_v2": _GptqV2,
    "compressed-tensors": _CompressedTensors,
    "mxfp4": _Mxfp4,
    "modelopt-nvfp4": _ModelOptNvfp4,
    "compressed-nvfp4": _CompressedNvfp4,
}
