"""Checks that a checkpoint holds the tensors that a model reads."""

import logging
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from runtime_loader.checkpoint import Checkpoint, TensorInfo
from runtime_loader.checkpoint.drafter import DRAFTER_PREFIX
from runtime_loader.errors import MpkcError, about_the_drafter
from runtime_loader.weights.containers import FLOATS, INTEGERS, Expected
from runtime_loader.weights.origins import Origin

logger = logging.getLogger("mpkc")

OUTPUT_HEAD = "lm_head.weight"
NEEDLESS_TENSORS = ("rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias", ".weight_shape", ".input_scale", "t2d")
COMPARED_ROWS = 1024

_HARMLESS_PARTS = re.compile(
    r"weight|bias|weight_zero_point|"
    r"(?:\w+_proj_)?(?:input|output|act|activation|kv|[qkv])_\w*(?:scale|scale_ub|zero_point)"
)
"""The unread tensors of a quantized matrix that don't change its values.

They quantize activations, or are what tools store although the config rules it out, and transformers then ignores.
"""
_QUANTIZATION_FILES = {
    "quantize_config.json": "GPTQ",
    "quant_config.json": "AWQ",
    "quantization_config.json": "AutoRound or ExLlama",
}
_QUANTIZATION_KEYS = {"compression_config": "early compressed-tensors", "quantization": "MLX"}


def narrowed_to(checkpoint: Checkpoint, origins: Iterable[Origin], tied: Iterable[str] = ()) -> Checkpoint:
    """Only the shards in which a model's weights, or stored copies of its tied ones, may be."""
    views = (view for origin in origins for source in origin.sources for view in source.views)
    return checkpoint.narrowed({*tied, *(view.tensor for view in views)})


def drafters_part(checkpoint: Checkpoint, origins: Iterable[Origin], tied: Mapping[str, str]) -> Checkpoint:
    """Checks the checkpoint that has a drafter's weights, and narrows it to those."""
    own = [origin.renamed(lambda name: name.removeprefix(DRAFTER_PREFIX)) for origin in origins if origin.is_drafters]
    checkpoint = narrowed_to(checkpoint, own, tied)
    infos = checkpoint.tensor_infos()
    expected = {name: each for origin in own for name, each in origin.tensors(infos).items()}
    with about_the_drafter():
        check_tensors(expected, {name: infos[name] for name in expected if name in infos}, tied)
    return checkpoint


def without_stand_in(origin: Origin) -> Origin:
    """Some models' heads have a view of the embeddings, for a checkpoint that stores no head."""
    if origin.name != OUTPUT_HEAD:
        return origin
    return replace(origin, views=tuple(view for view in origin.views if view.tensor.endswith(OUTPUT_HEAD)))


def check_origins(origins: Iterable[Origin], infos: Mapping[str, TensorInfo], tied: Mapping[str, str]) -> None:
    check_tensors({name: each for origin in origins for name, each in origin.tensors(infos).items()}, infos, tied)


def check_tensors(expected: Mapping[str, Expected], infos: Mapping[str, TensorInfo], tied: Mapping[str, str]) -> None:
    """`tied` maps each name that a checkpoint may leave out to the tensor that stands in for it."""
    if missing := [name for name in expected if name not in infos]:
        raise MpkcError(f"the checkpoint has no tensor {first_of(missing)}. {_cure_for(missing, infos, tied)}")
    for name, each in expected.items():
        _check_tensor(name, each, infos[name])

    matrices = (name for name, each in expected.items() if len(each.shape) > 1 and name.endswith("weight"))
    if wider := {infos[name].dtype for name in matrices} & {"F16", "F32"}:
        logger.info("The checkpoint's %s matrices will be rounded to BF16.", " and ".join(sorted(wider)))
    unused = sorted(name for name in infos.keys() - expected - tied.keys() if not name.endswith(NEEDLESS_TENSORS))
    quantized = {name.rpartition(".")[0] for name, each in expected.items() if each.types not in (FLOATS, INTEGERS)}
    if unknown := [name for name in unused if _may_change_values(name, quantized)]:
        raise MpkcError(
            f"tensor {first_of(unknown)} is part of a quantized matrix, and mpkc cannot apply it. "
            "Use a checkpoint that was quantized without it, or an unquantized one."
        )
    if unused:
        logger.info("The model ignores the checkpoint's tensor %s.", first_of(unused))


def refuse_foreign_quantization(checkpoint: Checkpoint) -> None:
    """Refuses a quantization that is declared only where the frontend does not look."""
    config = checkpoint.config()
    if config.get("quantization_config") is not None:
        return
    places = [(f"{key} in config.json", tool) for key, tool in _QUANTIZATION_KEYS.items() if config.get(key)]
    places += [(name, tool) for name, tool in _QUANTIZATION_FILES.items() if checkpoint.read_json(name) is not None]
    if places:
        place, tool = places[0]
        raise MpkcError(
            f"The weights in {checkpoint.source} are quantized as {place} says, in the form of {tool}, which is not "
            "supported. Use an unquantized checkpoint, or one whose config.json has a quantization_config with the "
            "quant_method awq, compressed-tensors, fp8, gptq, modelopt or mxfp4."
        )


def check_ties(tied: Mapping[str, str], checkpoint: Checkpoint, origins: Iterable[Origin] = ()) -> None:
    """Refuses a stored copy of a tied tensor that differs from it: transformers would use that copy."""
    infos = checkpoint.tensor_infos()
    stored_as = {origin.name: origin.view_in(infos).tensor for origin in origins if origin.name in tied.values()}
    for alias, weight in tied.items():
        source = stored_as.get(weight, weight)
        if alias in infos and not are_equal(checkpoint.tensor(alias), checkpoint.tensor(source)):
            raise MpkcError(
                f"config.json ties {alias!r} to {source!r}, but the checkpoint holds different values for them. "
                'Set "tie_word_embeddings": false in config.json and build.'
            )


def _may_change_values(name: str, quantized_modules: set[str]) -> bool:
    module, _, part = name.rpartition(".")
    if module in quantized_modules:
        return not _HARMLESS_PARTS.fullmatch(part)
    return module.rpartition(".")[0] in quantized_modules  # Such as a low-rank correction, `q_proj.lora_A.weight`.


def are_equal(first: np.ndarray, second: np.ndarray) -> bool:
    blocks = (slice(start, start + COMPARED_ROWS) for start in range(0, len(second), COMPARED_ROWS))
    return first.shape == second.shape and all(
        np.array_equal(first[block].astype(np.float32), second[block].astype(np.float32)) for block in blocks
    )


def _check_tensor(name: str, expected: Expected, info: TensorInfo) -> None:
    if info.dtype not in expected.types:
        raise MpkcError(
            f"tensor {name!r} has type {info.dtype}, but the model needs {', '.join(expected.types)}. "
            "A quantized checkpoint must have a quantization_config that describes it."
        )
    if tuple(info.shape) != tuple(expected.shape):
        raise MpkcError(
            f"tensor {name!r} has shape {list(info.shape)}, but the model needs {list(expected.shape)}. "
            "Use weights and a config.json that belong together."
        )


def _cure_for(missing: list[str], infos: Mapping[str, TensorInfo], tied: Mapping[str, str]) -> str:
    if len(missing) == 1 and missing[0].endswith(OUTPUT_HEAD):
        return 'If the output head is the embedding table, set "tie_word_embeddings": true in config.json and build.'
    for alias, source in tied.items():
        if missing == [source] and alias in infos:
            return f"It is tied to {alias!r}, which is there: save that tensor under the missing name."
    return "Use a complete checkpoint of the causal language model that config.json describes."


def first_of(names: list[str]) -> str:
    return repr(names[0]) + (f" (and {len(names) - 1} more)" if len(names) > 1 else "")
