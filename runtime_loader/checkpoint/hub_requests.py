"""The three things that are asked of the Hub, each with bounded retries, and messages for their failures."""

import errno
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple, TypeVar
from urllib.parse import quote

from runtime_loader.checkpoint.store import FileStart
from runtime_loader.errors import MpkcError

COMMIT_HASH = re.compile(r"[0-9a-f]{40}")
RETRIES = 3

_PASSING_STATUSES = (408, 429, *range(500, 600))
_RESTART_SECONDS = 10
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.ENOTDIR)
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"

T = TypeVar("T")


class HubUnavailableError(MpkcError):
    """The Hub did not serve a request, so the cache may stand in for it. `reason` says why, in a few words."""

    def __init__(self, message: str, reason: str = "", may_pass: bool = False) -> None:
        super().__init__(message)
        self.reason, self.may_pass = reason, may_pass


class Listing(NamedTuple):
    commit: str
    names: frozenset[str]


def download_listing(repo_id: str, revision: str, retries: int = RETRIES) -> Listing:
    """A revision's commit and files. `HfApi.model_info` makes the same request, but never retries it."""
    from huggingface_hub import constants, hf_raise_for_status
    from huggingface_hub.utils import build_hf_headers, http_backoff  # type: ignore[attr-defined]

    def download() -> Listing:
        response = http_backoff(
            "GET",
            f"{constants.ENDPOINT}/api/models/{repo_id}/revision/{quote(revision, safe='')}",
            headers=build_hf_headers(),
            timeout=constants.HF_HUB_ETAG_TIMEOUT,
            max_retries=retries,
            retry_on_status_codes=_PASSING_STATUSES,
        )
        hf_raise_for_status(response)
        match response.json():
            case {"sha": str(commit), "siblings": [*files]} if COMMIT_HASH.fullmatch(commit):
                return Listing(commit, frozenset(str(file["rfilename"]) for file in files))
        raise ValueError("its answer is no list of files; does HF_ENDPOINT name a Hub?")

    return _with_restarts(download, repo_id, revision, retries)


def download_file(repo_id: str, revision: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(_with_restarts(lambda: hf_hub_download(repo_id, name, revision=revision), repo_id, revision))


def download_start(repo_id: str, commit: str, name: str, length: int) -> FileStart:
    """The start of a file. The answer is streamed, so that a server that ignores the range can be cut off.

    `HfApi.parse_safetensors_file_metadata` would hold that server's whole file in memory. Nor does it give the size of
    the header or of the file, which place the tensors and show that a file is cut short.
    """
    from huggingface_hub import constants, hf_hub_url, hf_raise_for_status
    from huggingface_hub.utils import build_hf_headers, http_stream_backoff  # type: ignore[attr-defined]

    def download() -> FileStart:
        with http_stream_backoff(
            "GET",
            hf_hub_url(repo_id, name, revision=commit),
            headers={**build_hf_headers(), "Range": f"bytes=0-{length - 1}", "Accept-Encoding": "identity"},
            timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
            max_retries=RETRIES,
            retry_on_status_codes=_PASSING_STATUSES,
        ) as response:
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

    return _with_restarts(download, repo_id, commit)


def _with_restarts(transfer: Callable[[], T], repo_id: str, revision: str, limit: int = RETRIES) -> T:
    """huggingface_hub does not retry a 5xx in place of a file's body, nor in every version an answer that breaks off.

    The deadline keeps these restarts from multiplying the retries that it does make.
    """
    deadline, restarts = None, 0
    while True:
        try:
            with explained_hub_errors(repo_id, revision):
                return transfer()
        except HubUnavailableError as error:
            deadline = deadline or time.monotonic() + _RESTART_SECONDS
            if not error.may_pass or restarts == limit or time.monotonic() > deadline:
                raise
        time.sleep(2**restarts)
        restarts += 1


@contextmanager
def explained_hub_errors(repo_id: str, revision: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The HTTP library, and so the base class of its errors, varies with the version.
        raise _explain(error, repo_id, revision) from error


@contextmanager
def explained_upload_errors(repo_id: str) -> Iterator[None]:
    from huggingface_hub import constants, errors

    try:
        yield
    except Exception as error:
        reason, cure = str(error).strip().partition("\n")[0] or type(error).__name__, "Check the network, and try again"
        if isinstance(error, errors.OfflineModeIsEnabled):
            reason, cure = "HF_HUB_OFFLINE is set", "Unset it"
        elif isinstance(error, errors.HfHubHTTPError):
            status = error.response.status_code
            reason = f"HTTP {status}" + (f", {error.server_message}" if error.server_message else "")
            cure = f"Check the name, and {_LOG_IN} with a token that may write" if status in (401, 403) else "Try again"
        raise MpkcError(f"Can't push to {repo_id!r} at {constants.ENDPOINT} ({reason}). {cure}.") from error


def _explain(error: BaseException, repo_id: str, revision: str) -> MpkcError:
    from huggingface_hub import constants, errors

    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ is not None:
        error = error.__cause__
    if isinstance(error, errors.RevisionNotFoundError):
        return MpkcError(f"{repo_id!r} has no revision {revision!r}. Give one of its branches, tags or commits.")
    if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
        return MpkcError(
            f"Can't store {repo_id!r} in the Hub cache, {constants.HF_HUB_CACHE!r}: {error.strerror}. "
            "Set HF_HOME to a writable folder with enough room."
        )

    may_pass = not isinstance(error, errors.OfflineModeIsEnabled)
    if not may_pass:
        reason, cure = "HF_HUB_OFFLINE is set", "Unset it"
    elif isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        reason, cure = f"{constants.ENDPOINT} answers with HTTP {status}", "Try again later"
        if status not in _PASSING_STATUSES:
            return HubUnavailableError(_explain_refusal(error, status, repo_id, revision), reason)
    else:
        detail = str(error).strip().partition("\n")[0] or type(error).__name__
        reason, cure = f"{constants.ENDPOINT} can't be reached ({detail})", "Check the network"
    lack = f"The Hub cache lacks what is needed of {repo_id!r}"
    return HubUnavailableError(f"{lack}, and {reason}. {cure}, or give a folder with the model.", reason, may_pass)


def _explain_refusal(error: Exception, status: int, repo_id: str, revision: str) -> str:
    from huggingface_hub import constants, errors

    if isinstance(error, errors.GatedRepoError):
        return f"{repo_id!r} is gated. Accept its terms at {constants.ENDPOINT}/{repo_id}, then {_LOG_IN}."
    if isinstance(error, errors.RepositoryNotFoundError):
        return (
            f"{repo_id!r} is neither a folder nor a model on the Hub. "
            f"Check the spelling; if the model is private, {_LOG_IN}."
        )
    return (
        f"The Hub refused {repo_id!r} at revision {revision!r} (HTTP {status}). "
        f"Check the spelling of both; if the model needs access rights, {_LOG_IN}."
    )
