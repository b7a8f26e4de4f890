"""One `mpkc build`: reads the model, settles the options, and then gives the key or writes the artifact."""

import json
import logging
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path

from mpkc.frontend import Model, lower_model
from mpkc.frontend.kv_cache import with_cache_dtype
from mpkc.frontend.model import is_only_a_drafter
from mpkc.ir.rows import MAX_DRAFTS
from mpkc.pipeline.cache import ARTIFACTS_FOLDER, compile_cached, digest, kernel_key
from mpkc.pipeline.compiled import Compiled
from mpkc.pipeline.compression import pays_to_compress
from mpkc.pipeline.model_source import name_of, open_model, read_text_files
from mpkc.pipeline.output import listed_files, write_artifact
from mpkc.pipeline.staging import check_creatable
from mpkc.pipeline.target_selection import choose_targets
from mpkc.pipeline.tuning import TuningArgument, read_tuning, with_plans
from mpkc.targets.target import MAX_GPUS, Target, TargetArgument, presets
from runtime_loader.artifact.folder import describe_file, open_artifact
from runtime_loader.artifact.manifest import (
    BUNDLE_FOLDER,
    CACHE_DTYPES,
    DRAFTER_BUNDLE_FOLDER,
    MAX_BATCH,
    DrafterInfo,
    Kernel,
    Manifest,
    ModelInfo,
)
from runtime_loader.checkpoint import Source
from runtime_loader.errors import MpkcError, UsageError, option
from runtime_loader.support.files import parse_json
from runtime_loader.text.files import MODEL_CONFIG
from runtime_loader.weights.binding import check_origins, check_ties, narrowed_to
from runtime_loader.weights.formats import quantized_formats

logger = logging.getLogger("mpkc")


@dataclass(frozen=True, kw_only=True)
class Options:
    gpus: int = 1
    hosts: int = 1
    target: TargetArgument | Sequence[TargetArgument] | None = None
    sms: int | None = None
    max_seq_len: int | None = None
    max_batch: int = 64
    revision: str | None = None
    config_only: bool = False
    bundle_weights: bool = False
    quantize: str | None = None
    compress: bool | None = None
    draft: str | os.PathLike[str] | None = None
    draft_tokens: int | None = None
    kv_cache_dtype: str = "bf16"
    tuning: TuningArgument | Sequence[TuningArgument] | None = None

    def __post_init__(self) -> None:
        for name in ("gpus", "hosts", "sms", "max_seq_len", "max_batch", "draft_tokens"):
            if isinstance(value := getattr(self, name), Integral):
                object.__setattr__(self, name, int(value))  # NumPy's integers would reach the manifest.
            elif value is not None or name in ("gpus", "hosts", "max_batch"):
                raise UsageError(f"{option(name)} must be a whole number, not {value!r}.")
        if self.config_only and self.bundle_weights:
            raise UsageError(
                f"{option('config_only')} reads no weights, so {option('bundle_weights')} has none to copy. "
                "Drop one of them."
            )
        if self.quantize not in (None, *quantized_formats()):
            names = " or ".join(quantized_formats())
            raise UsageError(f"{option('quantize')} must be {names}, not {self.quantize!r}.")
        if self.kv_cache_dtype not in (*CACHE_DTYPES,):
            names = " or ".join(CACHE_DTYPES)
            raise UsageError(f"{option('kv_cache_dtype')} must be {names}, not {self.kv_cache_dtype!r}.")
        if not 1 <= self.gpus <= MAX_GPUS:
            raise UsageError(f"{option('gpus')} must be from 1 to {MAX_GPUS}, not {self.gpus}.")
        if self.hosts < 1:
            raise UsageError(f"{option('hosts')} must be at least 1, not {self.hosts}.")
        for name in ("draft", "tuning") if self.hosts > 1 else ():
            if getattr(self, name):
                raise UsageError(f"{option(name)} works on one host only. Drop it, or {option('hosts')}.")
        if not 1 <= self.max_batch <= MAX_BATCH:
            raise UsageError(f"{option('max_batch')} must be from 1 to {MAX_BATCH}, not {self.max_batch}.")
        if not isinstance(self.draft, str | os.PathLike | None):
            raise UsageError(f"{option('draft')} must be ngram, mtp, a folder or a Hub id, not {self.draft!r}.")
        if self.draft_tokens is not None and self.draft is None:
            raise UsageError(f"{option('draft_tokens')} needs {option('draft')}. Add that, or drop it.")
        if self.draft_tokens is not None and not 1 <= self.draft_tokens <= MAX_DRAFTS:
            raise UsageError(f"{option('draft_tokens')} must be from 1 to {MAX_DRAFTS}, not {self.draft_tokens}.")
        if self.max_seq_len is not None and self.max_seq_len < 2:
            raise UsageError(f"{option('max_seq_len')} must be at least 2, not {self.max_seq_len}.")


class BuildJob:
    def __init__(self, model: str | os.PathLike[str], options: Options) -> None:
        self._options = options
        shaping = {"max_batch": options.max_batch, "gpus": options.gpus}
        files = [options.tuning] if isinstance(options.tuning, str | os.PathLike) else options.tuning or ()
        tunings = list(map(read_tuning, files))
        targets = choose_targets(options.target, options.sms, options.gpus, [x.subject.target for x in tunings])
        self._checkpoint = open_model(model, options.revision, options.config_only)
        whole = self._checkpoint
        name = name_of(whole.source) if whole else os.fspath(model).lower()
        config = whole.config() if whole else parse_json(presets()[name].read_bytes(), f"preset {name}")
        if is_only_a_drafter(config):
            raise MpkcError(
                f"{name!r} is a drafter. Build the model that it was made for, and give it as {option('draft')}."
            )
        self._model = lower_model(config, options.quantize, whole if whole and not options.config_only else ())
        if whole and not options.config_only:
            self._checkpoint = narrowed_to(whole, self._model.graph.origins, self._model.tied)
            check_origins(self._model.graph.origins, self._checkpoint.tensor_infos(), self._model.tied)
        self._text_files = read_text_files(whole) if whole else {}
        graph, self._drafter = with_cache_dtype(self._model.graph, options.kv_cache_dtype), None
        if options.draft is not None:
            from mpkc.pipeline.drafter_source import Drafted, find_drafter  # Other builds start sooner without it.

            drafted = Drafted(self._model, config, whole)
            self._drafter = find_drafter(options.draft, options.draft_tokens, drafted, options.config_only)
            graph = replace(graph, drafter=self._drafter.drafter)
        self._model = replace(self._model, graph=graph)
        self._targets = [
            x.model_copy(
                update={"compress": pays_to_compress(graph, x) if options.compress is None else bool(options.compress)}
            )
            for x in with_plans([x.model_copy(update=shaping) for x in targets], graph, tunings)
        ]
        self._info = ModelInfo(
            name=name,
            model_type=self._model.model_type,
            vocab_size=self._model.vocab_size,
            max_seq_len=_max_seq_len(self._model, options.max_seq_len),
            settings=self._model.settings,
            tied=self._model.tied,
            short_context=self._model.short_context,
        )

    def key(self) -> str:
        """Changes whenever any byte of the artifact would."""
        parts: list[str | bytes] = [kernel_key(self._model.graph, target) for target in self._targets]
        parts += [f"{self._options.hosts} hosts"] * (self._options.hosts > 1)
        parts += [repr(self._info), repr(self._source), *([repr(self._drafter_info)] if self._drafter_info else [])]
        parts += [part for item in sorted(self._text_files.items()) for part in item]
        if self._options.bundle_weights:
            # A commit stands for the weights of a Hub model, which saves downloading them.
            files = ({} if self._source else self._weight_files()) | self._drafter_files()
            parts += ["bundled", *(f"{name} {_sha256(contents)}" for name, contents in sorted(files.items()))]
        return digest(*parts)

    def write(self, out: Path, cache_dir: Path | None) -> None:
        for source in (self._source, self._drafter_info and self._drafter_info.source):
            if source and source.kind == "folder" and Path(source.location).is_relative_to(out):
                raise MpkcError(f"Replacing {str(out)!r} would delete the model inside it. Write to another folder.")
        if cache_dir is not None and cache_dir.is_relative_to(out):
            raise UsageError(
                f"{option('cache_dir')} {str(cache_dir)!r} is inside {option('out')}, which each build replaces. "
                "Move one away."
            )
        if self._checkpoint and self._options.bundle_weights:
            check_ties(self._model.tied, self._checkpoint, self._model.graph.origins)
        files: dict[str, bytes | Path] = {**self._text_files}
        kernels: list[Kernel] = []
        for target in self._targets:
            compiled = self._compile(target, cache_dir).within(f"targets/{target.name}/" if kernels else "")
            kernels.append(compiled.kernel)
            files |= compiled.files
        if self._checkpoint and self._options.bundle_weights:
            bundle: dict[str, bytes | Path] = {**self._weight_files(), **self._text_files}
            files |= {f"{BUNDLE_FOLDER}/{name}": contents for name, contents in bundle.items()}
            files |= self._drafter_files()
        manifest = Manifest(
            key=self.key(),
            files={},
            kernel=kernels[0],
            other_kernels=tuple(kernels[1:]),
            model=self._info,
            source=self._source,
            drafter=self._drafter_info,
        )
        write_artifact(out, manifest, files)

    def write_into_cache(self, cache_dir: Path) -> Path:
        """Gives the folder of the artifact, which is built unless the cache has it whole."""
        out = cache_dir / ARTIFACTS_FOLDER / self.key()
        try:
            open_artifact(out)
        except MpkcError:
            logger.info("Artifact: building %r into %s", self._info.name, out)
            if out.exists() and listed_files(out) is None:
                shutil.rmtree(out, ignore_errors=True)  # Its manifest is damaged, so a build would not replace it.
            try:
                check_creatable(out)
            except MpkcError as error:
                raise MpkcError(f"{error.message} The cache is in MPKC_CACHE_DIR.") from None
            self.write(out, cache_dir)
        else:
            logger.info("Artifact: from the cache in %s", out)
        return out

    def _compile(self, target: Target, cache_dir: Path | None) -> Compiled:
        if self._options.hosts == 1:
            return compile_cached(self._model.graph, target, cache_dir)
        from mpkc.pipeline.hosts import compile_for_hosts  # It imports the passes.

        return compile_for_hosts(self._model.graph, target, self._options.hosts, cache_dir)

    @property
    def _source(self) -> Source | None:
        """A bundle does not record its folder, and so is the same wherever it is built."""
        if self._checkpoint is None or (self._options.bundle_weights and self._checkpoint.source.kind == "folder"):
            return None
        return self._checkpoint.source

    def _weight_files(self) -> dict[str, Path]:
        assert self._checkpoint is not None
        inside = self._drafter.checkpoint if self._drafter and not self._drafter.info else None
        return self._checkpoint.weight_files() | (inside.weight_files() if inside else {})

    @property
    def _drafter_info(self) -> DrafterInfo | None:
        info = self._drafter.info if self._drafter else None
        return info.model_copy(update={"source": None}) if info and self._options.bundle_weights else info

    def _drafter_files(self) -> dict[str, bytes | Path]:
        """Those of a drafter's own checkpoint, by their names in a bundle."""
        if not (self._drafter and self._drafter.info and (checkpoint := self._drafter.checkpoint)):
            return {}
        config = json.dumps(checkpoint.config()).encode()
        files: dict[str, bytes | Path] = {MODEL_CONFIG: config, **checkpoint.weight_files()}
        return {f"{DRAFTER_BUNDLE_FOLDER}/{name}": contents for name, contents in files.items()}


def _sha256(contents: bytes | Path) -> str:
    return describe_file(contents).sha256 if isinstance(contents, Path) else digest(contents)


def _max_seq_len(model: Model, wanted: int | None) -> int:
    reason = model.position_limit_reason
    if wanted is None:
        if reason:
            logger.info("Sequences are held to %s.", reason)
        return model.max_positions
    if wanted > model.max_positions:
        limit = reason or f"the model's maximum of {model.max_positions} positions"
        raise UsageError(f"{option('max_seq_len', wanted)} is past {limit}. Give {model.max_positions} or less.")
    return wanted
