"""A LoRA adapter as PEFT saves it: its settings, and its tensors by what each is for."""

import os
import re
from collections import defaultdict
from functools import cached_property
from math import sqrt
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field, PositiveInt, ValidationError

from runtime_loader.checkpoint import Checkpoint, open_checkpoint
from runtime_loader.checkpoint.header import read_header
from runtime_loader.checkpoint.layout import WeightLayout
from runtime_loader.errors import MpkcError
from runtime_loader.weights.containers import FLOATS
from runtime_loader.weights.new_tensors import LARGEST_BF16, is_within

CONFIG_FILE, TENSOR_FILE, _PICKLE_FILE = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
MERGE_IT_YOURSELF = "Merge it with PEFT's merge_and_unload, and build from the result."

_UNSUPPORTED = (
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "monteclora_config"),
    *("trainable_token_indices", "use_bdlora", "use_qalora", "velora_config"),
)
_INITIALIZATIONS_THAT_KEEP_THE_BASE = ("gaussian", "eva", "orthogonal", "mica", "nora")
_FACTOR = re.compile(r"(.+)\.lora_(A|B|B\.bias|embedding_A|embedding_B|magnitude_vector)(?:\.weight)?")
_WRAPPERS = re.compile(r"\.(?:base_layer|modules_to_save)(?=\.|$)")

_Alpha = Annotated[float, Field(allow_inf_nan=False)]


class AdapterConfig(BaseModel):
    """The keys that merging needs, with PEFT's defaults."""

    r: PositiveInt = 8
    lora_alpha: _Alpha = 8
    rank_pattern: dict[re.Pattern[str], PositiveInt] | None = None
    alpha_pattern: dict[re.Pattern[str], _Alpha] | None = None
    use_rslora: bool = False
    use_dora: bool = False
    ensure_weight_tying: bool = False
    target_parameters: list[str] | None = None

    def rank(self, target: str) -> int:
        return int(_by_pattern(self.rank_pattern, target, self.r))

    def scale(self, target: str) -> float:
        rank = self.rank(target)
        return _by_pattern(self.alpha_pattern, target, self.lora_alpha) / (sqrt(rank) if self.use_rslora else rank)

    def targets_parameter(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{target}") for target in self.target_parameters or ())


def _by_pattern(patterns: dict[re.Pattern[str], Any] | None, target: str, default: float) -> float:
    """The first pattern counts that matches the whole name, or all of it after some dot."""
    endings = [target.split(".", dots)[-1] for dots in range(target.count(".") + 1)]
    for pattern, value in (patterns or {}).items():
        if any(pattern.fullmatch(target, len(target) - len(ending)) for ending in endings):
            return float(value)
    return default


class AdapterFiles(Checkpoint):
    """Opens a folder or a Hub id, and refuses the kinds of adapter that cannot be merged here."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        if Path(name).name in (CONFIG_FILE, TENSOR_FILE, _PICKLE_FILE):
            raise MpkcError(f"{os.fspath(name)!r} is a file. Give the folder that holds {CONFIG_FILE}.")
        vars(self).update(vars(open_checkpoint(name)))
        self.settings = self._read_settings()
        if not self._store.has(TENSOR_FILE):
            cure = "Unpickling can run code: save" if self._store.has(_PICKLE_FILE) else "Save"
            raise MpkcError(f"There is no {TENSOR_FILE} in {self.source}. {cure} the adapter as safetensors.")

    def contents(self) -> tuple[list[tuple[str, dict[str, np.ndarray]]], dict[str, np.ndarray]]:
        """Each adapted module with its factors, by what follows `lora_`; and the tensors that replace the model's.

        A module comes once for each of its parameters that is adapted.
        """
        factors: defaultdict[str, dict[str, np.ndarray]] = defaultdict(dict)
        whole = {}
        for stored_name, info in self.tensor_infos().items():
            if ".original_module." in stored_name:  # A copy of what a module in `modules_to_save` replaces.
                continue
            name, tensor = stored_name.removeprefix("base_model.model."), self.tensor(stored_name)
            if info.dtype not in FLOATS or not tensor.size or not is_within(tensor, LARGEST_BF16):
                raise MpkcError(f"{stored_name!r} is empty, or holds something other than finite floats.")
            if match := _FACTOR.fullmatch(name):
                factors[match[1]][match[2]] = tensor
            else:
                whole[_WRAPPERS.sub("", name)] = tensor
        return [(_WRAPPERS.sub("", module), own) for module, own in factors.items()], whole

    @cached_property
    def _layout(self) -> WeightLayout:
        self._store.fetch(TENSOR_FILE)
        return WeightLayout((TENSOR_FILE,), read_header(self._store, TENSOR_FILE))

    def _read_settings(self) -> AdapterConfig:
        if (config := self.read_json(CONFIG_FILE)) is None:
            raise MpkcError(
                f"There is no {CONFIG_FILE} in {self.source}. Give what PEFT's save_pretrained wrote. A trainer's "
                "checkpoints, and adapters with a name, are in subfolders."
            )
        if not (kind := config.get("peft_type")):
            raise MpkcError(f"Its {CONFIG_FILE} has no peft_type. Only adapters that PEFT saved are supported.")
        if kind != "LORA":
            raise MpkcError(f"Its peft_type is {kind!r}, and only 'LORA' is supported. {MERGE_IT_YOURSELF}")
        if used := [key for key in _UNSUPPORTED if config.get(key)]:
            raise MpkcError(f"It uses {used[0]}, which is not supported. If PEFT can merge it, build from the result.")
        start = config.get("init_lora_weights")
        if isinstance(start, str) and start.lower() not in _INITIALIZATIONS_THAT_KEEP_THE_BASE:
            raise MpkcError(
                f"Its init_lora_weights is {start!r}, so it was trained on changed base weights. Save it as a plain "
                "LoRA with path_initial_model_for_weight_conversion, or build from the model that PEFT has merged."
            )
        try:
            return AdapterConfig.model_validate(config)
        except ValidationError as error:
            first = error.errors()[0]
            raise MpkcError(f"{first['loc'][0]} in {CONFIG_FILE} is wrong: {first['msg']}.") from None
