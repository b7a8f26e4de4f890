"""Replaces weights in a running engine. All that can be refused without a device is refused here."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from itertools import pairwise
from typing import Any

import numpy as np

from runtime_loader.artifact.folder import Artifact
from runtime_loader.artifact.manifest import Manifest
from runtime_loader.checkpoint import Checkpoint, TensorInfo
from runtime_loader.checkpoint.drafter import DRAFTER_PREFIX
from runtime_loader.errors import UsageError
from runtime_loader.scheduling.backend import Backend
from runtime_loader.weights.binding import NEEDLESS_TENSORS, OUTPUT_HEAD, first_of, without_stand_in
from runtime_loader.weights.dlpack import Array, address_of, import_array
from runtime_loader.weights.new_tensors import LARGEST_BF16, Update, phase, refusal
from runtime_loader.weights.origins import Origin
from runtime_loader.weights.trainer_names import text_only_name, unknown_among

NamedArrays = Mapping[str, Any] | Iterable[tuple[str, Any]]

_TYPE_NAMES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32", "int32": "I32", "int64": "I64"}
_LARGEST_TO_QUANTIZE = 65536.0
"""FP8 has the narrowest scales: they overflow for weights of about twice this size."""


def update_weights(
    artifact: Artifact, backend: Backend, named_arrays: NamedArrays, lend: Callable[[], AbstractContextManager[None]]
) -> None:
    """`lend` gives this thread the backend, and drops cached prefixes. Requests run on until all arrays have come."""
    with phase("checking names and shapes"):
        update = read_update(artifact.manifest, backend.checkpoint, named_arrays)
    with lend():
        backend.update_weights(update)


def read_update(manifest: Manifest, checkpoint: Checkpoint | None, named_arrays: NamedArrays) -> Update:
    """`checkpoint` is the one that was loaded, if any. No array is copied, and none on a GPU is read."""
    kernel, tied = manifest.kernel, manifest.model.tied if manifest.model else {}
    origins = [*kernel.origins(), *kernel.origins(of_drafter=True)]
    sources = [source for origin in origins for source in origin.sources]
    if checkpoint and any(name.endswith(OUTPUT_HEAD) for name in checkpoint.tensor_infos()):
        sources = list(map(without_stand_in, sources))
    given = _respelled(_import_all(named_arrays), sources)
    _refuse_quantized(given, sources)
    if isinstance(named_arrays, Iterator):
        _refuse_reused_memory({name: array for name, array in given.items() if name not in tied})

    arrays, copies = _untie(given, tied, sources)
    # A drafter without a checkpoint of its own is in the model's.
    prefixes = ("",) if manifest.drafter else ("", DRAFTER_PREFIX)
    offered = {prefix + name: array for name, array in arrays.items() for prefix in prefixes}
    infos = {name: TensorInfo(_TYPE_NAMES.get(x.dtype.name, x.dtype.name), x.shape, "") for name, x in offered.items()}
    limits: dict[str, float] = {}
    replaced = set()
    for source in sources:
        if (name := source.view_in(infos).tensor) in infos:
            _check_fit(source, infos)
            limit = _LARGEST_TO_QUANTIZE if source.scheme else LARGEST_BF16
            limits[name] = min(limit, limits.get(name, limit))
            replaced.add((source.name, source.expert))
    _refuse_unread([x for x in arrays if not any(prefix + x in limits for prefix in prefixes)], sources, checkpoint)
    _refuse_half_recipes(origins, replaced)

    update = Update({x: offered[x] for x in limits}, {x: infos[x] for x in limits}, limits, frozenset(replaced), copies)
    for name, array in update.arrays.items():
        if isinstance(array, np.ndarray):
            update.checked(name, array)
    return update


def _import_all(named_arrays: NamedArrays) -> dict[str, Array]:
    if not isinstance(named_arrays, Iterable):
        raise refusal(f"Give a mapping or (name, array) pairs, not a {type(named_arrays).__name__}.")
    arrays: dict[str, Array] = {}
    for pair in named_arrays.items() if isinstance(named_arrays, Mapping) else named_arrays:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(name := pair[0], str)):
            raise refusal(f"Give a mapping or (name, array) pairs. Item {len(arrays)} is no such pair.")
        if name in arrays:
            raise refusal(f"{name!r} is given twice.")
        try:
            arrays[name] = import_array(pair[1])
        except UsageError as error:
            raise refusal(f"{name!r} cannot be read: {error.message}.") from None
    return arrays


def _respelled(given: Mapping[str, Array], sources: list[Origin]) -> dict[str, Array]:
    """Each array under a name that a view has, if it came under that of the language model alone."""
    spellings = dict.fromkeys(view.tensor for source in sources for view in source.views)
    longer = {text_only_name(name): name for name in spellings if name not in given}
    return {name if name in spellings else longer.get(name, name): array for name, array in given.items()}


def _untie(
    given: Mapping[str, Array], tied: Mapping[str, str], sources: list[Origin]
) -> tuple[dict[str, Array], tuple[tuple[str, Array], ...]]:
    """Either name of a tied weight sets it. Returns the arrays without the second names, and `Update.copies`."""
    arrays, copies = {name: array for name, array in given.items() if name not in tied}, []
    for alias in tied.keys() & given.keys():
        spellings = (view.tensor for source in sources if source.name == tied[alias] for view in source.views)
        name = next((spelling for spelling in spellings if spelling in arrays), tied[alias])
        if _place_of(arrays.setdefault(name, given[alias])) != _place_of(given[alias]):
            copies.append((name, given[alias]))
    return arrays, tuple(copies)


def _place_of(array: Array) -> tuple[object, ...]:
    return address_of(array), array.dtype, array.shape, array.strides


def _check_fit(origin: Origin, infos: Mapping[str, TensorInfo]) -> None:
    ((name, expected),) = origin.tensors(infos).items()
    if infos[name].dtype not in expected.types:
        raise refusal(f"{name!r} has the type {infos[name].dtype}, and must have one of {', '.join(expected.types)}.")
    if infos[name].shape != expected.shape:
        raise refusal(f"{name!r} has the shape {list(infos[name].shape)}, and must have {list(expected.shape)}.")


def _refuse_quantized(given: Iterable[str], sources: list[Origin]) -> None:
    quantized = [view for source in sources if source.stored_scheme for view in source.views]
    modules, fused = {view.module for view in quantized}, tuple({view.module for view in quantized if view.experts})

    def is_quantized(name: str) -> bool:
        return not name.endswith("bias") and (name.rpartition(".")[0] in modules or name.startswith(fused))

    if names := list(filter(is_quantized, given)):
        raise refusal(
            f"{first_of(names)} belongs to a matrix that the checkpoint stores quantized, which cannot be updated. "
            "Build from the unquantized model with `mpkc build --quantize`: its updates are quantized as they arrive."
        )


def _refuse_reused_memory(arrays: Mapping[str, Array]) -> None:
    """Arrays are read once all have come, so those in a buffer that was refilled would all have the last values."""
    by_address = sorted((address_of(array), name) for name, array in arrays.items())
    for (start, first), (other_start, second) in pairwise(by_address):
        if start == other_start:
            raise refusal(
                f"The iterator gave {first!r} and {second!r} in the same memory. If it refills one buffer, yield "
                "copies. If they are meant to be equal, give a list."
            )


def _refuse_unread(names: list[str], sources: list[Origin], checkpoint: Checkpoint | None) -> None:
    """What the model ignores in its checkpoint, such as a vision tower, it also ignores here."""
    if not (names := [name for name in names if not name.endswith(NEEDLESS_TENSORS)]):
        return
    spellings = {text_only_name(view.tensor) for source in sources for view in source.views}
    if twice := [name for name in names if text_only_name(name) in spellings]:
        raise refusal(f"{first_of(twice)} holds a weight that the update also gives under another name.")
    if unknown := unknown_among(names, sources, checkpoint):
        example = next(source for source in sources if source.name != OUTPUT_HEAD).views[0].tensor
        raise refusal(f"The model has no weight {first_of(unknown)}. Use the checkpoint's names, such as {example!r}.")


def _refuse_half_recipes(origins: list[Origin], replaced: set[tuple[str, int]]) -> None:
    for origin in origins:
        given = [source.name for source in origin.sources if (source.name, source.expert) in replaced]
        if given and (missing := [source.name for source in origin.sources if source.name not in given]):
            raise refusal(f"This build folds {given[0]!r} and {missing[0]!r} into one matrix. Update them together.")
