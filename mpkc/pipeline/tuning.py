"""Tuning files: a plan, what it is for, and what was measured. docs/search.md describes them."""

import os
from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError

from mpkc.ir import ops
from mpkc.ir.graph import Graph
from mpkc.pipeline.cache import digest
from mpkc.pipeline.staging import check_creatable, naming_errors, replacing_file
from mpkc.targets.plan import Plan
from mpkc.targets.target import CONFIGS, Target, read_small_file
from runtime_loader.errors import MpkcError, UsageError, option
from runtime_loader.support.files import parse_json, real_path

FORMAT, FORMAT_VERSION = "mpkc-tuning", 1

TuningArgument = str | os.PathLike[str]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Subject(_Record):
    shapes: str
    """A hash of the names and shapes of the weights and arrays. Every fine-tune of a model has the same."""
    target: str
    sms: int
    gpus: int

    @staticmethod
    def of(graph: Graph, target: Target) -> "Subject":
        weights = {(w.name, w.shape, w.encoding.code) for value in graph.values for w in ops.weights_of(value.op)}
        arrays = [(array.name, array.shape, array.dtype) for array in graph.arrays]
        shapes = digest(repr((sorted(weights), arrays, graph.rows.kind, graph.rows.count)))[:16]
        return Subject(shapes=shapes, target=target.name, sms=target.sms, gpus=target.gpus)

    def describe(self) -> str:
        options = option("target", self.target), option("sms", self.sms), option("gpus", self.gpus)
        return f"the shapes {self.shapes} with {' '.join(options)}"


class Tuning(_Record):
    """What `Graph.superoptimize` and `mpkc tune` have chosen. `save` and `str()` are public."""

    format: str = FORMAT
    format_version: int = FORMAT_VERSION
    subject: Subject
    plan: Plan
    context: int
    timed_on: str | None = None
    """None if the times are predictions."""
    untuned_ms: float
    tuned_ms: float

    def save(self, file: TuningArgument) -> None:
        check_replaceable(path := real_path(file))
        with replacing_file(path) as new:
            new.write_text(self.model_dump_json(indent=2, exclude_none=True) + "\n", encoding="utf-8")

    def __str__(self) -> str:
        how = f"on {self.timed_on}" if self.timed_on else "as predicted, not measured"
        if self.plan == Plan():
            return f"Nothing beats the untuned kernel: {self.untuned_ms:.4g} ms {how}"
        return f"{self.plan}: {self.tuned_ms:.4g} ms, and untuned {self.untuned_ms:.4g} ms, {how}"


def check_replaceable(path: Path) -> None:
    with naming_errors(path):
        if path.exists() and not _starts_as_a_tuning(path):
            raise MpkcError(f"{str(path)!r} is not a tuning file, so it is left alone. Choose another name.")
    check_creatable(path)


def _starts_as_a_tuning(path: Path) -> bool:
    """It may be damaged further on, or saved as UTF-16: "tune again" has to work for those too."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return f'"{FORMAT}"'.encode() in file.read(256).replace(b"\0", b"")


def shipped_tunings() -> dict[str, Path]:
    return {path.stem: path for path in sorted((CONFIGS / "tunings").glob("*.json"))}


def read_tuning(file: TuningArgument) -> Tuning:
    """From a file, or else the shipped one of that name."""
    name, shipped = repr(os.fspath(file)), shipped_tunings()
    if isinstance(file, str) and not Path(file).is_file():
        file = shipped.get(file.lower(), file)
    fields = parse_json(read_small_file(Path(file)), name) if Path(file).is_file() else {}
    if fields.get("format") != FORMAT:
        raise MpkcError(
            f"{name} is not a tuning file. Make one with `mpkc tune OUT -o FILE`, "
            f"or name one that is shipped: {', '.join(shipped)}."
        )
    if not isinstance(version := fields.get("format_version"), int | float):
        raise MpkcError(f"{name} is damaged at format_version: {version!r} is not a number. Correct it, or tune again.")
    if version != FORMAT_VERSION:
        raise MpkcError(
            f"{name} has format version {version!r}, and this mpkc reads version {FORMAT_VERSION}. "
            "Upgrade mpkc, or tune again."
        )
    try:
        return Tuning.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        raise MpkcError(
            f"{name} is damaged at {'.'.join(map(str, first['loc']))}: {first['msg']}. Correct it, or tune again."
        ) from None


def with_plans(targets: Sequence[Target], graph: Graph, tunings: Sequence[Tuning]) -> list[Target]:
    """Each tuning must be for one of the targets."""
    subjects = [Subject.of(graph, target) for target in targets]
    plans: dict[Subject, Plan] = {}
    for tuning in tunings:
        if tuning.subject not in subjects:
            raise UsageError(
                f"{option('tuning')} is for {tuning.subject.describe()}, and this build has "
                f"{' and '.join(subject.describe() for subject in subjects)}. Build what was tuned, or tune again."
            )
        if tuning.subject in plans:
            raise UsageError(f"Two {option('tuning')} are for {tuning.subject.describe()}. Drop one of them.")
        plans[tuning.subject] = tuning.plan
    return [
        x.model_copy(update={"plan": plans.get(subject, Plan())}) for x, subject in zip(targets, subjects, strict=True)
    ]
