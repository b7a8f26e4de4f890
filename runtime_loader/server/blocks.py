"""An answer as a row of blocks, each of one kind and complete before the next, as two of the protocols have it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic_core import from_json

from runtime_loader.answering import Piece

Kind = Literal["reasoning", "content", "call"]


@dataclass
class Block:
    index: int
    kind: Kind
    call_id: str | None = None
    name: str | None = None
    text: str = ""
    """For a call, the JSON of its arguments."""
    is_cut_off: bool = False

    def arguments(self) -> dict[str, Any]:
        """As much of them as was written, if the call was cut off."""
        try:
            parsed = from_json(self.text, allow_inf_nan=False, allow_partial=True)
        except ValueError:
            return {}
        return parsed if isinstance(parsed, dict) else {}


Step = tuple[Literal["start", "delta", "stop"], Block, str]


@dataclass
class Blocks:
    all: list[Block] = field(default_factory=list)

    def add(self, piece: Piece) -> Iterator[Step]:
        """Each step comes while its block is as that step leaves it."""
        calls = piece.calls
        if calls and calls[0].name is None:  # The rest of an open call was written before all else in the piece.
            yield from self._write(calls[0].arguments)
            calls = calls[1:]
        texts: tuple[tuple[Kind, str], ...] = ("reasoning", piece.reasoning), ("content", piece.content)
        for kind, text in texts:
            if text and (not self.all or self.all[-1].kind != kind):
                yield from self._start(Block(len(self.all), kind))
            yield from self._write(text)
        for call in calls:
            yield from self._start(Block(len(self.all), "call", call.id, call.name))
            yield from self._write(call.arguments)
        if piece.finish_reason and self.all:
            self.all[-1].is_cut_off = piece.finish_reason == "length"
            yield "stop", self.all[-1], ""

    def _start(self, block: Block) -> Iterator[Step]:
        if self.all:
            yield "stop", self.all[-1], ""
        self.all.append(block)
        yield "start", block, ""

    def _write(self, text: str) -> Iterator[Step]:
        if text:
            self.all[-1].text += text
            yield "delta", self.all[-1], text
