"""Users' own model families."""

import runpy
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from mpkc.frontend.config import ConfigReader, key
from mpkc.frontend.dimensions import MAX_POSITIONS
from mpkc.frontend.model import REGISTERED, Model, model_types
from mpkc.graph import Graph
from mpkc.ir import builder, ops
from mpkc.ir.builder import Value
from runtime_loader.errors import MpkcError, UsageError

Decoder = Callable[[Graph, Mapping[str, Any]], Value]


def register_decoder(
    model_type: str, *, positions_key: str = "max_position_embeddings"
) -> Callable[[Decoder], Decoder]:
    """A decorator for a function of a graph and a config.json that gives one step's logits.

    `mpkc.build` then takes checkpoints of that `model_type`. The graph's weights are their tensors of the same names.
    """
    if not isinstance(model_type, str) or model_type in model_types():
        raise UsageError(f"register_decoder needs a model_type that is not built in, and got {model_type!r}.")

    def register(decoder: Decoder) -> Decoder:
        REGISTERED[model_type] = lambda config: _lower(model_type, decoder, config, positions_key)
        return decoder

    return register


def run_plugins(files: Iterable[str]) -> None:
    for file in files:
        if not Path(file).is_file():
            raise UsageError(f"--plugin {file!r} is not a file. Give a Python file that calls mpkc.register_decoder.")
        try:
            runpy.run_path(file, run_name="mpkc_plugin")
        except Exception as error:
            raise MpkcError(f"--plugin {file!r} failed with {type(error).__name__}: {error}") from error


class _Config(Mapping[str, Any]):
    """A config.json that records which keys are read, so that other weights can be held to the same values."""

    def __init__(self, reader: ConfigReader) -> None:
        self._reader = reader

    def __getitem__(self, name: str) -> Any:
        self._reader.is_set(key(name))
        return self._reader.fields[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._reader.fields)

    def __len__(self) -> int:
        return len(self._reader.fields)


def _lower(model_type: str, decoder: Decoder, config: ConfigReader, positions_key: str) -> Model:
    positions, graph = config.size(key(positions_key), MAX_POSITIONS), Graph()
    try:
        logits = decoder(graph, _Config(config))
    except Exception as error:
        lacking = "config.json has no key" if isinstance(error, KeyError) else type(error).__name__
        raise MpkcError(f"The decoder for {model_type!r} failed. {lacking}: {error}") from error
    if not isinstance(logits, Value) or len(logits.shape) != 1:
        raise MpkcError(f"The decoder for {model_type!r} must return a vector of logits, not {logits!r}.")
    if graph._tensors:
        raise MpkcError(
            f"The decoder for {model_type!r} must give its weights as shapes: the checkpoint has the values."
        )
    decoding = builder.decoder(logits)
    tables = (
        x.op.table for x in decoding.values if isinstance(x.op, ops.Gather) and x.inputs[0].op == ops.Step("position")
    )
    positions = min([positions, *(table.shape[0] for table in tables)])
    return Model(decoding, model_type, logits.size, positions, config.settings, tied={})
