"""Explains an absent file by what the checkpoint holds in its place."""

from runtime_loader.checkpoint.store import Store
from runtime_loader.errors import MpkcError, option

_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")


def missing_config(store: Store) -> MpkcError:
    return _other_format(store) or MpkcError(
        f"There is no config.json in {store.source}. Give the folder or Hub id of a model in the transformers format."
    )


def missing_weights(store: Store) -> MpkcError:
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


def missing_shard(store: Store, shard: str) -> MpkcError:
    return MpkcError(
        f"{store.source.describe_file(shard)} is missing, though the index names it. Download or copy the model again."
    )


def _other_format(store: Store) -> MpkcError | None:
    if "adapter_config.json" in store.names():
        return MpkcError(
            f"There is only a LoRA adapter in {store.source}. "
            "Merge it into its base model (PEFT's merge_and_unload, then save_pretrained) and give the result."
        )
    if gguf := _first_with_suffix(store, ".gguf"):
        return MpkcError(
            f"The model in {store.source} is in the GGUF format ({gguf!r}), which mpkc doesn't read. "
            "Give the safetensors checkpoint that it was made from."
        )
    return None


def _first_with_suffix(store: Store, *suffixes: str) -> str | None:
    return min((name for name in store.names() if name.lower().endswith(suffixes)), default=None)
