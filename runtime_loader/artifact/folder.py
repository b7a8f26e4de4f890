"""Opens an artifact's folder, and checks its files against the manifest."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from pydantic import ValidationError

from runtime_loader.artifact.manifest import (
    CUBIN_FILE,
    FORMAT,
    FORMAT_VERSION,
    MANIFEST_FILE,
    MAX_MANIFEST_DEPTH,
    Manifest,
    StoredFile,
)
from runtime_loader.artifact.on_hub import download_artifact, names_a_repository
from runtime_loader.artifact.settings import show
from runtime_loader.errors import MpkcError, UsageError, option
from runtime_loader.format1.manifest import migrate
from runtime_loader.support.files import checked_relative_path, int64, parse_json, real_path

_CURE = "Copy the artifact again, or rebuild it."


@dataclass(frozen=True)
class Artifact:
    folder: Path
    manifest: Manifest
    recompiled: Mapping[str, bytes] = field(default_factory=dict)
    """Files that stand in for those in the folder."""

    def for_each_target(self) -> "list[Artifact]":
        """Views of this artifact, in each of which `manifest.kernel` is one of its kernels."""
        kernels = (self.manifest.kernel, *self.manifest.other_kernels)
        views = (
            {"kernel": kernel, "other_kernels": kernels[:n] + kernels[n + 1 :]} for n, kernel in enumerate(kernels)
        )
        return [replace(self, manifest=self.manifest.model_copy(update=view)) for view in views]

    def for_target(self, name: str | None) -> "Artifact":
        """With None, the first."""
        views = {view.manifest.kernel.requires.target: view for view in self.for_each_target()}
        if name is not None and name.lower() not in views:
            raise UsageError(f"{option('target', name)} is not in this artifact, which has {', '.join(views)}.")
        return self if name is None else views[name.lower()]

    def for_each_host(self) -> "list[Artifact]":
        """Views in which `manifest.kernel` is one host's, and the model ties only weights that this host has."""
        model, views = self.manifest.model, []
        if not (model and self.manifest.kernel.other_hosts):
            return [self]
        for kernel in self.manifest.kernel.hosts:
            names = {step.origin.name for step in kernel.pack_steps}
            tied = {alias: source for alias, source in model.tied.items() if source in names}
            view = {"kernel": kernel, "other_kernels": (), "model": model.model_copy(update={"tied": tied})}
            views.append(replace(self, manifest=self.manifest.model_copy(update=view)))
        return views

    def require_one_host(self) -> None:
        if (hosts := len(self.manifest.kernel.hosts)) > 1:
            processes = hosts * self.manifest.kernel.requires.gpus
            raise UsageError(
                f"The artifact was built with {option('hosts', hosts)}, and needs {processes} processes. Start `run`, "
                f"`chat` or `serve` with `mpirun -n {processes}`, or give `mpkc.load` a communicator."
            )

    def read(self, name: str) -> bytes:
        """One of the files of `manifest.kernel`."""
        if (name := self.manifest.kernel.folder + name) in self.recompiled:
            return self.recompiled[name]
        if name not in self.manifest.files:
            raise MpkcError(f"The manifest in {str(self.folder)!r} lists no {name!r}. {_CURE}")
        return (self.folder / name).read_bytes()

    def check_files(self, hash_weights: bool) -> None:
        for name, expected in self.manifest.files.items():
            path = self.folder / checked_relative_path(name, f"The manifest in {str(self.folder)!r}")
            if not path.is_file():
                raise MpkcError(f"{str(path)!r} is missing. {_CURE}")
            if (size := path.stat().st_size) != expected.bytes:
                raise MpkcError(f"{str(path)!r} has {size} bytes, and the manifest says {expected.bytes}. {_CURE}")
            if (hash_weights or not name.endswith(".safetensors")) and describe_file(path) != expected:
                raise MpkcError(f"{str(path)!r} does not have the SHA-256 that the manifest gives for it. {_CURE}")

    def require(self, capability: str) -> None:
        if (capability == "call") != (self.manifest.model is None):
            found, loader = ("a language model", "load") if self.manifest.model else ("a function", "load_function")
            raise MpkcError(f"{str(self.folder)!r} holds {found}, which cannot do this. `mpkc.{loader}` opens it.")
        if capability not in self.manifest.kernel.capabilities:
            able = ", ".join(self.manifest.kernel.capabilities)
            raise MpkcError(f"This artifact can do {able}, but not {capability}. Rebuild it from a model that can.")


def describe_file(path: Path) -> StoredFile:
    with path.open("rb") as file:
        return StoredFile(sha256=hashlib.file_digest(file, "sha256").hexdigest(), bytes=path.stat().st_size)


def open_artifact(folder: str | os.PathLike[str]) -> Artifact:
    """`folder` may also be the id of a Hub repository that holds an artifact."""
    downloaded = download_artifact(os.fspath(folder)) if names_a_repository(folder) else None
    path = (downloaded or real_path(folder)) / MANIFEST_FILE
    fields = parse_json(path.read_bytes(), repr(str(path)), MAX_MANIFEST_DEPTH, int64) if path.is_file() else {}
    if fields.get("format") != FORMAT:
        is_absent = not path.parent.exists() and not names_a_repository(folder)
        hint = " There is no such folder, and a Hub id has the form OWNER/NAME." * is_absent
        raise MpkcError(f"{os.fspath(folder)!r} is not an artifact.{hint} Make one with `mpkc build MODEL -o OUT`.")
    if (version := fields.get("format_version")) not in range(1, FORMAT_VERSION + 1):
        raise MpkcError(
            f"{str(path)!r} has format version {show(version)}, and this mpkc reads up to version {FORMAT_VERSION}. "
            "Upgrade mpkc, or rebuild the artifact."
        )
    try:
        artifact = Artifact(path.parent, Manifest.model_validate(migrate(fields) if version == 1 else fields))
    except ValidationError as error:
        first = error.errors()[0]
        raise MpkcError(
            f"{str(path)!r} is damaged at {'.'.join(map(str, first['loc']))}: {first['msg']}. {_CURE}"
        ) from None
    for kernel in (host for view in artifact.for_each_target() for host in view.manifest.kernel.hosts):
        if kernel.folder + CUBIN_FILE not in artifact.manifest.files:
            raise MpkcError(f"{str(path)!r} lists no {kernel.folder}{CUBIN_FILE}. {_CURE}")
    artifact.check_files(hash_weights=False)
    return artifact
