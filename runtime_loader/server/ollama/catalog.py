"""What Ollama's clients learn of the model before they use it."""

import hashlib
from contextlib import suppress

from runtime_loader.answering import Question, Refusal
from runtime_loader.server.errors import Json
from runtime_loader.server.lookups import Lookup
from runtime_loader.server.messages import function_tool
from runtime_loader.server.model import HELLO, ServedModel
from runtime_loader.text.control_tokens import THINK

API_VERSION = "0.12.11"
"""The release of Ollama whose requests the server takes. Clients compare it to choose features, so it is not mpkc's."""

_NEVER = "2200-01-01T00:00:00Z"


class ShowParameters(Lookup):
    ignores_unknown = True

    name: str | None = None
    """The first name of `model`."""

    def require_model(self, model: ServedModel) -> None:
        model.require_name(self.model or self.name)

    def reply(self, model: ServedModel) -> Json:
        family = model.info.model_type
        return {
            "modified_at": model.created_at,
            "details": _details(model),
            "capabilities": _capabilities(model),
            "model_info": {
                "general.architecture": family,
                "general.basename": model.name,
                f"{family}.context_length": model.info.max_seq_len,
                f"{family}.vocab_size": model.info.vocab_size,
            },
        } | dict.fromkeys(("modelfile", "parameters", "template"), "")


def list_models(model: ServedModel) -> Json:
    return {"models": [_entry(model) | {"modified_at": model.created_at}]}


def list_loaded(model: ServedModel) -> Json:
    entry = _entry(model)
    state = {"expires_at": _NEVER, "size_vram": entry["size"], "context_length": model.info.max_seq_len}
    return {"models": [entry | state]}


def _entry(model: ServedModel) -> Json:
    manifest = model.engine.artifact.manifest
    return {
        "name": model.tagged_name,
        "model": model.tagged_name,
        "size": manifest.kernel.buffers.get("weights", 0),
        "digest": hashlib.sha256(manifest.key.encode()).hexdigest(),
        "details": _details(model),
    }


def _details(model: ServedModel) -> Json:
    family, untold = model.info.model_type, ("parent_model", "parameter_size", "quantization_level")
    return {"format": "safetensors", "family": family, "families": [family]} | dict.fromkeys(untold, "")


def _capabilities(model: ServedModel) -> list[str]:
    """Found by asking. A model thinks if its template heeds the effort, or opens the reasoning by itself."""
    capabilities, encode = ["completion"], model.tokenize
    with suppress(Refusal):
        encode(Question(messages=HELLO, tools=[function_tool("f", "F", {"type": "object", "properties": {}})]))
        capabilities.append("tools")
    with suppress(Refusal):
        none, high = (encode(Question(messages=HELLO, reasoning_effort=effort)) for effort in ("none", "high"))
        if none != high or model.decode(high, skip_special_tokens=False).rstrip().endswith(THINK):
            capabilities.append("thinking")
    return capabilities
