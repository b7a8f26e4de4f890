"""The files of one commit of a Hub model. The cache answers first, and the network only what the cache can't."""

import logging
import re
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple

from runtime_loader.checkpoint.hub_cache import HubCache
from runtime_loader.checkpoint.hub_errors import HubUnreachableError, explained_hub_errors
from runtime_loader.checkpoint.source import Source
from runtime_loader.checkpoint.store import FileStart, FolderStore, read_local_start
from runtime_loader.errors import MpkcError

logger = logging.getLogger("mpkc")

_COMMIT_HASH = re.compile(r"[0-9a-f]{40}")


class _Listing(NamedTuple):
    commit: str
    names: frozenset[str]


class HubStore:
    """Existence is decided by the commit's file list, as mirrors don't all answer 404 for a file that is absent."""

    def __init__(self, repo_id: str, revision: str) -> None:
        self._repo_id = repo_id
        self._cache = HubCache(repo_id)
        self._listing: _Listing | HubUnreachableError | None = None
        self._commit = self._pin(revision)
        self.source = Source(kind="hub", location=repo_id, revision=self._commit)

    def names(self) -> frozenset[str]:
        return self._list(self._commit).names

    def list_folder(self, folder: str) -> list[str]:
        try:
            return [name for name in self.names() if name.rpartition("/")[0] == folder]
        except HubUnreachableError:
            return FolderStore(self._cache.snapshot(self._commit)).list_folder(folder)

    def has(self, name: str) -> bool:
        if self.is_local(name):
            return True
        if self._cache.is_known_absent(self._commit, name):
            return False
        try:
            exists = name in self.names()
        except HubUnreachableError:
            logger.info("%r is not in the Hub cache and the Hub can't be asked, so it is taken to be absent.", name)
            return False
        if not exists:
            self._cache.record_absent(self._commit, name)
        return exists

    def is_local(self, name: str) -> bool:
        return self._cache.file(self._commit, name) is not None

    def fetch(self, name: str) -> Path:
        if cached := self._cache.file(self._commit, name):
            return cached
        from huggingface_hub import hf_hub_download

        with explained_hub_errors(self._repo_id, self._commit):
            return Path(hf_hub_download(self._repo_id, name, revision=self._commit))

    def read_start(self, name: str, length: int) -> FileStart:
        if cached := self._cache.file(self._commit, name):
            return read_local_start(cached, length)
        with explained_hub_errors(self._repo_id, self._commit):
            return _download_start(self._repo_id, self._commit, name, length)

    def _pin(self, revision: str) -> str:
        if _COMMIT_HASH.fullmatch(revision) and self._cache.has_snapshot(revision):
            return revision
        try:
            commit = self._list(revision).commit
        except HubUnreachableError:
            cached = self._cache.commit_of(revision)
            if not cached or not self._cache.has_snapshot(cached):
                raise
            logger.info("The Hub can't be asked, so %r is taken from the cache, at %s.", self._repo_id, cached[:12])
            return cached
        if commit != revision:
            self._cache.record_commit(revision, commit)
        return commit

    def _list(self, revision: str) -> _Listing:
        """A failure is kept too, so that a dead network costs one timeout and not one a file."""
        if self._listing is None:
            try:
                self._listing = _download_listing(self._repo_id, revision)
            except HubUnreachableError as error:
                self._listing = error
        if isinstance(self._listing, HubUnreachableError):
            raise self._listing
        return self._listing


def _download_listing(repo_id: str, revision: str) -> _Listing:
    from huggingface_hub import HfApi, constants

    with explained_hub_errors(repo_id, revision):
        info = HfApi().model_info(repo_id, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    if info.sha is None or not _COMMIT_HASH.fullmatch(info.sha):
        raise MpkcError(f"{constants.ENDPOINT} gave no commit for {repo_id!r}. Check that HF_ENDPOINT names a Hub.")
    return _Listing(info.sha, frozenset(sibling.rfilename for sibling in info.siblings or ()))


def _download_start(repo_id: str, commit: str, name: str, length: int) -> FileStart:
    """Streams the answer, so that a server that ignores the range is cut off and doesn't send the whole file."""
    from huggingface_hub import constants, get_session, hf_hub_url, hf_raise_for_status
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    url = hf_hub_url(repo_id, name, revision=commit)
    headers = {**build_hf_headers(), "Range": f"bytes=0-{length - 1}", "Accept-Encoding": "identity"}
    with get_session().stream("GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT) as response:
        if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return FileStart(b"", 0)
        hf_raise_for_status(response)
        data = bytearray()
        for chunk in response.iter_bytes():
            data += chunk
            if len(data) > length:
                break
        size = response.headers.get("Content-Range", "").rpartition("/")[2] or response.headers["Content-Length"]
        return FileStart(bytes(data[:length]), int(size))
