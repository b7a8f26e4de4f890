"""Reads `quantization_config`: which matrices of a checkpoint are quantized, and in which scheme."""

import fnmatch
import re
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

from pydantic import JsonValue

from mpkc.frontend.config import ConfigReader
from runtime_loader.artifact.settings import Lookup, show
from runtime_loader.checkpoint.modelopt import DECLARED_IN, MODELOPT_FILE
from runtime_loader.errors import MpkcError
from runtime_loader.weights.containers import Scheme
from runtime_loader.weights.formats import formats

SECTION = "quantization_config"

_FP8_LAYOUTS = ("float-quantized", "naive-quantized")
_SCALE_TYPES = ("bfloat16", "float16", "float32")
_MODELOPT_FP8 = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO")
_MODELOPT_NVFP4 = ("NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8")
"""The algorithms of one format store their weights alike, and differ in how they quantize activations."""

Selection = Callable[[str, bool], Scheme | None]
"""Gives a module's scheme, or None if it is not quantized. It takes the module's name, and whether it is in a layer."""


def read_quantization(config: ConfigReader) -> Selection:
    methods = {
        "awq": _awq,
        "compressed-tensors": _compressed_tensors,
        "fbgemm_fp8": _fp8,
        "fp8": _fp8,
        "gptq": _gptq,
        "modelopt": _modelopt,
        "mxfp4": _mxfp4,
    }
    try:
        return methods[config.choice(_key("quant_method"), methods)](config)
    except MpkcError as error:
        if not isinstance(section := config.fields[SECTION], dict) or section.get(DECLARED_IN) != MODELOPT_FILE:
            raise
        raise MpkcError(error.message.replace(f"config.json: {SECTION}.", f"{MODELOPT_FILE}: ")) from None


def _only(scheme: Scheme, is_chosen: Callable[[str, bool], bool]) -> Selection:
    return lambda module, in_layer: scheme if is_chosen(module, in_layer) else None


def _awq(config: ConfigReader) -> Selection:
    config.expect_default(_key("bits", "w_bit", default=4), "4 bits")
    config.expect_default(_key("zero_point", default=True), "zero points")
    config.choice(_key("version", "format", default="gemm").model_copy(update={"synonyms": {"GEMM": "gemm"}}), ["gemm"])
    _refuse_if_set(config, "desc_act")
    if _key("backend").resolve(config.fields) == "llm-awq":
        config.expect_default(_key("backend"), "AutoAWQ's gemm layout")
    kept = _names(config, "modules_to_not_convert") or []
    scheme = Scheme("int4", "awq", _group(config, "int4", _key("group_size", "q_group_size", default=128)))
    return _only(scheme, lambda module, in_layer: in_layer and not any(name in module for name in kept))


def _gptq(config: ConfigReader) -> Selection:
    config.expect_default(_key("bits", "w_bit", "wbits", default=4), "4 bits")
    config.expect_default(_key("pack_dtype", default="int32"), "codes in 32-bit words")
    for feature in ("is_marlin_format", "rotation", "adapter", "dynamic"):
        _refuse_if_set(config, feature)
    layout = config.choice(_key("checkpoint_format", "format", default="gptq"), ["gptq", "gptq_v2"])
    group = _group(config, "int4", _key("group_size", "q_group_size", default=128))
    reordered = config.flag(_key("desc_act", default=False)) and not config.flag(_key("static_groups", default=False))
    has_head, chosen = config.flag(_key("lm_head", default=False)), _names(config, "modules_in_block_to_quantize")
    scheme = Scheme("int4", "gptq" if layout == "gptq" else "gptq_v2", group, reordered=reordered and group > 0)
    return _only(scheme, lambda module, in_layer: module.endswith(tuple(chosen or [""])) if in_layer else has_head)


def _fp8(config: ConfigReader) -> Selection:
    fmt = _key("fmt", default="e4m3").model_copy(update={"synonyms": {"float8_e4m3fn": "e4m3"}})
    config.expect_default(fmt, "E4M3 weights")
    config.expect_default(_key("scale_fmt", default="float"), "scales that are floats")
    _refuse_unless(config, "expert_dtype", (None, "fp8"), "FP8 experts")
    _refuse_if_set(config, "modules_to_convert")
    kept = _names(config, "modules_to_not_convert") or _names(config, "ignored_layers")
    scheme, is_kept = _blocks(config, "weight_block_size"), _as_transformers_matches(kept or [])
    return _only(scheme, lambda module, in_layer: in_layer if kept is None else not is_kept(module))


def _mxfp4(config: ConfigReader) -> Selection:
    """This method quantizes nothing but experts."""
    is_kept = _as_transformers_matches(_names(config, "modules_to_not_convert") or [])

    def is_chosen(module: str, in_layer: bool) -> bool:
        block, experts, _ = module.partition(".experts.")
        return bool(experts) and not is_kept(f"{block}.experts")

    return _only(Scheme("mxfp4", "mxfp4", 32), is_chosen)


def _as_transformers_matches(names: Sequence[str]) -> Callable[[str], bool]:
    """A name is the end of a module's, or a pattern for its first parts."""
    patterns, ends = [_compile(name, r"(?:(?<=\.)|(?=\.|$))") for name in names], tuple(names)
    return lambda module: module.endswith(ends) or any(pattern.match(module) for pattern in patterns)


def _modelopt(config: ConfigReader) -> Selection:
    """A name in its lists also stands for the modules inside that one. Exclusions have a shell's wildcards."""
    algorithm = config.choice(_key("quant_algo"), [*_MODELOPT_FP8, *_MODELOPT_NVFP4, "MIXED_PRECISION"])
    lists = [names for name in ("exclude_modules", "ignore") if (names := _names(config, name)) is not None]
    wildcards = [fnmatch.translate(name) for name in dict.fromkeys(chain(*lists) if lists else ["lm_head"])]
    excluded = re.compile(rf"(?:.*\.)?(?:{'|'.join(wildcards) or '(?!)'})")
    is_mixed = algorithm == "MIXED_PRECISION"
    listed, usual = (_mixed_schemes(config), None) if is_mixed else ({}, _modelopt_scheme(config))

    def select(module: str, in_layer: bool) -> Scheme | None:
        lineage = [module.rsplit(".", parts)[0] for parts in range(module.count(".") + 1)]
        own = next((listed[name] for name in lineage if name in listed), None)
        return own or (None if any(map(excluded.match, lineage)) else usual)

    return select


def _mixed_schemes(config: ConfigReader) -> dict[str, Scheme]:
    """Like lists of modules, they are not recorded."""
    layers = _key("quantized_layers").resolve(config.fields)
    if not layers or not isinstance(layers, dict):
        raise MpkcError(
            f"config.json: {SECTION}.quantized_layers is {show(layers)}. It must give modules their quant_algo."
        )
    schemes = {}
    for module, settings in layers.items():
        try:
            schemes[module] = _modelopt_scheme(ConfigReader({SECTION: settings}))
        except MpkcError as error:
            raise MpkcError(error.message.replace(SECTION, f"{SECTION}.quantized_layers[{show(module)}]")) from None
    return schemes


def _modelopt_scheme(config: ConfigReader) -> Scheme:
    algorithm = config.choice(_key("quant_algo"), [*_MODELOPT_FP8, *_MODELOPT_NVFP4])
    if algorithm in _MODELOPT_NVFP4:
        config.expect_default(_key("group_size", default=16), "groups of 16")
        return Scheme("nvfp4", "modelopt-nvfp4", 16)
    if algorithm == "FP8_PB_WO":
        size = _group(config, "fp8", _key("group_size", default=128))
        return Scheme("fp8", "fp8", size, block_rows=size or 1)
    return Scheme("fp8", "fp8", 0)


def _compressed_tensors(config: ConfigReader) -> Selection:
    """Where several groups' targets fit a module, its own name counts first, then a pattern, and then its class."""
    for feature in ("transform_config", "moe_sparsity_config"):
        _refuse_if_set(config, feature)
    config.expect_default(_key("sparsity_config.format", default="dense"), "weights that are not stored as sparse")
    groups = _key("config_groups").resolve(config.fields)
    if not groups or not isinstance(groups, dict) or any("." in name or not group for name, group in groups.items()):
        raise MpkcError(f"config.json: {SECTION}.config_groups is {show(groups)}. It must describe one group or more.")
    schemes = {f"config_groups.{name}": _compressed_scheme(config, f"config_groups.{name}") for name in groups}
    targets = {name: scheme for group, scheme in schemes.items() for name in _names(config, f"{group}.targets") or []}
    target_for, ignored_as = _compressed_matches([*targets]), _compressed_matches(_names(config, "ignore") or [])
    return lambda module, in_layer: None if ignored_as(module) else targets.get(target_for(module))


def _compressed_matches(names: Sequence[str]) -> Callable[[str], str]:
    """Gives the name that fits a module best, or "" if none does."""
    patterns = {name: _compile(name.removeprefix("re:")) for name in names if name.startswith("re:")}
    plain = set(names)

    def best(module: str) -> str:
        matching = (name for name, pattern in patterns.items() if pattern.match(module))
        return module if module in plain else next(matching, "Linear" if "Linear" in plain else "")

    return best


def _compressed_scheme(config: ConfigReader, group: str) -> Scheme:
    readers = dict.fromkeys(_FP8_LAYOUTS, _compressed_fp8)
    readers |= {"pack-quantized": _compressed_int4, "nvfp4-pack-quantized": _compressed_nvfp4}
    layout, weights = config.choice(_key("format"), [*readers, "mixed-precision"]), f"{group}.weights"
    if layout == "mixed-precision":
        layout = config.choice(_key(f"{group}.format"), readers)
    scheme = readers[layout](config, weights)
    layouts = [name for name in readers if readers[name] is readers[layout]]
    _refuse_unless(config, f"{group}.format", (None, *layouts), f"the format {layout} throughout")
    _refuse_unless(config, f"{weights}.actorder", (None, False, "weight", "static"), "groups that are in order")
    types = ("float8_e4m3fn",) if scheme.code == "nvfp4" else _SCALE_TYPES
    spellings = (None, *types, *(f"torch.{name}" for name in types))
    _refuse_unless(config, f"{weights}.scale_dtype", spellings, f"scales in {' or '.join(types)}")
    for feature in ("sub_block_structure", "scale_block_structure"):
        _refuse_if_set(config, f"{weights}.{feature}")
    return scheme


def _compressed_nvfp4(config: ConfigReader, weights: str) -> Scheme:
    config.choice(_key(f"{weights}.type", default="int"), ["float"])
    config.choice(_key(f"{weights}.strategy", default="tensor_group"), ["tensor_group"])
    config.expect_default(_key(f"{weights}.num_bits", default=4), "4 bits for NVFP4")
    config.expect_default(_key(f"{weights}.group_size", default=16), "groups of 16 for NVFP4")
    config.expect_default(_key(f"{weights}.symmetric", default=True), "NVFP4 that has no zero points")
    return Scheme("nvfp4", "compressed-nvfp4", 16)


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


def _compile(pattern: str, then: str = "") -> re.Pattern[str]:
    try:
        return re.compile(f"(?:{pattern}){then}" if then else pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise MpkcError(
            f"config.json: {SECTION} names modules by {show(pattern)}, which is no pattern: {error}."
        ) from None


def _key(*names: str, default: JsonValue = None) -> Lookup:
    return Lookup(paths=tuple(f"{SECTION}.{name}" for name in names), default=default, if_null=default)
