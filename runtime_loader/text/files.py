"""The small files that say how a checkpoint treats text, and the conventions that its tokenizer's class adds to them.

A class brings default special tokens, and the settings for a leading space. transformers 5 goes further, and replaces
all the steps of tokenizer.json with those of the class. A model was trained on the ids that its own steps give, so they
stay wherever they are more than the class's.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from runtime_loader.checkpoint import Checkpoint
from runtime_loader.checkpoint.modelopt import MODELOPT_FILE
from runtime_loader.text.detokenizer import SPACE_MARK

MODEL_CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS_MAP = "special_tokens_map.json"
CHAT_TEMPLATE = "chat_template.jinja"
TEXT_FILES = (MODEL_CONFIG, GENERATION_CONFIG, TOKENIZER, TOKENIZER_CONFIG, SPECIAL_TOKENS_MAP, CHAT_TEMPLATE)
PROCESSOR_FILES = ("chat_template.json", "processor_config.json")
TEMPLATE_FOLDER, TEMPLATE_SUFFIX = "additional_chat_templates", ".jinja"

Json = dict[str, Any]

# For other model types, either transformers ignores the declared class or the class agrees with tokenizer.json.
_MODEL_TYPES_WITH_CLASS_STEPS = (None, "llama", "gpt2")
_CLASS_OF_MODEL_TYPE = {
    "gpt2": "GPT2Tokenizer",
    **dict.fromkeys(("gemma2", "gemma3", "gemma3_text"), "GemmaTokenizer"),
    **dict.fromkeys(("qwen2", "qwen2_5_vl", "qwen3", "qwen3_moe", "qwen3_vl", "qwen3_vl_moe"), "Qwen2Tokenizer"),
}
"""The class that transformers takes if the checkpoint declares none."""
_END_OF_TEXT = "<|endoftext|>"


def collect_text_files(checkpoint: Checkpoint) -> dict[str, bytes]:
    """A folder that holds these files tokenizes and stops as the checkpoint does, and has the same config."""
    names = (*TEXT_FILES, *PROCESSOR_FILES, MODELOPT_FILE, *additional_templates(checkpoint))
    return {name: data for name in names if (data := checkpoint.read_bytes(name)) is not None}


def config_levels(checkpoint: Checkpoint, name: str) -> list[Json]:
    """A JSON file's top level, and then its text model's if it describes a multimodal one."""
    config = checkpoint.read_json(name) or {}
    return [config, inner] if isinstance(inner := config.get("text_config"), dict) else [config]


def additional_templates(checkpoint: Checkpoint) -> list[str]:
    """The files in which transformers saves each named template but the default."""
    return [name for name in checkpoint.list_folder(TEMPLATE_FOLDER) if name.endswith(TEMPLATE_SUFFIX)]


@dataclass(frozen=True)
class Convention:
    """`steps` maps tokenizer.json and tokenizer_config.json to the entries of tokenizer.json that are replaced."""

    default_tokens: Mapping[str, str] = field(default_factory=dict)
    steps: Callable[[Json, Json], Json] | None = None


def convention_for(checkpoint: Checkpoint, tokenizer_config: Json) -> Convention:
    model_config = checkpoint.read_json(MODEL_CONFIG) or {}
    model_type = model_config.get("model_type")
    declared_class = tokenizer_config.get("tokenizer_class") or model_config.get("tokenizer_class")
    tokenizer_class = str(declared_class or _CLASS_OF_MODEL_TYPE.get(str(model_type)))
    convention = _CONVENTIONS.get(tokenizer_class.removesuffix("Fast"), Convention())
    if model_type in _MODEL_TYPES_WITH_CLASS_STEPS:
        return convention
    return Convention() if convention.steps else convention


def _gpt2_steps(definition: Json, config: Json) -> Json:
    match definition.get("pre_tokenizer"):
        case {"type": "ByteLevel", **step} if config.get("add_prefix_space"):
            return {"pre_tokenizer": {"type": "ByteLevel", **step, "add_prefix_space": True}}
    return {}


def _llama_steps(definition: Json, config: Json) -> Json:
    steps = _step_types(definition.get("normalizer")) | _step_types(definition.get("pre_tokenizer"))
    if not steps <= {"Prepend", "Replace", "Metaspace"} or has_byte_level(definition.get("decoder")):
        return {}  # It is not Llama 2's tokenizer, though it declares that class.
    decoders: list[Json] = [
        {"type": "Replace", "pattern": {"String": SPACE_MARK}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if config.get("add_prefix_space") is False:
        scheme = "never"
    else:
        scheme = "always" if config.get("legacy") else "first"
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": None,
        "pre_tokenizer": {"type": "Metaspace", "replacement": SPACE_MARK, "prepend_scheme": scheme, "split": False},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def has_byte_level(step: object) -> bool:
    return "ByteLevel" in _step_types(step)


def _step_types(step: object) -> set[str]:
    match step:
        case {"normalizers": [*parts]} | {"pretokenizers": [*parts]} | {"decoders": [*parts]}:
            return set().union(*map(_step_types, parts))
        case {"type": str(name)}:
            return {name}
    return set()


_CONVENTIONS = {
    "GPT2Tokenizer": Convention(dict.fromkeys(("bos_token", "eos_token", "unk_token"), _END_OF_TEXT), _gpt2_steps),
    "LlamaTokenizer": Convention({"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}, _llama_steps),
    "Qwen2Tokenizer": Convention(dict.fromkeys(("eos_token", "unk_token", "pad_token"), _END_OF_TEXT)),
    "GemmaTokenizer": Convention({f"{role}_token": f"<{role}>" for role in ("bos", "eos", "unk", "pad", "mask")}),
}
