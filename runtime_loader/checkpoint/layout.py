"""Finds the files that hold a checkpoint's weights and each tensor's place in them, or explains their absence."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from runtime_loader.artifact.settings import show
from runtime_loader.checkpoint.header import StoredTensor, read_header
from runtime_loader.checkpoint.store import CONFIG_FILE, Store, read_whole
from runtime_loader.errors import MpkcError, option
from runtime_loader.support.files import checked_relative_path, parse_json

_USUAL_FILES = ("model.safetensors", "model.safetensors.index.json")
"""As in transformers, a single file beats an index, which may be left over from an earlier save."""
WEIGHTS_KEY = "transformers_weights"
"""The key by which config.json names another file or index."""
PARALLEL_FILES = 8

_INDEX_SUFFIX = ".safetensors.index.json"

_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")


@dataclass(frozen=True)
class WeightLayout:
    files: tuple[str, ...]
    tensors: dict[str, StoredTensor]


def read_layout(store: Store, named: object, prefixes: tuple[str, ...]) -> WeightLayout:
    """`named` is the config's value of `WEIGHTS_KEY`. A shard counts if one of its tensors has one of `prefixes`."""
    file = _usual_file(store) if named is None else _named_file(store, named)
    if file.endswith(_INDEX_SUFFIX):
        return _read_sharded_layout(store, file, prefixes)
    return WeightLayout((file,), read_header(store, file))


def _usual_file(store: Store) -> str:
    # What is on this machine is tried first, so that a full cache needs no network.
    for exists in (store.is_local, store.has):
        if file := next(filter(exists, _USUAL_FILES), None):
            return file
    raise _missing_weights(store)


def _named_file(store: Store, named: object) -> str:
    where = f"{WEIGHTS_KEY} in {store.source.describe_file(CONFIG_FILE)}"
    if not isinstance(named, str) or not named.endswith((".safetensors", _INDEX_SUFFIX)):
        raise MpkcError(f"{where} is {show(named)}. It must name a safetensors file or the index of several.")
    if not store.has(checked_relative_path(named, where)):
        raise MpkcError(f"{where} names {named!r}, which is missing. Fetch that file, or remove the key.")
    return named


def _read_sharded_layout(store: Store, index: str, prefixes: tuple[str, ...]) -> WeightLayout:
    shard_of_tensor = _read_index(store, index)
    for shard in sorted(set(shard_of_tensor.values())):
        checked_relative_path(shard, store.source.describe_file(index))
    shards = sorted({shard for name, shard in shard_of_tensor.items() if name.startswith(prefixes)})
    for shard in shards:
        if not store.has(shard):
            raise MpkcError(
                f"{store.source.describe_file(shard)} is missing, though the index names it. "
                "Download or copy the model again."
            )
    with ThreadPoolExecutor(PARALLEL_FILES) as pool:
        headers = dict(zip(shards, pool.map(partial(read_header, store), shards), strict=True))

    # As in transformers, a tensor counts even if the index omits it. The index decides between duplicates.
    tensors = {name: tensor for header in headers.values() for name, tensor in header.items()}
    for name, shard in shard_of_tensor.items():
        if shard not in headers:
            continue
        if name not in headers[shard]:
            raise MpkcError(
                f"The index puts tensor {name!r} in {store.source.describe_file(shard)}, which lacks it. "
                "The files may be of different versions: download or copy the model again."
            )
        tensors[name] = headers[shard][name]
    return WeightLayout((index, *shards), tensors)


def _read_index(store: Store, index: str) -> dict[str, str]:
    where = store.source.describe_file(index)
    weight_map = parse_json(read_whole(store, index), where).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict) or not all(isinstance(v, str) for v in weight_map.values()):
        raise MpkcError(f"{where} has no 'weight_map' from tensor names to file names. Fetch the index again.")
    return weight_map


def missing_config(store: Store) -> MpkcError:
    return _other_format(store) or MpkcError(
        f"There is no config.json in {store.source}. Give the folder or Hub id of a model in the transformers format."
    )


def _missing_weights(store: Store) -> MpkcError:
    if error := _other_format(store):
        return error
    if unindexed := _first_with_suffix(store, ".safetensors"):
        return MpkcError(
            f"There is {unindexed!r} in {store.source}, but no model.safetensors or model.safetensors.index.json. "
            "Fetch the index, or save the model again with transformers' save_pretrained."
        )
    if pickled := _first_with_suffix(store, *_PICKLE_SUFFIXES):
        return MpkcError(
            f"The weights in {store.source} are pickled ({pickled!r}), and unpickling can run code. "
            "Convert them to safetensors: load the model with transformers and call save_pretrained."
        )
    return MpkcError(
        f"There are no weights in {store.source}: neither model.safetensors nor model.safetensors.index.json. "
        f"Give a checkpoint that has them, or build with {option('config_only', True)}."
    )


def _other_format(store: Store) -> MpkcError | None:
    if "adapter_config.json" in store.names():
        return MpkcError(
            f"There is only a LoRA adapter in {store.source}. "
            f"Give the model that it was trained on, and run that with {option('lora', 'ADAPTER')}."
        )
    if gguf := _first_with_suffix(store, ".gguf"):
        return MpkcError(
            f"The model in {store.source} is in the GGUF format ({gguf!r}), which mpkc doesn't read. "
            "Give the safetensors checkpoint that it was made from."
        )
    return None


def _first_with_suffix(store: Store, *suffixes: str) -> str | None:
    return min((name for name in store.names() if name.lower().endswith(suffixes)), default=None)
