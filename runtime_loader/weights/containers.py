"""The tensors in which each tool stores a quantized matrix. docs/models.md lists them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from runtime_loader.checkpoint import Checkpoint, TensorInfo
from runtime_loader.errors import MpkcError
from runtime_loader.weights.codes import Codes, Packing
from runtime_loader.weights.layout import ceil_div
from runtime_loader.weights.quantized.scheme import Scheme

FLOATS = ("BF16", "F16", "F32")
_WORDS = ("I32",)

_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)
_BY_OUTPUTS = Packing(inputs_first=True, words_along="outputs")


@dataclass(frozen=True)
class Expected:
    shape: tuple[int, ...]
    types: tuple[str, ...] = FLOATS


def codes_name(module: str, scheme: Scheme) -> str:
    return f"{module}.{ {'fp8': 'weight', 'compressed-tensors': 'weight_packed'}.get(scheme.container, 'qweight') }"


def expected_tensors(
    module: str, shape: tuple[int, ...], scheme: Scheme, infos: Mapping[str, TensorInfo]
) -> dict[str, Expected]:
    (outputs, inputs), codes = shape, codes_name(module, scheme)
    groups, output_words, input_words = (
        ceil_div(inputs, scheme.group or inputs),
        ceil_div(outputs, 8),
        ceil_div(inputs, 8),
    )
    if scheme.container == "fp8":
        # A config does not always say whether a scale is for a block, a row or the whole tensor. Its shape does.
        scale, blocks = _fp8_scale_name(module, infos), (ceil_div(outputs, scheme.block_rows), groups)
        is_coarser = scale in infos and infos[scale].shape in ((), (1,), (1, 1), (outputs,), (outputs, 1))
        return {codes: Expected(shape, ("F8_E4M3",)), scale: Expected(infos[scale].shape if is_coarser else blocks)}
    if scheme.container == "compressed-tensors":
        zeros = {} if scheme.symmetric else {f"{module}.weight_zero_point": Expected((output_words, groups), _WORDS)}
        return {
            codes: Expected((outputs, input_words), _WORDS),
            f"{module}.weight_scale": Expected((outputs, groups)),
        } | zeros
    has_order = scheme.reordered or f"{module}.g_idx" in infos
    return {
        codes: Expected((inputs, output_words) if scheme.container == "awq" else (input_words, outputs), _WORDS),
        f"{module}.qzeros": Expected((groups, output_words), _WORDS),
        f"{module}.scales": Expected((groups, outputs)),
    } | ({f"{module}.g_idx": Expected((inputs,), _WORDS)} if has_order else {})


def read_codes(checkpoint: Checkpoint, module: str, shape: tuple[int, ...], scheme: Scheme) -> Codes:
    def tensor(name: str) -> np.ndarray:
        return checkpoint.tensor(f"{module}.{name}")

    (outputs, inputs), codes = shape, checkpoint.tensor(codes_name(module, scheme))
    groups = np.arange(inputs) // (scheme.group or inputs)
    rows, each_group = range(outputs), range(int(groups[-1]) + 1)
    match scheme.container:
        case "fp8":
            stored = checkpoint.tensor(_fp8_scale_name(module, checkpoint.tensor_infos()))
            scales = stored.reshape(len(stored) if stored.ndim else 1, -1)
            if 1 < len(scales) < outputs:
                scales = scales[np.arange(outputs) // scheme.block_rows]
            packing, zeros, scales = Packing(), None, np.broadcast_to(scales, (outputs, len(each_group)))
        case "compressed-tensors":
            packing, scales, zeros = Packing(words_along="inputs"), tensor("weight_scale"), None
            if not scheme.symmetric:
                zeros = Packing(words_along="outputs").unpack(tensor("weight_zero_point"), rows, each_group)
            zeros = np.full(scales.shape, 8, np.uint8) if zeros is None else zeros
        case "awq":
            packing = Packing(inputs_first=True, words_along="outputs", nibbles=_AWQ_NIBBLES)
            scales, zeros = tensor("scales").T, packing.unpack(tensor("qzeros"), rows, each_group)
        case _:
            # Version 1 took one from every zero point, on the whole word: a zero point of 0 borrowed from the next.
            words = tensor("qzeros").view(np.uint32) + np.uint32(0x11111111 if scheme.container == "gptq" else 0)
            packing = Packing(inputs_first=True, words_along="inputs")
            scales, zeros = tensor("scales").T, _BY_OUTPUTS.unpack(words, rows, each_group)
            if f"{module}.g_idx" in checkpoint.tensor_infos():
                groups = _checked_groups(tensor("g_idx").astype(np.intp), groups, module, scheme)
    return Codes(tensor=codes, packing=packing, scales=scales.astype(np.float32), zeros=zeros, groups=groups)


def _fp8_scale_name(module: str, infos: Mapping[str, TensorInfo]) -> str:
    """Both multiply, whatever the name says."""
    return f"{module}.weight_scale" if f"{module}.weight_scale" in infos else f"{module}.weight_scale_inv"


def _checked_groups(stored: np.ndarray, in_order: np.ndarray, module: str, scheme: Scheme) -> np.ndarray:
    if not np.array_equal(np.sort(stored), in_order):
        raise MpkcError(f"tensor '{module}.g_idx' does not make groups of {scheme.group}. Check its config.json.")
    if not scheme.reordered and not np.array_equal(stored, in_order):
        raise MpkcError(
            f"tensor '{module}.g_idx' is out of order, and the artifact was built for groups in order. "
            'Set "desc_act": true and "static_groups": false in config.json, and build.'
        )
    return stored
