"""The entry points' schedules as an artifact holds them: the lists in the cubin, and the rest in `program.json`."""

from collections.abc import Sequence
from dataclasses import replace
from io import BytesIO

import numpy as np
from elftools.elf.elffile import ELFFile
from pydantic import TypeAdapter

from mpkc.ir import tables
from mpkc.ir.schedule import Schedule
from runtime_loader.artifact.folder import Artifact
from runtime_loader.artifact.manifest import CUBIN_FILE, PROGRAM_FILE, EntryKind

_PROGRAM = TypeAdapter(dict[EntryKind, Schedule])


def dump_program(schedules: Sequence[Schedule]) -> bytes:
    return _PROGRAM.dump_json({schedule.graph.rows.kind: replace(schedule, lists=()) for schedule in schedules})


def read_program(artifact: Artifact, kind: EntryKind = "single") -> Schedule:
    """The schedule without its lists."""
    return _PROGRAM.validate_json(artifact.read(PROGRAM_FILE))[kind]


def read_tables(artifact: Artifact, kind: EntryKind = "single") -> tables.Tables:
    elf = ELFFile(BytesIO(artifact.read(CUBIN_FILE)))
    (symbol,) = elf.get_section_by_name(".symtab").get_symbol_by_name(tables.symbol(kind))
    data = elf.get_section(symbol["st_shndx"]).data()[symbol["st_value"] :][: symbol["st_size"]]
    return np.frombuffer(data, "<i4").reshape(artifact.manifest.kernel.requires.sms, -1, 4)


def read_schedule(artifact: Artifact, kind: EntryKind = "single") -> Schedule:
    return tables.decode(read_tables(artifact, kind), read_program(artifact, kind))
