"""The files of one commit of a Hub model. The cache answers first, and the network only what the cache can't."""

import json
import logging
from contextlib import suppress
from pathlib import Path

from runtime_loader.checkpoint.hub_requests import (
    COMMIT_HASH,
    RETRIES,
    HubUnavailableError,
    Listing,
    download_file,
    download_listing,
    download_start,
    explained_hub_errors,
)
from runtime_loader.checkpoint.store import CONFIG_FILE, FileStart, Source, read_local_start
from runtime_loader.errors import MpkcError
from runtime_loader.support.files import parse_json

logger = logging.getLogger("mpkc")


class HubStore:
    """Only the commit's file list shows that a file is absent: a cache may be partial, and not all mirrors say 404."""

    def __init__(self, repo_id: str, revision: str, anchors: tuple[str, ...] = (CONFIG_FILE,)) -> None:
        """The cache knows a revision through one of `anchors`: files at the top level that every use downloads."""
        self._repo_id, self._anchors = repo_id, anchors
        self._names: frozenset[str] | None = None
        self._commit = self._pin(revision)
        self.source = Source(kind="hub", location=repo_id, revision=self._commit)

    def names(self) -> frozenset[str]:
        if self._names is None:
            self._names = _recall_names(self._repo_id, self._commit) or self._ask_for_names()
        return self._names

    def list_folder(self, folder: str) -> list[str]:
        return [name for name in self.names() if name.rpartition("/")[0] == folder]

    def has(self, name: str) -> bool:
        return self.is_local(name) or name in self.names()

    def is_local(self, name: str) -> bool:
        return self._cached(name, self._commit) is not None

    def fetch(self, name: str) -> Path:
        return self._cached(name, self._commit) or download_file(self._repo_id, self._commit, name)

    def read_start(self, name: str, length: int) -> FileStart:
        if cached := self._cached(name, self._commit):
            return read_local_start(cached, length)
        return download_start(self._repo_id, self._commit, name, length)

    def _pin(self, revision: str) -> str:
        snapshot = self._snapshot(revision)
        cached_commit = snapshot.name if snapshot else None
        if cached_commit == revision:
            return revision
        try:
            # A retry waits for as long as the Hub asks, which is not worth it when the cache can stand in.
            listing = download_listing(self._repo_id, revision, retries=0 if cached_commit else RETRIES)
        except HubUnavailableError as error:
            if cached_commit is None:
                raise
            logger.info("%r is taken from the cache, at %s, as %s.", self._repo_id, cached_commit[:12], error.reason)
            return cached_commit
        self._names = listing.names
        _remember_names(self._repo_id, listing)
        anchor = next((name for name in self._anchors if name in listing.names), None)
        if listing.commit != cached_commit and anchor and not COMMIT_HASH.fullmatch(revision):
            download_file(self._repo_id, revision, anchor)  # This is how the cache learns a branch's commit.
        return listing.commit

    def _ask_for_names(self) -> frozenset[str]:
        """Offline mode is the user's word that the cache is the whole model, as it is to transformers."""
        from huggingface_hub import constants

        if constants.HF_HUB_OFFLINE and (snapshot := self._snapshot(self._commit)):
            logger.warning(
                "HF_HUB_OFFLINE is set and the cache has no list of the files of %r, so those in %r count as all.",
                self._repo_id,
                str(snapshot),
            )
            return frozenset(path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if not path.is_dir())
        try:
            listing = download_listing(self._repo_id, self._commit)
        except HubUnavailableError as error:
            raise MpkcError(
                f"{error.message}\nThe cache does not show whether its files are all of the model's. "
                "If you know that they are, set HF_HUB_OFFLINE=1."
            ) from error
        _remember_names(self._repo_id, listing)
        return listing.names

    def _snapshot(self, revision: str) -> Path | None:
        """The cache's folder for a revision, which is named after the commit."""
        return next((path.parent for name in self._anchors if (path := self._cached(name, revision))), None)

    def _cached(self, name: str, revision: str) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        with explained_hub_errors(self._repo_id, revision):
            path = try_to_load_from_cache(self._repo_id, name, revision=revision)
        return Path(path) if isinstance(path, str) else None


def _recall_names(repo_id: str, commit: str) -> frozenset[str] | None:
    """The file list that mpkc kept, or else the one that `snapshot_download` keeps in newer huggingface_hub."""
    import huggingface_hub

    with suppress(OSError, MpkcError):
        return frozenset(parse_json(_names_file(repo_id, commit).read_bytes(), "The file list")) or None
    if hasattr(huggingface_hub, "get_cached_repo_tree"):
        with suppress(huggingface_hub.errors.CachedRepoTreeNotFoundError):
            return frozenset(file.path for file in huggingface_hub.get_cached_repo_tree(repo_id, revision=commit))
    return None


def _remember_names(repo_id: str, listing: Listing) -> None:
    """Keeps a commit's file list in the cache, if that is writable. A list cut short is no JSON, and counts as none."""
    if _recall_names(repo_id, listing.commit) != listing.names:
        path = _names_file(repo_id, listing.commit)
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(dict.fromkeys(sorted(listing.names))))


def _names_file(repo_id: str, commit: str) -> Path:
    """The file list lies in the model's folder of the cache, so that it is copied and deleted with the model."""
    from huggingface_hub import constants
    from huggingface_hub.file_download import repo_folder_name

    return Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo_id, repo_type="model"), "mpkc", f"{commit}.json")
