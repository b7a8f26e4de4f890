"""The programs' schedules as an artifact holds them: the lists in the cubin, and the rest in `program.json`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from io import BytesIO
from typing import Any

import numpy as np
from elftools.elf.elffile import ELFFile
from pydantic import TypeAdapter

from mpkc.ir import tables
from mpkc.ir.schedule import Schedule
from mpkc.ir.stages import Stage
from runtime_loader.artifact.folder import Artifact
from runtime_loader.artifact.manifest import CUBIN_FILE, PROGRAM_FILE

_StoredStage = tuple[str, dict[str, Any]]
"""Its kind and its fields."""
_PROGRAM = TypeAdapter(dict[str, tuple[Schedule, list[_StoredStage]]])


@cache
def _adapter(kind: str) -> TypeAdapter[Stage]:
    return TypeAdapter(Stage.kinds[kind])


def dump_program(schedules: Sequence[Schedule]) -> bytes:
    def stored(schedule: Schedule) -> tuple[Schedule, list[_StoredStage]]:
        stages = [(stage.kind, _adapter(stage.kind).dump_python(stage, mode="json")) for stage in schedule.graph.stages]
        return replace(schedule, graph=replace(schedule.graph, stages=()), lists=()), stages

    return _PROGRAM.dump_json({schedule.name: stored(schedule) for schedule in schedules})


def program_names(artifact: Artifact) -> list[str]:
    return list(_PROGRAM.validate_json(artifact.read(PROGRAM_FILE)))


def read_program(artifact: Artifact, program: str = "single") -> Schedule:
    """The schedule without its lists."""
    schedule, stored = _PROGRAM.validate_json(artifact.read(PROGRAM_FILE))[program]
    stages = tuple(_adapter(name).validate_python(fields) for name, fields in stored)
    return replace(schedule, graph=replace(schedule.graph, stages=stages))


def read_tables(artifact: Artifact, program: str = "single") -> tables.Tables:
    elf = ELFFile(BytesIO(artifact.read(CUBIN_FILE)))
    (symbol,) = elf.get_section_by_name(".symtab").get_symbol_by_name(tables.symbol(program))
    data = elf.get_section(symbol["st_shndx"]).data()[symbol["st_value"] :][: symbol["st_size"]]
    return np.frombuffer(data, "<i4").reshape(artifact.manifest.kernel.requires.sms, -1, 4)


def read_schedule(artifact: Artifact, program: str = "single") -> Schedule:
    return tables.decode(read_tables(artifact, program), read_program(artifact, program))
