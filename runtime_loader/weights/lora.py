"""Matches the tensors of a LoRA adapter with a model's weights.

An adapter has transformers' names for them, which need not be the checkpoint's: experts may be fused in one and apart
in the other. So each is matched with the views of an origin, and takes that origin's rows.
"""

import logging
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from runtime_loader.artifact.manifest import Manifest
from runtime_loader.checkpoint import Checkpoint
from runtime_loader.errors import MpkcError
from runtime_loader.text.files import TOKENIZER_CONFIG
from runtime_loader.text.template import find_chat_template
from runtime_loader.weights.adapter_files import MERGE_IT_YOURSELF, AdapterConfig, AdapterFiles
from runtime_loader.weights.binding import NEEDLESS_TENSORS, are_equal, first_of, without_stand_in
from runtime_loader.weights.codes import as_slice
from runtime_loader.weights.merging import Change, LowRank, WithAdapter
from runtime_loader.weights.origins import Origin, View
from runtime_loader.weights.trainer_names import text_only_name, unknown_among

logger = logging.getLogger("mpkc")

_ANOTHER_MODEL = "Use the model that it was trained on."
_Place = tuple[Origin, View]


def open_adapter(name: str | os.PathLike[str]) -> AdapterFiles:
    with _about_the_adapter():
        return AdapterFiles(name)


def with_adapter(manifest: Manifest, model: Checkpoint, adapter: AdapterFiles) -> Checkpoint:
    with _about_the_adapter():
        matcher = _Matcher(manifest, model, adapter.settings)
        modules, whole = adapter.contents()
        for name, tensor in matcher.untied(whole).items():
            matcher.replace(name, tensor)
        for module, factors in modules:
            matcher.adapt(module, factors)
        matcher.check_the_rest()
    logger.info("Adapter: %s, for %d weights", adapter.source, len(matcher.changes))
    return WithAdapter(model, dict(matcher.changes))


def warn_of_another_template(model: Checkpoint, adapter: AdapterFiles) -> None:
    """Trainers save the tokenizer's files beside an adapter, and the model's own are the ones that are used."""
    with _about_the_adapter():
        trained_with = _templates_of(adapter)
    if trained_with and trained_with != _templates_of(model):
        logger.warning(
            "The adapter comes with a chat template that differs from the model's. The model's is used, unless "
            "--chat-template names another."
        )


def _templates_of(checkpoint: Checkpoint) -> Mapping[str, str]:
    template = find_chat_template(checkpoint, checkpoint.read_json(TOKENIZER_CONFIG) or {}, {})
    return template.variants if template else {}


@contextmanager
def _about_the_adapter() -> Iterator[None]:
    try:
        yield
    except MpkcError as error:
        raise type(error)(f"The adapter: {error.message}") from None


def _with_text_only_views(origin: Origin) -> Origin:
    shorter = (replace(view, tensor=text_only_name(view.tensor)) for view in origin.views)
    return replace(origin, views=tuple(dict.fromkeys((*origin.views, *shorter))))


class _Matcher:
    def __init__(self, manifest: Manifest, model: Checkpoint, config: AdapterConfig) -> None:
        self.changes: defaultdict[str, Change] = defaultdict(Change)
        self._model, self._config, self._tied = model, config, manifest.model.tied if manifest.model else {}
        sources = (source for origin in manifest.kernel.origins() for source in origin.sources)
        self._origins = {source.name: _with_text_only_views(source) for source in sources}
        self._places: dict[str, list[_Place]] = {}
        """For each name that a tensor may have, the weights that it then holds."""
        for origin in self._origins.values():
            for view in without_stand_in(origin).views:
                self._places.setdefault(view.tensor, []).append((origin, view))
        self._unmatched: list[str] = []
        self._has_all_layers = manifest.kernel.part is None

    def untied(self, whole: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Without the second name of a tied weight, which must end up with the same values as the first."""
        tensors = dict(whole)
        for alias, source in self._tied.items():
            if (origin := self._origins.get(source)) is None:
                continue
            name = next((view.tensor for view in origin.views if view.tensor in tensors), origin.views[0].tensor)
            if not (given := [tensors.pop(each) for each in (name, alias) if each in tensors]):
                continue
            self._require_shape(name, given[0], origin.shape)
            if len(given) == 1 and not self._config.ensure_weight_tying:
                given.append(origin.read_floats(self._model))
            if not are_equal(given[0], given[-1]):
                raise self._unties(alias)
            tensors[name] = given[0]
        return tensors

    def replace(self, name: str, tensor: np.ndarray) -> None:
        places = self._places_of(name)
        fitting = [(origin, view) for origin, view in places if view.stored_shape == tensor.shape]
        if places and not fitting:
            self._require_shape(name, tensor, places[0][1].stored_shape)
        for origin, view in reversed(fitting):  # As in a checkpoint, the first view that fits counts.
            self._change_of(origin).replacement = origin.part_of(tensor, view)

    def adapt(self, module: str, factors: Mapping[str, np.ndarray]) -> None:
        kind = "embedding_" if "embedding_A" in factors else ""
        needed = {f"{kind}A", f"{kind}B", *(["magnitude_vector"] if self._config.use_dora else [])}
        if odd := sorted(needed ^ (factors.keys() - {"B.bias"})):
            raise MpkcError(f"{module!r} {'lacks' if odd[0] in needed else 'should not have'} lora_{odd[0]}.")
        a, b, magnitudes = factors[f"{kind}A"], factors[f"{kind}B"], factors.get("magnitude_vector")
        name = self._parameter_of(module, (*b.shape[:1], *a.shape[1:]))
        target = name if self._config.targets_parameter(name) else module
        rank, scale = self._config.rank(target), self._config.scale(target)
        if name in self._tied:
            raise self._unties(name)
        for origin, view in self._places_of(name):
            if alias := next((alias for alias, source in self._tied.items() if source == origin.name), None):
                raise self._unties(alias)
            if len(view.shape) != 2:
                raise MpkcError(f"It adapts {name!r}, which is no matrix. {MERGE_IT_YOURSELF}")
            (outputs, inputs), experts = view.shape[:: -1 if kind else 1], view.experts or 1
            self._require_shape(f"{module}.lora_{kind}A", a, (experts * rank, inputs))
            self._require_shape(f"{module}.lora_{kind}B", b, (outputs, rank * experts))
            if magnitudes is not None:
                self._require_shape(f"{module}.lora_magnitude_vector", magnitudes, (outputs,))
            change, rows = self._change_of(origin), as_slice(view.rows(origin.shape[0]))
            if kind and magnitudes is not None:
                change.low_rank, change.is_transposed = LowRank(b, a, scale, magnitudes), True
            elif kind:
                change.low_rank = LowRank(a.T, b.T, scale)
            else:
                # The experts lie one after the other in A, and take turns in B.
                expert = origin.expert if view.experts else 0
                left, right = b[rows, expert::experts], a[expert * rank :][:rank]
                change.low_rank = LowRank(left, right, scale, None if magnitudes is None else magnitudes[rows])
        if (bias := factors.get("B.bias")) is not None:
            for origin, view in self._places_of(f"{module}.bias"):
                self._require_shape(f"{module}.lora_B.bias", bias, view.stored_shape)
                self._change_of(origin).addend = origin.part_of(bias, view).astype(np.float32) * np.float32(scale)

    def check_the_rest(self) -> None:
        """It may adapt what the model ignores in its checkpoint, such as a vision tower."""
        if unknown := unknown_among(self._unmatched, self._origins.values(), self._model):
            raise MpkcError(f"It changes {first_of(unknown)}, which this model does not have. {_ANOTHER_MODEL}")
        if not self.changes and self._has_all_layers:
            raise MpkcError("It changes none of the language model's weights.")
        if self._unmatched and self._has_all_layers:
            logger.info("The model ignores the adapter's change to %s.", first_of(self._unmatched))

    def _parameter_of(self, module: str, shape: tuple[int, ...]) -> str:
        """An adapter does not say which parameter of fused experts its factors are for, but their shape does."""
        if (weight := f"{module}.weight") in self._places or not self._config.target_parameters:
            return weight
        own = [name for name in self._places if name.rpartition(".")[0] == module]
        targeted = [name for name in own if self._config.targets_parameter(name)]
        return min(targeted, key=lambda name: self._places[name][0][1].shape != shape, default=weight)

    def _places_of(self, name: str) -> list[_Place]:
        if name not in self._places and not name.endswith(NEEDLESS_TENSORS):
            self._unmatched.append(name)
        return self._places.get(name, [])

    def _change_of(self, origin: Origin) -> Change:
        if origin.stored_scheme:
            raise MpkcError(
                f"It changes {origin.name!r}, which the checkpoint stores quantized. Rounding that again would lose "
                "much of the change. Build from the unquantized model with `mpkc build --quantize`, which merges first."
            )
        return self.changes[origin.name]

    def _unties(self, alias: str) -> MpkcError:
        return MpkcError(
            f"It gives {alias!r} and {self._tied[alias]!r} changes of their own, and the model ties them. Build from "
            'a copy of the model that stores both, with "tie_word_embeddings": false in its config.json.'
        )

    @staticmethod
    def _require_shape(name: str, tensor: np.ndarray, shape: tuple[int, ...]) -> None:
        if tensor.shape != shape:
            raise MpkcError(
                f"{name!r} has the shape {list(tensor.shape)}, where this model and the adapter's config need "
                f"{list(shape)}. {_ANOTHER_MODEL}"
            )
