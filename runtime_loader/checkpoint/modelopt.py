"""ModelOpt declares a quantization in a file of its own, in config.json, or in both. This makes one section of them."""

from collections.abc import Callable
from typing import Any

from runtime_loader.artifact.settings import show
from runtime_loader.errors import MpkcError

MODELOPT_FILE = "hf_quant_config.json"
DECLARED_IN = "declared_in"
"""The section has this key if only ModelOpt's file declares it."""

_SECTION = "quantization_config"
_METHODS = (None, "modelopt", "modelopt_fp4", "modelopt_mixed")

Json = dict[str, Any]


def with_modelopt_section(config: Json, read_json: Callable[[str], Json | None]) -> Json:
    """Where the two places have the same key, config.json decides. Other tools' sections stay as they are."""
    own = config.get(_SECTION)
    if own is not None and not (isinstance(own, dict) and own.get("quant_method") in _METHODS):
        return config
    beside = read_json(MODELOPT_FILE)
    settings = _settings(beside or {}, MODELOPT_FILE) | _settings(own or {}, "config.json")
    if beside is None and "quant_algo" not in settings:
        return config
    if settings.get("quant_algo", "") is None:  # Only the KV cache is quantized.
        return config | {_SECTION: None}
    return config | {_SECTION: ({} if own else {DECLARED_IN: MODELOPT_FILE}) | settings | {"quant_method": "modelopt"}}


def _settings(holder: Json, file: str) -> Json:
    if not isinstance(settings := holder.get("quantization", holder), dict):
        raise MpkcError(f"{file}: quantization is {show(settings)}. Make it a JSON object.")
    return settings
