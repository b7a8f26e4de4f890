"""A manifest of format 1 in today's terms."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt


class _Record(BaseModel):
    """Only the fields that change. The others are checked afterwards, as those of any manifest."""

    model_config = ConfigDict(extra="allow")


class _EntryPoint(_Record):
    kind: str
    rows: int
    parameters: tuple[str, ...]


class _PackStep(_Record):
    copies: Annotated[int, Field(ge=1, le=1 << 20)]


class _Kernel(_Record):
    entry_points: list[_EntryPoint]
    pack_steps: list[_PackStep]
    page_bytes: NonNegativeInt

    def migrated(self) -> dict[str, Any]:
        return self.model_dump(exclude={"page_bytes"}) | {
            "entry_points": [
                entry.model_dump(exclude={"parameters"}) | {"spans": entry.rows if entry.kind == "batch" else 1}
                for entry in self.entry_points
            ],
            "pack_steps": [
                step.model_dump(exclude={"copies"}) | {"layers": tuple(range(step.copies))} for step in self.pack_steps
            ],
            "states": [{"kind": "paged", "unit_bytes": self.page_bytes, "parts": ()}] if self.page_bytes else [],
        }


class _Manifest(_Record):
    kernel: _Kernel
    other_kernels: list[_Kernel] = []


def migrate(fields: dict[str, Any]) -> dict[str, Any]:
    """`format_version` stays 1, because the kernels are still of that format."""
    old = _Manifest.model_validate(fields)
    return fields | {"kernel": old.kernel.migrated(), "other_kernels": [x.migrated() for x in old.other_kernels]}
