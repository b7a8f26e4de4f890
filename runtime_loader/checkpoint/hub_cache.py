"""One model's part of the Hub cache, in the layout that huggingface_hub documents and transformers shares."""

import uuid
from contextlib import suppress
from pathlib import Path


class HubCache:
    """huggingface_hub records branches and absent files only as a side effect of requests for single files.

    A pinned commit and a file list make no such requests, so they are recorded here, for later use with no network.
    """

    def __init__(self, repo_id: str) -> None:
        from huggingface_hub import constants

        self._folder = Path(constants.HF_HUB_CACHE) / f"models--{repo_id.replace('/', '--')}"

    def commit_of(self, revision: str) -> str | None:
        try:
            return (self._folder / "refs" / revision).read_text().strip()
        except OSError:
            return None

    def snapshot(self, commit: str) -> Path:
        return self._folder / "snapshots" / commit

    def has_snapshot(self, commit: str) -> bool:
        return self.snapshot(commit).is_dir()

    def file(self, commit: str, name: str) -> Path | None:
        path = self._folder / "snapshots" / commit / name
        return path if _is_file(path) else None

    def is_known_absent(self, commit: str, name: str) -> bool:
        return _is_file(self._folder / ".no_exist" / commit / name)

    def record_commit(self, revision: str, commit: str) -> None:
        if self.commit_of(revision) != commit:
            self._write(Path("refs", revision), commit)

    def record_absent(self, commit: str, name: str) -> None:
        self._write(Path(".no_exist", commit, name), "")

    def _write(self, relative_path: Path, text: str) -> None:
        """Publishes by rename, as other processes share the cache. A read-only cache only loses the record."""
        path = self._folder / relative_path
        draft = self._folder / f"{uuid.uuid4().hex}.incomplete"
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(text)
            draft.replace(path)


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:
        return False
