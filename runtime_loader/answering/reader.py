"""Reads one request's tokens as text, and takes the markup out of it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from runtime_loader.markup import Parser, Parts
from runtime_loader.scheduling.backend import Choice
from runtime_loader.text import AnswerText


class PlacedChoice(NamedTuple):
    choice: Choice
    text_offset: int


@dataclass
class Piece(Parts):
    """A stretch of an answer, or all of it."""

    choices: list[PlacedChoice] = field(default_factory=list)
    finish_reason: str | None = None


class Reader:
    """Turns a request's tokens into pieces of its answer. Without a `parser`, all text is content."""

    def __init__(self, text: AnswerText, parser: Parser | None) -> None:
        self._text, self._parser = text, parser

    @property
    def has_stopped(self) -> bool:
        """Whether the text itself has ended the answer."""
        return self._text.has_stopped or (self._parser is not None and self._parser.is_complete)

    @property
    def stop_string(self) -> str | None:
        """The stop string that ended the answer, if one did."""
        return self._text.stop_string

    def read(self, choices: Iterable[Choice], piece: Piece) -> None:
        """Adds the tokens to `piece`, up to the one that stops the answer."""
        for choice in choices:
            text = self._text.push(choice.token)
            piece.choices.append(PlacedChoice(choice, self._text.offset))
            piece.extend(self._parser.push(text) if self._parser else Parts(content=text))
            if self.has_stopped:
                return

    def finish(self, piece: Piece, engine_reason: str | None) -> None:
        """Adds the text that was held back, and the reason that clients are told."""
        text = self._text.finish()
        is_cut_off = engine_reason == "length" and not self.has_stopped
        piece.extend(self._parser.finish(text, is_cut_off) if self._parser else Parts(content=text))
        if is_cut_off and not self.has_stopped:  # The last text may have completed a call.
            piece.finish_reason = "length"
        else:
            piece.finish_reason = "tool_calls" if self._parser and self._parser.calls else "stop"
