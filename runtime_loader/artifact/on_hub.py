"""Artifacts as repositories of the Hub. One holds the artifact's files under their own names."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from runtime_loader.artifact.manifest import CUBIN_FILE, FORMAT, MANIFEST_FILE, MAX_MANIFEST_DEPTH
from runtime_loader.checkpoint.checkpoint import HUB_ID
from runtime_loader.checkpoint.hub import HubStore
from runtime_loader.checkpoint.hub_requests import explained_upload_errors
from runtime_loader.checkpoint.layout import PARALLEL_FILES
from runtime_loader.checkpoint.store import CONFIG_FILE, read_whole
from runtime_loader.errors import MpkcError
from runtime_loader.support.files import checked_relative_path, parse_json, real_path


def names_a_repository(name: str | os.PathLike[str]) -> bool:
    """Whether it is a Hub id, and no path here. An owner is required, so that a mistyped `out` asks no server."""
    return (
        isinstance(name, str) and "/" in name and bool(HUB_ID.fullmatch(name)) and not os.path.lexists(real_path(name))
    )


def download_artifact(repo_id: str) -> Path | None:
    """The artifact's folder in the Hub's cache, or None if the repository holds no artifact."""
    store = _open_store(repo_id)
    if (names := _artifact_files(store)) is None:
        return None
    with ThreadPoolExecutor(PARALLEL_FILES) as pool:  # What the repository lacks is named when the artifact is opened.
        list(pool.map(store.fetch, filter(store.has, names)))
    return store.fetch(MANIFEST_FILE).parent


def upload_artifact(folder: Path, names: list[str], repo_id: str) -> str:
    """Makes one commit, which replaces any earlier artifact and no other file. Gives the repository's address."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    api, names = HfApi(), [*names, MANIFEST_FILE]
    with explained_upload_errors(repo_id):
        # Nobody should publish a fine-tune by accident. A repository that exists keeps its visibility.
        url = api.create_repo(repo_id, private=True, exist_ok=True)
    store = _open_store(url.repo_id)
    present, earlier = store.names(), set(_artifact_files(store) or ())
    if foreign := present.intersection(names) - earlier:
        raise MpkcError(
            f"{url.repo_id!r} has a {min(foreign)!r} that mpkc did not write, and would lose it. Give a new repository."
        )
    with explained_upload_errors(repo_id):
        additions = [CommitOperationAdd(name, folder / name) for name in names]
        deletions = [CommitOperationDelete(name) for name in sorted((present & earlier).difference(names))]
        api.create_commit(
            url.repo_id,
            [*deletions, *additions],
            commit_message="Upload an mpkc artifact",
            parent_commit=store.source.revision,
        )
    return str(url)


def _open_store(repo_id: str) -> HubStore:
    return HubStore(repo_id, "main", anchors=(CONFIG_FILE, MANIFEST_FILE))


def _artifact_files(store: HubStore) -> list[str] | None:
    """Other tools write a manifest.json too, so it is not read unless a kernel lies beside it."""
    if not (store.has(CUBIN_FILE) and store.has(MANIFEST_FILE)):
        return None
    where = store.source.describe_file(MANIFEST_FILE)
    match parse_json(read_whole(store, MANIFEST_FILE), where, MAX_MANIFEST_DEPTH):
        case {"format": str(kind), "files": dict(files)} if kind == FORMAT:
            return [MANIFEST_FILE, *(checked_relative_path(name, where) for name in files)]
    return None
