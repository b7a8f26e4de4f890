"""GPU targets and model presets: the data files in `configs/`, and users' own target files."""

import io
import json
import os
import re
import tomllib
from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError, model_validator

from mpkc.targets.plan import Plan
from runtime_loader.errors import MpkcError, UsageError, option

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the folder inside the package; a checkout has it beside.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"

MAX_GPUS = 8
MAX_SMS = 256
"""The most SMs whose partial results `FinalSampling`, in final_sampling.cuh, can take."""
_MAX_FILE_BYTES = 1 << 20

TargetArgument = str | os.PathLike[str]


class _TargetFile(BaseModel):
    """docs/targets.md explains the fields."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    device_name: Annotated[str, Field(min_length=1)]
    architecture: Annotated[str, Field(pattern=r"^sm_([89]|1[0-9])[0-9]a?$")]
    sms: Annotated[int, Field(ge=1, le=MAX_SMS)]
    shared_bytes: PositiveInt
    memory_bytes: PositiveInt
    memory_bytes_per_second: PositiveInt
    bulk_copies: bool = False
    wgmma: bool = False
    copies_in_flight: Annotated[tuple[Annotated[int, Field(ge=1, le=9)], ...], Field(min_length=1)] = (3,)
    max_tagged_elements: NonNegativeInt = 4_194_304
    max_unsplit_cache_bytes: NonNegativeInt = 131_072
    prefill_rows: NonNegativeInt = 2048
    exchange_microseconds: Annotated[float, Field(ge=0)] = 6
    has_run: bool = False

    @property
    def compute_capability(self) -> tuple[int, int]:
        return divmod(int(self.architecture.removeprefix("sm_").removesuffix("a")), 10)

    @property
    def movable_registers(self) -> bool:
        return self.architecture.endswith("a")

    @model_validator(mode="after")
    def _check_instructions(self) -> Self:
        if self.compute_capability < (9, 0) and (self.bulk_copies or self.movable_registers):
            raise ValueError("bulk_copies, and an architecture that ends in 'a', need sm_90 or later")
        if self.wgmma and not (self.architecture == "sm_90a" and self.bulk_copies):
            raise ValueError("wgmma needs the architecture sm_90a and bulk_copies")
        return self


class Target(_TargetFile):
    """A target file, with the options of the build that shape the kernel."""

    name: str
    max_batch: PositiveInt = 8
    gpus: PositiveInt = 1
    compress: bool = False
    plan: Plan = Plan()

    def planned(self, plan: Plan) -> "Target":
        """The plan's settings replace those of the target file."""
        shared = {name: value for name, value in plan if name in _TargetFile.model_fields and value is not None}
        return self.model_copy(update=shared | {"plan": plan})

    def with_sms(self, sms: int | None) -> "Target":
        if sms is not None and not 1 <= sms <= self.sms:
            raise UsageError(
                f"{option('sms', sms)} does not fit {option('target', self.name)}: give a number from 1 to {self.sms}"
            )
        return self.model_copy(update={"sms": sms or self.sms})

    def as_file(self) -> str:
        """The text of a target file. JSON spells its values as TOML does."""
        fields = self.model_dump(include=set(_TargetFile.model_fields))
        return "".join(f"{name} = {json.dumps(value, ensure_ascii=False)}\n" for name, value in fields.items())


def target_names() -> list[str]:
    return sorted(path.stem for path in (CONFIGS / "targets").glob("*.toml"))


def name_for(text: str) -> str:
    """A target's name becomes that of a folder in the artifact."""
    return re.sub(r"[^a-z0-9_-]", "_", text.lower())


def load_target(target: TargetArgument) -> Target:
    """Loads a shipped target by its name, or any other from its file."""
    if isinstance(target, str) and target.lower() in target_names():
        return _read_target(CONFIGS / "targets" / f"{target.lower()}.toml")
    if not Path(target).is_file():
        names = ", ".join(target_names())
        raise UsageError(f"unknown {option('target')} {os.fspath(target)!r}: choose one of {names}, or a target file")
    return _read_target(Path(target))


def _read_target(path: Path) -> Target:
    text = io.TextIOWrapper(io.BytesIO(read_small_file(path)), "utf-8-sig")  # It takes any line ending.
    try:
        fields = _TargetFile.model_validate(tomllib.loads(text.read()))
    except ValidationError as error:
        problems = "; ".join(": ".join([*map(str, each["loc"]), each["msg"]]) for each in error.errors())
    except UnicodeDecodeError:
        problems = "TOML must be saved as UTF-8, and this is not"
    except (ValueError, RecursionError) as error:
        problems = f"it is not TOML ({error})"
    else:
        return Target(name=name_for(path.stem), **fields.model_dump())
    raise MpkcError(f"{str(path)!r} is not a target file: {problems}. `mpkc targets h100` prints one to start from.")


def read_small_file(path: Path) -> bytes:
    """Reads a target or a tuning. A large file that was named by mistake, such as weights, is refused unread."""
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise MpkcError(f"{str(path)!r} is larger than 1 MiB, which no target or tuning file is. Check its name.")
        return path.read_bytes()
    except OSError as error:
        raise MpkcError(f"Cannot read {str(path)!r}: {error.strerror}.") from None


def presets() -> dict[str, Path]:
    return {path.stem: path for path in sorted((CONFIGS / "models").glob("*.json"))}
