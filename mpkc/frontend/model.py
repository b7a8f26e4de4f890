"""What the frontend hands to the compiler, built from a config by the family that its `model_type` names."""

import importlib
import logging
import pkgutil
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, field, replace
from importlib import metadata
from typing import Any

from mpkc.frontend import families
from mpkc.frontend.config import ConfigReader, key
from mpkc.frontend.names import Prefixes
from mpkc.frontend.quantization import SECTION, as_the_checkpoint_is_quantized, quantized_at_load
from mpkc.frontend.rope import ORIGINAL_LENGTH
from mpkc.ir.graph import Graph, Value
from runtime_loader.artifact.settings import Lookup, Setting, scoped, show
from runtime_loader.errors import UsageError, option

logger = logging.getLogger("mpkc")

PLUGIN_GROUP = "mpkc.decoders"
RENAMED_TYPES = {"ministral": "mistral"}
"""Each `model_type` that transformers saves in the place of another, whose family builds it."""


@dataclass(frozen=True)
class Model:
    graph: Graph
    model_type: str
    vocab_size: int
    max_positions: int
    settings: tuple[Setting, ...]
    """Everything in config.json that decides the arithmetic."""
    tied: dict[str, str]
    """Tensor names that a checkpoint may leave out, each with the weight that the graph reads instead."""
    position_limit_reason: str | None = None
    """A noun phrase for what holds `max_positions` below the model's own context length, if anything does."""
    short_context: int | None = None
    """The length past which a sequence has other keys at all its positions."""
    prefixes: Prefixes = field(default_factory=Prefixes)
    prediction_layer: "PredictionLayer | None" = None
    """If the family's checkpoints may have an MTP head."""


@dataclass(frozen=True)
class PredictionLayer:
    config: ConfigReader
    norm: Callable[[Value, str], Value]
    layer: Callable[[Value], Value]


REGISTERED: dict[str, Callable[[ConfigReader], Model]] = {}
"""Users' own families."""


def model_types() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(families.__path__))


def is_only_a_drafter(config: Mapping[str, Any]) -> bool:
    """Its `model_type` is that of its layers, and so does not tell."""
    architectures = str(config.get("architectures")).lower()
    return "speculators_model_type" in config or "dflash" in architectures or "eagle" in architectures


def lower_model(config: dict[str, Any], quantize: str | None = None, tensors: Container[str] = ()) -> Model:
    """`tensors` are the names in the checkpoint, if there is one."""
    reader = ConfigReader(config, tensors)
    wanted = key("model_type").resolve(config)
    if isinstance(wanted, str) and wanted not in (*model_types(), *REGISTERED):
        for plugin in metadata.entry_points(group=PLUGIN_GROUP, name=wanted):
            plugin.load()
    renamed = {name: family for name, family in RENAMED_TYPES.items() if name not in REGISTERED}
    model_type = reader.choice(Lookup(paths=("model_type",), synonyms=renamed), [*model_types(), *REGISTERED])
    if quantize and not reader.is_null(key(SECTION)):
        raise UsageError(
            f"{option('quantize', quantize)} is for unquantized weights, and this model has a {SECTION}. Leave it out."
        )
    lower = REGISTERED.get(model_type) or importlib.import_module(f"{families.__name__}.{model_type}").lower
    model = lower_family(lower, reader)
    if config.get("auto_map"):
        logger.info("The code that auto_map names is never run: the model is built as a plain %s.", model_type)
    graph = as_the_checkpoint_is_quantized(model.graph, reader, model.prefixes)
    for conflict in dict.fromkeys(text for setting in reader.settings for text in _conflicts(setting.lookup, config)):
        logger.warning("%s", conflict)
    graph = model.prefixes.applied_to(graph)
    return replace(
        model,
        graph=quantized_at_load(graph, quantize) if quantize else graph,
        settings=reader.settings,
        tied={name: source for alias, source in model.tied.items() for name in model.prefixes.spellings(alias)},
    )


def lower_family(lower: Callable[[ConfigReader], Model], config: ConfigReader) -> Model:
    """Refuses the keys that transformers honours in every family."""
    config.expect_default(key("is_causal", True), "causal attention")
    config.expect_default(key("attention_chunk_size"), "attention over the whole context")
    model = lower(config)
    if not any(path.startswith("per_layer_config") for each in config.settings for path in each.lookup.paths):
        config.expect_default(key("per_layer_config"), "layers that are all alike")
    return model


def _conflicts(lookup: Lookup, config: Mapping[str, Any]) -> Iterator[str]:
    """Describes each spelling of a setting that another overrides, since a user may have edited the wrong one."""
    spellings = [] if lookup.is_list else list(lookup.spellings(scoped(config, lookup.scope)))
    for path, value in spellings[1:]:
        is_fallback = path == "max_position_embeddings" and ORIGINAL_LENGTH in lookup.paths
        meaning = lookup.synonyms.get(value, value) if isinstance(value, str) else value
        if not is_fallback and meaning not in (None, lookup.resolve(config)):
            used, used_value = spellings[0]
            yield f"config.json: {used} is {show(used_value)}, so {path}, which is {show(value)}, has no effect."
