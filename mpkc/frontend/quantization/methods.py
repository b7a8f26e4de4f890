"""Reads `quantization_config`: the scheme of a quantized checkpoint, and which of its matrices have it."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from pydantic import JsonValue

from mpkc.frontend.config import ConfigReader
from runtime_loader.artifact.settings import Lookup, show
from runtime_loader.errors import MpkcError
from runtime_loader.weights.containers import Scheme
from runtime_loader.weights.formats import formats

SECTION = "quantization_config"

_FP8_LAYOUTS = ("float-quantized", "naive-quantized")
_SCALE_TYPES = tuple(prefix + name for prefix in ("", "torch.") for name in ("bfloat16", "float16", "float32"))

Selection = Callable[[str, bool], bool]
"""Says whether a module is quantized, given its name and whether it is in a layer."""


def read_quantization(config: ConfigReader) -> tuple[Scheme, Selection]:
    methods = {"awq": _awq, "compressed-tensors": _compressed_tensors, "fbgemm_fp8": _fp8, "fp8": _fp8, "gptq": _gptq}
    return methods[config.choice(_key("quant_method"), methods)](config)


def _awq(config: ConfigReader) -> tuple[Scheme, Selection]:
    config.expect_default(_key("bits", "w_bit", default=4), "4 bits")
    config.expect_default(_key("zero_point", default=True), "zero points")
    config.choice(_key("version", "format", default="gemm").model_copy(update={"synonyms": {"GEMM": "gemm"}}), ["gemm"])
    _refuse_if_set(config, "desc_act")
    if _key("backend").resolve(config.fields) == "llm-awq":
        config.expect_default(_key("backend"), "AutoAWQ's gemm layout")
    kept = _names(config, "modules_to_not_convert") or []
    scheme = Scheme("int4", "awq", _group(config, "int4", _key("group_size", "q_group_size", default=128)))
    return scheme, lambda module, in_layer: in_layer and not any(name in module for name in kept)


def _gptq(config: ConfigReader) -> tuple[Scheme, Selection]:
    config.expect_default(_key("bits", "w_bit", "wbits", default=4), "4 bits")
    config.expect_default(_key("pack_dtype", default="int32"), "codes in 32-bit words")
    for feature in ("is_marlin_format", "rotation", "adapter", "dynamic"):
        _refuse_if_set(config, feature)
    layout = config.choice(_key("checkpoint_format", "format", default="gptq"), ["gptq", "gptq_v2"])
    group = _group(config, "int4", _key("group_size", "q_group_size", default=128))
    reordered = config.flag(_key("desc_act", default=False)) and not config.flag(_key("static_groups", default=False))
    has_head, chosen = config.flag(_key("lm_head", default=False)), _names(config, "modules_in_block_to_quantize")
    scheme = Scheme("int4", "gptq" if layout == "gptq" else "gptq_v2", group, reordered=reordered and group > 0)
    return scheme, lambda module, in_layer: (not chosen or module.endswith(tuple(chosen))) if in_layer else has_head


def _fp8(config: ConfigReader) -> tuple[Scheme, Selection]:
    spellings = _key("fmt", default="e4m3").model_copy(update={"synonyms": {"float8_e4m3fn": "e4m3"}})
    config.expect_default(spellings, "E4M3 weights")
    config.expect_default(_key("scale_fmt", default="float"), "scales that are floats")
    _refuse_unless(config, "expert_dtype", (None, "fp8"), "FP8 experts")
    _refuse_if_set(config, "modules_to_convert")
    kept = _names(config, "modules_to_not_convert") or _names(config, "ignored_layers")

    def selects(module: str, in_layer: bool) -> bool:
        if kept is None:
            return in_layer
        return not any(module.endswith(name) or _matches(rf"(?:{name})(?:(?<=\.)|(?=\.|$))", module) for name in kept)

    return _blocks(config, "weight_block_size"), selects


def _compressed_tensors(config: ConfigReader) -> tuple[Scheme, Selection]:
    for feature in ("transform_config", "moe_sparsity_config"):
        _refuse_if_set(config, feature)
    config.expect_default(_key("sparsity_config.format", default="dense"), "weights that are not stored as sparse")
    groups = _key("config_groups").resolve(config.fields)
    if (
        not isinstance(groups, dict)
        or len(groups) != 1
        or "." in (group := f"{next(iter(groups))}")
        or not groups[group]
    ):
        raise MpkcError(f"config.json: {SECTION}.config_groups is {show(groups)}. Use a model with exactly one group.")
    layout = config.choice(_key("format"), [*_FP8_LAYOUTS, "pack-quantized"])
    weights = f"config_groups.{group}.weights"
    scheme = (_compressed_int4 if layout == "pack-quantized" else _compressed_fp8)(config, weights)
    layouts = (layout,) if layout == "pack-quantized" else _FP8_LAYOUTS
    _refuse_unless(config, f"config_groups.{group}.format", (None, *layouts), f"the format {layout} throughout")
    _refuse_unless(config, f"{weights}.actorder", (None, False, "weight", "static"), "groups that are in order")
    _refuse_unless(config, f"{weights}.scale_dtype", (None, *_SCALE_TYPES), "scales of 16 or 32 bits")
    for feature in ("sub_block_structure", "scale_block_structure"):
        _refuse_if_set(config, f"{weights}.{feature}")
    targets, ignored = _names(config, f"config_groups.{group}.targets") or [], _names(config, "ignore") or []

    def is_among(module: str, names: Sequence[str]) -> bool:
        patterns = (name.removeprefix("re:") for name in names if name.startswith("re:"))
        return module in names or "Linear" in names or any(_matches(pattern, module) for pattern in patterns)

    return scheme, lambda module, in_layer: is_among(module, targets) and not is_among(module, ignored)


def _compressed_int4(config: ConfigReader, weights: str) -> Scheme:
    config.choice(_key(f"{weights}.type", default="int"), ["int"])
    config.expect_default(_key(f"{weights}.num_bits", default=4), "4-bit integers or FP8")
    is_grouped = config.choice(_key(f"{weights}.strategy", default="group"), ["channel", "group"]) == "group"
    group = _group(config, "int4", _key(f"{weights}.group_size", default=-1)) if is_grouped else 0
    return Scheme(
        "int4", "compressed-tensors", group, symmetric=config.flag(_key(f"{weights}.symmetric", default=True))
    )


def _compressed_fp8(config: ConfigReader, weights: str) -> Scheme:
    config.choice(_key(f"{weights}.type", default="int"), ["float"])
    config.expect_default(_key(f"{weights}.num_bits", default=8), "4-bit integers or FP8")
    config.expect_default(_key(f"{weights}.symmetric", default=True), "FP8 that has no zero points")
    strategy = config.choice(_key(f"{weights}.strategy", default="group"), ["block", "channel", "group", "tensor"])
    if strategy == "block":
        return _blocks(config, f"{weights}.block_structure")
    group = _group(config, "fp8", _key(f"{weights}.group_size", default=-1)) if strategy == "group" else 0
    return Scheme("fp8", "fp8", group)


def _blocks(config: ConfigReader, name: str) -> Scheme:
    rows = config.size(_key(f"{name}.0", default=128))
    return Scheme("fp8", "fp8", _group(config, "fp8", _key(f"{name}.1", default=128)), block_rows=rows)


def _group(config: ConfigReader, format: str, lookup: Lookup) -> int:
    size, smallest = config.integer(lookup, minimum=-1), formats()[format].smallest_group
    if size != -1 and (size == 0 or size % smallest):
        raise MpkcError(
            f"config.json: {lookup.paths[0]} is {size}, which is not supported. "
            f"Use a model with groups of a multiple of {smallest}, or of whole rows (-1)."
        )
    return max(size, 0)


def _refuse_if_set(config: ConfigReader, name: str) -> None:
    if _key(name).resolve(config.fields):
        config.expect_default(_key(name), f"no {name}")


def _refuse_unless(config: ConfigReader, name: str, harmless: Sequence[object], supported: str) -> None:
    if _key(name).resolve(config.fields) not in harmless:
        config.expect_default(_key(name), supported)


def _names(config: ConfigReader, name: str) -> list[str] | None:
    """Lists of modules are not recorded: the types of a checkpoint's tensors show whether it agrees with them."""
    found: Any = config.fields[SECTION]
    for part in name.split("."):
        found = found.get(part)
    if found is None:
        return None
    if isinstance(found, list):
        names = [name for item in found for name in (item if isinstance(item, list) else [item])]
        if all(isinstance(name, str) for name in names):
            return names
    raise MpkcError(f"config.json: {SECTION}.{name} is {show(found)}. It must be a list of module names.")


def _matches(pattern: str, module: str) -> bool:
    try:
        return bool(re.match(pattern, module))
    except (re.error, RecursionError, OverflowError) as error:
        raise MpkcError(
            f"config.json: {SECTION} names modules by {show(pattern)}, which is no pattern: {error}."
        ) from None


def _key(*names: str, default: JsonValue = None) -> Lookup:
    return Lookup(paths=tuple(f"{SECTION}.{name}" for name in names), default=default, if_null=default)
